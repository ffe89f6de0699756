"""Finds the Triton kernels that some calls need without running them, and reads their sm_90 code. No GPU is needed."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from maskless._gpu.runtime import compiling, launch
from maskless._ops import plan
from maskless.torch._runtime import dispatch

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (80, 86, 90)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


def forget_launches() -> None:
    plan._PLANS.clear()
    dispatch._ROUTES.clear()


@contextlib.contextmanager
def recorded(backend: str = "cuda") -> Iterator[list[compiling.KernelVariant]]:
    """Inside, calls compute nothing, and note the kernels that they would load. Tensors may be on the CPU."""
    variants: list[compiling.KernelVariant] = []

    def note(variant: compiling.KernelVariant, device: int | None) -> Any:
        if variant not in variants:
            variants.append(variant)
        return lambda programs, arguments: None

    forget_launches()
    with (
        mock.patch.dict(os.environ, MASKLESS_BACKEND="triton"),
        mock.patch.object(launch, "backend_for", return_value=backend),
        mock.patch.object(compiling, "loaded", note),
    ):
        try:
            yield variants
        finally:
            forget_launches()


class Code(NamedTuple):
    """Counts of instructions."""

    whole: Counter[str]
    loops: list[Counter[str]]  # the innermost ones
    registers: int
    shared_bytes: int
    elements: float  # of a block, for each thread

    @property
    def spills(self) -> bool:
        return any(name.startswith(("STL", "LDL")) for name in self.whole)

    @property
    def main_loop(self) -> Counter[str]:
        """Of the loops with matrix products, the one without bounds checks."""
        return min((each for each in self.loops if any("MMA" in name for name in each)), key=Counter.total)


def code_of(variant: compiling.KernelVariant) -> Code:
    compiled = compiling.compile_variant(variant, TARGETS["sm_90"])
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        listing = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", binary], text=True
        )
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)(.*?);", listing)
    code = [(int(at, 16), name, rest) for at, name, rest in lines if name != "NOP"]
    jumps = [(int(rest.split()[-1], 16), at) for at, name, rest in code if name.startswith("BRA")]
    loops = [(start, end) for start, end in jumps if start < end]
    innermost = [loop for loop in loops if not any(loop[0] <= start and end < loop[1] for start, end in loops)]
    form = dict(variant.constants).get((len(variant.types) - 1,))
    block = (
        form.rows * form.columns if hasattr(form, "rows") else getattr(form, "queries", 0) * getattr(form, "keys", 0)
    )
    return Code(
        whole=Counter(name for _, name, _ in code),
        loops=[Counter(name for at, name, _ in code if start <= at <= end) for start, end in innermost],
        registers=int(re.findall(r"REG:(\d+)", listing)[0]),
        shared_bytes=compiled.metadata.shared,
        elements=block / (32 * variant.warps),
    )
