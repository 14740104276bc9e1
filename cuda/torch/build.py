#!/usr/bin/env python3
"""Builds the libtorch adapter against the installed PyTorch, or against the folder in $LIBTORCH.

It needs a C++17 compiler ($CXX) and CUDA's headers, from $CUDA_HOME, /usr/local/cuda or Python's packages.
"""

import argparse
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent


def find_torch() -> Path:
    """The folder with libtorch's `include` and `lib`. Importing torch would take seconds."""
    spec = importlib.util.find_spec("torch")
    installed = Path(spec.origin).parent if spec and spec.origin else None
    folder = Path(os.environ["LIBTORCH"]).resolve() if "LIBTORCH" in os.environ else installed
    if folder is None:
        sys.exit(f"error: {sys.executable} has no PyTorch, and LIBTORCH is not set")
    if not (folder / "lib/libtorch_cuda.so").exists():
        sys.exit(f"error: {folder} is not a libtorch with CUDA: it has no lib/libtorch_cuda.so")
    return folder


def version_of(torch: Path) -> str:
    if (torch / "build-version").exists():
        return (torch / "build-version").read_text().strip()
    found = re.search(r"__version__ = '(.+)'", (torch / "version.py").read_text())
    return found[1] if found else "unknown"


def find_cuda_headers(torch: Path) -> list[Path]:
    """PyTorch's own CUDA packages come first. They lack `crt/`, which Triton and a toolkit have."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    packages = torch.parent
    folders = [*sorted(packages.glob("nvidia/*/include")), toolkit / "include"]
    folders.append(packages / "triton/backends/nvidia/include")
    chosen = []
    for header in ["cuda_runtime_api.h", "crt/host_defines.h"]:
        folder = next((folder for folder in folders if (folder / header).exists()), None)
        if folder is None:
            sys.exit(f"error: cannot find CUDA's {header}\nhelp: set CUDA_HOME to a toolkit")
        chosen.append(folder)
    return chosen


def build_core() -> Path:
    if not shutil.which("cargo"):
        sys.exit("error: there is no cargo\nhelp: pass --core a libgraphpool.so built elsewhere")
    target = ROOT / "target/consumers"
    command = "cargo rustc --release --lib --no-default-features --features capi"
    run([*command.split(), "--crate-type", "cdylib,staticlib", "--target-dir", target])
    return target / "release/libgraphpool.so"


def build_adapter(torch: Path, output: Path) -> None:
    command: list[str | Path] = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        "-std=c++17",
        "-O2",
        "-Wall",
    ]
    command += ["-Wextra", "-shared", "-fPIC", "-fvisibility=hidden", HERE / "adapter.cpp"]
    for folder in [torch / "include", *find_cuda_headers(torch)]:
        command += ["-isystem", folder]
    # The CUDA runtime must be the one that libtorch loads, so it is left for that to bring.
    command += ["-o", output, f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-Wl,--no-as-needed"]
    run([*command, "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"])


def run(command: list[str | Path]) -> None:
    try:
        subprocess.run(command, cwd=ROOT, check=True)
    except OSError as error:
        sys.exit(f"error: cannot run {command[0]}: {error.strerror}")
    except subprocess.CalledProcessError:
        sys.exit(f"error: {command[0]} has failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "target/torch", help="for PYTHONPATH")
    parser.add_argument("--core", type=Path, help="a libgraphpool.so, instead of running cargo")
    arguments = parser.parse_args()
    if arguments.core and not arguments.core.is_file():
        sys.exit(f"error: there is no file {arguments.core}")

    torch, package = find_torch(), arguments.output.resolve() / "graphpool_torch"
    core = arguments.core or build_core()
    package.mkdir(parents=True, exist_ok=True)
    build_adapter(torch, package / "libgraphpool_torch.so")
    # A running program may have the old one mapped, so it is replaced and not overwritten.
    shutil.copy(core, package / "new.so")
    (package / "new.so").replace(package / "libgraphpool.so")
    shutil.copy(HERE / "graphpool_torch.py", package / "__init__.py")
    (package / "torch-version").write_text(version_of(torch) + "\n")
    print(f"built {package} for libtorch {version_of(torch)}")


if __name__ == "__main__":
    main()
