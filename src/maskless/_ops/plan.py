"""Leads every call to its kernel. What depends only on shapes, strides and dtypes is checked once, and remembered."""

import functools
import importlib
import importlib.util
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from numpy import ndarray

from maskless._core import loading
from maskless._core.layout import Layout, describe, has_addresses, layout_of, overlap
from maskless._core.mask import Draw, Ints, Where, index_map, is_table, split_table
from maskless._ops.checks import (
    Neighbours,
    check_operands,
    check_table_ids,
    checked_address,
    neighbours_of,
    table_steps,
)
from maskless._ops.problem import Binder, Host, Launch, Problem
from maskless._ops.signature import Form, New, Signature

Call = Signature[Any, float]
Labels = tuple[tuple[str, str], ...]  # Each pair holds an operand and the name that the caller knows it by.
_BACKENDS = {"cpu": "_cpu.backend", "triton": "_gpu.backend", "portable": "_portable.backend"}
_BY_DEVICE = {"cpu": "_cpu.backend", "cuda": "_gpu.guard"}
# Looking up an unset variable in `os.environ` itself raises and catches two exceptions, a tenth of a small call's time.
_ENVIRONMENT, _BACKEND_VARIABLE = os.environ._data, os.environ.encodekey("MASKLESS_BACKEND")  # type: ignore[attr-defined]
backend_setting = functools.partial(_ENVIRONMENT.get, _BACKEND_VARIABLE)
_MOST_REMEMBERED = 4096
_Identity = TypeVar("_Identity")
_Value = TypeVar("_Value")


class Plan(NamedTuple):
    """Holds what is known of a call with these layouts. A place is an index among the operands that are not None."""

    bind: Binder
    new_outputs: list[tuple[int, Ints]]  # Each entry holds a place and a shape.
    extents: list[int]  # These are the bytes that each given tensor spans, and 0 for other operands.
    neighbours: list[Neighbours]
    index_steps: Ints
    layouts: dict[str, Layout]
    labels: list[str]


_PLANS: dict[tuple[object, ...], Plan] = {}


def remember(known: dict[_Identity, _Value], identity: _Identity, value: _Value) -> _Value:
    """Put a value into a cache that starts again when it is full."""
    if len(known) >= _MOST_REMEMBERED:
        known.clear()
    known[identity] = value
    return value


def run(
    call: Call, draw: Draw, host: Host, labels: Labels = (), shape: Ints | None = None, backend: str | None = None
) -> tuple[Plan, Launch]:
    """Run one kernel, and put each output that it allocates in its place in `call`.

    `shape` is that of what is dropped, for when no operand gives it. `backend` takes the place of `MASKLESS_BACKEND`.
    """
    operands, where, backend = call.operands(call), draw.where, backend or backend_setting()
    descriptions = [each if each is None or type(each) is New else describe(each) for each in operands]
    if is_table(draw.key):
        check_table_ids(table := split_table(draw.key).table)
        descriptions.append(describe(table))
    choices = call.statics(call), where.shared_axes, where.whole, draw.key is None, backend
    identity = type(call), *choices, shape, labels, host, *descriptions
    plan = _PLANS.get(identity) or remember(_PLANS, identity, _plan(call, draw, host, labels, shape, backend))
    arrays = [each for each in operands if each is not None]
    addresses = _checked_addresses(plan, arrays)
    for place, sizes in plan.new_outputs:
        arrays[place] = array = host.allocate(arrays[place], sizes, arrays[0])  # type: ignore[misc]
        addresses[place] = array.data_ptr()
    first_index = draw.offset + sum(map(operator.mul, where.start, plan.index_steps)) if where.start else draw.offset
    launch = plan.bind(draw, first_index, call.numbers(call))
    launch(arrays, addresses, draw.key)
    if plan.new_outputs:
        vars(call).update(zip(plan.layouts, arrays, strict=True))
    return plan, launch


