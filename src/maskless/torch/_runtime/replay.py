"""Repeats an operation's one launch for tensors of a layout that it has seen, without asking the operation again.

Building a call and looking up its plan takes longer than a small kernel runs.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from maskless._core.layout import tuple_getter
from maskless._core.mask import Draw
from maskless._ops import plan
from maskless._ops.checks import checked_address
from maskless._ops.problem import Launch
from maskless._ops.signature import New
from maskless.torch._runtime.launch import HOST, Run, allocator_of, launch
from maskless.torch._runtime.operation import Tensors

Perform = Callable[[Run, Draw, Tensors], Tensors]  # This is an operation's forward or backward.
Repeat = Callable[[Tensors, object], Tensors]  # This is the same, as a function of the tensors and the key.


def perform_and_record(perform: Perform, draw: Draw, tensors: Tensors) -> tuple[Tensors, Repeat]:
    """Returns the results, and the quickest way to get them for other tensors of these layouts, with another key."""
    distinct = [None if tensor is None else tensor.detach() for tensor in tensors]  # One tensor may be passed twice.
    launches = []

    def run(call: plan.Call, used: Draw) -> None:
        given = [
            (role, each)
            for role, each in zip(call.ROLES.values(), call.operands(call), strict=True)
            if each is not None
        ]
        # A kernel adds to a broadcast sum, so the operation has made that one itself, as zeros.
        makers = [
            allocator_of if type(each) is New else _zeros_like if role.is_written and role.broadcasts else None
            for role, each in given
        ]
        launched = plan.run(call, used, HOST)
        launches.append((launched, [each for each in call.operands(call) if each is not None], makers, used))

    results, keyless = tuple(perform(run, draw, distinct)), draw._replace(key=None)
    if len(launches) == 1 and launches[0][-1] is draw and (repeat := _recording(*launches[0][:-1], distinct, results)):
        return results, repeat
    return results, lambda tensors, key: tuple(perform(launch, keyless._replace(key=key), tensors))


def _zeros_like(sample: Tensor, first: Tensor) -> Callable[[Tensor], Tensor]:
    shape, dtype = sample.shape, sample.dtype
    return lambda first: first.new_zeros(shape, dtype=dtype)


def _recording(
    launched: tuple[plan.Plan, Launch], operands: Tensors, makers: list[Any], tensors: Tensors, results: Tensors
) -> Repeat | None:
    """Returns a way to repeat the launch, or None unless it read these tensors and its new outputs are the results."""
    known, run_kernel = launched
    count = makers.count(None)
    sources = {id(tensor): place for place, tensor in enumerate(tensors)}
    places = {id(each): place for place, each in enumerate([*operands, None]) if place >= count}
    if any(makers[:count]) or any(id(each) not in sources for each in operands[:count]):
        return None
    if any(id(each) not in places for each in results) or any(output < count for output, *_ in known.neighbours):
        return None
    inputs = [
        (sources[id(each)], each.itemsize, extent, label)
        for each, extent, label in zip(operands[:count], known.extents, known.labels, strict=False)
    ]
    allocators = [make(each, operands[0]) for make, each in zip(makers[count:], operands[count:], strict=True)]
    pick = tuple_getter(operator.itemgetter, [places[id(each)] for each in results])

    def repeat(tensors: Tensors, key: object) -> Tensors:
        arrays, addresses = [], []
        for source, itemsize, extent, label in inputs:
            arrays.append(tensor := tensors[source])
            if tensor.storage_offset() * itemsize + extent > tensor.untyped_storage().nbytes():
                checked_address(label, tensor, extent)  # Calling this for every tensor adds 3% to a small norm.
            addresses.append(tensor.data_ptr())
        for allocate in allocators:
            tensor = allocate(arrays[0])
            arrays.append(tensor)
            addresses.append(tensor.data_ptr())
        run_kernel(arrays, addresses, key)
        arrays.append(None)
        return pick(arrays)

    return repeat
