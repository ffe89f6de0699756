"""Implements `check_keyed`, which runs a batch in several ways and finds the first module that can tell them apart."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, jit, nn

from maskless.torch._batch_norms import mixes_samples
from maskless.torch._keyed.batches import Batch, batch_of_rows, batch_of_tokens, checked_batch
from maskless.torch._keyed.block import checked_key, open_block
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._probe.restoring import run_apart
from maskless.torch._probe.rows import Cut, guessed_cuts, rows_of, selected
from maskless.torch._probe.trees import Inputs, checked_inputs, copied, is_close, leaves_of, tensors_of
from maskless.torch._runtime.checks import check_model
from maskless.torch._sites.naming import named_modules
from maskless.torch._warnings import label

_OPTIONS = ("rng", "samples", "positions", "folded", "batch_axis", "unbatched")
_TOLERANCE = 1e-3  # Rounding stays well below this share of the norm, and another mask goes well above.
_CURES = {
    "noise": "It draws random numbers that keyed does not choose, or changes its own state",
    "a batch norm": "Freeze it with eval(), or use a norm that works on one sample",
    "a folded axis": "Its dropout does not have the batch where keyed was told: see folded, batch_axis and unbatched",
    "padding": "Give keyed the positions, and see that the model masks padding and gets its own position_ids",
    "mixed samples": "It computes something from the whole batch",
}


@dataclass(frozen=True)
class KeyedReport:
    """Is true if each sample's output was the same in every run. If not, it names the first `module` and a `cause`."""

    module: str | None
    cause: str | None
    message: str

    def __bool__(self) -> bool:
        return self.module is None

    def __str__(self) -> str:
        return self.message


class _Part(NamedTuple):
    """Describes one run, as rows and tokens of the whole batch."""

    title: str
    rows: np.ndarray
    tokens: np.ndarray | None = None


class _Outputs(NamedTuple):
    by_call: dict[tuple[int, int], list[Tensor]]  # The keys are a module's id and how often it had been called.
    droppers: set[int]


@dataclass
class _Checker:
    model: nn.Module
    inputs: Inputs
    key: tuple[int, int]
    batch: Batch
    options: dict[str, Any]
    cut: Cut
    width: int  # This counts the tokens in a row, and is 0 if that is not known.

    def _batch(self, part: _Part) -> Batch:
        batch = self.batch.subset(part.rows)
        if part.tokens is None or batch.runs is None:
            return batch
        ids, shifts = (each[:, part.tokens] for each in batch.by_token())
        return batch_of_tokens(ids, shifts + part.tokens)

    def run(self, part: _Part, seed: int = 0) -> _Outputs:
        by_call, counts = dict[tuple[int, int], list[Tensor]](), Counter[int]()

        def record(module: nn.Module, args: object, output: object) -> None:
            by_call[id(module), counts[id(module)]] = [each.clone() for each in tensors_of(output) if each.dim()]
            counts[id(module)] += 1

        def run_keyed() -> _Outputs:
            for each in self.model.modules():
                if not isinstance(each, jit.ScriptModule | nn.modules.lazy.LazyModuleMixin):
                    each.register_forward_hook(record)  # The hook goes when the model is put back.
            torch.default_generator.manual_seed(seed)
            with open_block(self.model, self.key, self._batch(part), **self.options) as block:
                self.model(*args, **kwargs)
            return _Outputs(by_call, set(block.counts))

        args, kwargs = copied(rows_of(self.inputs, self.cut, part.rows, part.tokens, self.width))
        return run_apart(run_keyed, self.model, leaves_of(self.inputs))

    def _selections(self, whole: Tensor, found: Tensor, part: _Part) -> Iterator[Tensor]:
        """Yields each way to take this part out of a tensor of the whole batch that gives the shape of `found`."""
        rows = self.batch.extent.rows
        for axis in (axis for axis, size in enumerate(whole.shape) if not size % rows):
            taken = selected(whole.unflatten(axis, (rows, -1)), axis, part.rows).flatten(axis, axis + 1)
            for each, sizes in enumerate(zip(taken.shape, found.shape, strict=False)):
                if part.tokens is not None and sizes == (self.width, len(part.tokens)):
                    taken = selected(taken, each, part.tokens)
            if taken.shape == found.shape:
                yield taken

    def agree(self, whole: Tensor, found: Tensor, part: _Part) -> bool | None:
        """Returns None for tensors that do not hold the batch."""
        selections = list(self._selections(whole, found, part))
        if selections and whole.shape == found.shape:
            selections.append(whole)  # A length may be a multiple of the batch's by chance.
        return any(is_close(each, found, _TOLERANCE) for each in selections) if selections else None

    def first_difference(self, whole: _Outputs, found: _Outputs, part: _Part) -> int | None:
        """Returns the id of the first module whose output differs, unless the model's own output agrees."""
        verdicts = {
            call: {self.agree(*pair, part) for pair in zip(tensors, found.by_call.get(call, ()), strict=False)} - {None}
            for call, tensors in whole.by_call.items()
        }
        if verdicts.get((id(self.model), 0)) == {True}:
            return None
        return next((module for (module, _), verdict in verdicts.items() if False in verdict), None)


