"""Runs a model apart from its own steps, to see where each site has the batch."""

import contextlib
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from maskless.torch._keyed import generators, passes
from maskless.torch._keyed.block import open_block
from maskless.torch._keyed.placing import UNBATCHED, Dropped
from maskless.torch._keyed.records import Member
from maskless.torch._sites.naming import named_modules
from maskless.torch._trees import Inputs, tensors_of, with_tensors

_FOR_PACKED_ROWS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Turns gradients off, and afterwards puts back the global generators and the model's buffers."""
    places = [(module, *each) for module in model.modules() for each in module.named_buffers(recurse=False)]
    values = [None if nn.parameter.is_lazy(buffer) else buffer.detach().clone() for *_, buffer in places]
    numpys, pythons, devices = np.random.get_state(), random.getstate(), generators.accelerators()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)
        torch.clear_autocast_cache()  # Weights that were cast without gradients would get none later.
        for (module, name, buffer), value in zip(places, values, strict=True):
            # A buffer of another shape is a cache that has grown, in step with other attributes.
            if value is not None and getattr(getattr(module, name), "shape", None) == value.shape:
                setattr(module, name, buffer)
                if not torch.equal(buffer, value):
                    buffer.data.copy_(value)


def _draws_of(model: nn.Module, run: Callable[[int], object], rows: int) -> list[tuple[int, Dropped]]:
    with leaving_no_trace(model), passes.apart(), open_block(model, (0, 0), None, is_watched=False) as block:
        block.log, block.follows_rows = [], False  # A skipped branch would show only the samples that are kept.
        run(rows)
        return block.log


def _batch_axis(few: Dropped, more: Dropped, rows: int) -> tuple[int, bool] | None:
    """Returns the axis that grew with the batch, and whether it is folded. None means that this cannot be told."""
    grown = [axis for axis, sizes in enumerate(zip(few.shape, more.shape, strict=False)) if sizes[0] != sizes[1]]
    if len(few.shape) != len(more.shape) or len(grown) > 1:
        return None
    return (grown[0], few.shape[grown[0]] != rows) if grown else (UNBATCHED, False)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _probed_members(model: nn.Module, run: Callable[[int], object], rows: int) -> dict[int, Member]:
    """Compares what is dropped in two runs. `run` takes a count, and calls the model on so many copies of a sample."""
    first, second = _draws_of(model, run, rows), _draws_of(model, run, rows + 1)
    if [module for module, _ in first] != [module for module, _ in second]:
        return {}
    seen, attending, modules = defaultdict(set), set(), named_modules(model)
    for (module, few), (_, more) in zip(first, second, strict=True):
        found = _batch_axis(few, more, rows)
        if few.is_attention and found in ((0, False), (0, True)):  # The module's other sites may have another axis.
            attending.add((module, found[1]))
        elif found is not None:
            seen[module].add(found)
    members = {}
    for module in seen.keys() | {module for module, _ in attending}:
        axes, may_fold = {axis for axis, _ in seen[module]}, any(is_folded for _, is_folded in seen[module])
        if len(axes) <= 1:
            members[module] = Member(modules[module][0], min(axes, default=0), may_fold or (module, True) in attending)
    # A layer that layer drop left out is taken to be like its fellows.
    alike = {_without_numbers(each.name): each for each in members.values()}
    unseen = {number: name for number, (name, _) in modules.items() if number not in members}
    like = {number: alike.get(_without_numbers(name)) for number, name in unseen.items()}
    return members | {number: each._replace(name=unseen[number]) for number, each in like.items() if each}


def members_from_copies(
    model: nn.Module, module: nn.Module, inputs: Inputs, rows: int, axis: int = 0
) -> dict[int, Member]:
    """Calls a module of the model on copies of a sample. `axis` is where the inputs have their batch."""
    inputs = with_tensors(inputs, lambda x: x)
    for named in (inputs[1], *(each for each in inputs[0] if isinstance(each, dict))):
        for name in _FOR_PACKED_ROWS:
            named.pop(name, None)

    def batch_axis_of(x: Tensor) -> int | None:
        return next((each for each in (axis, 0) if x.shape[each : each + 1] == (rows,)), None)

    # Integers without a batch axis may index the batch, as a graph's edges do. Out of range, they would stop a GPU.
    is_indexed = any(x.dim() and "int" in str(x.dtype) and batch_axis_of(x) is None for x in tensors_of(inputs))

    def with_rows(x: Tensor, count: int) -> Tensor:
        own, chosen = batch_axis_of(x), torch.arange(count, device=x.device).clamp(max=rows - 1 if is_indexed else 0)
        return x.clone() if own is None else x.index_select(own, chosen)

    def run(count: int) -> None:
        args, kwargs = with_tensors(inputs, lambda x: with_rows(x, count))
        module(*args, **kwargs)

    try:
        return _probed_members(model, run, rows if is_indexed else min(rows, 2))
    except Exception:  # Not every model takes copies. Its sites must then fit as they are, or raise an error.
        return {}
