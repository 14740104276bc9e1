#!/usr/bin/env python3
"""Runs PyTorch on graphpool: the adapter's tests, a captured all-reduce, a Rust host, and two models in
four ways beside the native allocator. Prints the table of docs/performance.md, and exits with 1 if a
check fails or a target is missed.

Needs a GPU with 70 GiB, PyTorch, transformers, torchvision and g++, and either cargo or --binaries.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TESTS = ROOT / "tests" / "torch"
MODELS = ["gpt2", "resnet18"]
MODES = ["eager", "graphs", "compiled-training", "compiled-inference"]
ALLOCATORS = ["graphpool", "default", "expandable"]
MIB = 1 << 20

# The most memory, as a multiple of the smaller of the native allocator's two.
MEMORY_TARGET = 1.01
# How far two step times may differ and still count as the same.
NOISE = 1.02
ROUNDS = 31


def passes(name: str, *command: str | Path) -> bool:
    done = subprocess.run(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    failure = f"FAILED\n{done.stdout}" if done.returncode else "ok"
    print(f"{name}: {failure}", flush=True)
    return done.returncode == 0


class Workload:
    """A process of tests/torch/workloads.py that has made its report. That is empty if it failed."""

    def __init__(self, allocator: str, model: str, mode: str) -> None:
        command = [sys.executable, str(TESTS / "workloads.py"), allocator, model, mode]
        with tempfile.TemporaryFile("w+") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
            assert self.process.stdin and self.process.stdout
            self.requests, self.replies = self.process.stdin, self.process.stdout
            line = next((line for line in self.replies if line.startswith("{")), "{}")
            self.report: dict[str, Any] = json.loads(line)
            if not self.report:
                log.seek(0)
                print(f"{model}, {mode}, {allocator}: FAILED\n{log.read()[-3000:]}", flush=True)
        self.times: list[float] = []

    def pin(self, cores: list[int]) -> None:
        """Eager steps wait for the host, so a process on quicker cores would win."""
        for thread in Path("/proc").glob(f"{self.process.pid}/task/*"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)

    def time_steps(self) -> None:
        print(file=self.requests, flush=True)
        self.times.append(float(self.replies.readline()))

    def end(self) -> bool:
        self.pin(sorted(os.sched_getaffinity(0)))
        self.requests.close()
        return self.process.wait() == 0


def start(model: str, mode: str) -> list[Workload]:
    if mode.startswith("compiled"):
        # This fills the compiler's caches, so that the others get the same kernels and tune none.
        Workload("default", model, mode).end()
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda allocator: Workload(allocator, model, mode), ALLOCATORS))


def compare(model: str, mode: str, runs: list[Workload]) -> list[str]:
    """Prints a row of the table, and returns what is wrong with it."""
    if not all(run.report for run in runs):
        return ["it did not finish"]
    for run in runs:
        run.pin(sorted(os.sched_getaffinity(0))[-2:])
    for number in range(ROUNDS):
        for run in runs[number % 3 :] + runs[: number % 3]:
            run.time_steps()
    ours, *natives = (run.report for run in runs)
    times = [1000 * statistics.median(run.times) for run in runs]
    sizes = [run.report["reserved"] / MIB for run in runs]
    time, size = times[0] / min(times[1:]), sizes[0] / min(sizes[1:])
    counts = [
        ours["counters"][name] for name in ["captures", "live_checks", "checkpoints", "restores"]
    ]
    cells = [f"{model}, {mode}", *(f"{ms:.2f}" for ms in times), f"{time:.3f}"]
    cells += [*(f"{mib:,.0f}" for mib in sizes), f"{size:.3f}", ", ".join(map(str, counts))]
    print(f"| {' | '.join(cells)} |", flush=True)

    needed = {"eager": 0, "graphs": 1}.get(mode, len(counts))
    checks = {
        "it did not use graphpool": ours["backend"] == "graphpool",
        "a loss is not finite": all(map(math.isfinite, ours["losses"])),
        "the losses differ": all(ours["losses"] == native["losses"] for native in natives),
        "the weights differ": all(ours["weights"] == native["weights"] for native in natives),
        "a counter is 0": all(counts[:needed]),
        "it is slower": time <= NOISE,
        "it reserves more": size <= MEMORY_TARGET,
    }
    return [problem for problem, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binaries", type=Path, help="a folder made by scripts/pack.sh")
    parser.add_argument("--modes", nargs="*", choices=MODES, default=MODES, help="all by default")
    arguments = parser.parse_args()
    python, built = sys.executable, ROOT / "target" / "torch"
    build: list[str | Path] = [python, "cuda/torch/build.py", "--output", built]
    host: list[str | Path] = [
        *["cargo", "run", "--release", "--features", "capi", "--example", "libtorch", "--"]
    ]
    if arguments.binaries:
        build += ["--core", arguments.binaries.resolve() / "libgraphpool.so"]
        host = [arguments.binaries.resolve() / "libtorch"]
    if not passes("the build", *build):
        sys.exit(1)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(built), os.environ.get("PYTHONPATH", "")])
    os.environ["PYTHONFAULTHANDLER"] = "1"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")

    torchrun = [
        python,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
    ]
    commands: dict[str, list[str | Path]] = {
        "the adapter's tests": [python, TESTS / "test_adapter.py"],
        "a captured all-reduce": [*torchrun, TESTS / "all_reduce.py"],
        "a Rust host": [*host, built / "graphpool_torch" / "libgraphpool_torch.so"],
    }
    cases = [(model, mode) for model in MODELS for mode in arguments.modes]
    # Everything starts at once. Nothing is timed until all is quiet.
    with ThreadPoolExecutor(len(commands) + len(cases)) as threads:
        checks = threads.map(lambda name: passes(name, *commands[name]), commands)
        workloads = threads.map(lambda case: start(*case), cases)
    problems = [name for name, passed in zip(commands, checks, strict=True) if not passed]

    columns = " | ".join([*ALLOCATORS, "Ratio"])
    print(f"\n| | ms: {columns} | MiB: {columns} | Captures, live checks, checkpoints, restores |")
    print("|---" + "|--:" * 9 + "|")
    started = dict(zip(cases, workloads, strict=True))
    for (model, mode), runs in started.items():
        problems += [f"{model}, {mode}: {problem}" for problem in compare(model, mode, runs)]
    with ThreadPoolExecutor() as threads:
        if not all(threads.map(Workload.end, [run for runs in started.values() for run in runs])):
            problems.append("a workload did not exit cleanly")
    for problem in problems:
        print(f"failed: {problem}")
    sys.exit(1 if problems else 0)


if __name__ == "__main__":
    main()
