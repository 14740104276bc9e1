#!/usr/bin/env bash
# Rebuilds the committed PTX. Use CUDA 12.4's nvcc: a driver refuses PTX from a newer toolkit.
set -euo pipefail
cd "$(dirname "$0")/.."
"${NVCC:-nvcc}" --ptx -arch=compute_60 -O3 cuda/samples.cu -o cuda/samples.ptx
