"""Follows random numbers through the operators of a pass, to see whether they end up as a mask.

`x * (torch.rand_like(x) > p)` and `x + torch.rand_like(x)` start with the same draw. Only the first is dropout.
"""

from typing import Any, NamedTuple

from maskless.torch._probe.watching import Call, Marks, has_memory

_DECIDING = {"lt", "le", "gt", "ge", "floor", "ceil", "round", "trunc"}
_CASTING = {"_to_copy", "to", "type_as"}
_APPLYING = {"mul", "where", "masked_fill"}


class Random(NamedTuple):
    module: int  # The module with this id drew it.
    is_decision: bool
    is_certain: bool  # This is true if it was drawn as a decision.


def follow_random(trail: Marks[Random], call: Call, out: Any) -> int | None:
    """Notes one operator's call. If it applies random decisions to data, this returns the module that drew those.

    Decisions that are all alike may come from a rate of 0, and ones of many values are rounded noise.
    """
    if not trail or not has_memory(out):
        return None
    name, read = call.name.rstrip("_"), call.read()
    tensors = [(x, trail.of(x)) for x in (read[:1] if name in _CASTING else read) if has_memory(x)]
    if not (sources := [found for _, found in tensors if found is not None]):
        return None
    has_data = any(found is None and x.is_floating_point() and x.numel() > 1 for x, found in tensors)
    decision = next((source for source in sources if source.is_decision), None)
    if has_data and decision and name in _APPLYING:
        mask = next(x for x, found in tensors if found is decision)
        return decision.module if decision.is_certain or len(mask.unique()) == 2 else None
    decides = name in _DECIDING or (name in _CASTING and read[0].is_floating_point() and not out.is_floating_point())
    if decides or not has_data:
        trail.put(out, decision or sources[0]._replace(is_decision=decides))
    else:
        trail.pop(out.untyped_storage(), None)
    return None
