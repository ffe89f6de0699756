"""Runs operations on DTensors. Each rank works on its own piece, with its part of the whole tensor's mask."""

import math
import numbers
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from maskless._core.mask import Draw, Key
from maskless.torch._internals import broadcast_from_first
from maskless.torch._runtime.keys import BySample, Chosen, KeySource, draw_key, key_tensor
from maskless.torch._runtime.operation import Operation, Tensors

Splits = list[int | None]  # It holds the axis that each mesh dimension splits, counted from the end.


def apply_sharded(
    operation: Operation, draw: Draw, inputs: Tensors, rng: KeySource, dispatch: Callable[..., Tensors]
) -> Tensors:
    mesh = next(tensor.device_mesh for tensor in inputs if isinstance(tensor, DTensor))
    if draw.where.whole and (type(rng) not in (BySample, Chosen) or any(draw.where.start)):
        raise ValueError(f"shard must be None for a DTensor, which has its own, got start {draw.where.start}")
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError(f"{operation.inputs[0]} must be on a mesh that includes this rank, got {mesh}")
    inputs = [_on_mesh(name, tensor, mesh) for name, tensor in zip(operation.inputs, inputs, strict=True)]
    first, splits = inputs[0], _choose_splits(operation, inputs)
    pieces: Tensors = [
        _piece(operation, name, tensor, first, splits) for name, tensor in zip(operation.inputs, inputs, strict=True)
    ]

    whole = tuple(operation.dropped_shape(inputs))
    start, axis = _start(whole, splits, mesh, coordinate), draw.where.sample_axis
    rng = _common_key(rng, mesh, pieces[0]) if draw.p else None
    if draw.p and axis is not None:
        table = draw_key(rng, pieces[0], plain=False)
        for each in (each for each, size in enumerate(table.shape[:-1]) if size > 1 or each == axis):
            table = table.narrow(each, start[each], pieces[0].shape[each])
        rng = Chosen(table)
    draw = draw._replace(where=draw.where._replace(whole=draw.where.whole or whole, start=start))
    outputs = dispatch(operation, pieces, draw, rng)

    placements = [Replicate() if axis is None else Shard(first.dim() + axis) for axis in splits]
    results = []
    for output in outputs:
        shape = torch.Size(first.shape if -1 in splits else (*first.shape[:-1], *output.shape[-1:]))
        stride = torch.empty(shape, device="meta").stride()
        results.append(DTensor.from_local(output.contiguous(), mesh, placements, shape=shape, stride=stride))
    return results


def _on_mesh(name: str, tensor: Tensor | None, mesh: DeviceMesh) -> DTensor | None:
    if tensor is None or (isinstance(tensor, DTensor) and tensor.device_mesh == mesh):
        return tensor
    if isinstance(tensor, DTensor) or tensor.requires_grad:
        raise TypeError(f"{name} must be a DTensor on {mesh}, got {getattr(tensor, 'device_mesh', 'a plain tensor')}")
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def _choose_splits(operation: Operation, inputs: Tensors) -> Splits:
    """Keep the first input where it is. Where it is whole or partial, follow the others, to gather nothing."""
    first = inputs[0]
    splits: Splits = []
    guides = [each for name, each in zip(operation.inputs, inputs, strict=True) if name in ("residual", "mask", "bias")]
    for dimension in range(first.device_mesh.ndim):
        axes = [
            each.placements[dimension].dim % each.dim() - each.dim()
            for each in (first, *guides)
            if each is not None and type(each.placements[dimension]) is Shard
        ]
        splits.append(axes[0] if axes else None)
        pieces = math.prod(first.device_mesh.size(other) for other, axis in enumerate(splits) if axis == splits[-1])
        if axes and not operation.can_split(inputs, axes[0], pieces):
            splits[-1] = None
    return splits


def _piece(operation: Operation, name: str, tensor: DTensor | None, first: DTensor, splits: Splits) -> Tensor | None:
    """Returns this rank's piece. An input that all ranks along a split use whole gets a partial gradient from each."""
    if tensor is None:
        return None
    placements: list[Placement] = []
    for axis in splits:
        present = axis is not None and operation.follows(name, axis) and -axis <= tensor.dim()
        if axis is not None and present and (tensor.shape[axis] != 1 or first.shape[axis] == 1):
            placements.append(Shard(tensor.dim() + axis))
        else:
            placements.append(Replicate())
    pairs = zip(placements, splits, strict=True)
    for_gradient = [each if axis is None or isinstance(each, Shard) else Partial() for each, axis in pairs]
    return tensor.redistribute(placements=placements).to_local(grad_placements=for_gradient)


def _start(whole: Sequence[int], splits: Splits, mesh: DeviceMesh, coordinate: Sequence[int]) -> tuple[int, ...]:
    """Returns where this rank's piece starts. DTensor splits as `torch.chunk` does, by each mesh dimension in turn."""
    start, sizes = [0] * len(whole), list(whole)
    for dimension, axis in enumerate(splits):
        if axis is not None:
            chunk = -(-sizes[axis] // mesh.size(dimension))
            skipped = min(sizes[axis], chunk * coordinate[dimension])
            start[axis] += skipped
            sizes[axis] = min(chunk, sizes[axis] - skipped)
    return tuple(start)


def _common_key(rng: KeySource, mesh: DeviceMesh, like: Tensor) -> KeySource:
    """Every rank draws, so that generators stay in step, and all use the key of the mesh's first rank."""
    if isinstance(rng, BySample):
        return BySample(_common_key(rng.rng, mesh, like), rng.ids)
    if isinstance(rng, Chosen | Key | numbers.Integral | Tensor):
        return rng.full_tensor() if isinstance(rng, DTensor) else rng
    key = key_tensor(draw_key(rng, like, plain=False), like.device)
    assert key is not None
    for dimension in range(mesh.ndim):
        key = broadcast_from_first(key, mesh, dimension)
    return key
