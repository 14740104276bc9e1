fn main() {
    hooked::run();
}
