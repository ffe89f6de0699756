"""Keys each micro-batch of a training run.

A micro-batch is one block, so whatever restores the generator inside it, as a cached loss does, replays its masks. A
library's model may get the samples in chunks, or several views of them at once. So at each call of such an entry, the
block is given the ids of the samples that come next: they go round in order, and each round is another view.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from maskless.torch._internals import is_compiled_wrapper, outside_dispatch_modes
from maskless.torch._keyed.batches import Batch
from maskless.torch._keyed.block import change_members, open_block
from maskless.torch._keyed.features import Contents, contents_of, features_of_call
from maskless.torch._keyed.options import checked_options
from maskless.torch._keyed.placing import OPTIONS_OF_KEYED
from maskless.torch._keyed.probing import probed
from maskless.torch._keyed.records import KeyedBlock, Members
from maskless.torch._keyed.sites import MisfitError
from maskless.torch._keyed.survey import is_unpatched
from maskless.torch._patch.classes import own_class, patch_of
from maskless.torch._patch.model import patch
from maskless.torch._runtime.keys import in_backward
from maskless.torch._sites.leftovers import draws_single_numbers
from maskless.torch._sites.naming import named_modules
from maskless.torch._trainers.layer_drop import python_seeded, seeded_in
from maskless.torch._warnings import warn_once

_VIEW_BIT, _ENTRY_BIT = 32, 52  # An id holds a sample's place in its step, then its view, and then the entry's number.
_UNLIKE_THE_CHECK = (
    "The samples that the run was checked with were not like these. Give all samples equally many rows, "
    "or set that dropout's rate to 0"
)


def given_options(folded: object, batch_axis: object, unbatched: object) -> dict[str, Any]:
    options = {"folded": folded, "batch_axis": batch_axis, "unbatched": unbatched}
    return {name: value for name, value in options.items() if value is not None}


def ensure_patched(model: nn.Module) -> bool:
    """Patches any new modules, such as adapters, with the options of the rest. Tells whether there were some."""
    if is_needed := any(map(is_unpatched, model.modules())):
        variants = [each.variant for each in map(patch_of, model.modules()) if each and not each.variant.role]
        fuse = not variants or any(each.parts is not None for each in variants)
        patch(model, fuse=fuse, skip=any(each.gates is not None for each in variants))
    return is_needed


def _is_a_librarys_model(module: nn.Module) -> bool:
    is_sentence_model = any(each.__module__.startswith("sentence_transformers.") for each in type(module).__mro__)
    return hasattr(module, "encode" if is_sentence_model else "main_input_name")


@dataclass(eq=False)
class _Entry:
    """Describes a module that takes samples along axis 0 of its arguments."""

    module: nn.Module
    hooked: nn.Module  # This is the compiled wrapper around it, if there is one, so that Dynamo sees no hook.
    number: int
    is_probed: bool


def _entries(model: nn.Module, root: nn.Module | None, is_probed: bool) -> list[_Entry]:
    modules, names = named_modules(model), set[str]()
    entries, compiled = list[_Entry](), set[nn.Module]()
    innermost = dict(modules.values())  # A wrapper has the name of what it wraps.
    for name, module in modules.values():
        is_wanted = module is root or _is_a_librarys_model(innermost[name])
        if is_wanted and name not in names and module not in compiled:
            wrappers = [each for own, each in modules.values() if own == name and is_compiled_wrapper(each)]
            entries.append(_Entry(innermost[name], next(iter(wrappers), innermost[name]), len(entries) + 1, is_probed))
            compiled.update(part for each in wrappers for part in each.modules())
            names.add(name)
    return entries


class RowLayout(NamedTuple):
    """Says which rows are whose. No tensor shows that, so a run tries each that could apply."""

    counts_rows: bool = True  # Places count the rows or packed sequences of a batch, and not what was collated.
    rows_in_turn: int = 1  # An entry gets this many rows of one sample before it gets the next sample's.
    is_by_view: bool = False  # This is `Member.is_by_view` for all sites.
    closes_holes: bool = False  # Padding that comes after virtual tokens takes up no positions.


def without_foreign_wrappers(wrapped: nn.Module, model: nn.Module) -> nn.Module:
    """Leaves out a wrapper that would enter the modules' names, such as DeepSpeed's engine."""
    return next((outer for outer in wrapped.modules() if named_modules(outer).get(id(model), "?")[0] == ""), model)


class Run:
    def __init__(
        self, model: nn.Module, root: nn.Module | None, options: dict[str, Any], pad_token: int | None
    ) -> None:
        """`root` is the module that the trainer calls with each batch, if it does. `options` are those of `keyed`."""
        ensure_patched(model)
        modules = named_modules(model)
        checked_options(modules, {}, **options)
        self.model, self.root, self.options, self.pad_token = model, root, options, pad_token
        self.layout, self.probed, self.is_checked = RowLayout(), Members(), False
        self.seeds_python = self.has_met_holes = False
        self._entries = _entries(model, root, is_probed=bool(options))
        self._drawing = [each for each in modules.values() if draws_single_numbers(own_class(each[1]))]
        self.block: KeyedBlock

    def contents_of(self, batch: object, samples: int | None) -> Contents:
        """Returns what gets places in the step. `samples` says how many were collated, if that is known."""
        contents = contents_of(batch, self.pad_token, self.layout.closes_holes)
        if contents is not None and (self.layout.counts_rows or samples in (None, contents.count)):
            return contents
        if samples is None:
            raise ValueError(f"a batch must hold a tensor, or come from a DataLoader, got {type(batch).__name__}")
        return Contents(samples)

    @contextlib.contextmanager
    def micro_batch(
        self, key: tuple[int, int], places: np.ndarray, contents: Contents, is_watched: bool = True
    ) -> Iterator[None]:
        self._places, self.rows_by_entry = places, Counter[int]()
        self._outer = self._batch_of(contents, 0)
        self._calls: list[Counter[int] | None] = []  # The outermost of the running entries has the counts around it.
        self._dropping = set[int]()
        self.real_tokens: np.ndarray | None = None  # This marks those of the running entry that are not padding.
        with contextlib.ExitStack() as hooks:
            for entry in self._entries:
                enter = torch.compiler.disable(lambda _, args, kwargs, entry=entry: self._enter(entry, args, kwargs))
                hooks.enter_context(entry.hooked.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                leave = torch.compiler.disable(lambda *_, entry=entry: self._leave(entry))
                hooks.enter_context(entry.hooked.register_forward_hook(leave, always_call=True))
            for name, module in self._drawing:
                hooks.enter_context(seeded_in(module, name, key))
            if self.seeds_python:
                hooks.enter_context(python_seeded(key))
            self.block = hooks.enter_context(
                open_block(self.model, key, self._outer, self.probed, is_watched, **self.options)
            )
            self.block.seeds_python = self.seeds_python
            self._apply_layout()
            try:
                yield
            except MisfitError as error:
                if self.is_checked:  # Lightning raises this very error, whatever a callback does.
                    error.args = (f"{str(error).removesuffix(OPTIONS_OF_KEYED)}. {_UNLIKE_THE_CHECK}",)
                raise
        if self.block.has_cpu_noise:  # Seeding would give every micro-batch the same noise.
            self._drawing = []
        for rows in (self.rows_by_entry[number] for number in self._dropping if self.is_checked):
            if rows % (len(places) * self.layout.rows_in_turn):
                raise ValueError(f"the model got {rows} rows for {len(places)} samples. {_UNLIKE_THE_CHECK}")

    def _apply_layout(self) -> None:
        if self.layout.is_by_view:
            self.block.members.update({key: one._replace(is_by_view=True) for key, one in self.block.members.items()})

    def _batch_of(self, contents: Contents, entry: int) -> Batch:
        if contents.has_holes and not self.has_met_holes:
            message = "a batch has padding between a sample's tokens. Their masks change with the amount of it"
            warn_once(self.model, "holes", message)
        in_turn = self.layout.rows_in_turn if entry else 1
        turns, within = np.divmod(self.rows_by_entry[entry] + np.arange(contents.count), in_turn)
        rounds, samples = np.divmod(turns, max(1, len(self._places)))
        if not in_backward():
            self.rows_by_entry[entry] += contents.count
        self._ids = self._places[samples] | (rounds * in_turn + within) << _VIEW_BIT | entry << _ENTRY_BIT
        return contents.batch(self._ids)

    def _enter(self, entry: _Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls.append(None)
        is_inner = len(self._calls) > 1
        if is_inner and not self.layout.closes_holes:
            return
        features = features_of_call(entry.module, args, kwargs)
        if (contents := contents_of(features, self.pad_token, self.layout.closes_holes)) is None:
            return
        self.has_met_holes |= contents.has_holes and self.layout.closes_holes
        if is_inner:  # An adapter has put its virtual tokens before the padding.
            if contents.has_holes and contents.count == len(self._ids):
                self.block.change_batch(contents.batch(self._ids))
            return
        if contents.numbers is not None and getattr(getattr(entry.module, "config", None), "is_encoder_decoder", False):
            raise MisfitError(
                "an encoder-decoder model must get batches that are padded on the right, since its two kinds of tokens "
                "cannot be told apart, got one that is packed or padded on the left"
            )
        batch = self._batch_of(contents, entry.number)
        if not entry.is_probed and entry.module.training and not in_backward():
            entry.is_probed = True
            with outside_dispatch_modes():  # A probe puts back what it changes, and each mode would slow it by half.
                self.probed |= probed(self.model, entry.module, (args, kwargs), batch.extent.rows).members
            change_members(self.block, self.model, self.probed)
            self._apply_layout()
        self._calls[0], self.block.counts = self.block.counts, Counter()
        self.block.change_batch(batch)
        self.real_tokens = contents.is_real

    def _leave(self, entry: _Entry) -> None:
        if self._calls and (counts := self._calls.pop()) is not None:
            if self.block.counts:
                self._dropping.add(entry.number)
            self.block.counts, self.real_tokens = counts, None
            self.block.change_batch(self._outer)
