"""Keeps, between blocks, what `keyed` has found out about a model by reading and by watching it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, jit, nn

from maskless.torch._internals import has_hooks, is_compiled_wrapper
from maskless.torch._keyed.records import LeftToTorchError, Member
from maskless.torch._keyed.sites import Mark
from maskless.torch._patch import recurrent
from maskless.torch._patch.classes import own_class, patch_of, refusal
from maskless.torch._patch.methods import Variant, is_drop_path, replaced_methods
from maskless.torch._patch.report import describe
from maskless.torch._probe.findings import findings_about
from maskless.torch._sites.catalogue import DROP_PATH, RECURRENT
from maskless.torch._sites.leftovers import (
    class_drops,
    draws_single_numbers,
    has_recurrent_dropout,
    scripted_dropout_in,
)
from maskless.torch._sites.naming import Modules
from maskless.torch._warnings import label


@dataclass
class Survey:
    """Holds what is known of a model. It refers to no module, so that it keeps no model alive."""

    numbers: dict[int, Tensor]  # This has each site's module's id in a tensor, for compiled code to read.
    left: dict[int, str]  # This says why torch may draw in a module, by its id.
    draws_single_numbers: bool
    is_trusted: bool = False  # If this is true, the next block may run unwatched.
    # The CPU's generator went this far in watched blocks that drew only single numbers. None means that it stood still.
    harmless_moves: set[int | None] = field(default_factory=set)
    matches: dict[str, set[str]] = field(default_factory=dict)  # This maps each pattern to the names that it matches.
    # These are the latest block's, each beside all that it depends on. Making them takes as long as a small step.
    members: tuple[object, dict[int, Member]] = ((), {})
    marks: tuple[object, dict[int, Mark]] = ((), {})


def is_unpatched(module: nn.Module) -> bool:
    """Tells whether the module has dropout that `patch` would have replaced."""
    cls = own_class(module)
    if has_recurrent_dropout(module) and isinstance(module, recurrent.OWNERS):
        return (patch := patch_of(module)) is None or patch.variant.role != RECURRENT
    if patch_of(module) or is_compiled_wrapper(module) or cls.__module__.startswith("maskless."):
        return False
    return (
        any(method.kinds for method in replaced_methods(cls, Variant())) or is_drop_path(module, cls)
    ) and not refusal(cls)


def _cures(module: nn.Module, reason: str) -> Iterator[str]:
    if is_unpatched(module):
        yield "Call patch(model) first"
    elif isinstance(module, jit.ScriptModule):
        yield "Use the module without TorchScript, and patch that"
    else:
        yield from [f"Reading it shows that {reason.partition(': ')[2]}"] if reason else []
        yield (
            "Let one of its own methods call F.dropout or a child module such as nn.Dropout, or take the mask from "
            "maskless.torch.keep_mask, and then call patch(model) again. If you cannot change its code, "
            "set its rate to 0"
        )


def refusal_of_mask(name: str, module: nn.Module, reason: str = "") -> RuntimeError:
    """Returns the error for a mask that no key can choose. `reason` is what the report says of the module."""
    cures = ". ".join(_cures(module, reason))
    return LeftToTorchError(
        f"keyed cannot choose the mask of the dropout in {label(name, module)}, which is left to torch. {cures}"
    )


def _new_survey(model: nn.Module, modules: Modules) -> Survey:
    """What is sure to be torch's is refused now, since in compiled code no watcher could tell it from noise."""
    for name, module in modules.values():
        if getattr(module, "training", False) and (
            scripted_dropout_in(module) or (is_unpatched(module) and _has_a_rate(module))
        ):
            raise refusal_of_mask(name, module)
    reasons = describe(model, is_keyed=True).left
    left = {id(module): reasons[name] for name, module in model.named_modules() if name in reasons}
    left |= {number: "" for number, (_, module) in modules.items() if is_unpatched(module)}
    with torch.inference_mode(False):
        numbers = {
            key: torch.tensor(key, device="cpu") for key, (name, own) in modules.items() if _may_be_a_site(name, own)
        }
    return Survey(numbers, left, any(draws_single_numbers(own_class(each)) for _, each in modules.values()))


def _may_be_a_site(name: str, module: nn.Module) -> bool:
    """A `monte_carlo` block inside this one may yet patch the model itself, and any module that drops."""
    if isinstance(module, jit.ScriptModule):
        return False
    return not name or patch_of(module) is not None or has_recurrent_dropout(module) or class_drops(own_class(module))


def _has_a_rate(module: nn.Module) -> bool:
    """Tells whether the module is known to drop. A drop path often has no rate, which only running it shows."""
    kinds = {kind for method in replaced_methods(own_class(module), Variant()) for kind in method.kinds}
    return getattr(module, "p", None) != 0 and bool(kinds - {DROP_PATH})


def survey_of(model: nn.Module, modules: Modules) -> Survey:
    named = modules.values()
    state = tuple(
        [(name, id(each), id(type(each)), getattr(each, "training", None), has_hooks(each)) for name, each in named]
    )
    known = findings_about(model)
    if (survey := known.get(state)) is None:
        survey = known[state] = _new_survey(model, modules)
    return survey
