#!/usr/bin/env python3
"""Runs graphpool's benchmarks beside PyTorch's allocator and cuMemAllocAsync, and prints the
tables of docs/performance.md. Exits with 1 if a target is missed.

Needs a GPU, PyTorch, the CUDA toolkit and g++, and either cargo or --binaries.
"""

import argparse
import csv
import importlib.metadata
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TRACES = ROOT / "benches" / "traces"
MIB = 1 << 20

# The least calls a second as a multiple of PyTorch's: on each trace, and as a geometric mean.
SPEED_TARGET = 8
MEAN_SPEED_TARGET = 10
# The least calls a second on 8 threads, as a multiple of one's.
SCALING_TARGET = 6
# The most that a call may take beside a capture or a sleep, as a multiple of an ordinary one.
BESIDE_TARGET = 1.5
# The most that a unit of work may take at 100 times the usual size, as a multiple.
SIZE_TARGET = 3
# The most that streams or threads that take turns may reserve, as a multiple of peak live bytes.
TURNS_TARGET = 2
# Blocks and their size, PyTorch's setting, and the most time to grow and release as a multiple.
GROWTH_TARGETS = {
    "2000 blocks of 3 MiB": (2000, 3 * MIB, "expandable_segments:True", 1),
    "1 block of 8 GiB": (1, 8192 * MIB, "expandable_segments:False", 2),
}
# The trace that the benchmarks of captures, sleep and threads use.
SHARED_TRACE = "llama-decode-ascending"
# The most memory as a multiple of PyTorch's expandable segments.
MEMORY_TARGET = 1.01
# How many times faster than PyTorch a checkpoint and a restore must be.
CHECKPOINT_TARGET = 10
# The most nanoseconds that a tree's replay may add to its driver calls.
REPLAY_TARGET = 1000
# The most that the audit may multiply the time of a capture by.
AUDIT_TARGET = 1.1
# The most that a planned pool may settle at: a multiple of its peak live bytes, plus some bytes.
PLAN_TARGET = (1.02, 4 * MIB)
# The limit that an eager trace must finish under, as a multiple of its peak live bytes.
LIMIT_TARGET = 1.04
# The most milliseconds that planning may take, by the number of blocks.
PLANNING_TARGET = {2000: 20, 50_000: 2000}
# The most nanoseconds that each level of history may add to a call.
HISTORY_TARGET = {"call site": 30, "stacks": 500}
# The most milliseconds to take and pickle 100,000 events.
EXPORT_TARGET = 200
# How far two timings may differ and still count as the same.
NOISE = 1.2


def run(*command: str | Path, **variables: str) -> str:
    environment = os.environ | variables
    done = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout


def build_peers(folder: Path) -> Path:
    torch = Path(str(importlib.metadata.distribution("torch").locate_file("torch")))
    nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve()
    cuda = Path(os.environ.get("CUDA_HOME", nvcc.parent.parent))
    program = folder / "peers"
    flags = f"""-O3 -std=c++17 -I{torch}/include -I{cuda}/include -L{torch}/lib -L{cuda}/lib64
        -L{cuda}/lib64/stubs -Wl,-rpath,{torch}/lib -Wl,-rpath,{cuda}/lib64
        -lc10_cuda -lc10 -lcudart -lcuda"""
    run("g++", "cuda/peers.cpp", "-o", program, *flags.split())
    return program


def time_graphpool(binaries: Path, folder: Path) -> dict[str, float]:
    """The median nanoseconds a call of each benchmark, by its name."""
    for program in ("allocator", "history"):
        run(binaries / program, "--bench", CRITERION_HOME=str(folder))
    times = {}
    for path in folder.glob("**/new/benchmark.json"):
        benchmark = json.loads(path.read_text())
        median = json.loads(path.with_name("estimates.json").read_text())["median"]
        calls = (benchmark["throughput"] or {}).get("Elements", 1)
        times[benchmark["full_id"]] = median["point_estimate"] / calls
    return times


