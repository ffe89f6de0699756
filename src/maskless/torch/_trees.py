"""Walks the containers that hold a model's inputs and outputs."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def tensors_of(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple) and not isinstance(value, PackedSequence):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_of(each)


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Returns new containers, with each tensor changed. Some models write their results into the old ones."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        twin.update({name: with_tensors(each, change) for name, each in value.items()})
        return twin
    if isinstance(value, Mapping):
        return {name: with_tensors(each, change) for name, each in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, PackedSequence):
        items = [with_tensors(each, change) for each in value]
        return value._make(items) if hasattr(value, "_make") else items if isinstance(value, list) else tuple(items)
    return value


def checked_inputs(args: object, kwargs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Checks the `args` and `kwargs` of a public function. One tensor stands for a tuple of it."""
    if not isinstance(args, Tensor | tuple | list):
        raise TypeError(f"args must be a tensor or a tuple of the model's arguments, got {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a mapping of the model's arguments, got {type(kwargs).__name__}")
    inputs = (args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {})
    if not any(each.dim() for each in tensors_of(inputs)):
        raise ValueError(f"args or kwargs must hold a tensor with a batch axis, got {args!r} and {kwargs!r}")
    return inputs
