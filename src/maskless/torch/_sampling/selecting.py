"""Picks what the caller wants from a model's output, and collects it over the draws."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from maskless.torch._keyed.sites import MisfitError
from maskless.torch._probe.trees import leaves_of, tensors_of, with_leaves

Select = Callable[[Any], Any] | str | int | tuple[str | int, ...] | None
Picked = Any  # This is a tensor, or tuples, lists and dicts of tensors.


def _selected(output: Any, select: Select) -> object:
    if callable(select):
        return select(output)
    if isinstance(select, tuple):
        return tuple(_selected(output, each) for each in select)
    if select is None:
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        tensors = list(tensors_of(output if logits is None else logits))
        if len(tensors) == 1:
            return tensors[0]
    elif isinstance(select, str) and not isinstance(output, Mapping):
        return getattr(output, select, None)
    elif isinstance(output, Mapping | Sequence):
        try:
            return output[select]  # type: ignore[index]
        except LookupError:
            pass
    parts = f" with {', '.join(map(str, output))}" if isinstance(output, Mapping) else ""
    raise ValueError(
        f"select must pick from the model's {type(output).__name__}{parts}, got select={select!r}. "
        "Give a name, a tuple of names, or a function"
    )


def pick(output: object, select: Select) -> Picked:
    picked = _selected(output, select)
    for leaf in leaves_of(picked) or [picked]:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"select must pick a tensor, got {select!r}, which gives a {type(leaf).__name__}")
    return dict(picked) if isinstance(picked, Mapping) else picked  # `vmap` cannot return every kind of mapping.


def _shapes_in(group: Picked) -> str:
    """Describes one draw. Text also tells apart two dicts whose order differs."""
    return str(with_leaves(group, lambda part: tuple(part.shape[1:])))


def collected(groups: Iterable[Picked], draws: int, rows: int | None, advance: Callable[[int], object]) -> Picked:
    """Joins groups of draws. `rows` is the length that each output's first axis must have, if any."""
    outputs, done = None, 0
    for group in groups:
        parts = tensors_of(group)
        if rows is not None and any(part.shape[1:2] != (rows,) for part in parts):
            raise MisfitError(
                f"the output must have the batch of {rows} as its first axis, got shape {_shapes_in(group)}. "
                "Pick or rearrange it with select"
            )
        if not done:
            outputs = with_leaves(group, lambda part: part.new_empty(draws, *part.shape[1:]))
        if _shapes_in(group) != _shapes_in(outputs):
            raise ValueError(
                f"the output must have one shape in all draws, got {_shapes_in(outputs)} and {_shapes_in(group)}"
            )
        for output, part in zip(tensors_of(outputs), parts, strict=True):
            output[done : done + len(part)] = part
        done += len(parts[0])
        advance(len(parts[0]))
    return outputs