def table(header: str, rows: Iterable[Iterable[str]]) -> None:
    print(f"\n| {header} |\n|---|" + "--:|" * header.count("|"))
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)


def report_speed(peers: Path, ours: dict[str, float], misses: list[str]) -> float:
    """Returns the nanoseconds of PyTorch's calls on the shared trace."""
    rows, theirs = [], {}
    for trace in sorted(TRACES.glob("*.trace")):
        torch, driver = (float(run(peers, peer, trace)) for peer in ("torch", "driver"))
        buffer, address = (ours[f"trace/{api}/{trace.stem}"] for api in ("buffer", "address"))
        theirs[trace.stem] = torch
        times = [f"{time:.0f}" for time in (buffer, address, torch, driver)]
        rows.append([trace.stem, *times, f"{torch / buffer:.1f}", f"{torch / address:.1f}"])
        if torch / max(buffer, address) < SPEED_TARGET:
            misses.append(f"speed on {trace.stem}")
    columns = (
        "`Buffer` | `raw` | PyTorch | `cuMemAllocAsync` | PyTorch / `Buffer` | PyTorch / `raw`"
    )
    means = [
        statistics.geometric_mean(
            time / ours[f"trace/{api}/{name}"] for name, time in theirs.items()
        )
        for api in ("buffer", "address")
    ]
    rows.append(["Geometric mean", "", "", "", "", *(f"{mean:.1f}" for mean in means)])
    if min(means) < MEAN_SPEED_TARGET:
        misses.append("mean speed")
    table(f"ns a call | {columns}", rows)
    return theirs[SHARED_TRACE]


def report_threads(ours: dict[str, float], misses: list[str]) -> None:
    cases = {"1": "1", "2": "2", "4": "4", "8": "8", "8 apart": "8, with an allocator each"}
    rates = {text: 1000 / ours[f"threads/{case}"] for case, text in cases.items()}
    table(
        "Threads | Million calls a second | Times one thread",
        ([text, f"{rate:.0f}", f"{rate / rates['1']:.1f}"] for text, rate in rates.items()),
    )
    if rates["8"] / rates["1"] < SCALING_TARGET:
        misses.append("scaling to 8 threads")


def report_captures(ours: dict[str, float], torch: float, misses: list[str]) -> None:
    cases = {
        f"trace/buffer/{SHARED_TRACE}": "An ordinary call",
        "capture/beside": "On another stream while a capture is open",
        "sleep/beside": "While another pool is asleep",
        "capture/stacks": "In a capture, with stacks (the default)",
        "capture/no stacks": "In a capture, without stacks",
        "capture/forked": "In a capture with two streams, without stacks",
    }
    times = {text: ours[case] for case, text in cases.items()} | {"PyTorch's ordinary call": torch}
    table("Call | ns", ([text, f"{time:.0f}"] for text, time in times.items()))
    for case in ("capture", "sleep"):
        if ours[f"{case}/beside"] > BESIDE_TARGET * ours[f"trace/buffer/{SHARED_TRACE}"]:
            misses.append(f"a call beside a {case}")
    if ours["capture/stacks"] >= torch:
        misses.append("a call in a capture")

    rows = []
    for case, text in {"check": "The check", "whole capture": "A whole one-block capture"}.items():
        few, many = (ours[f"leak_check/{case}/{blocks}"] for blocks in (10, 100_000))
        rows.append([text, f"{few:,.0f}", f"{many:,.0f}"])
        if many > NOISE * few:
            misses.append(f"constant cost of {text.lower()}")
    table("ns | 10 live blocks | 100,000 live blocks", rows)