def _parts(batch: Batch, real: np.ndarray | None) -> Iterator[_Part]:
    rows = np.arange(batch.extent.rows)
    if len(rows) > 1:
        yield _Part("reordered", np.roll(rows, 1))
        yield from (_Part("split", piece) for piece in np.split(rows, [1]))
    if real is None:
        return
    ids = batch.by_token()[0] if batch.runs else np.zeros(real.shape, np.int64)
    samples = [(row, real[row] & (ids[row] == each)) for row in rows for each in np.unique(ids[row][real[row]])]
    shortest, latest = min(samples, key=lambda each: each[1].sum()), max(samples, key=lambda each: each[1].argmax())
    for row, tokens in (latest, shortest):
        if not tokens.all():
            yield _Part("alone and unpadded", rows[row : row + 1], np.flatnonzero(tokens))


def _real_tokens(inputs: Inputs, batch: Batch) -> np.ndarray | None:
    """Marks the tokens that are not padding, if the inputs or the positions show them."""
    for named in (inputs[1], *(each for each in inputs[0] if isinstance(each, Mapping))):
        if isinstance(mask := named.get("attention_mask"), Tensor) and mask.dim() == 2 and mask.any():
            return mask.numpy(force=True) != 0
    return None if batch.runs is None else batch.by_token()[1] + np.arange(batch.extent.tokens) >= 0


def _cause(module: nn.Module, drops: bool, part: _Part) -> str:
    if part.title == "again":
        return "noise"
    if any(map(mixes_samples, module.modules())):
        return "a batch norm"
    return "padding" if part.tokens is not None else "a folded axis" if drops else "mixed samples"


def check_keyed(
    model: nn.Module, args: Sequence[Any] | Tensor = (), kwargs: Mapping[str, Any] | None = None, **keyed_options: Any
) -> KeyedReport:
    """Tell whether a sample's output inside `keyed` depends on its batch, and where. See docs/samples.md.

    The batch is run whole, again, reordered, split, and without padding. The model is left as it was.

    Args:
        model: A patched model, in the mode that it will run in.
        args: The positional arguments of one call, for a batch of different samples.
        kwargs: Its keyword arguments. An `attention_mask` shows the padding.
        keyed_options: The arguments of `keyed`. By default the key is 0 and the ids count from 0.
    """
    check_model(model)
    inputs, options = checked_inputs(args, kwargs), dict(keyed_options)
    if unknown := options.keys() - set(_OPTIONS):
        raise TypeError(f"keyed_options must be among {_OPTIONS}, got {min(unknown)}")
    input_axis = axis if type(axis := options.get("batch_axis")) is int else 0
    if (first := next((each for each in tensors_of(inputs) if each.dim()), None)) is None:
        raise ValueError(f"args or kwargs must hold a tensor with a batch axis, got {args!r} and {kwargs!r}")
    samples, positions = options.pop("samples", None), options.pop("positions", None)
    rows = np.arange(first.shape[input_axis if input_axis < first.dim() else 0])
    batch = checked_batch(rows if samples is None else samples, positions) or batch_of_rows(rows)
    real, modules = _real_tokens(inputs, batch), named_modules(model)
    if not (parts := list(_parts(batch, real))):
        raise ValueError(f"the batch must have two or more samples, got {batch.extent.rows}")
    key, width = checked_key(options.pop("rng", 0)), 0 if real is None else real.shape[1]
    checker = _Checker(
        model, inputs, key, batch, options, next(guessed_cuts(inputs, batch.extent.rows, input_axis)), width
    )
    again = _Part("again", np.arange(batch.extent.rows))
    try:
        whole = checker.run(again)
        for part in itertools.chain([again], parts):
            number = checker.first_difference(whole, checker.run(part, seed=int(part is again)), part)
            if number is not None:
                (name, module), cause = modules[number], _cause(modules[number][1], number in whole.droppers, part)
                text = f"A sample's output first differs in {label(name, module)} when it is run {part.title}."
                return KeyedReport(name, cause, f"{text} The likely cause is {cause}. {_CURES[cause]}.")
    except MisfitError as error:
        return KeyedReport(error.site_name, "a folded axis", f"The likely cause is a folded axis: {error}.")
    ways = ", ".join(dict.fromkeys(part.title for part in parts))
    note = "" if whole.droppers else " Nothing was dropped: is the model in training?"
    return KeyedReport(None, None, f"Each sample's output is the same when it is run again, {ways}.{note}")
