"""Implements `sample_outputs`: it checks the arguments, finds the batch, and collects the draws."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maskless._core.mask import check_int
from maskless._front.samples import checked_ids
from maskless.torch._keyed.batches import Batch, batch_of_rows
from maskless.torch._keyed.block import checked_key
from maskless.torch._keyed.features import contents_of, features_of_call
from maskless.torch._keyed.records import LeftToTorchError
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._runtime.checks import check_model
from maskless.torch._runtime.keys import Rng, Samples, draw_key
from maskless.torch._sampling.block import monte_carlo
from maskless.torch._sampling.sampler import Sampler
from maskless.torch._sites.naming import named_modules
from maskless.torch._trees import Inputs, checked_inputs, tensors_of

Select = Callable[[Any], Tensor] | str | int | None
_SECONDS_BEFORE_A_BAR = 2


def _batch_in(model: nn.Module, inputs: Inputs, samples: Samples | None) -> tuple[Batch, int]:
    """Returns the batch, and its axis in the inputs."""
    innermost = dict(named_modules(model).values())[""]
    contents = contents_of(features_of_call(innermost, *inputs))
    assert contents is not None
    ids = np.arange(contents.count) if samples is None else checked_ids(samples)
    if not len(ids):
        raise ValueError("the batch must have one or more samples, got 0")
    if len(ids) == contents.count:
        return contents.batch(ids), 0
    for axis in (0, 1):
        if any(each.shape[axis : axis + 1] == ids.shape for each in tensors_of(inputs)):
            return batch_of_rows(ids), axis
    raise ValueError(f"samples must have an id for each of the {contents.count} samples, got {len(ids)}")


def _selected(output: Any, select: Select) -> object:
    if callable(select):
        return select(output)
    if select is None:
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        tensors = list(tensors_of(output if logits is None else logits))
        if len(tensors) == 1:
            return tensors[0]
    elif isinstance(select, str) and not isinstance(output, Mapping):
        return getattr(output, select, None)
    elif isinstance(output, Mapping | Sequence):
        try:
            return output[select]  # type: ignore[index]
        except LookupError:
            pass
    parts = f" with {', '.join(map(str, output))}" if isinstance(output, Mapping) else ""
    raise ValueError(f"select must pick a tensor from the model's {type(output).__name__}{parts}, got {select!r}")


def _pick(output: object, select: Select, rows: int) -> Tensor:
    picked = _selected(output, select)
    if not isinstance(picked, Tensor):
        raise TypeError(f"select must pick a tensor, got {select!r}, which gives a {type(picked).__name__}")
    if picked.shape[:1] != (rows,):
        raise ValueError(
            f"the output must have the batch of {rows} as its first axis, got shape {tuple(picked.shape)}. Pick or "
            "rearrange it with select. If the first input does not start with the batch either, give samples"
        )
    return picked


def _collected(groups: Iterable[Tensor], draws: int, progress: bool) -> Tensor:
    from tqdm.auto import tqdm  # Nothing else needs it, and in a notebook it loads the widgets.

    outputs, done = torch.empty(0), 0
    with tqdm(total=draws, unit="draw", leave=False, delay=_SECONDS_BEFORE_A_BAR, disable=not progress) as bar:
        for group in groups:
            outputs = outputs if done else group.new_empty(draws, *group.shape[1:])
            if group.shape[1:] != outputs.shape[1:]:
                shapes = tuple(outputs.shape[1:]), tuple(group.shape[1:])
                raise ValueError(f"the output must have one shape in all draws, got {shapes[0]} and {shapes[1]}")
            outputs[done : done + len(group)] = group
            done += len(group)
            bar.update(len(group))
    return outputs


def sample_outputs(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    draws: int,
    rng: Rng = None,
    samples: Samples | None = None,
    select: Select = None,
    rate: float | None = None,
    only: Sequence[str] = (),
    progress: bool = True,
) -> Tensor:
    """Return the model's output under many draws of its dropout, as (draws, batch, ...). See docs/uncertainty.md.

    A draw of a sample depends only on the key, the draw's number and the sample's id. There are no gradients.

    Args:
        model: Any model, in any mode. It is left as it was.
        args: The positional arguments of one call, or a single tensor.
        kwargs: Its keyword arguments. An `attention_mask` shows the padding.
        draws: How many draws to make.
        rng: An int, a `Key`, a key tensor or a generator. By default the key follows `torch.manual_seed`.
        samples: One integer id in [0, 2**63) for each sample. By default they count from 0.
        select: A name, an index or a function that picks the tensor from the output. By default that is its `logits`,
            or its only tensor.
        rate: As in `monte_carlo`.
        only: As in `monte_carlo`.
        progress: Show a bar once a run has taken two seconds.
    """
    check_model(model)
    inputs, count = checked_inputs(args, kwargs), check_int("draws", draws, 1, 2**32)
    if not (select is None or callable(select) or type(select) in (str, int)):
        raise TypeError(f"select must be a name, an index or a function, got {select!r}")
    if not isinstance(progress, bool):
        raise TypeError(f"progress must be True or False, got {progress!r}")
    batch, axis = _batch_in(model, inputs, samples)
    pick = functools.partial(_pick, select=select, rows=batch.extent.rows)
    with torch.no_grad(), monte_carlo(model, rate=rate, only=only):
        key = draw_key(None, torch.empty(0, device="cpu"), plain=True) if rng is None else checked_key(rng)
        sampler = Sampler(model, inputs, axis, pick, key, batch, count)
        try:
            return _collected(sampler.groups(), count, progress)
        except (LeftToTorchError, MisfitError) as error:
            if rng is not None or samples is not None:
                error.add_note(
                    "Without rng and samples, sample_outputs runs such a model with masks that are not keyed."
                )
                raise
        return _collected((sampler.call()[None] for _ in range(count)), count, progress)
