"""Skips a branch in code that Dynamo traces. Each call of the graph asks the branch's history whether it may.

The graph gets its form from a trial on made-up inputs, since Dynamo has no real ones. Real ones are tried as it runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskless.torch._code.source import enclosing
from maskless.torch._compiled_subsets import LEAST_RUN, Permit, TracedSubset, enlisted, obstacle_to_tracing
from maskless.torch._internals import is_exporting, with_side_effects
from maskless.torch._probe.rows import Cut, cut_down, guessed_cuts
from maskless.torch._probe.trees import leaves_of, tensors_of, with_leaves
from maskless.torch._runtime.keys import in_backward
from maskless.torch._skipping import history, trial
from maskless.torch._skipping.trial import BranchCall, Ruling
from maskless.torch._subsets import NOT_PLAIN, TOO_SMALL, is_too_small, unit_factors
from maskless.torch._tracing import attempted, example_length, is_changed_in_trace, peeking

_OWNER = object()  # This takes the module's place in a closure, so that a graph keeps no module alive.
_FEW = 5  # A trial compares a batch with its last four samples.
_SET_IN_GRAPH = "compiled code sets an attribute or a global before it, which no trial would see"
_CHANGED = "it is no longer as it was compiled"


class _Slot:
    """Takes the place of a tensor, or with a name that of a module beneath the branch's own."""

    def __init__(self, requires_grad: bool = False, name: str | None = None) -> None:
        self.requires_grad, self.name = requires_grad, name


def _is_number(leaf: object) -> bool:
    return isinstance(leaf, (int, torch.SymInt)) and not isinstance(leaf, bool)


def _call_of(*parts: Any) -> BranchCall:
    first = trial.first_with_axes(parts[-1])
    assert first is not None
    return BranchCall._make((*parts, first, trial.autocasts_on(first.device)))


