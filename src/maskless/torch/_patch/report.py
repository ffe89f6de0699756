"""Reads back from the patched modules what `patch` replaced."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, jit, nn

from maskless.torch._internals import is_compiled_wrapper
from maskless.torch._patch import huggingface
from maskless.torch._patch.classes import Patch, own_class, patch_of, refusal
from maskless.torch._patch.methods import LORA_DROPOUT, LORA_LINEAR, Method, Variant, is_drop_path, replaced_methods
from maskless.torch._runtime.devices import device_obstacle, obstacle
from maskless.torch._sites.catalogue import (
    ATTENTION,
    DROP_PATH,
    DROPOUT,
    DROPOUT_MODULES,
    RECURRENT,
    REGISTERED_ATTENTION,
)
from maskless.torch._sites.drop_paths import is_drop_path_forward
from maskless.torch._sites.leftovers import has_recurrent_dropout, held_by, left_in_class, left_in_module
from maskless.torch._sites.naming import PATCH_ATTRIBUTE
from maskless.torch._sites.trials import Subject

REFRESH_ATTRIBUTE = "_refresh"


@dataclass
class PatchReport:
    """Maps module names to the kind of dropout `taken` over there, why it was `left`, and what is `fused` with it.

    With `skip=True`, a drop path's name also maps to the branches that are `skipped`, or to why they are `not_skipped`.
    Those two follow the model: they tell how each branch ran in its latest training step.
    """

    taken: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    fused: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    not_skipped: dict[str, str] = field(default_factory=dict)

    def __getattribute__(self, name: str) -> Any:
        if name in ("skipped", "not_skipped") and (refresh := vars(self).get(REFRESH_ATTRIBUTE)):
            refresh(self)
        return super().__getattribute__(name)

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in list(vars(self)) if name != REFRESH_ATTRIBUTE}

    def __str__(self) -> str:
        lines = [] if self.taken else ["Nothing was taken over."]
        sections = {
            "Taken over": self.taken,
            "Fused": self.fused,
            "Skipped for dropped samples, unless a step finds a reason not to": self.skipped,
            "Not skipped": self.not_skipped,
            "Left to torch": self.left,
        }
        for title, entries in sections.items():
            names = defaultdict(list)
            for name, description in entries.items():
                names[description].append(name or "the model itself")
            lines += [f"{title}:"] if names else []
            for what, found in names.items():
                lines.append(f"  {len(found)} x {what} ({found[0]}{', ...' if len(found) > 1 else ''})")
        lines.append("Reading the code can miss a mask. `audit` runs a step, and tells who drew each one.")
        return "\n".join(lines)


def runs_replacement(module: nn.Module, method: Method) -> bool:
    """Tells whether our method runs. A module's or a wrapper's attribute hides it, unless that hands on to it."""
    name, order = method.name, type(module).__mro__
    patched = next(each for each in order if PATCH_ATTRIBUTE in vars(each))
    held = list(held_by(vars(module).get(name, getattr(type(module), name))))
    if isinstance(held[0], functools.partial) and "_old_forward" in vars(module):  # Accelerate's hooks do this.
        held = list(held_by(vars(module)["_old_forward"]))
    return getattr(patched, name) in held


def _findings_in_patch(
    module: nn.Module, patch: Patch, sample: Tensor | None, is_keyed: bool
) -> Iterator[tuple[bool, str]]:
    """Yields each finding as a pair: whether the dropout was taken over, and a description."""
    name = patch.original.__name__
    kinds: set[str] = set()
    for method in patch.methods:
        if runs_replacement(module, method):
            kinds |= method.kinds
        elif method.kinds:
            yield False, f"{name}: its {method.name} was replaced on the module itself"
    if kinds - {LORA_LINEAR} and sample is not None and (reason := _obstacle_beside(sample, is_keyed)):
        yield False, f"{name}: the kernels do not take {reason}"
        return
    if REGISTERED_ATTENTION in kinds and not huggingface.chooses_known_attention(module):
        yield False, f"{name}: its attention function drops in code of its own"
    elif kinds & {ATTENTION, REGISTERED_ATTENTION}:
        if is_keyed or sample is None or sample.is_cpu:
            yield True, f"attention dropout in {name}"
        else:
            yield False, f"fused attention in {name}: on a GPU, torch's flash kernel already stores no mask"
    elif DROPOUT in kinds:
        yield True, f"{name} module" if isinstance(module, DROPOUT_MODULES) else f"functional dropout in {name}"
    if DROP_PATH in kinds and any(isinstance(each, Tensor) and not each.dim() for each in vars(module).values()):
        yield False, f"{name}: the rate of its drop path is a tensor"
        return
    for role in sorted(kinds & {DROP_PATH, LORA_DROPOUT}):
        yield True, role


def _obstacle_beside(weight: Tensor, is_keyed: bool) -> str:
    """Activations lie on their weights' device, but quantised weights say nothing of their dtype."""
    return obstacle(weight) if weight.is_complex() else "" if is_keyed else device_obstacle(weight.device)


def keys_recurrent_dropout(module: nn.Module) -> bool:
    patch = patch_of(module)
    return patch is not None and any(
        RECURRENT in each.kinds and runs_replacement(module, each) for each in patch.methods
    )


def left_to_torch(module: nn.Module, is_keyed: bool = False) -> list[str]:
    """Says why torch may draw in this module, apart from what stands in the way of a replaced method."""
    cls, patch = own_class(module), patch_of(module)
    if is_compiled_wrapper(module):
        return []
    if isinstance(module, jit.ScriptModule) or (
        refusal(cls) and (replaced_methods(cls, Variant()) or is_drop_path(module, cls))
    ):
        return [refusal(cls)]
    is_whole = patch is not None and patch.variant.role == DROP_PATH
    is_whole = is_whole and is_drop_path_forward(Subject(inspect.getattr_static(cls, "forward"), cls), module)
    reasons = [*left_in_class(cls, is_whole), *left_in_module(module, cls)]
    if has_recurrent_dropout(module) and not (is_keyed and keys_recurrent_dropout(module)):
        reasons.insert(
            0, "its dropout is inside torch's C++ code" + ", except in `keyed`" * keys_recurrent_dropout(module)
        )
    return reasons


def describe(model: nn.Module, is_keyed: bool = False) -> PatchReport:
    """Returns the report on a model. With `is_keyed`, attention counts as ours on a GPU too, as inside `keyed`."""
    report, samples = PatchReport(), dict[str, Tensor | None]()
    for name, module in model.named_modules():
        cls, patch = own_class(module), patch_of(module)
        samples[name] = next(module.parameters(), samples.get(name.rpartition(".")[0]))
        methods = [] if patch is None else patch.methods
        if fused := {each for method in methods if runs_replacement(module, method) for each in method.fused}:
            report.fused[name] = "; ".join(sorted(fused))
        findings = [] if patch is None else list(_findings_in_patch(module, patch, samples[name], is_keyed))
        findings += [(False, f"{cls.__name__}: {reason}") for reason in left_to_torch(module, is_keyed)]
        for entries, wanted in ((report.taken, True), (report.left, False)):
            if texts := [text for is_taken, text in findings if is_taken == wanted]:
                entries[name] = "; ".join(texts)
    return report
