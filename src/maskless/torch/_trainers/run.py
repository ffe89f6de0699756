"""Keys each micro-batch of a training run.

A micro-batch is one block, so whatever restores the generator inside it, as a cached loss does, replays its masks. A
library's model may get the samples in chunks, or several views of them at once. So at each call of such an entry, the
block is given the ids of the samples that come next: they go round in order, and each round is another view.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from maskless.torch._internals import is_compiled_wrapper
from maskless.torch._keyed.batches import Batch
from maskless.torch._keyed.block import change_members, open_block
from maskless.torch._keyed.features import Contents, contents_of, features_of_call
from maskless.torch._keyed.options import members_of
from maskless.torch._keyed.probing import probed
from maskless.torch._keyed.records import KeyedBlock, Members
from maskless.torch._keyed.survey import is_unpatched
from maskless.torch._patch.classes import own_class, patch_of
from maskless.torch._patch.model import patch
from maskless.torch._runtime.keys import in_backward
from maskless.torch._sites.leftovers import draws_single_numbers
from maskless.torch._sites.naming import named_modules
from maskless.torch._trainers.layer_drop import seeded_in
from maskless.torch._warnings import warn_once

_VIEW_BIT, _ENTRY_BIT = 32, 52  # An id holds a sample's place in its step, then its view, and then the entry's number.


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


class Run:
    def __init__(
        self, model: nn.Module, root: nn.Module | None, options: dict[str, Any], pad_token: int | None
    ) -> None:
        """`root` is the module that the trainer calls with each batch, if it does. `options` are those of `keyed`."""
        ensure_patched(model)
        modules = named_modules(model)
        members_of(modules, {}, True, **options)
        self._model, self._options, self.pad_token = model, options, pad_token
        self._entries, self._probed = _entries(model, root, is_probed=bool(options)), Members()
        self._block: KeyedBlock
        self._drawing = [each for each in modules.values() if draws_single_numbers(own_class(each[1]))]

    @contextlib.contextmanager
    def micro_batch(self, key: tuple[int, int], places: np.ndarray, contents: Contents) -> Iterator[None]:
        """`places` are those of its samples in the whole step, and `contents` may hold several views of them."""
        self._places, self._seen = places, Counter[int]()
        self._outer = self._batch_of(contents, 0)
        self._calls: list[Counter[int] | None] = []  # The outermost of the running entries has the counts around it.
        with contextlib.ExitStack() as hooks:
            for entry in self._entries:
                enter = torch.compiler.disable(lambda _, args, kwargs, entry=entry: self._enter(entry, args, kwargs))
                hooks.enter_context(entry.hooked.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                leave = torch.compiler.disable(lambda *_: self._leave())
                hooks.enter_context(entry.hooked.register_forward_hook(leave, always_call=True))
            for name, module in self._drawing:
                hooks.enter_context(seeded_in(module, name, key))
            with open_block(self._model, key, self._outer, self._probed, **self._options) as self._block:
                yield
        if self._block.has_cpu_noise:  # Seeding would give every micro-batch the same noise.
            self._drawing = []

    def _batch_of(self, contents: Contents, entry: int) -> Batch:
        if contents.has_holes:
            message = "a batch has padding between a sample's tokens. Their masks change with the amount of it"
            warn_once(self._model, "holes", message)
        views, samples = np.divmod(self._seen[entry] + np.arange(contents.count), max(1, len(self._places)))
        if not in_backward():
            self._seen[entry] += contents.count
        return contents.batch(self._places[samples] | views << _VIEW_BIT | entry << _ENTRY_BIT)

    def _enter(self, entry: _Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls.append(None)
        if len(self._calls) > 1:
            return
        if (contents := contents_of(features_of_call(entry.module, args, kwargs), self.pad_token)) is None:
            return
        if contents.numbers is not None and getattr(getattr(entry.module, "config", None), "is_encoder_decoder", False):
            raise ValueError(
                "an encoder-decoder model must get batches that are padded on the right, since its two kinds of tokens "
                "cannot be told apart, got one that is packed or padded on the left"
            )
        batch = self._batch_of(contents, entry.number)
        if not entry.is_probed and entry.module.training and not in_backward():
            entry.is_probed = True
            self._probed |= probed(self._model, entry.module, (args, kwargs), batch.extent.rows).members
            change_members(self._block, self._model, self._probed)
        self._calls[0], self._block.counts = self._block.counts, Counter()
        self._block.change_batch(batch)

    def _leave(self) -> None:
        if self._calls and (counts := self._calls.pop()) is not None:
            self._block.counts = counts
            self._block.change_batch(self._outer)
