#!/usr/bin/env bash
# Runs what CI cannot: the test suite on a GPU, the examples under compute-sanitizer, and a soak.
# FOLDER is one made by scripts/pack.sh; without it, this builds one.
set -euo pipefail
folder=$(realpath -m "${1:-$(dirname "$0")/../target/packed}")
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || scripts/pack.sh "$folder"

# With --include-ignored, a missing GPU is a failure.
"$folder/devices" --include-ignored --format terse
"$folder/debug_checks"
"$folder/verification"
for checks in off audit full; do
    (cd "$(mktemp -d)" && export GRAPHPOOL_CHECKS=$checks && "$folder/capi-shared" && "$folder/capi-static")
done
sanitize() {
    # The audit and verification find a kernel's last parameter by asking for the next, which is an error.
    compute-sanitizer --error-exitcode 1 --report-api-errors no "$@" | grep '^====='
}
for example in quickstart train_tree growing_cache; do
    "$folder/$example"
    GRAPHPOOL_CHECKS=off sanitize --tool memcheck --leak-check full "$folder/$example"
    GRAPHPOOL_CHECKS=off sanitize --tool initcheck "$folder/$example"
    GRAPHPOOL_CHECKS=full sanitize --tool memcheck "$folder/$example"
done
"$folder/soak" --seconds 180 cuda
