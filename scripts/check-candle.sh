#!/usr/bin/env bash
# Tests the candle crate on the CPU, and lints all of it. It needs no CUDA toolkit, and downloads a model.
set -euo pipefail
cd "$(dirname "$0")/../candle"
export CARGO_TARGET_DIR=$PWD/../target/candle

cargo test --locked --no-default-features
answers=$(cargo run --locked --no-default-features --example llama -- --tokens 10)
grep Paris <<<"$answers"

# A lint links nothing, so an nvcc that writes empty files will do.
export CUDA_HOME=$CARGO_TARGET_DIR/toolkit CUDA_COMPUTE_CAP=90 CUDARC_CUDA_VERSION=13000
export NVCC=$CUDA_HOME/bin/nvcc
mkdir -p "$CUDA_HOME"/{bin,include,lib64}
cat >"$NVCC" <<'END'
#!/usr/bin/env bash
for argument; do
    case ${option:-} in
    -o) touch "$argument" ;;
    --output-directory) touch "$argument/$(basename "${!#}" .cu).ptx" ;;
    esac
    option=$argument
done
END
chmod +x "$NVCC"

cargo fmt --check
cargo clippy --locked --all-targets -- --deny warnings
cargo clippy --locked --no-default-features -- --deny warnings
RUSTDOCFLAGS="--deny warnings" cargo doc --locked --no-deps
