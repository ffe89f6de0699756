"""Implements `sample_outputs`: it checks the arguments, finds the batch, and collects the draws."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maskless._core.mask import check_int
from maskless._front.samples import checked_ids
from maskless.torch._keyed import passes
from maskless.torch._keyed.batches import Batch, batch_of_rows
from maskless.torch._keyed.block import checked_key
from maskless.torch._keyed.features import contents_of, features_of_call
from maskless.torch._keyed.placing import OPTIONS_OF_KEYED
from maskless.torch._keyed.probing import NOT_PROBED
from maskless.torch._keyed.records import LeftToTorchError
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._probe.restoring import GENERATORS, Changes, Snapshot, without_gradients
from maskless.torch._probe.trees import Inputs, checked_inputs, leaves_of, tensors_of
from maskless.torch._runtime.checks import check_model
from maskless.torch._runtime.keys import Rng, Samples, draw_key
from maskless.torch._sampling.block import TURN, turn_dropout_on
from maskless.torch._sampling.sampler import Sampler
from maskless.torch._sites.leftovers import named_by
from maskless.torch._sites.naming import named_modules

Select = Callable[[Any], Tensor] | str | int | None
_SECONDS_BEFORE_A_BAR = 2
_NO_IDS = "If the samples do not lie along one axis, as with graphs or routed experts, leave out samples"
_NO_KEY = "Without rng and samples, sample_outputs runs such a model with masks that are not keyed."


def _batch_in(model: nn.Module, inputs: Inputs, samples: Samples | None) -> tuple[Batch | None, list[int]]:
    """Returns the batch if a tensor shows it, and the axes of the inputs along which it may lie."""
    innermost = dict(named_modules(model).values())[""]
    contents = contents_of(features_of_call(innermost, *inputs))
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
        f"samples must have an id for each of the {contents and contents.count} samples, got {len(ids)}. {_NO_IDS}"
    )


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


def _pick(output: object, select: Select) -> Tensor:
    if not isinstance(picked := _selected(output, select), Tensor):
        raise TypeError(f"select must pick a tensor, got {select!r}, which gives a {type(picked).__name__}")
    return picked


def _collected(groups: Iterable[Tensor], draws: int, rows: int | None, progress: bool) -> Tensor:
    """`rows` is the length that the output's first axis must have, if any."""
    from tqdm.auto import tqdm  # Nothing else needs it, and in a notebook it loads the widgets.

    outputs, done = torch.empty(0), 0
    with tqdm(total=draws, unit="draw", leave=False, delay=_SECONDS_BEFORE_A_BAR, disable=not progress) as bar:
        for group in groups:
            if rows is not None and group.shape[1:2] != (rows,):
                raise MisfitError(
                    f"the output must have the batch of {rows} as its first axis, got shape {tuple(group.shape[1:])}. "
                    "Pick or rearrange it with select"
                )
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
) -> Tensor:
    """Return the model's output under many draws of its dropout, as (draws, batch, ...). See docs/uncertainty.md.

    A draw of a sample depends only on the key, the draw's number and the sample's id. There are no gradients.

    Args:
        model: Any model, in any mode. Each draw finds it and its arguments as they were, and so does the caller.
        args: The positional arguments of one call, or a single tensor or batch object.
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
    batch, axes = _batch_in(model, inputs, samples)
    rows = batch.extent.rows if batch and samples is not None else None
    with TURN, Changes() as changes, changes:
        key = draw_key(None, torch.empty(0, device="cpu"), plain=True) if rng is None else checked_key(rng)
        passes.set_aside(changes)
        without_gradients(changes)
        turn_dropout_on(changes, model, rate, only)
        objects = [leaf for leaf in leaves_of(inputs) if not isinstance(leaf, Tensor)]
        snapshot = Snapshot(model.modules(), objects + named_by(model.modules(), GENERATORS))
        changes.append(snapshot.put_back)
        sampler = Sampler(
            model, inputs, snapshot, functools.partial(_pick, select=select), key, batch, axes, rows is not None
        )
        while True:  # Each error that the caller's arguments allow for takes away its own cause.
            try:
                return _collected(sampler.groups(count), count, rows, progress)
            except MisfitError as error:
                if samples is not None or sampler.batch is None:
                    raise ValueError(f"{str(error).removesuffix(OPTIONS_OF_KEYED)}. {_NO_IDS}") from None
                sampler = replace(sampler, batch=None, found=NOT_PROBED)
            except LeftToTorchError as error:
                if rng is not None or samples is not None or sampler.key is None:
                    error.add_note(_NO_KEY)
                    raise
                sampler = replace(sampler, key=None, batch=None, block=None)
