"""Implements `sample_batches`: it turns each batch into a call, and counts the samples for their ids."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from maskless.torch._probe.trees import Inputs, checked_inputs, tensors_of
from maskless.torch._runtime.keys import Rng
from maskless.torch._sampling.request import Advice, SamplingRequest, progress_bar
from maskless.torch._sampling.sampler import Ids
from maskless.torch._sampling.selecting import Picked, Select

_Batch = TypeVar("_Batch")
_LABELS = ("labels", "label", "label_ids")
_ADVICE = Advice(
    "Leave out rng to run such a model all the same, with draws that depend on the batches",
    "Without rng, sample_batches runs such a model with masks that are not keyed.",
)
_OTHER_CALLS = (
    "sample_batches gives the model a mapping as keyword arguments, or else the batch or its first item. "
    "If it needs another call, give inputs=, a function from a batch to (args, kwargs)"
)


def _usual_call(model: nn.Module, batch: Any) -> Inputs:
    if isinstance(batch, Mapping):
        if all(isinstance(each, list) for each in batch.values()) and not tensors_of(batch):
            raise TypeError(f'a batch must hold tensors, got only lists in {list(batch)}. Use return_tensors="pt"')
        # Without its labels, BART would silently give its decoder the encoder's tokens.
        is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        needed = ["labels"] if is_encoder_decoder and "decoder_input_ids" not in batch else []
        return checked_inputs((), {name: each for name, each in batch.items() if name in needed or name not in _LABELS})
    if not isinstance(batch, tuple | list) or isinstance(batch, PackedSequence):
        return (batch,), {}
    if not batch or isinstance(batch[0], str | int | float):
        raise TypeError(f"a batch must start with the model's input, got {batch[:1]!r}. Say how to call with inputs")
    return (batch[0],), {}


def _given_call(inputs: Callable[[Any], Any], batch: object) -> Inputs:
    call = inputs(batch)
    if not (isinstance(call, tuple) and len(call) == 2 and isinstance(call[1], Mapping | None)):
        raise TypeError(f"inputs must return (args, kwargs), such as ((x, y), {{}}), got a {type(call).__name__}")
    return checked_inputs(*call)


def _batches_with_draws(
    request: SamplingRequest, batches: Iterable[_Batch], inputs: Callable[[_Batch], Any] | None
) -> Iterator[tuple[_Batch, Picked]]:
    ids, first_id = Ids.OPTIONAL if request.rng is None else Ids.PROVED, 0
    for batch in batches:
        call = _given_call(inputs, batch) if inputs else _usual_call(request.model, batch)
        contents, samples = request.contents_of(call), None
        if contents is not None:
            if not contents.count:
                raise ValueError("each batch must have one or more samples, got 0")
            samples = contents.batch(np.arange(first_id, first_id := first_id + contents.count))
        elif ids is Ids.PROVED:
            raise ValueError(f"no tensor shows the samples of a {type(batch).__name__}. {_ADVICE.without_ids}")
        try:
            draws = request.draws_of(call, contents, samples, [0], ids)
        except TypeError as error:
            if inputs is None:
                error.add_note(_OTHER_CALLS)
            raise
        yield batch, draws


def sample_batches(
    model: nn.Module,
    batches: Iterable[_Batch],
    *,
    draws: int,
    rng: Rng = None,
    inputs: Callable[[_Batch], tuple[Any, Mapping[str, Any] | None]] | None = None,
    select: Select = None,
    rate: float | None = None,
    only: Sequence[str] = (),
    progress: bool = True,
) -> Iterator[tuple[_Batch, Any]]:
    """Yield each batch with the model's outputs for it, as (draws, batch, ...). See docs/uncertainty.md.

    A sample's id is its place in the whole, so with `rng` its draws do not depend on the batch size. Between batches,
    the model is as you gave it.

    Args:
        model: Any model, in any mode.
        batches: Any iterable, such as a `DataLoader`. A mapping is the model's keyword arguments, less its labels.
            A tensor or another object is the one argument, and so is the first item of a tuple or list.
        draws: How many draws to make.
        rng: An int, a `Key`, a key tensor or a generator. With one, a model whose draws would depend on the batches
            is refused. By default the key follows `torch.manual_seed`.
        inputs: A function that gives `(args, kwargs)` for a batch of any other kind.
        select: As in `sample_outputs`.
        rate: As in `monte_carlo`.
        only: As in `monte_carlo`.
        progress: Show a bar once the loop has taken two seconds.
    """
    # A data set that is read by index is no `Iterable`, and would give single samples.
    if isinstance(batches, Tensor | np.ndarray | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, got a {type(batches).__name__}. "
            "Give a DataLoader, a list, or x.split(size) for a tensor"
        )
    if not (inputs is None or callable(inputs)):
        raise TypeError(f"inputs must be a function, got {inputs!r}")
    request = SamplingRequest(model, draws, rng, select, rate, only, _ADVICE, droppers=set())
    return _batches_with_draws(request, progress_bar(progress, iterable=batches, unit="batch"), inputs)
