"""Runs a model on batches of other sizes, to see where each of its draws has the samples and the tokens."""

import contextlib
import functools
import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from maskless.torch._keyed import passes
from maskless.torch._keyed.block import open_block
from maskless.torch._keyed.placing import UNBATCHED, Dropped
from maskless.torch._keyed.records import Log, Member, Members
from maskless.torch._probe.restoring import Changes, Snapshot, run_under
from maskless.torch._probe.rows import Cut, guessed_cuts, rows_of
from maskless.torch._probe.trees import Inputs, copied, leaves_of, tensors_of
from maskless.torch._sites.naming import Modules, named_modules

_FOR_PACKED_ROWS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Probed(NamedTuple):
    members: Members
    draws: Log
    cut: Cut


NOT_PROBED = Probed({}, {}, ())


def _draws_of(model: nn.Module, module: nn.Module, snapshot: Snapshot, inputs: Inputs) -> tuple[Log, list[object]]:
    """Also returns the shapes of the output."""
    args, kwargs = copied(inputs)
    for named in (kwargs, *(arg for arg in args if isinstance(arg, dict))):
        for name in _FOR_PACKED_ROWS:
            named.pop(name, None)

    def run() -> tuple[Log, list[object]]:
        with open_block(model, (0, 0), None, is_watched=False) as block:
            block.log, block.follows_rows = {}, False  # A skipped branch would show only the samples that are kept.
            return block.log, [x.shape for x in tensors_of(module(*args, **kwargs))]

    with Changes() as changes:
        passes.set_aside(changes)
        return run_under(snapshot, run)


def _changed_axes(first: Dropped, second: Dropped | None) -> list[int] | None:
    if second is None or len(first.shape) != len(second.shape):
        return None
    return [axis for axis, size in enumerate(first.shape) if size != second.shape[axis]]


def without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


def members_by_batch(modules: Modules, few: Log, more: Log, rows: int) -> Members:
    """Each draw's batch axis is the one that grew. Its module gets that too, for compiled code and further draws."""
    axes, seen, folding, members = {}, defaultdict[int, set[Any]](set), set[int](), Members()
    for (module, count), dropped in few.items():
        grown = _changed_axes(dropped, more.get((module, count)))
        if grown is not None and len(grown) <= 1:
            folding.update(module for axis in grown if dropped.shape[axis] != rows)
            axes[module, count] = None if dropped.is_attention and grown == [0] else min(grown, default=UNBATCHED)
            seen[module].update({axes[module, count]} - {None})  # Attention has the batch first in every layout.
    for module, found in seen.items():
        members[module] = Member(modules[module][0], min(found) if len(found) == 1 else 0, module in folding)
    # A layer that layer drop left out is taken to be like its fellows.
    alike = {without_numbers(member.name): member for member in members.values()}
    for module, (name, _) in modules.items():
        if module not in members and (fellow := alike.get(without_numbers(name))):
            members[module] = fellow._replace(name=name)
    for (module, count), axis in axes.items():
        members[module, count] = members[module]._replace(axis=max(members[module].axis, 0) if axis is None else axis)
    return members


def _probed_with(model: nn.Module, module: nn.Module, inputs: Inputs, cut: Cut, rows: int, tokens: int) -> Probed:
    # Integers without a batch axis may index the batch, as a graph's edges do. Out of range, they would stop a GPU.
    others = (x for x, axis in zip(leaves_of(inputs), cut, strict=True) if axis is None and isinstance(x, Tensor))
    few = np.arange(rows) if any(x.dim() and "int" in str(x.dtype) for x in others) else np.zeros(min(rows, 2), int)
    draws_of = functools.partial(_draws_of, model, module, Snapshot(model.modules(), leaves_of(inputs)))
    draws, shapes = draws_of(copies := rows_of(inputs, cut, few))
    more, other_shapes = draws_of(rows_of(inputs, cut, np.append(few, few[-1])))
    if (draws, shapes) == (more, other_shapes):
        raise ValueError("nothing grew, so the batch lies elsewhere")
    members = members_by_batch(named_modules(model), draws, more, len(few))
    if tokens:
        args, kwargs = rows_of(inputs, cut, few, np.arange(max(tokens // 2, min(tokens - 1, 2))), tokens)
        # A decoder's tokens stay, since the positions are those of the encoder's.
        kwargs |= {name: value for name, value in copies[1].items() if name.startswith("decoder_")}
        for draw, dropped in draws_of((args, kwargs))[0].items():
            if draw in members and (changed := _changed_axes(draws[draw], dropped)) is not None:
                members[draw] = members[draw]._replace(token_axes=tuple(changed))
    return Probed(members, draws, cut)


def probed(model: nn.Module, module: nn.Module, inputs: Inputs, rows: int, tokens: int = 0, axis: int = 0) -> Probed:
    """Calls a module of the model on copies of a sample, whose inputs have the batch along `axis`.

    Not every model takes copies. Then nothing is found, and its sites must fit as they are, or raise an error.
    """
    for cut in guessed_cuts(inputs, rows, axis):
        with contextlib.suppress(Exception):
            return _probed_with(model, module, inputs, cut, rows, tokens)
    return NOT_PROBED
