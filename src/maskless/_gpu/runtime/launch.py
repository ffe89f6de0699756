"""Runs a kernel's work on torch's device and stream. What is the same in each call is worked out once."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from numpy import ndarray

from maskless._core.layout import address_of
from maskless._core.mask import Draw, host_key, is_table, signed, split_table, threshold_of
from maskless._gpu.health import KernelError
from maskless._gpu.runtime import compiling
from maskless._gpu.runtime.work import Address, Constant, KeyWords, Settings, Short, Stage, Work
from maskless._ops.problem import Binder, Launch, Problem

_INTERPRETED = triton.knobs.runtime.interpret
_MOST_PROGRAMS = 2**31 - 1
Misaligned = int | tuple[bool, ...]  # It is 0 if all addresses are aligned, and otherwise has a flag for each.


def backend_for(device: torch.device) -> str:
    if _INTERPRETED:
        return "interpreter"
    if device.type == "cpu":
        raise ValueError("MASKLESS_BACKEND=triton needs data on a GPU, or TRITON_INTERPRET=1, got device cpu")
    return "hip" if torch.version.hip else "cuda"


class _Launcher:
    """Launches one stage. Its arguments are laid out so that a call has only to put in the addresses and the key."""

    def __init__(self, stage: Stage, dtypes: dict[str, str], device: torch.device) -> None:
        if stage.programs > _MOST_PROGRAMS:
            raise ValueError(f"the input must fit in {_MOST_PROGRAMS} blocks, got {stage.programs}")
        self._stage, self._programs, self._dtypes, self._device = stage, stage.programs, dtypes, device
        self.name, arguments = stage.kernel.fn.__name__, compiling.arguments_of(stage)
        self._template = [compiling.map_leaves(_plain, each) for each in arguments.values()]
        self._key_place = list(arguments).index("rng") if "rng" in arguments else None
        self._slots = []  # Each has an argument's place, its buffer's place, and its other fields.
        self._groups = []  # Each has the place of a tuple of operands, and the last two of those for every operand.
        for place, each in enumerate(self._template):
            first, rest = (each[0], each[1:]) if isinstance(each, tuple) else (each, None)
            if type(first) is Address:
                self._slots.append((place, list(dtypes).index(first.name), rest))
            elif isinstance(first, tuple):
                self._groups.append((place, [(list(dtypes).index(part[0].name), part[1:]) for part in each]))
        self._runners: dict[Misaligned, compiling.Runner] = {}

    def run(self, arrays: Sequence[Any], addresses: list[int], key: tuple[int, ...], misaligned: Misaligned) -> None:
        arguments = self._template.copy()
        for place, source, rest in self._slots:
            arguments[place] = addresses[source] if rest is None else (addresses[source], *rest)
        for place, parts in self._groups:
            arguments[place] = tuple([(addresses[source], *rest) for source, rest in parts])
        if self._key_place is not None:
            arguments[self._key_place] = key
        self._runners[misaligned](self._programs, arguments)

    def load(self, addresses: list[int], misaligned: Misaligned) -> None:
        pairs = zip(self._dtypes.items(), addresses, strict=True)
        pointers = {name: compiling.Pointer(dtype, address % 16 == 0) for (name, dtype), address in pairs}
        self._runners[misaligned] = compiling.loaded(compiling.variant_of(self._stage, pointers), self._device.index)


class _Interpreter(_Launcher):
    def load(self, addresses: list[int], misaligned: Misaligned) -> None:
        """Nothing is compiled."""

    def run(self, arrays: Sequence[Any], addresses: list[int], key: tuple[int, ...], misaligned: Misaligned) -> None:
        tensors = dict(
            zip(map(Address, self._dtypes), map(_as_tensor, arrays, addresses, self._dtypes.values()), strict=True)
        )
        arguments = [
            compiling.map_leaves(lambda leaf, _: tensors[leaf] if type(leaf) is Address else leaf, each)
            for each in self._template
        ]
        if self._key_place is not None:
            arguments[self._key_place] = KeyWords(*map(signed, key))
        self._stage.kernel[(self._programs,)](*arguments)


def _plain(leaf: object, path: compiling.Path) -> object:
    if isinstance(leaf, Constant | Short):
        return int(leaf.value)
    return int(leaf) if isinstance(leaf, int) and type(leaf) is not bool else leaf


def _as_tensor(array: torch.Tensor | ndarray, address: int, dtype: str) -> torch.Tensor:
    """The interpreter takes a tensor's address and dtype. A NumPy array gets a stand-in with both."""
    if isinstance(array, torch.Tensor):
        return array.detach()
    return torch.frombuffer((ctypes.c_char * array.itemsize).from_address(address), dtype=getattr(torch, dtype))


