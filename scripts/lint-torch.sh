#!/usr/bin/env bash
# Compiles the libtorch adapter, which needs PyTorch's headers and CUDA's but no GPU.
# scripts/check-torch.py runs it.
set -euo pipefail
cd "$(dirname "$0")/.."
headers=target/torch-headers

if [ ! -d $headers/torch ]; then
    wheels=$(mktemp -d)
    trap 'rm -r "$wheels"' EXIT
    python3 -m pip download --quiet --disable-pip-version-check --no-cache-dir --no-deps --dest "$wheels" \
        torch==2.11.0 nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88
    python3 - $headers "$wheels"/*.whl <<'END'
import sys, zipfile
for wheel in map(zipfile.ZipFile, sys.argv[2:]):
    wheel.extractall(sys.argv[1], [name for name in wheel.namelist() if "/include/" in name])
END
fi
c++ -std=c++17 -fsyntax-only -Wall -Wextra -Werror \
    -isystem $headers/torch/include -isystem $headers/nvidia/cu13/include cuda/torch/adapter.cpp

# These headers serve for the example in docs/c.md too.
{
    printf '#include <%s>\n' stdio.h cuda_runtime_api.h graphpool.h
    echo 'int main(void) {' && sed -n '/^```c$/,/^```$/{/```/!p}' docs/c.md && echo '}'
} | cc -fsyntax-only -Wall -Werror -Icuda -isystem $headers/nvidia/cu13/include -x c -
