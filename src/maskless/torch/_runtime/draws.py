"""Checks the arguments that choose a mask, and makes a `Draw` of them. Nothing is drawn yet."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from maskless._core.mask import EVERYWHERE, Draw, Mode, Shard, check_p, check_where, scale_of
from maskless._front.rng import check_rng
from maskless._front.samples import check_id_array, checked_ids, sample_where
from maskless.torch._internals import is_real
from maskless.torch._runtime.keys import BySample, KeySource, Rng, Samples


def _new_draw(p: float, training: bool = True, mode: Mode = "upscale_in_train") -> Draw:
    return Draw(None, p if training else 0.0, scale_of(p, training, mode))


_known_draw = functools.lru_cache(maxsize=4096)(_new_draw)  # Making a draw takes half a microsecond.


def usual_draw(p: float) -> Draw:
    return _new_draw(p) if is_dynamo_compiling() else _known_draw(p)


def checked_draw(
    shape: Sequence[int],
    p: float,
    training: bool,
    rng: Rng,
    shared_axes: Sequence[int],
    mode: Mode,
    shard: Shard | None,
    samples: Samples | None,
    inner_axes: int = 0,
) -> tuple[Draw, KeySource]:
    """Give the draw, whose `p` is 0 if nothing is dropped, and what its key will come from."""
    if rng is not None:
        check_rng(rng)
    is_known = type(mode) is str and not is_dynamo_compiling()
    draw = (_known_draw if is_known else _new_draw)(check_p(p), bool(training), mode)
    where = check_where(shape, shared_axes, shard)
    if samples is None:
        return draw if where is EVERYWHERE else Draw(None, draw.p, draw.scale, where), rng
    given = samples.full_tensor() if hasattr(samples, "full_tensor") else samples
    if is_dynamo_compiling() or (isinstance(given, Tensor) and not is_real((given,))):
        check_id_array(ids := torch.as_tensor(given))
    else:
        ids = checked_ids(given)  # type: ignore[assignment]
    return Draw(None, draw.p, draw.scale, sample_where(shape, where, ids.shape[0], 0, inner_axes)), BySample(rng, ids)
