"""Follows random numbers through the operators of a pass, to see whether they end up as a mask.

`x * (torch.rand_like(x) > p)` and `x + torch.rand_like(x)` start with the same draw. Only the first is dropout.
"""

import weakref
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor, UntypedStorage

from maskless.torch._internals import PLAIN_TYPES, Operator

Origin = TypeVar("Origin")
_DECIDING = {"lt", "le", "gt", "ge", "floor", "ceil", "round", "trunc"}
_CASTING = {"_to_copy", "to", "type_as"}
_APPLYING = {"mul", "where", "masked_fill"}


class _Random(NamedTuple, Generic[Origin]):
    origin: Origin
    is_decision: bool
    is_certain: bool  # This is true if it was drawn as a decision.


def _is_followable(value: Any) -> TypeGuard[Tensor]:
    return type(value) in PLAIN_TYPES and value.layout is torch.strided and not value.is_nested


class Trail(Generic[Origin]):
    """Tracks random numbers by their storage, so that views and edits in place need no rule."""

    def __init__(self) -> None:
        self._random: weakref.WeakKeyDictionary[UntypedStorage, _Random[Origin]] = weakref.WeakKeyDictionary()

    def start(self, out: object, origin: Origin, is_decision: bool) -> None:
        if _is_followable(out):
            self._random[out.untyped_storage()] = _Random(origin, is_decision, is_decision)

    def follow(self, func: Operator, args: Sequence[Any], out: object) -> Origin | None:
        """Notes one operator's call. If it applies random decisions to data, this returns the origin of those.

        Decisions that are all alike may come from a rate of 0, and ones of many values are rounded noise.
        """
        if not self._random:
            return None
        name = func.__name__.partition(".")[0].rstrip("_")
        operands = args[:1] if name in _CASTING or name.endswith("_as") else args  # The rest only lend a form.
        tensors = [(each, self._random.get(each.untyped_storage())) for each in operands if _is_followable(each)]
        sources = [found for _, found in tensors if found is not None]
        if not sources or not _is_followable(out) or name.endswith("_like") or name.startswith("new_"):
            return None
        has_data = any(found is None and each.is_floating_point() and each.numel() > 1 for each, found in tensors)
        decision = next((each for each in sources if each.is_decision), None)
        if has_data and decision and name in _APPLYING:
            mask = next(each for each, found in tensors if found is decision)
            return decision.origin if decision.is_certain or len(mask.unique()) == 2 else None
        is_rounded = name in _CASTING and args[0].is_floating_point() and not out.is_floating_point()
        decides = name in _DECIDING or is_rounded
        if decides or not has_data:
            self._random[out.untyped_storage()] = decision or sources[0]._replace(is_decision=decides)
        else:
            self._random.pop(out.untyped_storage(), None)
        return None
