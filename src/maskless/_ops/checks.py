"""Checks the operands against their signature. Kernels write through raw pointers, so nothing else guards memory."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskless._core.layout import Buffer, Layout
from maskless._core.mask import EIGHTS_WORD, ID_WORD, Ints, Where
from maskless._ops.signature import Form, Operands, Role, Signature, per_column


class Neighbours(NamedTuple):
    """Holds two operands that must not overlap, and the distances between their addresses at which they might."""

    output: int
    other: int
    nearest: int
    farthest: int
    may_coincide: bool


def check_operands(form: Form, layouts: dict[str, Layout], shape: Ints, labels: Mapping[str, str]) -> None:
    signature = form.signature
    for name, value in form.named_statics.items():
        if signature.STATICS[name] and value not in signature.STATICS[name]:
            raise ValueError(f"{name} must be one of {signature.STATICS[name]}, got {value!r}")
    for name in signature.REQUIRED:
        if name not in layouts:
            raise TypeError(f"{labels[name]} must be given, got None")
    check_shapes(signature, layouts, shape, labels)
    first_name, first = next(iter(layouts.items()))
    for name, layout in layouts.items():
        role, label = signature.ROLES[name], labels[name]
        if layout.device != first.device:
            raise ValueError(f"{label} must be on {first.device} like {labels[first_name]}, got {layout.device}")
        if role.is_written and not layout.writable:
            raise ValueError(f"{label} must be writable, got a read-only array")
        if role.is_written and layout.may_overlap_itself():
            raise ValueError(f"{label} must not overlap itself, got byte strides {layout.strides}")


def check_shapes(signature: type[Signature], operands: Operands, shape: Ints, labels: Mapping[str, str]) -> None:
    """Checks layouts, or tensors whose shapes may be symbolic. `shape` is that of what is dropped."""
    for name, operand in operands.items():
        role, label = signature.ROLES[name], labels.get(name, name)
        if role.shape is per_column and not shape:
            raise ValueError(f"{label} needs an input with at least one axis, got shape {shape}")
        check_shape(label, operand.shape, role.shape(operands, shape), role.broadcasts)


def check_shape(label: str, given: Sequence[int], wanted: Sequence[int], broadcasts: bool = False) -> None:
    if not broadcasts and tuple(given) != tuple(wanted):
        raise ValueError(f"{label} must have shape {tuple(wanted)}, got {tuple(given)}")
    sizes = zip(given[::-1], wanted[::-1], strict=False) if broadcasts else ()
    if len(given) > len(wanted) or any(size != 1 and size != whole for size, whole in sizes):
        raise ValueError(f"{label} must broadcast to shape {tuple(wanted)}, got {tuple(given)}")


def table_steps(table: Layout, shape: Ints, where: Where, device: str) -> Ints:
    """Check a table of keys, and give the step through it along each axis."""
    *leading, width = table.shape
    sizes = zip(leading, shape, strict=False)
    if not 2 <= width <= 5 or len(leading) > len(shape) or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(f"rng must hold keys for the first axes of shape {shape}, got shape {table.shape}")
    if table.device != device or (table.size and table.strides[-1] != table.itemsize):
        raise ValueError(f"rng must have whole keys on {device}, got byte strides {table.strides} on {table.device}")
    for axis, longest in enumerate(where.whole):
        if axis not in where.shared_axes and shape[axis] > longest:
            raise ValueError(f"samples allows {longest} elements along axis {axis}, got {shape[axis]}")
    steps = [stride // table.itemsize if size > 1 else 0 for size, stride in zip(leading, table.strides, strict=False)]
    return *steps, *(0,) * (len(shape) - len(steps))


def check_table_ids(table: Buffer) -> None:
    """Checks the ids that a traced call could not look at. It skips a GPU's, since looking would make the host wait."""
    if getattr(table, "is_cpu", True) and (lowest := np.asarray(table)[..., ID_WORD:EIGHTS_WORD].min(initial=0)) < 0:
        raise ValueError(f"each entry of samples must be in [0, {2**63}), got {lowest}")


def checked_address(label: str, tensor: Any, extent: int) -> int:
    """Returns the tensor's address. FSDP and offloading free a storage and leave the shape, so every call checks it."""
    if tensor.storage_offset() * tensor.itemsize + extent > tensor.untyped_storage().nbytes() and extent:
        raise ValueError(
            f"{label} must have memory for its {extent} bytes, "
            f"got a storage of {tensor.untyped_storage().nbytes()}: it was freed or shrunk"
        )
    return tensor.data_ptr()


def neighbours_of(roles: list[Role], layouts: list[Layout], given: list[int]) -> list[Neighbours]:
    """Returns the pairs that must not overlap among the places in `given`. A new output overlaps nothing."""
    pairs = []
    for i, j in itertools.permutations(given, 2):
        output, other = layouts[i], layouts[j]
        if roles[i].is_written and output.size and other.size:
            (low, high), (other_low, other_high) = output.span(), other.span()
            in_place = roles[i].is_data and roles[j].is_data and not roles[j].is_written
            pairs.append(Neighbours(i, j, low - other_high, high - other_low, in_place and output.same_places(other)))
    return pairs
