"""Provides the dropout of Paddle's fused XPU kernels."""

import math
from dataclasses import dataclass

from maskless._core.layout import Buffer, dtype_name
from maskless._core.mask import Draw, check_int, check_p, scale_of
from maskless._front.frameworks import check_buffer, loaded_torch
from maskless._ops.elementwise import DropoutForward
from maskless.compat._buffers import Named, fresh_key, launch, on_gpu

__all__ = ["DropoutParam", "dropout", "dropout_grad"]


@dataclass
class DropoutParam:
    dropout_prob: float = 0.5
    is_upscale_in_train: bool = False
    is_test: bool = False
    fix_seed: bool = False
    tensor_seed: Buffer | None = None
    seed_val: int = 0

    def __post_init__(self) -> None:
        check_p(self.dropout_prob, "dropout_prob")


def _undrawn(param: DropoutParam) -> Draw:
    """Returns the draw without its key. Its `p` is 0 in the cases that leave the mask alone."""
    if not isinstance(param, DropoutParam):
        raise TypeError(f"param must be a DropoutParam, got {param!r}")
    p = check_p(param.dropout_prob, "dropout_prob")
    scale = scale_of(p, not param.is_test, "upscale_in_train" if param.is_upscale_in_train else "downscale_in_infer")
    return Draw(None, 0.0 if param.is_test else p, scale)


def _key(param: DropoutParam, x: Buffer) -> object:
    seeds = param.tensor_seed
    if seeds is None:
        seed = check_int("seed_val", param.seed_val, -(2**63)) if param.fix_seed else 0
    else:
        check_buffer("tensor_seed", seeds)
        if "int" not in dtype_name(seeds.dtype) or not math.prod(seeds.shape):
            raise TypeError(f"tensor_seed must hold integers, got {seeds.dtype} of shape {tuple(seeds.shape)}")
        if on_gpu(seeds) and on_gpu(x):  # Choosing on the device spares the host a wait.
            torch, first = loaded_torch(), seeds.reshape(-1)[:1].long()
            return torch.where(first == 0, fresh_key(seeds), torch.cat([first, torch.zeros_like(first)]))
        seed = int(seeds.reshape(-1)[0].item())
    return (seed % 2**64, 0) if seed else fresh_key(x)


def _checked_mask(mask: Buffer | None, name: str, data: Buffer) -> Named:
    check_buffer(name, data)
    mask = check_buffer("mask", mask)
    if dtype_name(mask.dtype) != dtype_name(data.dtype):
        raise TypeError(f"mask must have the dtype of {name}, {data.dtype}, got {mask.dtype}")
    return Named("mask", mask)


def dropout(x: Buffer, mask: Buffer | None, y: Buffer, param: DropoutParam) -> None:
    """Write `y`, and in training with a rate above 0 also `mask`, which may otherwise be None."""
    draw = _undrawn(param)
    mask_out, key = (_checked_mask(mask, "x", x), _key(param, x)) if draw.p else (None, None)
    launch(DropoutForward(x=Named("x", x), out=Named("y", y), mask_out=mask_out), draw._replace(key=key))


def dropout_grad(dy: Buffer, mask: Buffer | None, dx: Buffer, param: DropoutParam) -> None:
    draw = _undrawn(param)
    if 0 < draw.p < 1:
        launch(DropoutForward(x=Named("dy", dy), mask=_checked_mask(mask, "dy", dy), out=Named("dx", dx)), draw)
    else:  # At a rate of 1, any key drops everything.
        launch(DropoutForward(x=Named("dy", dy), out=Named("dx", dx)), draw._replace(key=(0, 0) if draw.p else None))
