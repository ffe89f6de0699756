"""Sees to it that nothing but the key decides a keyed model's result, or else says so.

A watched block runs under a dispatch mode, which sees each draw. That is too slow for every step. So once a model has
drawn nothing in a watched block, and its code shows no way to draw, later blocks only compare the generators' states.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from types import FrameType

import torch
from torch import Tensor, nn

from maskless.torch._internals import (
    enters_compiled_code,
    has_dropout_argument,
    is_inductors_mask_kernel,
    is_inductors_seed,
    words_between,
)
from maskless.torch._keyed import passes
from maskless.torch._keyed.records import KeyedBlock
from maskless.torch._keyed.survey import Survey, refusal_of_mask
from maskless.torch._probe import generators
from maskless.torch._probe.generators import CPU
from maskless.torch._probe.watching import FRESH_KEY, Call, Drawn, Marks, Watcher
from maskless.torch._runtime.keys import in_backward
from maskless.torch._sites.masking import Random, follow_random
from maskless.torch._sites.naming import Modules
from maskless.torch._tracing import is_plain_fake
from maskless.torch._warnings import label, warn_once

_SITE_KEY = torch.ops.maskless.site_key.default
_WORDS_OF_A_FLOAT = 2
_NOT_KEYED = "keyed does not choose those, so the same key can give another result"


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def _is_in_compiled_code() -> bool:
    return any(map(enters_compiled_code, _frames()))


class _KeyedWatcher(Watcher):
    def __init__(self, modules: Modules, survey: Survey, block: KeyedBlock) -> None:
        super().__init__()
        self.modules, self.survey, self.block = modules, survey, block
        self.trail, self.has_run = Marks[Random](), False
        self.positions = generators.python_positions()
        self.outer_frames = set(_frames())
        self.seen = set(block.states.values())
        self.is_harmless = True  # This stays true while nothing has drawn but single numbers in the model.
        self.doubts: dict[str, str] = {}  # These warnings, by topic, wait since a draw may yet turn out to be a mask.

    def _module_of(self, frames: Iterable[FrameType]) -> int | None:
        """Returns the id of the first of the model's modules that has a method among these frames."""
        for frame in frames:
            code = frame.f_code
            is_in_class = "." in code.co_qualname.rpartition("<locals>.")[2]
            is_method = code.co_argcount and (code.co_varnames[0] == "self" or is_in_class)
            if is_method and (number := id(frame.f_locals.get(code.co_varnames[0]))) in self.modules:
                return number
        return None

    def _running_module(self) -> int | None:
        """Returns the id of the innermost module that was called inside the block."""
        return self._module_of(frame for frame in _frames() if frame not in self.outer_frames)

    def _refusal(self, module: int) -> RuntimeError:
        """Returns the error for this module. Compiled code leaves no inner frames, so there reading names one."""
        left, inner = self.survey.left, set(map(id, self.modules[module][1].modules()))
        if module not in left and _is_in_compiled_code():
            module = next((each for each in left if each in inner), module)
        return refusal_of_mask(*self.modules[module], left.get(module, ""))

    def _doubt(self, topic: str, message: str) -> None:
        self.is_harmless = False
        self.doubts.setdefault(topic, f"{message}. {_NOT_KEYED}")

    def look_for_unseen_draws(self) -> None:
        """An extension or another thread can use a generator without passing through this mode."""
        states = generators.states()
        self.seen.update(self.block.states.values())
        for device in generators.moved(self.block.states, states):
            self.is_harmless = False
            if states[device] not in self.seen and passes.is_undisturbed():
                self._doubt("unseen", f"an extension or another thread drew random numbers on {device} inside keyed")
        self.block.states.update(states)

    def run(self, call: Call) -> object:
        self.has_run, func, drawn = True, call.func, call.drawn()
        self._look_for_pythons_draws()
        if drawn is None or drawn.is_ours or in_backward():
            is_opaque = func.namespace not in ("aten", "prim", "maskless") or func is _SITE_KEY
            out = self._run_opaque(call) if is_opaque and not in_backward() else call.run()
            if (module := follow_random(self.trail, call, out)) is not None:
                raise self._refusal(module)
            return out
        self.look_for_unseen_draws()
        out = call.run()
        self._note_states()
        self._judge(call, drawn, out)
        return out

    def _look_for_pythons_draws(self) -> None:
        """A module that draws with NumPy or `random` is still running at the next operator, which uses the numbers."""
        before, self.positions = self.positions, generators.python_positions()
        words = max((after - start) % 624 for start, after in zip(before, self.positions, strict=True))
        if words <= _WORDS_OF_A_FLOAT or self.block.seeds_python or in_backward():
            return
        # The operator may be that of a layer which was called after the draw.
        drawing = (frame for frame in _frames() if frame not in self.outer_frames and "random" in frame.f_code.co_names)
        if (module := self._module_of(drawing) or self._running_module()) is not None and not _is_in_compiled_code():
            self._doubt("noise", f"{label(*self.modules[module])} draws random numbers with NumPy or `random`")

    def _note_states(self) -> bool:
        """Records the generators' states, and tells whether any has changed."""
        states = generators.states()
        has_moved = bool(generators.moved(self.block.states, states))
        self.block.states.update(states)
        self.seen.update(states.values())
        return has_moved

    def _run_opaque(self, call: Call) -> object:
        """Other libraries' operators, such as flash-attention's, do not say when they draw. Nor does `site_key`."""
        self.look_for_unseen_draws()
        out = call.run()
        if self._note_states():
            self.is_harmless = False
            if (module := self._running_module()) is not None:
                if call.func is _SITE_KEY or has_dropout_argument(call.func):
                    raise self._refusal(module)
                self._doubt("noise", f"{label(*self.modules[module])} draws random numbers in {call.func}")
        return out

    def _judge(self, call: Call, drawn: Drawn, out: object) -> None:
        if isinstance(out, Tensor) and is_plain_fake(out):  # A compiler is tracing, and nothing has been drawn.
            return
        module = self._running_module()
        if is_inductors_seed(call.name, call.arguments) or (module is None and _is_in_compiled_code()):
            self._judge_compiled(module)
            return
        has_own_generator = call.arguments.get("generator") not in (None, torch.default_generator)
        is_single = isinstance(out, Tensor) and out.numel() <= 1
        if module is None:
            self.is_harmless &= has_own_generator
            # A method that opens the block itself, such as `training_step`, may only be preparing the model's input.
            opener = None if has_own_generator or is_single or drawn.kind == FRESH_KEY else self._module_of(_frames())
            if opener is not None:
                self._doubt("noise", f"{label(*self.modules[opener])} draws random numbers with {drawn.kind}")
            return
        is_decision = drawn.rate is not None or drawn.kind in ("bernoulli", FRESH_KEY)
        if has_own_generator:  # Whoever seeds it may well get the same result each time.
            self._doubt("noise", f"{label(*self.modules[module])} draws from a generator of its own")
            return
        if is_decision and not (is_single and drawn.kind == "bernoulli"):
            raise self._refusal(module)
        self.is_harmless &= not isinstance(out, Tensor) or out.is_cpu  # Only the CPU's moves can be counted.
        if is_decision or passes.is_undisturbed():  # After seeding, a pattern may well be the same each time.
            is_decision |= call.arguments.get("high") == 2
            self.trail.put(out, Random(module, is_decision, is_decision))
        if not is_single:
            self.block.has_cpu_noise |= isinstance(out, Tensor) and out.is_cpu
            self._doubt("noise", f"{label(*self.modules[module])} draws random numbers with {drawn.kind}")

    def _judge_compiled(self, module: int | None) -> None:
        """Inductor's kernels hide what becomes of a draw, and a compiled function hides whose it is."""
        left = self.survey.left
        if module is None and not self.block.has_compiled_sites and not left:
            self.is_harmless = False
            return
        suspect = next(iter(left), module or next(iter(self.modules)))
        kernels = [name for frame in _frames() if frame.f_code.co_name == "call" for name in frame.f_code.co_names]
        if any(map(is_inductors_mask_kernel, kernels)) and (module is not None or left):
            raise self._refusal(suspect)
        if left or not self.survey.draws_single_numbers:
            where = label(*self.modules[suspect])
            self._doubt("noise", f"compiled code draws random numbers, perhaps in {where}; `audit` shows which")


