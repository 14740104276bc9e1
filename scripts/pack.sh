#!/usr/bin/env bash
# Builds everything that runs on a GPU, and copies it into FOLDER, for a machine with no cargo.
set -euo pipefail
folder=$(realpath -m "${1:?usage: scripts/pack.sh FOLDER}")
cd "$(dirname "$0")/.."
mkdir -p "$folder"

cargo build --release --features capi,cublas --bin graphpool --examples --test devices --test soak \
    --bench allocator --bench elastic --bench history --bench scale --bench snapshot_files \
    --bench tree_replay --bench verification \
    --message-format=json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
    while read -r path; do
        name=$(basename "$path")
        # Reports name functions from the symbols, and only some tests need the lines as well.
        keep=--strip-debug
        [[ $name != devices-* ]] || keep=--compress-debug-sections
        objcopy $keep "$path" "$folder/${name%-*}"
    done
scripts/check-capi.sh "$folder"
