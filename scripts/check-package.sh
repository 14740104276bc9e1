#!/usr/bin/env bash
# Runs the quickstart's code in two crates outside the checkout: one that depends on graphpool by a git
# URL, and one that depends on the output of `cargo package`. It needs no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
export CARGO_TARGET_DIR=$PWD/target/consumers
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT

mkdir "$outside/repository" "$outside/package"
tar --create --exclude=target --exclude='./.*' . | tar --extract -C "$outside/repository"
git -C "$outside/repository" init --quiet
git -C "$outside/repository" add --all
git -C "$outside/repository" -c user.name=check -c user.email= commit --quiet --message check

cargo package --quiet --no-verify --allow-dirty
tar --extract --strip-components 1 -C "$outside/package" -f "$CARGO_TARGET_DIR"/package/graphpool-*.crate

for source in "git = \"file://$outside/repository\"" "path = \"$outside/package\""; do
    user=$(mktemp -d -p "$outside")
    mkdir "$user/src" "$user/cuda"
    cp Cargo.lock "$user"
    cp -r examples/ops "$user/src"
    cp examples/quickstart.rs "$user/src/main.rs"
    cp cuda/samples.ptx "$user/cuda"
    cat >"$user/Cargo.toml" <<END
[package]
name = "user"
edition = "2024"

[dependencies]
fastrand = "2"
graphpool = { $source, default-features = false }
END
    GRAPHPOOL_CHECKS=audit cargo run --quiet --manifest-path "$user/Cargo.toml" --config 'profile.dev.package.user.opt-level=2' | tail -n 1
done