def _move_since(before: generators.States) -> int | None:
    """Counts the words that the CPU's generator gave. Returns None if no generator moved, and -1 if a device's did."""
    after = generators.states()
    devices = generators.moved(before, after)
    return None if not devices else words_between(before[CPU], after[CPU]) if devices == [CPU] else -1


@contextlib.contextmanager
def _watched(model: nn.Module, modules: Modules, survey: Survey, block: KeyedBlock) -> Iterator[None]:
    before = block.states[CPU]
    watcher = _KeyedWatcher(modules, survey, block)
    try:
        with watcher:
            yield
        watcher.look_for_unseen_draws()
    finally:
        watcher.outer_frames.clear()  # They include this one, so the callers' tensors would wait for the collector.
    for topic, message in watcher.doubts.items():
        warn_once(model, topic, message)
    if watcher.is_harmless and watcher.has_run and not survey.left:
        survey.harmless_moves.add(_move_since(block.states | {CPU: before}))
        survey.is_trusted = True


@contextlib.contextmanager
def _compared(model: nn.Module, survey: Survey, block: KeyedBlock) -> Iterator[None]:
    yield
    move = _move_since(block.states)
    if move is not None and move not in survey.harmless_moves:
        survey.is_trusted = False
        # Layer drop draws once for each layer that runs, so in such a model a new count is no news.
        is_explained = survey.harmless_moves != {None} or survey.draws_single_numbers or block.has_unkeyed_sites
        if not is_explained and passes.is_undisturbed():
            message = (
                "random numbers were drawn inside keyed, where none were before. If the model drew them, "
                f"{_NOT_KEYED}. The next block is watched, and will name the module"
            )
            warn_once(model, "late", message)


def watch(model: nn.Module, modules: Modules, survey: Survey, block: KeyedBlock) -> AbstractContextManager[None]:
    if in_backward():  # A checkpoint repeats the block, whose first run was watched.
        return contextlib.nullcontext()
    block.states.update(generators.states())
    return _compared(model, survey, block) if survey.is_trusted else _watched(model, modules, survey, block)