def report_scale(binaries: Path, peers: Path, misses: list[str]) -> None:
    lines = [json.loads(line) for line in run(binaries / "scale").splitlines()]
    rows = []
    for line in (line for line in lines if "case" in line):
        ratio = line["ns"][-1] / line["ns"][0]
        times = (f"{time:,}" for time in line["ns"])
        rows.append([line["case"].capitalize(), f"{line['usual']:,}", *times, f"{ratio:.1f}"])
        if ratio > SIZE_TARGET:
            misses.append(f"growth with {line['case']}")
    table("ns | Usual number | At that | At 10 times | At 100 times | Last / first", rows)

    measures = {line["measure"]: line["value"] for line in lines if "measure" in line}
    turns = {"streams": "16 streams that take turns", "threads": "20 generations of 4 threads"}
    footprints = {text: measures[f"footprint of {case}"] for case, text in turns.items()}
    table(
        "256 MiB at a time | Reserved / peak live", ([k, f"{v:.2f}"] for k, v in footprints.items())
    )
    misses.extend(f"memory of {text}" for text, ratio in footprints.items() if ratio > TURNS_TARGET)

    rows = []
    for name, (blocks, size, setting, target) in GROWTH_TARGETS.items():
        ours = measures[name]
        torch = float(run(peers, "grow", str(blocks), str(size), PYTORCH_CUDA_ALLOC_CONF=setting))
        times = (f"{time / 1e6:.1f}" for time in (ours, torch))
        rows.append([name, f"`{setting}`", *times, f"{ours / torch:.2f}"])
        if ours / torch > target:
            misses.append(f"growing by {name}")
    table("ms to grow and release | PyTorch's setting | graphpool | PyTorch | Ratio", rows)


def report_audit(ours: dict[str, float], misses: list[str]) -> None:
    times = {level: ours[f"audit/{level}"] for level in ("Off", "Audit", "Full")}
    table(
        "`Checks` | ms | Times `Off`",
        ([f"`{k}`", f"{t / 1e6:.1f}", f"{t / times['Off']:.2f}"] for k, t in times.items()),
    )
    if times["Audit"] / times["Off"] >= AUDIT_TARGET:
        misses.append("the audit's cost")


def report_checkpoints(peers: Path, ours: dict[str, float], misses: list[str]) -> None:
    rows = []
    for blocks in (1000, 10_000):
        theirs = map(float, run(peers, "checkpoint", str(blocks)).split())
        for action, torch in zip(("take", "restore"), theirs, strict=True):
            time = ours[f"checkpoint/{action}/{blocks}"]
            name = f"{action.capitalize()}, {blocks:,} blocks"
            rows.append(
                [name, f"{time / 1000:,.1f}", f"{torch / 1000:,.0f}", f"{torch / time:.0f}"]
            )
            if torch / time < CHECKPOINT_TARGET:
                misses.append(f"checkpoint: {name.lower()}")
    table("µs | graphpool | PyTorch | PyTorch / graphpool", rows)


def report_tree_replay(binaries: Path, misses: list[str]) -> None:
    rows = []
    for case in map(json.loads, run(binaries / "tree_replay").splitlines()):
        added = case["tree_ns"] - case["driver_ns"]
        times = (case["driver_ns"], case["tree_ns"], added, case["drop_ns"])
        rows.append([case["inputs"], *(f"{time:,}" for time in times)])
        if added >= REPLAY_TARGET:
            misses.append(f"tree replay with {case['inputs']} inputs")
    table("Inputs; ns | Driver calls alone | `run` | Added | Dropping the outputs", rows)


def report_memory(binaries: Path, misses: list[str]) -> None:
    rows = []
    for peer in csv.DictReader((TRACES / "peers.tsv").read_text().splitlines(), delimiter="\t"):
        trace = TRACES / f"{peer['trace']}.trace"
        ours = json.loads(run(binaries / "graphpool", "replay", trace, "--device=cuda", "--json"))
        expandable, default = (
            int(peer[f"torch_{mode}_bytes"]) for mode in ("expandable", "default")
        )
        sizes = (ours["peak_live_bytes"], ours["peak_reserved_bytes"], expandable, default)
        ratio = ours["peak_reserved_bytes"] / expandable
        rows.append([peer["trace"], *(f"{size / MIB:,.0f}" for size in sizes), f"{ratio:.3f}"])
        if ratio > MEMORY_TARGET:
            misses.append(f"memory on {peer['trace']}")
    columns = "graphpool | PyTorch expandable | PyTorch default | graphpool / expandable"
    table(f"MiB | Peak live | {columns}", rows)


