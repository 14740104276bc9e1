#!/usr/bin/env bash
# Runs the allocator's own source under shuttle's scheduler. It needs no GPU.
# RACE_SEED and RACE_SCHEDULES choose the schedules; an argument picks tests by name.
set -euo pipefail
cd "$(dirname "$0")/../tests/races"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/../../target}

cargo fmt --all --check
cargo clippy --locked --workspace --lib --test races -- --deny warnings
# A process each: a test leaves state in the allocator's statics, and a failed one leaves locks held.
tests=$(cargo test --locked --quiet --test races -- --list "$@" | sed -n 's/: test$//p')
for test in ${tests:?no test matches}; do
    cargo test --locked --quiet --test races -- --exact "$test" --format pretty | grep -v "^$\|^running\|^test result: ok"
done
