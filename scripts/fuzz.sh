#!/usr/bin/env bash
# Lints fuzz/, and runs each of its targets under AddressSanitizer. It needs libclang, and no GPU.
#
#     scripts/fuzz.sh [SECONDS [TARGET...]]      10 seconds each by default
#
# cargo-fuzz and the corpora are kept under target/fuzz, so a run goes on from the last one. An input
# that fails is saved in fuzz/artifacts; give it to the target's program to see the failure again.
# Set EXPECT_UNRECORDED_USES to fuzz the C ABI in the mode that libtorch uses.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-10}
if [[ ! $seconds =~ ^[1-9][0-9]*$ ]]; then
    echo "error: SECONDS is \"$seconds\", but must be a whole number, 1 or more" >&2
    exit 2
fi

export CARGO_TARGET_DIR=$PWD/target/fuzz
work=$CARGO_TARGET_DIR
if [ ! -x "$work/bin/cargo-fuzz" ]; then
    cargo install --quiet --locked --debug --root "$work" cargo-fuzz@0.13.2
fi
export PATH=$work/bin:$PATH
# The copy of bindgen that scripts/generate.sh uses.
if [ ! -x target/generators/bin/bindgen ]; then
    cargo install --quiet --locked --debug --root target/generators bindgen-cli@0.72.1
fi

target/generators/bin/bindgen cuda/graphpool.h --allowlist-item '(graphpool|GRAPHPOOL)_.*' \
    --no-prepend-enum-name --no-doc-comments --rust-edition 2024 --rust-target 1.85 |
    sed 's/^pub const/#[allow(dead_code)] &/' >fuzz/targets/capi/header.rs
cp Cargo.lock fuzz
cargo fmt --manifest-path fuzz/Cargo.toml --check
cargo clippy --quiet --manifest-path fuzz/Cargo.toml -- --deny warnings

# Sanitizers are unstable. Debug assertions and overflow checks are on.
export RUSTC_BOOTSTRAP=1
cargo fuzz build --codegen-units 16
# The C ABI would take a GPU if it saw one.
export CUDA_VISIBLE_DEVICES=
programs=$work/$(rustc --print host-tuple)/release

targets=("${@:2}")
[ $# -gt 1 ] || mapfile -t targets < <(cargo fuzz list)
for target in "${targets[@]}"; do
    corpus=$work/corpus/$target
    mkdir -p "$corpus" fuzz/artifacts
    case $target in
    snapshot)
        cp tests/samples/*.pickle "$corpus"
        export SNAPSHOT_SEEDS=$corpus
        grep -ohE '"[a-z_]+"' -r src/snapshot | sort -u >"$corpus.dict"
        options=(-dict="$corpus.dict" -max_len=70000)
        ;;
    trace)
        for trace in benches/traces/*.trace; do
            head -n 20 "$trace" >"$corpus/$(basename "$trace")"
        done
        grep -ohE '"[a-z]+"' src/trace.rs | sort -u >"$corpus.dict"
        options=(-dict="$corpus.dict" -max_len=2000)
        ;;
    *) options=(-max_len=400 -len_control=0) ;;
    esac
    echo "Fuzzing $target for $seconds s"
    if ! "$programs/$target" "$corpus" "${options[@]}" -max_total_time="$seconds" -timeout=60 \
        -entropic_scale_per_exec_time=1 -artifact_prefix="fuzz/artifacts/$target-" 2>"$work/$target.log"; then
        grep -v '^#[0-9]' "$work/$target.log" >&2
        exit 1
    fi
    grep DONE "$work/$target.log"
done
