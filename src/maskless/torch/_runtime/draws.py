"""Checks the arguments that choose a mask, and makes a `Draw` of them. Nothing is drawn yet."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from maskless._core.mask import Draw, Mode, Shard, check_p, check_where, scale_of
from maskless._front.rng import check_rng
from maskless._front.samples import check_id_array, checked_ids, sample_where
from maskless.torch._internals import is_real
from maskless.torch._runtime.ambient import running, site_rate
from maskless.torch._runtime.keys import BySample, KeySource, Rng, Samples, is_capturing


def _new_draw(p: float) -> Draw:
    return Draw(None, p, scale_of(p))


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
    if running.now.rate is not None:
        p = site_rate(p, training and check_p(p))
    if rng is not None and (type(rng) is not int or not 0 <= rng < 2**64):
        check_rng(rng)
    is_everywhere = shard is None and samples is None and type(shared_axes) is tuple and not shared_axes
    if is_everywhere and training is True and type(p) is float and 0 <= p <= 1 and mode == "upscale_in_train":
        return usual_draw(p), rng  # Going through the checks below adds 3% to a small call.
    p = check_p(p)
    rate, scale = p if training else 0.0, scale_of(p, bool(training), mode)
    where = check_where(shape, shared_axes, shard)
    if samples is None:
        return Draw(None, rate, scale, where), rng
    given = samples.full_tensor() if hasattr(samples, "full_tensor") else samples
    is_unreadable = isinstance(given, Tensor) and (not is_real((given,)) or (given.is_cuda and is_capturing()))
    if is_dynamo_compiling() or is_unreadable:
        check_id_array(ids := torch.as_tensor(given))
    else:
        ids = checked_ids(given)  # type: ignore[assignment]
    return Draw(None, rate, scale, sample_where(shape, where, ids.shape[0], inner_axes)), BySample(rng, ids)
