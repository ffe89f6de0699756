"""Works out where a NumPy array or a torch tensor lies in memory, and whether two of them overlap."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, Self

import ml_dtypes
import numpy as np

from maskless._core.mask import Ints

FLOATS = ("float32", "float64", "float16", "bfloat16")
MASK_DTYPES = ("bool", "uint8", *FLOATS, "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64")
NUMPY_DTYPES = {name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in MASK_DTYPES}
ITEM_SIZES = {name: dtype.itemsize for name, dtype in NUMPY_DTYPES.items()}

# Formatting a NumPy dtype takes longer than a small kernel.
_NUMPY_NAMES: dict[object, str] = {dtype: name for name, dtype in NUMPY_DTYPES.items()}


class TensorLike(Protocol):
    """Describes what is used of a torch tensor by the code that must not import torch."""

    ndim: int
    itemsize: int
    is_cpu: bool
    is_nested: bool
    requires_grad: bool

    @property
    def shape(self) -> Ints: ...
    @property
    def dtype(self) -> object: ...
    @property
    def device(self) -> object: ...
    @property
    def layout(self) -> object: ...
    def __getitem__(self, index: int | slice, /) -> Self: ...
    def reshape(self, *shape: int) -> Self: ...
    def stride(self) -> Ints: ...
    def numel(self) -> int: ...
    def is_neg(self) -> bool: ...
    def is_contiguous(self) -> bool: ...
    def long(self) -> Self: ...
    def item(self) -> float: ...
    def new_zeros(self, size: int, /) -> Self: ...
    def numpy(self, *, force: bool) -> np.ndarray: ...
    def data_ptr(self) -> int: ...


Buffer = np.ndarray | TensorLike


class Layout(NamedTuple):
    shape: Ints
    strides: Ints  # These are in bytes.
    dtype: str
    device: str
    writable: bool
    is_tensor: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES[self.dtype]

    def span(self) -> tuple[int, int]:
        """Returns the offsets from the first element of the first byte touched, and of the one after the last."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.itemsize

    def may_overlap_itself(self) -> bool:
        reach = self.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return self.size > 0
            reach += (size - 1) * stride
        return False

    def same_places(self, other: "Layout") -> bool:
        """Tells whether, from one address, each element of `other` lies exactly on its counterpart."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        return (
            self.shape == other.shape
            and self.itemsize == other.itemsize
            and all(size == 1 or mine == theirs for size, mine, theirs in steps)
        )


def has_addresses(layout: Layout) -> bool:
    """Tells whether `data_ptr` is a place in memory. On other devices it may be a handle, or mean nothing."""
    return layout.device.partition(":")[0] in ("cpu", "cuda")


def dtype_name(dtype: object) -> str:
    return _NUMPY_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def describe(array: Buffer) -> tuple[object, ...]:
    """Returns a hashable description, from which `layout_of` gets the rest. This runs on every call."""
    if isinstance(array, np.ndarray):
        return array.shape, array.strides, array.dtype, None, array.flags.writeable
    return array.shape, array.stride(), array.dtype, array.device


def address_of(array: Buffer) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def layout_of(name: str, description: tuple[Any, ...], dtypes: Sequence[str]) -> Layout:
    shape, strides, dtype, device, *flags = description
    if dtype_name(dtype) not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {', '.join(dtypes)}, got {dtype}")
    if device is not None:
        strides = tuple(stride * dtype.itemsize for stride in strides)
    return Layout(tuple(shape), strides, dtype_name(dtype), str(device or "cpu"), all(flags), device is not None)


def overlap(first_address: int, first: Layout, second_address: int, second: Layout) -> bool:
    """Tells whether two arrays share a byte. Interleaved ones, such as two column ranges of one matrix, do not."""

    def stand_in(address: int, layout: Layout) -> np.ndarray:
        # The stand-in is never read, so the address may be a GPU's.
        interface = {"data": (address, True), "typestr": f"V{layout.itemsize}", "version": 3}
        interface |= {"shape": layout.shape, "strides": layout.strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    pair = stand_in(first_address, first), stand_in(second_address, second)
    return np.may_share_memory(*pair, max_work=100_000)  # type: ignore[arg-type]


class Axis(NamedTuple):
    """Describes one loop of a kernel: its length, and how far each operand moves per step."""

    size: int
    steps: Ints


def merge_axes(axes: Sequence[Axis]) -> list[Axis]:
    """Drop loops of length 1, and join neighbours (outermost first) that every operand walks as one."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1].steps == tuple(step * axis.size for step in axis.steps):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.steps)
        else:
            merged.append(axis)
    return merged


def tuple_getter(
    getter: Callable[..., Callable[..., Any]], names: Sequence[str | int]
) -> Callable[[object], tuple[Any, ...]]:
    """Make an `itemgetter` or `attrgetter` that gives a tuple, also for one name or none."""
    if len(names) > 1:
        return getter(*names)
    only = getter(*names) if names else None
    return (lambda whole: ()) if only is None else (lambda whole: (only(whole),))


def axes_of(shape: Ints, strides: Sequence[Ints]) -> list[Axis]:
    return [Axis(size, tuple(steps)) for size, *steps in zip(shape, *strides, strict=True)]
