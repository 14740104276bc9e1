#!/usr/bin/env bash
# Drives the pages of `graphpool view` in Chromium, which must be on the PATH. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=target/viewer-tools
if [ ! -x $tools/bin/pytest ]; then
    python3 -m venv $tools
    $tools/bin/pip install --quiet --disable-pip-version-check playwright==1.66.1 pytest==9.2.0
fi
[ -n "${GRAPHPOOL:-}" ] || cargo build --quiet --bin graphpool
$tools/bin/pytest --quiet -p no:cacheprovider tests/viewer "$@"
