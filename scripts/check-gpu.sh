#!/usr/bin/env bash
# Runs what CI cannot: the test suite on a GPU, and the examples under compute-sanitizer.
# FOLDER is one made by scripts/pack.sh; without it, this builds one.
set -euo pipefail
folder=$(realpath -m "${1:-$(dirname "$0")/../target/packed}")
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || scripts/pack.sh "$folder"

# With --include-ignored, a missing GPU is a failure.
"$folder/devices" --include-ignored --format terse
"$folder/debug_checks"
for example in quickstart train_tree; do
    "$folder/$example"
    GRAPHPOOL_CHECKS=full "$folder/$example" >/dev/null
    for tool in "memcheck --leak-check full" initcheck; do
        # shellcheck disable=SC2086 # The tool's options are separate words.
        compute-sanitizer --error-exitcode 1 --tool $tool "$folder/$example" | grep '^====='
    done
done
