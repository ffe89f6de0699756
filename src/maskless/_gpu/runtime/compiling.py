"""Compiles a stage. We, and not Triton's binder, say what is compiled in: the binder would specialise on lengths."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from maskless._gpu.runtime.work import Address, Constant, Eights, KeyWords, Short, Stage, Unsigned

_TYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "bool": "u1"}
_TYPES |= {f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
Path = tuple[int, ...]  # This gives an argument's place, and then a leaf's within it.
Runner = Callable[[int, list[object]], None]  # This launches so many programs with these arguments.


class Pointer(NamedTuple):
    dtype: str
    is_16_byte_aligned: bool


class KernelVariant(NamedTuple):
    """Holds all that a kernel's machine code depends on, beside the target."""

    kernel: triton.JITFunction
    types: tuple[object, ...]
    constants: tuple[tuple[Path, object], ...]
    multiples: tuple[tuple[Path, int], ...]
    warps: int
    stages: int


def arguments_of(stage: Stage) -> dict[str, object]:
    """Return all the stage's arguments, in the order in which its kernel takes them."""
    names = stage.kernel.arg_names
    if unknown := stage.arguments.keys() - set(names):
        raise TypeError(f"the kernel {stage.kernel.fn.__name__} must take every argument, lacks {unknown}")
    given = stage.arguments | {"rng": KeyWords(0, 0, Unsigned(0), Unsigned(0))}
    return {name: given.get(name) for name in names}


def map_leaves(function: Callable[[object, Path], object], tree: object, path: Path = ()) -> Any:
    if not isinstance(tree, tuple):
        return function(tree, path)
    return tuple.__new__(type(tree), [map_leaves(function, each, (*path, place)) for place, each in enumerate(tree)])


def variant_of(stage: Stage, pointers: Mapping[str, Pointer]) -> KernelVariant:
    arguments, constants, multiples = arguments_of(stage), [], []
    names = list(arguments)

    def type_of(leaf: object, path: Path) -> str:
        if leaf is None or type(leaf) is Constant or names[path[0]].isupper():
            constants.append((path, leaf.value if type(leaf) is Constant else leaf))
            return "constexpr"
        if type(leaf) is Address:
            if pointers[leaf.name].is_16_byte_aligned:
                multiples.append((path, 16))
            return f"*{_TYPES[pointers[leaf.name].dtype]}"
        if type(leaf.value if type(leaf) is Short else leaf) is Eights:
            multiples.append((path, 8))
        return {int: "i64", Eights: "i64", Short: "i32", Unsigned: "u64"}[type(leaf)]

    types = map_leaves(type_of, tuple(arguments.values()))
    return KernelVariant(stage.kernel, types, tuple(constants), tuple(multiples), stage.block.warps, stage.block.stages)


def compile_variant(variant: KernelVariant, target: GPUTarget | None = None) -> CompiledKernel:
    """The target is the current device, unless another is given."""
    signature = dict(zip(variant.kernel.arg_names, variant.types, strict=True))
    hints = {path: [["tt.divisibility", factor]] for path, factor in variant.multiples}
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": True}
    return triton.compile(ASTSource(variant.kernel, signature, dict(variant.constants), hints), target, options)


@functools.cache
def loaded(variant: KernelVariant, device: int | None) -> Runner:
    """`device` must be current, because a compiled kernel belongs to the first device that it runs on."""
    compiled, driver, hooks = compile_variant(variant), triton.runtime.driver.active, triton.knobs.runtime
    run, stream_of, index = compiled.run, driver.get_current_stream, driver.get_current_device()
    function, metadata = compiled.function, compiled.packed_metadata

    def launch(programs: int, arguments: list[object]) -> None:
        if getattr(hooks.launch_enter_hook, "calls", True) or getattr(hooks.launch_exit_hook, "calls", True):
            compiled[programs, 1, 1](*arguments)
        else:  # Preparing for hooks that nobody has set takes an eighth of a small call, so Inductor skips it too.
            run(programs, 1, 1, stream_of(index), function, metadata, None, None, None, *arguments)

    return launch
