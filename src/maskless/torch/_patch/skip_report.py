"""Tells which branches `patch(skip=True)` skips, and why it does not skip the others."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from maskless.torch._batch_norms import mixes_samples
from maskless.torch._code.callees import modules_named_in
from maskless.torch._internals import BatchNorm, children_of, has_own_hooks, is_compiled_module
from maskless.torch._modules import DropPath
from maskless.torch._patch.classes import own_class, patch_of
from maskless.torch._patch.methods import is_drop_path
from maskless.torch._patch.report import REFRESH_ATTRIBUTE, PatchReport, runs_replacement
from maskless.torch._sites.catalogue import DROP_PATH
from maskless.torch._skipping.guard import BATCH_NORM, COMPILED, HOOKS
from maskless.torch._skipping.history import history_of
from maskless.torch._skipping.regions import Branch

_NOT_FOUND = (
    "its input is computed outside an `if` that holds it, or is also read by other code. Call drop_branch in its place"
)


def gates_of(module: nn.Module) -> tuple[str, ...]:
    """Returns the names of the module's children that are drop paths, whoever wrote them."""
    children = children_of(module)
    return tuple(name for name, each in children if isinstance(each, DropPath) or is_drop_path(each, own_class(each)))


def _refusal(owner: nn.Module, branch: Branch) -> str:
    inside = modules_named_in(owner, frozenset([*branch.attributes, branch.gate]))
    weight = next(owner.parameters(), None)
    # A model in evaluation is judged as it will be after `train()`.
    if any(mixes_samples(each) if owner.training else isinstance(each, BatchNorm) for each in inside):
        return BATCH_NORM
    if any(map(is_compiled_module, inside)):
        return COMPILED
    if weight is not None and weight.device.type not in ("cpu", "cuda", "meta"):
        return f"it runs on {weight.device.type}"
    return HOOKS if any(map(has_own_hooks, inside)) else history_of(owner, branch.site).refusal


def _branches_of(owner: nn.Module) -> Iterator[tuple[str, str]]:
    """Yields the child that drops each branch, or "" for a function, and why it runs whole, or "" if it does not."""
    patch = patch_of(owner)
    methods = [] if patch is None or patch.variant.role else patch.methods
    branches = [each for method in methods if runs_replacement(owner, method) for each in method.branches]
    for branch in branches:
        yield branch.gate, _refusal(owner, branch)
    gates = [*gates_of(owner), *([""] if any(DROP_PATH in each.kinds for each in methods) else [])]
    is_mixing = any(map(mixes_samples, owner.children()))
    yield from (
        (name, BATCH_NORM if is_mixing else _NOT_FOUND) for name in gates if all(each.gate != name for each in branches)
    )


def _fill(report: PatchReport, model: weakref.ref[nn.Module]) -> None:
    if (alive := model()) is None:
        return
    skipped, not_skipped = vars(report)["skipped"], vars(report)["not_skipped"] = {}, {}
    for name, owner in alive.named_modules():
        found = defaultdict(list)
        for gate, refusal in _branches_of(owner):
            found[".".join(filter(None, (name, gate)))].append(refusal)
        title = own_class(owner).__name__
        for path, refusals in found.items():
            if count := refusals.count(""):
                skipped[path] = f"{'a branch' if count == 1 else f'{count} branches'} of {title}"
            if any(refusals):
                not_skipped[path] = f"{title}: {'; '.join(dict.fromkeys(filter(None, refusals)))}"


def add_branches(report: PatchReport, model: nn.Module) -> None:
    """Makes the report tell, whenever it is read, how each branch last ran."""
    vars(report)[REFRESH_ATTRIBUTE] = refresh = functools.partial(_fill, model=weakref.ref(model))
    refresh(report)
