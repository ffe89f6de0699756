"""Run the CPU benchmarks, then write the docs' tables and plot from the stored results."""

import argparse
import importlib
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from matplotlib.figure import Figure

import reporting
from measuring import OURS, Row, ratios

SUITES = (
    "elementwise",
    "host",
    "interfaces",
    "transformer",
    "samples",
    "trainer",
    "models",
    "skipping",
    "small_skipping",
    "compiled_skipping",
    "uncertainty",
    "pool",
)
COLOURS = {OURS: "#0072b2", "stock": "#d55e00"}
# Torch reads these once, so each suite gets a new process. We ask for huge pages, so torch must have them too.
SETTINGS = {"OMP_NUM_THREADS": "2", "THP_MEM_ALLOC_ENABLE": "1"}


def plot_models(rows: list[Row]) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    for axes, table in zip(figure.subplots(1, 2, sharey=True), ("step time", "saved bytes"), strict=True):
        chosen = [row for row in rows if row["table"] == table and row["case"].endswith("512 tokens, float32")][::-1]
        for shift, name, label in [(0.2, "stock", "stock PyTorch"), (-0.2, OURS, "after patch(model)")]:
            found = [statistics.median(ratios(row["runs"], name)) for row in chosen]
            bars = axes.barh(np.arange(len(chosen)) + shift, found, 0.4, label=label, color=COLOURS[name])
            axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=2)
        axes.axvline(1, color="black", linestyle="dashed", linewidth=0.8)
        axes.set_yticks(range(len(chosen)), [row["case"].split(",")[0] for row in chosen])
        axes.set(xlabel=f"{table}, against no dropout at all")
        axes.margins(x=0.12)
    figure.suptitle("A training step at 512 tokens in float32, on 2 CPU threads")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def measure(suite: str) -> None:
    reporting.store(reporting.ROOT, suite, reporting.machine(), list(importlib.import_module(suite).rows()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {SUITES} (default: all), or 'none' to only write the docs")
    chosen = parser.parse_args().suites or SUITES
    if not set(chosen) <= {*SUITES, "none"}:
        parser.error(f"unknown suite in {chosen}")
    if hasattr(os, "sched_setaffinity"):  # JAX has no thread count to set
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ.update(SETTINGS)
    for suite in chosen:
        if suite in SUITES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(measure, suite).result()
    rows = reporting.write_tables(reporting.ROOT, SUITES)
    plot_models(rows).savefig(reporting.ROOT / "docs" / "models.png", dpi=100)


if __name__ == "__main__":
    main()
