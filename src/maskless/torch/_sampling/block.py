"""Decides what each module needs inside `monte_carlo`, and opens its block."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import NamedTuple

from torch import fx, nn

from maskless.torch._code.members import methods_of, names_in
from maskless.torch._code.references import is_library
from maskless.torch._internals import has_own_hooks, hooks_of, is_compiled_wrapper
from maskless.torch._patch.classes import patch_of, refusal
from maskless.torch._patch.methods import Variant, replaced_methods
from maskless.torch._patch.model import overlay, own_role
from maskless.torch._patch.report import runs_replacement
from maskless.torch._probe.findings import forget_if_code_changed
from maskless.torch._probe.restoring import Changes
from maskless.torch._runtime import ambient
from maskless.torch._runtime.checks import check_model
from maskless.torch._sampling import modes, notices
from maskless.torch._sampling.outline import DROPOUT_NAME, Outline, is_called_dropout, outlines_in
from maskless.torch._sampling.rates import Selection, check_sites, follows_its_rate, selection_of, set_rates
from maskless.torch._sampling.switches import OwnRate, SamplingOverlay, has_other_use, switches_in
from maskless.torch._sites.catalogue import DROP_PATH, DROPOUT_MODULES
from maskless.torch._sites.leftovers import (
    callables_in,
    code_behind,
    held_attributes,
    modules_beside_children,
    scripted_dropout_in,
)
from maskless.torch._sites.naming import Modules, named_modules
from maskless.torch._sites.reach import reach
from maskless.torch._warnings import label

# In the code of these, `training` only chooses between dropout and a fast path that has none.
_TORCHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.RNNBase)
_OBSERVING = SamplingOverlay(None)
TURN = threading.RLock()  # A thread holds this while it changes a model, and throughout a call of `sample_outputs`.


class _Change(NamedTuple):
    """Describes what one module needs inside the block."""

    variant: Variant | None  # None leaves its class alone.
    is_training: bool
    doubts: tuple[str, ...] = ()
    has_edits: bool = False


def _follows_its_flag(module: nn.Module) -> bool:
    """Tells whether the module reads `training`. Keras's layers take their mode from an argument of the call."""
    return any("training" in names_in(each) for *_, each in methods_of(type(module)))


def _switches_dropout(function: FunctionType) -> bool:
    names = names_in(function)
    return "training" in names and bool(reach(function) or any(map(DROPOUT_NAME.search, names)))


def _doubts_in_attributes(module: nn.Module, cls: type) -> Iterator[str]:
    """Yields doubts about code that no edit reaches as the module only holds it: a hook, or an attention processor."""
    if isinstance(module, fx.GraphModule):
        calls = [each for each in module.graph.nodes if each.op == "call_function" and "dropout" in str(each.target)]
        if any(value is False for each in calls for value in (*each.args[2:3], each.kwargs.get("training"))):
            yield "it was traced in evaluation, which fixed the flags of its functional dropout"
    if has_own_hooks(module) and any(map(_switches_dropout, code_behind(*hooks_of(module)))):
        yield "one of its hooks drops, and reads `training`"
    for name, value in held_attributes(module, cls):
        strangers = [part for each in modules_beside_children(value, module) for part in each.modules()]
        # No call of `train` reaches those either, so they matter only if they are off or have another switch.
        if any(is_called_dropout(type(each)) and not (each.training and _follows_its_flag(each)) for each in strangers):
            yield f"its attribute {name} holds dropout that is not among its children"
        elif any(map(_switches_dropout, code_behind(*callables_in(value, cls)))):
            yield f"its attribute {name} holds code that drops and reads `training`"


def _change_for(name: str, module: nn.Module, outline: Outline) -> _Change:
    cls, patch = outline.cls, patch_of(module)
    own = patch.variant if patch else Variant()
    observed = Variant(own.role or own_role(module, cls), own.parts, own.gates, own.narrowing, _OBSERVING)
    if outline.is_dropout:
        return _Change(observed, True)
    if is_compiled_wrapper(module):  # Its `training` only stands for that of the module inside.
        return _Change(None if name else observed, False)
    if isinstance(module, _TORCHS):
        users = [name for _, name, each in methods_of(cls) if not is_library(each) and has_other_use(each)]
        doubts = tuple(f"it must be in training, where its {each} may do more than drop" for each in users)
        return _Change(observed, True, doubts)
    switches, is_scripted = switches_in(outline), scripted_dropout_in(module)
    needs_class = bool(switches.edited or replaced_methods(cls, Variant()))
    certain = "it is in TorchScript" if is_scripted else refusal(cls) if switches.edited else ""
    if unreadable := certain or switches.unreadable:
        if not is_scripted and not any(has_other_use(each) for *_, each in methods_of(cls)):
            return _Change(observed, True)
        if certain or switches.is_certain:
            raise ValueError(f"monte_carlo cannot turn on only the dropout in {label(name, module)}: {unreadable}")
    doubts = (*switches.doubts, *_doubts_in_attributes(module, cls))
    if needs_class:
        return _Change(Variant(overlay=SamplingOverlay(outline)), False, doubts, bool(switches.edited))
    return _Change(observed if not name or _is_hand_made(module, outline) else None, False, doubts)


