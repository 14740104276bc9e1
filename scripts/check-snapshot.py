#!/usr/bin/env python3
"""Checks that PyTorch's tools accept snapshot pickles. Exits with 1 if they do not.

Needs PyTorch, but no GPU. Nothing in a file is run: its opcodes are checked before it is loaded.
"""

import argparse
import importlib.util
import pickle
import pickletools
import runpy
import sys
from pathlib import Path
from typing import Any

# All that the web viewer's unpickler knows.
OPCODES = {
    *("PROTO", "FRAME", "STOP", "MARK"),
    *("MEMOIZE", "BINPUT", "LONG_BINPUT", "BINGET", "LONG_BINGET"),
    *("NONE", "NEWTRUE", "NEWFALSE", "BININT1", "BININT2", "BININT", "LONG1", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE"),
    *("EMPTY_LIST", "APPEND", "APPENDS", "LIST", "EMPTY_DICT", "SETITEM", "SETITEMS", "DICT"),
    *("EMPTY_TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "TUPLE"),
}
PROTOCOLS = (2, 3, 4)
# JavaScript rounds integers from here on.
MAX_EXACT = 1 << 53


def load_memory_viz() -> dict[str, Any]:
    """`torch.cuda._memory_viz` stands alone, so this spares importing torch and its libraries."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit("PyTorch is not installed")
    return runpy.run_path(str(Path(torch.origin).parent / "cuda" / "_memory_viz.py"))


def check_opcodes(data: bytes) -> None:
    for opcode, argument, offset in pickletools.genops(data):
        if (
            opcode.name not in OPCODES
            or (opcode.name == "PROTO" and argument not in PROTOCOLS)
            or (opcode.name == "LONG1" and abs(argument or 0) >= MAX_EXACT)
        ):
            raise ValueError(
                f"byte {offset}: the web viewer cannot read {opcode.name} {argument!r}"
            )


def check_history(snapshot: dict[str, Any]) -> None:
    """The web viewer undoes the history from the segments, and stops at a block it cannot find."""
    active: dict[int, set[int]] = {}
    for segment in snapshot["segments"]:
        if segment["device"] >= len(snapshot["device_traces"]):
            raise ValueError(f"device {segment['device']} has segments but no list of events")
        blocks = (block for block in segment["blocks"] if block["state"] != "inactive")
        active.setdefault(segment["device"], set()).update(block["address"] for block in blocks)
    for device, events in enumerate(snapshot["device_traces"]):
        addresses = active.get(device, set())
        for index, event in reversed(list(enumerate(events))):
            action = event["action"]
            if action not in ("alloc", "free_requested", "free_completed"):
                continue
            if (event["addr"] in addresses) == (action == "free_completed"):
                raise ValueError(f"event {index} ({action}) disagrees with what follows it")
            if action == "alloc":
                addresses.remove(event["addr"])
            else:
                addresses.add(event["addr"])


def check(path: Path, memory_viz: dict[str, Any]) -> str:
    data = path.read_bytes()
    check_opcodes(data)
    snapshot = pickle.loads(data)
    check_history(snapshot)
    memory_viz["segsum"](snapshot)
    memory_viz["trace"](snapshot)
    events = sum(len(events) for events in snapshot["device_traces"])
    return f"{len(snapshot['segments'])} segments and {events} events"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="SNAPSHOT.pickle")
    files = parser.parse_args().files
    memory_viz = load_memory_viz()
    status = 0
    for path in files:
        try:
            print(f"{path}: accepted, with {check(path, memory_viz)}")
        except (OSError, ValueError, LookupError, TypeError, AssertionError) as error:
            print(f"{path}: refused: {error!r}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
