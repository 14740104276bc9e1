"""Prints the PTX for a CUDA source file. NVRTC compiles it, and must be on the library path."""

import ctypes
import sys
from pathlib import Path


def main(path: Path) -> int:
    nvrtc = ctypes.CDLL("libnvrtc.so.12")
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), path.read_bytes(), path.name.encode(), 0, None, None
    )
    options = [b"--gpu-architecture=compute_60", f"--include-path={path.parent}".encode()]
    array = (ctypes.c_char_p * len(options))(*options)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), array) != 0

    result, size = "ProgramLog" if failed else "PTX", ctypes.c_size_t()
    nvrtc[f"nvrtcGet{result}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{result}"](program, text)
    print(text.value.decode().strip(), file=sys.stderr if failed else sys.stdout)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
