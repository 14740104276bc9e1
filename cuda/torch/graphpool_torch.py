"""Makes graphpool PyTorch's CUDA allocator. build.py puts this beside its two libraries."""

import ctypes
import functools
import os
from pathlib import Path

import torch

__all__ = ["install", "save_snapshot", "stats"]

_FOLDER = Path(__file__).parent

# The fields of `graphpool_stats`. scripts/generate.sh writes this tuple from cuda/graphpool.h.
_STATS = (
    "requested_bytes",
    "allocated_bytes",
    "pending_bytes",
    "reserved_bytes",
    "peak_requested_bytes",
    "peak_allocated_bytes",
    "peak_reserved_bytes",
    "live_blocks",
    "allocations",
    "frees",
    "retries",
    "out_of_memory_errors",
    "captures",
    "snapshots",
    "live_checks",
    "checkpoints",
    "restores",
    "sleeping_bytes",
    "host_copy_bytes",
)


@functools.cache
def _core() -> ctypes.CDLL:
    core = ctypes.CDLL(str(_FOLDER / "libgraphpool.so"))
    core.graphpool_last_error.restype = ctypes.c_char_p
    return core


def _check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"graphpool: {_core().graphpool_last_error().decode()}")


def _index(device: int | None) -> int:
    return int(torch.cuda.current_device()) if device is None else device


def install() -> None:
    """Replaces PyTorch's allocator. Call this before CUDA starts; a second call does nothing."""
    built_for = (_FOLDER / "torch-version").read_text().strip()
    if built_for != torch.__version__:
        raise RuntimeError(
            f"graphpool's adapter was built for PyTorch {built_for}, but this is"
            f" {torch.__version__}\nhelp: run cuda/torch/build.py again"
        )
    adapter = ctypes.CDLL(str(_FOLDER / "libgraphpool_torch.so"))
    adapter.graphpool_torch_install.restype = ctypes.c_char_p
    if reason := adapter.graphpool_torch_install(_core().graphpool_lookup):
        raise RuntimeError(f"cannot install graphpool: {reason.decode()}")


def stats(device: int | None = None) -> dict[str, int]:
    """graphpool's own counters, which include its live checks, checkpoints and restores."""
    values = (ctypes.c_uint64 * len(_STATS))()
    _check(
        _core().graphpool_get_stats(_index(device), values, ctypes.c_size_t(ctypes.sizeof(values)))
    )
    return dict(zip(_STATS, values, strict=True))


def save_snapshot(path: str | os.PathLike[str], device: int | None = None) -> None:
    """Writes graphpool's own snapshot, whose stacks are of C++ and not of Python."""
    _check(_core().graphpool_save_snapshot(_index(device), os.fsencode(path)))
