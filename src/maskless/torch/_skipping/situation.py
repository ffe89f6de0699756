"""Sums up what a branch is given, and the state of its modules. A trial's ruling holds while both stay the same."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from itertools import islice
from numbers import Number
from types import BuiltinFunctionType, FunctionType

import torch
from torch import Tensor, nn

from maskless.torch._internals import has_own_hooks, is_compiled_module

# These cannot hold a tensor with a batch axis.
_INERT = (type(None), Number, str, slice, range, Enum, torch.dtype, torch.device, torch.Size, BuiltinFunctionType)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training", "_buffers", "_modules"}
_MOST_ITEMS, _MOST_LEVELS = 32, 3
_SMALL = 4  # A number up to this may choose an axis or a mode. A greater one may be a count of steps, or a length.


def with_leaves(function: Callable[[object], object], tree: object) -> object:
    """Returns a copy of nested tuples, lists and dicts, with the function applied to everything else in them."""
    if type(tree) is dict:
        return {name: with_leaves(function, each) for name, each in tree.items()}
    if isinstance(tree, tuple | list) and type(tree) in (tuple, list):
        return type(tree)(with_leaves(function, each) for each in tree)
    return function(tree)


def leaves_of(tree: object) -> list[object]:
    found: list[object] = []
    with_leaves(found.append, tree)
    return found


def inputs_for(
    count: int, inputs: Sequence[object], sizes: tuple[int, ...], take: Callable[[object], object]
) -> list[object]:
    """Returns a branch's inputs for so many samples. `sizes` has the places of those that are the batch's size."""
    return [count if place in sizes else with_leaves(take, each) for place, each in enumerate(inputs)]


def is_batched(value: object, batch: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (batch,)


def may_hide_a_batch(value: object) -> bool:
    """Tells whether a subset cannot be taken of what this value holds, as with a cache of keys and values."""
    is_plain_function = isinstance(value, FunctionType) and not value.__closure__
    return not (isinstance(value, (Tensor, nn.Module, *_INERT)) or is_plain_function)


def summary_of(value: object, batch: int, levels: int = _MOST_LEVELS) -> object:
    """Leaves out lengths and rates, which may change at every step, but keeps what could change a branch's course."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int | float):
        return value if value in range(-_SMALL, _SMALL + 1) else ("batch" if value == batch else "number",)
    if isinstance(value, Tensor):
        shape = [] if value.is_nested else [2 if size == batch else int(size == 1) for size in value.shape]
        return value.dtype, value.device, *shape
    if isinstance(value, dict) and levels:
        return tuple([summary_of(each, batch, levels - 1) for each in islice(value.values(), _MOST_ITEMS)])
    if isinstance(value, tuple | list) and levels:
        return tuple([summary_of(each, batch, levels - 1) for each in value[:_MOST_ITEMS]])
    return id(value) if isinstance(value, nn.Module) else getattr(value, "__code__", type(value))


def modules_around(owner: nn.Module, leaves: Sequence[object]) -> Iterator[nn.Module]:
    """Yields the modules that a branch may call: its own module's, and those that it is given."""
    for root in (owner, *leaves):
        yield from root.modules() if isinstance(root, nn.Module) else ()


def state_of(module: nn.Module, batch: int) -> object:
    own = [
        summary_of(value, batch)
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE and not name.startswith("_maskless")
    ]
    return type(module), has_own_hooks(module), is_compiled_module(module), *own
