"""Checks the arguments of `keyed` that say where each module's dropout has its batch."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from maskless._core.mask import check_int
from maskless.torch._keyed.placing import NO_SAMPLES, UNBATCHED
from maskless.torch._keyed.records import Member
from maskless.torch._sites.naming import Modules

Matches = dict[str, set[str]]  # This maps each pattern to the names that it matches.


def names_matching(argument: str, patterns: object, modules: Modules, known: Matches) -> set[str]:
    """Each pattern is a module's name, its last parts, or a shell pattern. `known` keeps the answers."""
    if isinstance(patterns, str) or not isinstance(patterns, Sequence | set | frozenset):
        raise TypeError(f"{argument} must be a sequence of names, got {patterns!r}")
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"each entry of {argument} must be a name, got {pattern!r}")
        if pattern not in known:
            names, forms = [name for name, _ in modules.values()], (pattern, f"*.{pattern}")
            known[pattern] = {name for name in names for each in forms if fnmatch.fnmatchcase(name, each)}
        if not known[pattern]:
            raise ValueError(f"each entry of {argument} must name a module of the model, got {pattern!r}")
    return {name for pattern in patterns for name in known[pattern]}


class BatchOptions(NamedTuple):
    """Holds the checked arguments, with their patterns turned into names."""

    usual_axis: int
    axes: tuple[tuple[str, int], ...]
    unbatched: frozenset[str]
    folded: bool | frozenset[str]


def checked_options(
    modules: Modules, known: Matches, folded: object = False, batch_axis: object = 0, unbatched: object = ()
) -> BatchOptions:
    axes: dict[str, int] = {}
    usual = 0 if isinstance(batch_axis, Mapping) else check_int("batch_axis", batch_axis, 0, 64)
    for pattern, axis in batch_axis.items() if isinstance(batch_axis, Mapping) else ():
        names = names_matching("batch_axis", [pattern], modules, known)
        axes |= dict.fromkeys(names, check_int(f"batch_axis[{pattern!r}]", axis, 0, 64))
    without_batch = frozenset(names_matching("unbatched", unbatched, modules, known))
    folding = folded if isinstance(folded, bool) else frozenset(names_matching("folded", folded, modules, known))
    return BatchOptions(usual, tuple(axes.items()), without_batch, folding)


def members_of(modules: Modules, options: BatchOptions | None) -> dict[int, Member]:
    """Returns what a block knows of each module, by its id. A block without ids has no options."""
    if options is None:
        return {number: Member(name, NO_SAMPLES, False) for number, (name, _) in modules.items()}
    # A recurrent layer drops with the batch first, whatever its own layout.
    axes = dict(options.axes) | {name: 0 for name, module in modules.values() if isinstance(module, nn.RNNBase)}
    axes |= dict.fromkeys(options.unbatched, UNBATCHED)
    return {
        number: Member(
            name, axes.get(name, options.usual_axis), options.folded is True or name in (options.folded or ())
        )
        for number, (name, _) in modules.items()
    }
