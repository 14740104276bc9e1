#!/usr/bin/env bash
# Rebuilds the committed PTX. Use CUDA 12.4's nvcc: a driver refuses PTX from a newer toolkit.
set -euo pipefail
cd "$(dirname "$0")/.."
for source in cuda/*.cu; do
    "${NVCC:-nvcc}" --ptx -arch=compute_60 -O3 "$source" -o "${source%.cu}.ptx"
done
