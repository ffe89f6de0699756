"""Interleaved timing, and the rows that all benchmarks produce."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

OURS = "maskless"
P = 0.1
RUNS = 3
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}

Row = dict[str, Any]
Contenders = dict[str, Callable[[], Any]]


def race(
    contenders: Contenders,
    seconds: float = 2.0,
    rounds: int = 9,
    calls: int = 1,
    wait: Callable = lambda: None,
    slow: str = "",
    is_warm: bool = False,
) -> Row:
    """Median seconds per call. Contenders take turns, in an order that reverses each round, after one warm-up.

    A `slow` one takes part in every third round only.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in () if is_warm else contenders.values():
        contender()
    number, deadline = 0, time.perf_counter() + seconds
    while number < rounds or time.perf_counter() < deadline:
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            if name == slow and number % 3:
                continue
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                contenders[name]()
            wait()
            times[name].append((time.perf_counter() - start) / calls)
        number += 1
    return {name: statistics.median(found) for name, found in times.items()}


def races(contenders: Contenders, seconds: float = 0.6, rounds: int = 5, **options: Any) -> list[Row]:
    """Each of the runs that a published figure rests on. Only the first needs a warm-up."""
    return [race(contenders, seconds, rounds, is_warm=number > 0, **options) for number in range(RUNS)]


def ratios(runs: list[Row], name: str) -> list[float]:
    """Against the first contender of the same run."""
    return [run[name] / next(iter(run.values())) for run in runs]


def row(table: str, case: str, *runs: Row, unit: str = "s") -> Row:
    """The first contender of a run is its baseline."""
    found = (f"{name} {statistics.median(ratios(list(runs), name)):.2f}x" for name in list(runs[0])[1:])
    print(f"{table}: {case}: {next(iter(runs[0].values())):.3g} {unit};", *found, flush=True)
    rounded = [{name: float(f"{value:.4g}") for name, value in run.items()} for run in runs]
    return {"table": table, "case": case, "runs": rounded, "unit": unit}


def in_new_process(code: str, **environment: str) -> Any:
    """What the code prints, as JSON."""
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | environment))


def peak_bytes() -> int:
    """Of this process. `getrusage` would count the peak of the one that started it."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def leaves(dtype: torch.dtype, *shapes: Any, device: str = "cpu") -> list[torch.Tensor]:
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def both_ways(functions: dict[str, Callable], inputs: list[torch.Tensor], dy: torch.Tensor) -> Contenders:
    """Forward and backward, for the gradients of all inputs."""
    dy = dy.detach()
    return {name: lambda f=f: torch.autograd.grad(f(*inputs), inputs, dy) for name, f in functions.items()}


def saved_bytes(function: Callable[[], Any], excluding: Any = ()) -> int:
    """Run `function`, and count the memory that autograd keeps."""
    storages = {}

    def note(saved: torch.Tensor) -> torch.Tensor:
        storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        assert function().requires_grad
    known = {each.untyped_storage().data_ptr() for each in excluding}
    return sum(size for address, size in storages.items() if address not in known)
