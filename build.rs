//! Compiles the C in `cuda/`. The PTX and the bindings are committed: see `scripts/generate.sh`.

fn main() {
    println!("cargo::rerun-if-changed=cuda/guards.c");
    println!("cargo::rerun-if-changed=cuda/guards.h");
    // The checks run mostly in debug builds, where they would otherwise crawl.
    cc::Build::new().file("cuda/guards.c").opt_level(2).compile("graphpool_guards");

    if std::env::var_os("CARGO_FEATURE_HOOK").is_some() {
        println!("cargo::rerun-if-changed=cuda/hook.c");
        // A linker would otherwise take the driver's definitions, if it came to them first.
        cc::Build::new()
            .file("cuda/hook.c")
            .link_lib_modifier("+whole-archive")
            .compile("graphpool_hook");
    }
}
