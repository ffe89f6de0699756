"""Compiles kernels for Arm on any machine, and has llvm-mca model their inner loops. Nothing is run or timed."""

import argparse
import os
import re
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
from llvmlite import binding
from tabulate import tabulate

TRIPLE, PROCESSORS, ROUNDS = "aarch64-unknown-linux-gnu", ("apple-m1", "neoverse-n1", "neoverse-v2"), 200
Block = list[str]


def assembly_of(call: Callable[[], object], processor: str) -> str:
    """Takes the call's one kernel through Numba's own passes, as far as the assembly."""
    from numba.core.codegen import JITCPUCodegen
    from numba.core.compiler_lock import global_compiler_lock

    from maskless._cpu.codegen import compile
    from maskless._cpu.runtime import launch
    from maskless._ops import plan

    class ForArm(JITCPUCodegen):
        def _customize_tm_options(self, options: dict[str, object]) -> None:
            super()._customize_tm_options(options)
            options.update(cpu=processor, features="", reloc="default")

    library = ForArm("arm").create_library("arm")

    def add_kernel(program: compile.Program, options: object) -> compile.Kernel:
        module = library.create_ir_module("arm")
        compile.emit(module, "kernel", program, options)
        library.add_ir_module(module)
        return compile.Kernel(0, lambda arguments: None, library)

    with global_compiler_lock, mock.patch.object(launch, "kernel", add_kernel), mock.patch.dict(plan._PLANS):
        call()
        library._optimize_final_module()
        return library.get_asm_str()


def blocks_of(assembly: str) -> list[Block]:
    """Cuts the assembly at its labels, and after each branch."""
    parts = re.split(r"^\S+:.*$", re.sub(r"(\tb\.?\w*\t\.L\w+)", r"\1\ncut:", assembly), flags=re.M)
    return [re.findall(r"^\t([a-z].*)", part, re.M) for part in parts]


def count(pattern: str, block: Block) -> int:
    return sum(bool(re.search(pattern, line)) for line in block)


def cycles_of(block: Block, processor: str, mca: str) -> float:
    command = [mca, f"-mtriple={TRIPLE}", f"-mcpu={processor}", f"-iterations={ROUNDS}"]
    report = subprocess.run(command, input="\n".join(block), capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ROUNDS


def rows(processor: str, mca: str) -> list[list[object]]:
    import maskless.numpy as mn
    from maskless._core.mask import Draw
    from maskless._ops import attention, plan, problem

    def row(title: str, assembly: str, marker: str, per: Callable[[Block], float] = lambda block: 1) -> list[object]:
        block = max(blocks_of(assembly), key=lambda block: (count(marker, block), -len(block)))
        spills, cycles = count(r"^(ld|st)\w+\t[qds]\d+.*\[(sp|x29)", block), cycles_of(block, processor, mca)
        return [title, processor, round(len(block) / per(block)), spills, round(cycles / per(block), 1)]

    x = np.ones((64, 64), np.float32)
    call = attention.AttentionForward(query=x, key=x, value=x, out=x.copy(), scale=1.0, diagonal=0, causal=False)
    products = assembly_of(lambda: plan.run(call, Draw((0, 0), 0.1, 1.0), problem.Host()), processor)
    found = [
        row("Philox and decisions, 64 elements", assembly_of(lambda: mn.dropout(x, 0.1), processor), "^umull"),
        row(
            "attention's product, 64 vector multiply-adds",
            products,
            r"^fmla.*\[\d\]",
            lambda block: count("^fmla", block) / 64,
        ),
    ]
    for y in (x.astype(np.float16), x.astype(ml_dtypes.bfloat16)):
        found.append(row(f"scaling 8 of {y.dtype}", assembly_of(partial(mn.dropout, y, 0.1), processor), "^prfm"))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mca", help="the path of llvm-mca")
    parser.add_argument("--write", action="store_true", help="rewrite the table in the docs")
    options = parser.parse_args()
    os.environ["NUMBA_CPU_NAME"] = "generic"
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    with mock.patch.object(binding, "get_process_triple", return_value=TRIPLE):
        found = sorted(row for processor in PROCESSORS for row in rows(processor, options.mca))
    table = tabulate(found, ["loop", "processor", "instructions", "stack accesses", "modelled cycles"], "github")
    print(table)
    if options.write:
        import reporting

        reporting.write_section(Path(__file__).parents[1], "neon", table)


if __name__ == "__main__":
    main()