class _TracedCall:
    """Holds a call without its modules and tensors, so that it can be made again for any layer that runs the graph."""

    def __init__(self, site: str, call: BranchCall, ruling: Ruling) -> None:
        names = {id(module): name for name, module in call.owner.named_modules()}

        def slot_for(leaf: object) -> object:
            if isinstance(leaf, nn.Module):
                return _Slot(name=names[id(leaf)])
            return _Slot(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf

        self._site, self._ruling, self._autocasts = site, ruling, call.autocasts
        self._parts = with_leaves((call.gate, call.inputs), slot_for)
        self._functions = [enclosing(each, call.owner, _OWNER) for each in (call.drop, call.compute)]

    def _call_for(self, owner: nn.Module, tensors: list[Tensor], numbers: list[int]) -> BranchCall:
        next_tensor, next_number = iter(tensors).__next__, iter(numbers).__next__

        def filled(leaf: object) -> object:
            if not isinstance(leaf, _Slot):
                return next_number() if _is_number(leaf) else leaf
            if leaf.name is not None:
                return owner.get_submodule(leaf.name)
            return next_tensor().detach().requires_grad_(leaf.requires_grad)

        drop, compute = (enclosing(each, _OWNER, owner) for each in self._functions)
        gate, inputs = with_leaves(self._parts, filled)
        return _call_of(owner, gate, drop, compute, inputs)._replace(autocasts=self._autocasts)

    def __call__(self, tensors: list[Tensor], numbers: list[int], refusal: str) -> Permit:
        place = (number := int(tensors[0])), self._site
        histories = history.BY_NUMBER.get(number)
        if histories is None or (owner := histories.owner()) is None:  # A backward pass may outlive its model.
            return Permit(place, False, None)
        known, call = history.history_of(owner, self._site), self._call_for(owner, tensors[1:], numbers)
        if in_backward():
            return Permit(place, not (refusal or known.refusal), call.drop)
        if not refusal:
            ruling = known.ruling_on(call)
            refusal = ruling.refusal or ("" if ruling == self._ruling else _CHANGED)
        history.note(owner, self._site, refusal)
        return Permit(place, not refusal, call.drop)


def _made_up(leaf: object) -> object:
    """Returns a real value like a traced one. Its floats differ, its flags are set, and its indices are 0."""
    if not isinstance(leaf, Tensor):
        return example_length(leaf)
    shape, strides = (list(map(example_length, each)) for each in (leaf.shape, leaf.stride()))
    size = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    values = torch.arange(max(size, 0), device=leaf.device)
    values = values * 7919 % 1009 / 1009 + 0.01 if leaf.is_floating_point() else values * 0 + (leaf.dtype is torch.bool)
    return values.to(leaf.dtype).as_strided(shape, strides).requires_grad_(leaf.requires_grad)


def _rate(site: str, owner: nn.Module, *parts: Any) -> float:
    return history.history_of(owner, site).rate_of(_call_of(owner, *parts))


def _ruling_on_few(call: BranchCall) -> Ruling | None:
    """A part of the batch will do, unless there is doubt about which inputs hold it."""
    cut, *others = guessed_cuts(call.inputs, call.batch)
    if others or call.batch <= _FEW:
        return trial.ruling_on(call, None)
    inputs = cut_down(call.inputs, cut, _FEW, lambda x, _: x[:_FEW])
    return trial.ruling_on(call._replace(inputs=inputs, first=call.first[:_FEW]), cut)


def _form(site: str, owner: nn.Module, *parts: Any) -> tuple[str, int, torch.dtype, Cut, int]:
    """Returns the fields of the ruling that the graph is to follow, and the index of its judge."""
    call = _call_of(owner, *parts[:-1], with_leaves(parts[-1], _made_up))
    if is_changed_in_trace([part for each in call.modules() for part in (each, *vars(each).values())]):
        return *Ruling(_SET_IN_GRAPH), -1
    known, key = history.history_of(owner, site).traced, history.situation_of(call)
    if key not in known and not history.has_global_hooks():
        known[key] = _ruling_on_few(call) or history.NOT_NOW
    ruling = known.get(key, history.NOT_NOW)
    if ruling.refusal in trial.SHOWING_NOTHING:  # Real inputs, or the weights of a later step, may show more.
        ruling = ruling._replace(refusal="")
    return *ruling, -1 if ruling.refusal else enlisted(_TracedCall(site, call, ruling))


def _skipped(
    owner: nn.Module, site: str, gate: nn.Module, drop: Callable[..., Any], compute: Callable[..., Any], inputs: Any
) -> Tensor | str:
    """Returns the drop path's result, or why the branch must run whole."""
    leaves, tensors, first = leaves_of(inputs), tensors_of(inputs), trial.first_with_axes(inputs)
    if first is None:
        return NOT_PLAIN
    if refusal := obstacle_to_tracing(tensors):
        return refusal
    batch, parts = first.shape[0], (site, owner, gate, drop, compute, inputs)
    if is_too_small(first.numel(), batch, peeking(_rate, *parts), first.device, LEAST_RUN):
        return TOO_SMALL
    refusal, rank, dtype, cut, judge = peeking(_form, *parts)
    if refusal:
        return refusal
    for leaf, axis in zip(leaves, cut, strict=True):  # These comparisons become guards.
        if axis is not None and (leaf.shape[0] if isinstance(leaf, Tensor) else leaf) != batch:
            return _CHANGED
    shown = [getattr(owner, history.HISTORIES_ATTRIBUTE).number, *tensors]
    numbers = [each for each in leaves if _is_number(each)]
    subset = TracedSubset(drop(unit_factors(batch, rank, dtype)), first.device, judge, shown, numbers)
    y = subset.run(compute, *cut_down(inputs, cut, subset.count, lambda x, _: subset.of(x)))
    return subset.dropped(y.to(dtype))


def _prepare(owner: nn.Module, site: str) -> None:
    history.history_of(owner, site)


def _record(owner: nn.Module, site: str, refusal: str) -> None:
    """Dynamo repeats this assignment after each call of the graph, for the layer that made the call."""
    getattr(owner, history.HISTORIES_ATTRIBUTE).by_site[site].refusal = refusal


def branch(
    owner: nn.Module,
    site: str,
    gate: nn.Module,
    drop: Callable[[Any], Any],
    compute: Callable[..., Any],
    inputs: Sequence[object],
) -> Any:
    if not is_exporting():
        peeking(_prepare, owner, site)
        out = attempted(lambda: _skipped(owner, site, gate, drop, compute, inputs))
        if not isinstance(out, str):
            return out
        peeking(history.warn_of, type(owner), out)
        with_side_effects(_record, owner, site, out)
    return drop(compute(*inputs))