def _key_words(key: Any, device: torch.device) -> tuple[Any, tuple[int, ...]]:
    """Give the tensor to keep alive, and the `KeyWords`. The host never waits for a key that is on the device."""
    if is_table(key):
        table, stream = split_table(key)
        return table, (address_of(table), 0, 0, stream)
    if key is None or key.device != device or (_INTERPRETED and not key.is_cpu):
        if key is not None and key.device != device and not key.is_cpu:
            raise ValueError(f"rng must be on the CPU or on {device} like the input, got {key.device}")
        return None, (0, 0, *host_key(key))
    key = key.contiguous()
    return key, (key.data_ptr(), key.numel(), 0, 0)


def _launch_of(work: Work, problem: Problem, device: torch.device) -> Launch:
    dtypes = {name: layout.dtype for name, layout in problem.layouts.items()}
    dtypes |= {name: dtype for name, (_, dtype) in work.scratch.items()}
    kind = _Interpreter if _INTERPRETED else _Launcher
    stages = [kind(stage, dtypes, device) for stage in work.stages if stage.programs]
    scratch = [(max(1, length), getattr(torch, dtype)) for length, dtype in work.scratch.values()]
    index, loaded = device.index, set()

    def launch(arrays: Sequence[Any], addresses: list[int], key: Any) -> None:
        if index is not None and index != torch.cuda.current_device():  # Triton launches on the current device.
            with torch.cuda.device(index):
                return launch(arrays, addresses, key)
        key, words = (None, (0, 0, *key)) if type(key) is tuple else _key_words(key, device)
        if scratch:
            buffers = [torch.empty(length, dtype=dtype, device=device) for length, dtype in scratch]
            arrays, addresses = [*arrays, *buffers], addresses + [each.data_ptr() for each in buffers]
        misaligned = math.gcd(*addresses) % 16 and tuple(each % 16 > 0 for each in addresses)
        has_written = False
        try:
            if misaligned not in loaded:  # All are compiled before any runs, so that a failure leaves the inputs whole.
                for stage in stages:
                    stage.load(addresses, misaligned)
                loaded.add(misaligned)
            for stage in stages:
                stage.run(arrays, addresses, words, misaligned)
                has_written = True
        except Exception as error:  # Triton's parser, its passes, ptxas and the driver each raise something else.
            if has_written and len(set(addresses)) < len(addresses):
                raise
            raise KernelError(f"{stage.name} could not be compiled or launched ({error!r:.300})") from error

    return launch


def make_binder(problem: Problem, lay_out: Callable[[Problem, Settings], Work]) -> Binder:
    device = torch.device(problem.layouts[problem.leader].device)
    backend, names = backend_for(device), problem.form.signature.NUMBERS
    for name, layout in problem.layouts.items():
        if any(stride % layout.itemsize for stride in layout.strides):
            raise ValueError(f"{name} must have strides of whole elements for Triton, got {layout.strides} bytes")

    @functools.lru_cache(maxsize=16)
    def bound(threshold: int, index: int, scale: float, *numbers: float) -> Launch:
        settings = Settings(threshold, index, scale, dict(zip(names, numbers, strict=True)), backend)
        return _launch_of(lay_out(problem, settings), problem, device)

    def bind(draw: Draw, index: int, numbers: Sequence[float]) -> Launch:
        return bound(threshold_of(draw.p) if problem.drawn else 0, index, draw.scale, *numbers)

    return bind
