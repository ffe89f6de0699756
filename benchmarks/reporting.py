"""Stores results, and writes them into the docs as tables."""

import json
import platform
import re
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch
from tabulate import tabulate

from measuring import Row, ratios

ROOT = Path(__file__).parent.parent
_SCALES = {"B": [(1e6, "MB")], "FLOP": [(1e9, "GFLOP")], "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs")]}


def machine() -> str:
    from maskless._cpu.codegen import target  # a GPU's benchmark needs no Numba

    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    versions = f"torch {torch.__version__}, Numba {metadata.version('numba')}, Python {platform.python_version()}"
    threads = torch.get_num_threads()
    processor = f"{next(iter(names), platform.machine())} ({target.CPU_NAME}, {target.VECTOR_NAME})"
    return f"{processor}, {threads} thread{'s' * (threads > 1)}; {versions}"


def _amount(value: float, unit: str) -> str:
    scales = _SCALES[unit]
    scale, name = next((pair for pair in scales if value >= pair[0]), scales[-1])
    return f"{float(f'{value / scale:.3g}'):g} {name}"


def _ratio(value: float) -> str:
    return f"{value:.{3 if value < 0.2 else 2 if value < 10 else 0}f}"


def _cells(row: Row) -> dict[str, str]:
    runs = row["runs"]
    baseline, *others = runs[0]
    cells = {"case": row["case"], baseline: _amount(statistics.median(run[baseline] for run in runs), row["unit"])}
    for name in others:
        found = ratios(runs, name)
        spread = f" ({_ratio(min(found))} to {_ratio(max(found))})" if len(runs) > 1 else ""
        cells[name] = f"{_ratio(statistics.median(found))}x{spread}"
    return cells


def write_section(root: Path, name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->`, on whichever page has it."""
    pattern = re.compile(rf"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    (page,) = [page for page in (root / "docs").glob("*.md") if pattern.search(page.read_text("utf-8"))]
    page.write_text(pattern.sub(lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text("utf-8")), "utf-8")


def table_of(rows: list[Row]) -> str:
    cells = [_cells(row) for row in rows]
    columns = list(dict.fromkeys(name for row in sorted(cells, key=len, reverse=True) for name in row))
    return tabulate([[row.get(name, "") for name in columns] for row in cells], columns, "github")


def write_tables(root: Path, suites: Sequence[str]) -> list[Row]:
    results = {suite: json.loads((root / "benchmarks" / "results" / f"{suite}.json").read_text()) for suite in suites}
    machines = dict.fromkeys(each["machine"] for each in results.values())
    lines = []
    for hardware in machines:
        own = [f"`{suite}`" for suite, each in results.items() if each["machine"] == hardware]
        lines.append(f"Measured on: {hardware}" + (f": {', '.join(own)}." if len(machines) > 1 else "."))
    write_section(root, "machine", "\n\n".join(lines))
    rows = [row for each in results.values() for row in each["rows"]]
    for table in dict.fromkeys(row["table"] for row in rows):
        write_section(root, table, table_of([row for row in rows if row["table"] == table]))
    return rows


def store(root: Path, suite: str, hardware: str, rows: list[Row]) -> None:
    folder = root / "benchmarks" / "results"
    folder.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(map(json.dumps, rows))
    (folder / f"{suite}.json").write_text(f'{{"machine": {json.dumps(hardware)}, "rows": [\n{lines}\n]}}\n')
