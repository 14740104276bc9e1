#!/usr/bin/env bash
# Runs the allocator's own source under shuttle's scheduler. It needs no GPU.
# RACE_SEED and RACE_SCHEDULES choose the schedules; an argument picks tests by name.
set -euo pipefail
cd "$(dirname "$0")/.."
export RUSTFLAGS="--cfg graphpool_shuttle" CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/races
races=(--locked --quiet --no-default-features --features shuttle --test races)

cargo clippy "${races[@]}" -- --deny warnings
# A process each: a test leaves state in the allocator's statics, and a failed one leaves locks held.
tests=$(cargo test "${races[@]}" -- --list "$@" | sed -n 's/: test$//p')
for test in ${tests:?no test matches}; do
    cargo test "${races[@]}" -- --exact "$test" --format pretty | grep -v "^$\|^running\|^test result: ok"
done
