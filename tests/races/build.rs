//! Compiles the guards for the host device, as the library's own build script does.

fn main() {
    println!("cargo::rerun-if-changed=../../cuda");
    cc::Build::new().file("../../cuda/guards.c").opt_level(2).compile("graphpool_guards");
}
