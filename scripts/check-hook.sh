#!/usr/bin/env bash
# Checks which definition each hooked call resolves to, on a mock driver. It needs no GPU.
set -euo pipefail
cd "$(dirname "$0")/../tests/hook"
export CARGO_TARGET_DIR=$PWD/../../target/consumers GRAPHPOOL_CHECKS=audit
built=$CARGO_TARGET_DIR/debug
export CUDA_HOME=$CARGO_TARGET_DIR/mock LD_LIBRARY_PATH=$CARGO_TARGET_DIR/mock/lib
mkdir -p "$LD_LIBRARY_PATH"
cp ../../Cargo.lock .

cudarc=$(cargo metadata --format-version 1 | grep -o '"[^"]*/cudarc-[^/"]*/' | sed -n '1s/"//p')
grep -o 'fn cu[A-Z][A-Za-z0-9_]*' "$cudarc/src/driver/sys/mod.rs" | sort -u |
    sed 's/fn \(.*\)/__attribute__((weak)) int \1(void) { return 0; }/' >"$CUDA_HOME/rest.c"
cc -shared -fPIC -Wl,-soname,libcuda.so.1 driver.c "$CUDA_HOME/rest.c" -o "$LD_LIBRARY_PATH/libcuda.so.1"
ln -sf libcuda.so.1 "$LD_LIBRARY_PATH/libcuda.so"

# Runs a command, whose lines must match a pattern once they have been joined by commas.
expect() {
    output=$("${@:2}" | paste -sd,)
    # shellcheck disable=SC2053 # It is a pattern.
    if [[ $output != $1 ]]; then
        printf 'error: %s\n  expected: %s\n  found:    %s\n' "${*:2}" "$1" "$output" >&2
        exit 1
    fi
}
# Only the upload and the unknown pointer reach the driver, and the stream outlasts its memory.
hooked='driver: upload,live: 1000,driver: free,dropped,driver: destroy'
unhooked='driver: allocate,driver: upload,live: 0,driver: free,driver: free,driver: destroy,dropped'
load='import ctypes, sys; [ctypes.CDLL(name, ctypes.RTLD_GLOBAL) for name in sys.argv[2:]]; ctypes.CDLL(sys.argv[1]).run()'

cargo build --quiet --features linked
expect "$hooked" "$built/program"
expect "$hooked" python3 -c "$load" "$built/libhooked.so"
expect "$hooked" python3 -c "$load" "$built/libhooked.so" libcuda.so.1
expect "$unhooked" env GRAPHPOOL_HOOK=off "$built/program"
expect 'error: GRAPHPOOL_HOOK is "of", but must be on or off' env GRAPHPOOL_HOOK=of "$built/program"
expect "$unhooked" env GRAPHPOOL_HOOK=' False ' "$built/program"
expect 'error: GRAPHPOOL_HOOK is "of", but must be on or off' \
    env GRAPHPOOL_HOOK=of python3 -c "${load/.run()/.run_untested()}" "$built/libhooked.so"

cargo build --quiet
expect '*linked but not in use: cudarc has bypassed it*dynamic-linking*' "$built/program"
echo "The hook resolves as it should."