def _is_hand_made(module: nn.Module, outline: Outline) -> bool:
    """Tells whether the module is dropout with a rate, and draws in code that is neither torch's nor ours."""
    if not (outline.is_dropout or is_called_dropout(outline.cls)) or isinstance(module, DROPOUT_MODULES):
        return False
    return any(type(each) is float and 0 < each < 1 for each in vars(module).values())


def _chosen_change(name: str, module: nn.Module, outline: Outline, selection: Selection | None) -> _Change:
    if selection is None:
        return _change_for(name, module, outline)
    # If torch's encoder finds its first layer in evaluation, it gives all of them nested tensors.
    is_on = id(module) in selection.around or isinstance(module, nn.TransformerEncoderLayer)
    change = _change_for(name, module, outline) if is_on else _Change(None, False)
    if not outline.may_drop:
        return change
    variant, rate = change.variant or Variant(), selection.rate_in(module, outline)
    if rate and _is_hand_made(module, outline) and variant.role != DROP_PATH and not follows_its_rate(module, outline):
        raise ValueError(
            f"rate cannot be set in {label(name, module)}, since no attribute is known to hold all of it. Let its "
            "forward work everything out from one with a name such as p, or build it with the rate that you want"
        )
    # A fused chain would draw for its children, which may have another rate.
    own = SamplingOverlay(getattr(variant.overlay, "outline", None), OwnRate(rate))
    return change._replace(variant=Variant(variant.role, narrowing=variant.narrowing, overlay=own))


class _Hold(NamedTuple):
    """Records what a block has changed. That is undone once all the blocks that rely on it have ended."""

    changes: Changes
    modules: set[int]
    chooser: int | None  # This is the thread that gave it `rate` or `only`, if one did.
    users: set[object]


_HOLDS: list[_Hold] = []


def _release(user: object) -> None:
    with TURN:
        for place, hold in reversed(list(enumerate(_HOLDS))):
            hold.users.discard(user)
            if not hold.users:
                hold.changes.undo()
                del _HOLDS[place]


def _prepare(changes: Changes, model: nn.Module, modules: Modules, selection: Selection | None) -> notices.Listener:
    outlines, held = outlines_in(model), {number for hold in _HOLDS for number in hold.modules}
    if selection:
        set_rates(changes, selection, modules, outlines)
        check_sites(selection, modules, outlines := outlines_in(model))  # A recurrent layer may have been woken.
    free = [(name, each) for name, each in modules.values() if id(each) not in held]
    needs = {each: _chosen_change(name, each, outlines[id(each)], selection) for name, each in free}
    roots = {number for number, (name, _) in modules.items() if not name}
    chosen = selection.chosen if selection else modules
    hand_made = {number for number in chosen if _is_hand_made(modules[number][1], outlines[number])}
    training = [module for module, change in needs.items() if change.is_training]
    notices.listen(changes, listener := notices.Listener(model, modules, roots, hand_made, training))
    modes.hold_modes(changes, list(needs), set(map(id, training)), outlines, listener.tell)
    if selection:  # A model's own `train` may have set the rates again.
        set_rates(changes, selection, modules, outlines)
    for module, change in needs.items():
        for doubt in change.doubts:
            listener.tell(id(module), doubt)
        if change.variant is not None:
            overlay(changes, module, change.variant)
            patch = patch_of(module) if change.has_edits else None
            if patch and (hidden := [each.name for each in patch.methods if not runs_replacement(module, each)]):
                listener.tell(id(module), f"its {hidden[0]} was replaced on the module itself")
    return listener


def turn_dropout_on(changes: Changes, model: nn.Module, rate: float | None, only: object) -> notices.Listener:
    """Does the work of `monte_carlo`, until the changes are undone. Blocks that overlap share the first one's work."""
    modules, thread, user = named_modules(model), threading.get_ident(), object()
    selection, surroundings = selection_of(modules, rate, only), vars(ambient.running.now)
    with TURN:
        shared = [hold for hold in _HOLDS if not hold.modules.isdisjoint(modules)]
        if any(selection or hold.chooser not in (None, thread) for hold in shared):
            raise ValueError(
                "rate and only belong to the outermost monte_carlo block, which no other thread can then share, got "
                f"{rate!r} and {only!r} while one is open"
            )
        forget_if_code_changed(module for _, module in modules.values())
        changes += [functools.partial(surroundings.update, dict(surroundings)), functools.partial(_release, user)]
        for hold in shared:
            hold.users.add(user)
        _HOLDS.append(own := _Hold(Changes(), set(), thread if selection else None, {user}))
        listener = _prepare(own.changes, model, modules, selection)
        own.modules.update(modules)
    return listener


@contextlib.contextmanager
def monte_carlo(model: nn.Module, *, rate: float | None = None, only: Sequence[str] = ()) -> Iterator[None]:
    """Inside, every dropout site of the model drops, and all else is in evaluation. See docs/uncertainty.md.

    Calls of `train` and `eval` take effect when the block ends. The model is patched meanwhile, so `keyed` works.

    Args:
        model: Any model, in any mode. It is left as it was.
        rate: The rate for all sites, also for those whose own is 0.
        only: The modules whose sites drop, with all that is inside them: names, their last parts, or shell patterns.
    """
    check_model(model)
    with Changes() as changes, changes, notices.expecting_dropout(turn_dropout_on(changes, model, rate, only)):
        yield
