"""Implements `sample_outputs`: it finds the batch in one call's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from maskless._front.samples import checked_ids
from maskless.torch._keyed.batches import Batch, batch_of_rows
from maskless.torch._keyed.features import Contents
from maskless.torch._probe.trees import Inputs, checked_inputs, tensors_of
from maskless.torch._runtime.keys import Rng, Samples
from maskless.torch._sampling.request import Advice, SamplingRequest, progress_bar
from maskless.torch._sampling.sampler import Ids
from maskless.torch._sampling.selecting import Select

_ADVICE = Advice(
    "If the samples do not lie along one axis, as with graphs or routed experts, leave out samples",
    "Without rng and samples, sample_outputs runs such a model with masks that are not keyed.",
)


def _batch_in(inputs: Inputs, contents: Contents | None, samples: Samples | None) -> tuple[Batch | None, list[int]]:
    """Returns the batch if a tensor shows it, and the axes of the inputs along which it may lie."""
    if samples is None and contents is None:
        return None, []
    ids = np.arange(contents.count) if contents and samples is None else checked_ids(samples)
    if not len(ids):
        raise ValueError("the batch must have one or more samples, got 0")
    shapes = [x.shape for x in tensors_of(inputs) if x.dim()]
    if contents and len(ids) == contents.count:
        is_square = samples is not None and len(ids) > 1 and shapes[0][:2] == ids.shape * 2
        return contents.batch(ids), [0, 1] if is_square else [0]
    for axis in (0, 1):
        if contents is None or any(shape[axis : axis + 1] == ids.shape for shape in shapes):
            return batch_of_rows(ids), [axis]
    raise ValueError(
        f"samples must have an id for each of the {contents and contents.count} samples, got {len(ids)}. "
        f"{_ADVICE.without_ids}"
    )


def sample_outputs(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    draws: int,
    rng: Rng = None,
    samples: Samples | None = None,
    select: Select = None,
    rate: float | None = None,
    only: Sequence[str] = (),
    progress: bool = True,
) -> Any:
    """Return the model's output under many draws of its dropout, as (draws, batch, ...). See docs/uncertainty.md.

    A draw of a sample depends only on the key, the draw's number and the sample's id. There are no gradients.

    Args:
        model: Any model, in any mode. Each draw finds it and its arguments as they were, and so does the caller.
        args: The positional arguments of one call, or a single tensor or batch object.
        kwargs: Its keyword arguments. An `attention_mask` shows the padding.
        draws: How many draws to make.
        rng: An int, a `Key`, a key tensor or a generator. By default the key follows `torch.manual_seed`.
        samples: One integer id in [0, 2**63) for each sample. By default they count from 0.
        select: A name, an index, a tuple of those, or a function that picks from the output. By default that is its
            `logits`, or its only tensor. If it picks a tuple or dict of tensors, the result is such a tuple or dict.
        rate: As in `monte_carlo`.
        only: As in `monte_carlo`.
        progress: Show a bar once a run has taken two seconds.
    """
    request, inputs = SamplingRequest(model, draws, rng, select, rate, only, _ADVICE), checked_inputs(args, kwargs)
    contents, ids = request.contents_of(inputs), Ids.OPTIONAL if samples is None else Ids.GIVEN
    batch, axes = _batch_in(inputs, contents, samples)
    with progress_bar(progress, total=request.draws, unit="draw") as bar:
        return request.draws_of(inputs, contents, batch, axes, ids, bar.update)
