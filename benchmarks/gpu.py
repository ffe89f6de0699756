"""The GPU benchmark. Groups of cases compile side by side, and are then timed one at a time. A failure stops no other.

On the device "cpu" it only rehearses, under Triton's interpreter.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import triton
from torch.profiler import ProfilerActivity, profile

import gpu_cases
import reporting
import variants
from gpu_cases import Case
from maskless._gpu import blocks, guard
from maskless.torch import MasklessWarning
from measuring import OURS, Row, race, row

_COMPILING_SECONDS = 300  # After this, timing starts even if a group is still compiling, and its rows say so.
_CACHE_BYTES = 256 << 20  # This is several times the L2 cache of any GPU.


def device_time(call: Callable[[], Any], device: str) -> float:
    """The time in kernels alone, without the gaps between them. Reading other data first empties the L2 cache."""
    if device != "cpu":
        torch.empty(_CACHE_BYTES // 4, device=device).sum().item()
    with profile(activities=[ProfilerActivity.CPU if device == "cpu" else ProfilerActivity.CUDA]) as profiled:
        call()
        torch.get_device_module(device).synchronize()
    field = "self_cpu_time_total" if device == "cpu" else "self_device_time_total"
    return sum(getattr(event, field) for event in profiled.key_averages()) * 1e-6


def host_time(call: Callable[[], Any], device: str) -> float:
    """The time to queue the work."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def peak_memory(call: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def measure(case: Case, device: str) -> Iterator[Row]:
    def medians(timer: Callable[..., float], rounds: int) -> Row:
        turns = [
            [timer(call, device) for call in case.contenders.values()] for _ in range(1 if device == "cpu" else rounds)
        ]
        return dict(zip(case.contenders, map(statistics.median, zip(*turns, strict=True)), strict=True))

    if case.is_model:
        wait = torch.get_device_module(device).synchronize
        yield row("Step time", case.name, race(case.contenders, 0, 1 if device == "cpu" else 7, wait=wait))
        if device != "cpu":
            yield row(
                "Peak memory of a step",
                case.name,
                {who: peak_memory(call) for who, call in case.contenders.items()},
                unit="B",
            )
    else:
        yield row("Device time", case.name, medians(device_time, 9))
        yield row("Host time", case.name, medians(host_time, 31))


def alternatives(case: Case, device: str) -> Iterator[tuple[str, blocks.Block]]:
    """Put each neighbour of a table's entry in its place in turn. Kernels that hold a row keep their width."""
    for table, size in case.tables.items():
        entries, own = blocks.TABLES[table], blocks.block_for(table, size)
        limit, has_loop = (
            next(limit for limit, block in entries.items() if block is own),
            table.startswith(("attention", "linear")),
        )
        changes = {
            "rows": [own.rows] if table == "flat" else [own.rows // 2, own.rows * 2],
            "columns": [] if table.startswith(("norm", "softmax")) else [own.columns // 2, own.columns * 2],
            "warps": [own.warps // 2, own.warps * 2],
            "stages": [own.stages - 1, own.stages + 1] if has_loop else [],
        }
        others = [own._replace(**{field: value}) for field, values in changes.items() for value in values if value]
        for block in itertools.islice(dict.fromkeys([own, *others]), 2 if device == "cpu" else None):
            entries[limit] = block
            variants.forget_launches()
            yield table, block
        entries[limit] = own


def sweep(case: Case, device: str, timer: Callable[..., float] = device_time) -> Iterator[Row]:
    times: dict[str, Row] = {table: {} for table in case.tables}
    for table, block in alternatives(case, device):
        with suppress(MasklessWarning):
            guard._has_warned = False  # A block that does not fit must fail each time, and not be timed as portable.
            case.contenders[OURS]()
            times[table][str(tuple(block))] = timer(case.contenders[OURS], device)
    return (row(f"{table}: {case.name}", "device time", found) for table, found in times.items())


@contextmanager
def noted(failures: list[str], name: Any) -> Iterator[None]:
    try:
        yield
    except Exception:
        failures.append(f"{name}\n{traceback.format_exc()}")


def run_group(
    group: Any, own: Any, device: str, sweeps: bool, compiled: list[Any], timing: Any
) -> tuple[list[Row], list[str]]:
    """`compiled` has an event for each group, and `own` is this one's."""
    cases, rows, failures = [], [], []
    warnings.simplefilter("error", MasklessWarning)
    with noted(failures, group):
        for case in group(device):
            with noted(failures, case.name):
                guard._has_warned = False
                case.check()
                if sweeps:
                    sweep(case, device, host_time)
                else:
                    for call in [*case.contenders.values()] * (1 if device == "cpu" else 3):  # CUDA graphs take three.
                        call()
                cases.append(case)
    torch.cuda.empty_cache()
    own.set()
    deadline = time.monotonic() + _COMPILING_SECONDS
    for event in compiled:
        event.wait(max(0, deadline - time.monotonic()))
    with timing:
        for case in cases:
            if not all(event.is_set() for event in compiled):
                case = case._replace(name=f"{case.name} (timed while another group compiled)")
            with noted(failures, case.name):
                rows += (sweep if sweeps else measure)(case, device)
        torch.cuda.empty_cache()
    return rows, failures


def run_groups(groups: list[Any], device: str, sweeps: bool) -> tuple[list[Row], list[str]]:
    context, rows, failures = multiprocessing.get_context("spawn"), [], []
    with context.Manager() as manager, ExitStack() as pools:
        compiled, timing, futures = [manager.Event() for _ in groups], manager.Lock(), []
        for group, own in zip(groups, compiled, strict=True):
            pool = pools.enter_context(ProcessPoolExecutor(1, context))  # A crash breaks a whole pool.
            futures.append(pool.submit(run_group, group, own, device, sweeps, compiled, timing))
            futures[-1].add_done_callback(lambda _, own=own: own.set())  # Nobody waits for a group that has crashed.
        for group, future in zip(groups, futures, strict=True):
            with noted(failures, group):
                found, failed = future.result()
                rows += found
                failures += failed
    return rows, failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    parser.add_argument("--sweep", action="store_true", help="time the neighbours of each entry of the block tables")
    options = parser.parse_args()
    groups = gpu_cases.groups(options.device)
    if options.sweep:
        groups = [group for group in groups if getattr(group, "func", None) not in (gpu_cases.model, gpu_cases.skipped)]
        groups = groups[:1] if options.device == "cpu" else groups
    rows, failures = run_groups(groups, options.device, options.sweep)

    name = "Triton's interpreter" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    parts = [f"# {name}\n\ntorch {torch.__version__}, Triton {triton.__version__}; bfloat16, p = 0.1."]
    for title in dict.fromkeys(each["table"] for each in rows):
        parts.append(f"## {title}\n\n{reporting.table_of([each for each in rows if each['table'] == title])}")
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text("\n\n".join(parts) + "\n", "utf-8")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