def report_plans(binaries: Path, ours: dict[str, float], misses: list[str]) -> None:
    rows = []
    for peer in csv.DictReader((TRACES / "peers.tsv").read_text().splitlines(), delimiter="\t"):
        trace, live = TRACES / f"{peer['trace']}.trace", int(peer["peak_live_bytes"])
        is_eager = peer["captures"] == "0"
        # A replay that does not fit its limit fails, and so does this script.
        flag = f"--limit={int(live * LIMIT_TARGET)}" if is_eager else "--plan"
        result = run(binaries / "graphpool", "replay", trace, "--device=cuda", "--json", flag)
        size = json.loads(result)["peak_reserved_bytes" if is_eager else "reserved_bytes"]
        torch = int(peer["torch_expandable_bytes"])
        ratios = (f"{size / live:.3f}", f"{torch / live:.3f}")
        rows.append([peer["trace"], f"{live / MIB:,.0f}", f"{size / MIB:,.0f}", *ratios])
        if not is_eager and size > live * PLAN_TARGET[0] + PLAN_TARGET[1]:
            misses.append(f"planned memory on {peer['trace']}")
    table("MiB | Peak live | graphpool | Times peak live | PyTorch expandable, likewise", rows)

    rows = []
    for blocks, target in PLANNING_TARGET.items():
        times = [ours[f"plan/{kind}/{blocks}"] / 1e6 for kind in ("trace", "random")]
        rows.append([f"{blocks:,} blocks", *(f"{time:,.1f}" for time in times)])
        if max(times) >= target:
            misses.append(f"planning {blocks:,} blocks")
    table("ms to plan | GPT-2's training steps | Random sizes and lifetimes", rows)


def report_history(ours: dict[str, float], misses: list[str]) -> None:
    rows = []
    for level, target in HISTORY_TARGET.items():
        # The benchmark's times are shared out among its threads' calls.
        one, eight = (
            (ours[f"1000 calls/{level}/{n} threads"] - ours[f"1000 calls/off/{n} threads"]) * n
            for n in (1, 8)
        )
        export = ours[f"100000 events/take and pickle/{level}"] / 1e6
        rows.append([level.capitalize(), *(f"{time:.0f}" for time in (one, eight, export))])
        if one >= target or export >= EXPORT_TARGET:
            misses.append(f"history with {level}")
    table("Level | ns added to a call | Likewise, on 8 threads | ms to export 100,000 events", rows)


def print_hardware() -> None:
    gpu = run("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "-i", "0")
    cpu = dict(line.split(":", 1) for line in run("lscpu").splitlines() if ":" in line)
    print(f"GPU and driver: {gpu.strip()}. PyTorch {importlib.metadata.version('torch')}.")
    model, count, siblings = (
        cpu[k].strip() for k in ("Model name", "CPU(s)", "Thread(s) per core")
    )
    print(f"CPU: {model}, {count} threads, {siblings} to a core.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binaries", type=Path, help="a folder made by scripts/pack.sh")
    binaries: Path | None = parser.parse_args().binaries
    misses: list[str] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if binaries is None:
            binaries = folder / "binaries"
            run(ROOT / "scripts" / "pack.sh", binaries)
        binaries = binaries.resolve()
        print_hardware()
        # This goes first because it insists on the GPU, where the benchmarks would use the host.
        report_memory(binaries, misses)
        peers = build_peers(folder)
        ours = time_graphpool(binaries, folder / "criterion")
        torch = report_speed(peers, ours, misses)
        report_threads(ours, misses)
        report_captures(ours, torch, misses)
        report_scale(binaries, peers, misses)
        report_audit(ours, misses)
        report_checkpoints(peers, ours, misses)
        report_tree_replay(binaries, misses)
        report_plans(binaries, ours, misses)
        report_history(ours, misses)
    print("\nMissed: " + "; ".join(misses) if misses else "\nEvery target is met.")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