def _checked_addresses(plan: Plan, arrays: Sequence[object]) -> list[int]:
    """Returns each operand's address. An empty tensor, and an output that is not allocated yet, get 0."""
    addresses = [
        checked_address(label, array, extent) if extent else array.ctypes.data if isinstance(array, ndarray) else 0
        for array, extent, label in zip(arrays, plan.extents, plan.labels, strict=True)
    ]
    for output, other, nearest, farthest, may_coincide in plan.neighbours:
        distance = addresses[other] - addresses[output]
        if nearest < distance < farthest and (distance or not may_coincide):
            layouts = list(plan.layouts.values())
            is_comparable = has_addresses(layouts[output]) or _share_storage(arrays[output], arrays[other])
            if is_comparable and overlap(addresses[output], layouts[output], addresses[other], layouts[other]):
                raise ValueError(
                    f"{plan.labels[output]} must not overlap {plan.labels[other]}, "
                    f"got buffers that start {distance} bytes apart"
                )
    return addresses


def _share_storage(first: Any, second: Any) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def allocate_outputs(call: Call, host: Host) -> None:
    """Allocates the outputs and runs nothing. The operands may have symbolic shapes, and no memory."""
    assert host.allocate is not None
    shape, first = call.dropped_shape(), next(each for each in call.operands(call) if each is not None)
    for name, role in call.ROLES.items():
        if type(request := getattr(call, name)) is New:
            setattr(call, name, host.allocate(request, role.shape(vars(call), shape), first))


def _plan(call: Call, draw: Draw, host: Host, labels: Labels, shape: Ints | None, backend: str | bytes | None) -> Plan:
    form, label = Form(type(call), call.statics(call)), {name: name for name in call.ROLES} | dict(labels)
    requests = {name: each for name, each in zip(call.ROLES, call.operands(call), strict=True) if each is not None}
    sample = form.fill(dict.fromkeys(call.ROLES) | requests)
    if New in map(type, requests.values()):
        allocate_outputs(sample, host)  # This shows which strides the framework gives them.
    layouts = {
        name: layout_of(label[name], describe(getattr(sample, name)), call.ROLES[name].dtypes) for name in requests
    }
    shape = sample.dropped_shape() if shape is None else shape
    check_operands(form, layouts, shape, label)

    index_steps = index_map(shape, Where(draw.where.shared_axes, draw.where.whole))[1]
    names, ordered = list(layouts), list(layouts.values())
    key_steps, key_width = (0,) * len(shape), 0
    if is_table(draw.key):
        table = layout_of("rng", describe(split_table(draw.key).table), ("int64",))
        key_steps, key_width = table_steps(table, shape, draw.where, ordered[0].device), table.shape[-1]
    problem = Problem(form, shape, layouts, index_steps, draw.key is not None, host, key_steps, key_width)
    given = [place for place, name in enumerate(names) if type(requests[name]) is not New]
    neighbours = neighbours_of(list(problem.roles.values()), ordered, given)
    addressed = given if neighbours or has_addresses(ordered[0]) else []
    return Plan(
        bind=_backend(_backend_module(backend, ordered[0]))(problem),
        new_outputs=[(place, each.shape) for place, each in enumerate(ordered) if place not in given],
        extents=[
            each.span()[1] if at in addressed and each.is_tensor and each.size else 0 for at, each in enumerate(ordered)
        ],
        neighbours=neighbours,
        layouts=layouts,
        labels=[label[name] for name in names],
        index_steps=index_steps,
    )


def _backend_module(setting: str | bytes | None, first: Layout) -> str:
    name = os.fsdecode(setting or "")
    if name and name not in _BACKENDS:
        raise ValueError(f"MASKLESS_BACKEND must be 'cpu', 'triton' or 'portable', got {name!r}")
    if name == "cpu" and first.device != "cpu":
        raise ValueError(f"MASKLESS_BACKEND=cpu needs data on the CPU, got device {first.device}")
    if name == "triton" and not has_addresses(first):
        raise ValueError(f"MASKLESS_BACKEND=triton needs data on a CUDA or ROCm GPU, got device {first.device}")
    if name == "triton" and importlib.util.find_spec("triton") is None:
        raise ImportError("the GPU back end needs Triton 3.6 or later: install a CUDA or ROCm build of torch for Linux")
    if name and (name != "portable" or first.is_tensor):
        return _BACKENDS[name]
    return _BY_DEVICE.get(first.device.partition(":")[0], _BACKENDS["portable"])


@functools.cache
def _backend(module: str) -> Callable[[Problem], Binder]:
    """Imports a back end on first use, so that a process loads Numba or Triton only if it needs that one."""
    return loading.uninterrupted(lambda: importlib.import_module(f"maskless.{module}")).prepare
