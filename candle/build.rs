//! Compiles the C that takes over some of candle's calls.

fn main() {
    println!("cargo::rerun-if-changed=src/cuda/calls.c");
    if std::env::var_os("CARGO_FEATURE_CUDA").is_some() {
        // A linker would otherwise take the libraries' definitions, if it came to them first.
        cc::Build::new()
            .file("src/cuda/calls.c")
            .link_lib_modifier("+whole-archive")
            .compile("graphpool_candle_calls");
    }
}
