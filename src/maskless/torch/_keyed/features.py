"""Reads the samples and their tokens from a batch, by the names that Hugging Face's libraries give its tensors."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, jit, nn

from maskless.torch._keyed.batches import Batch, batch_of_rows, batch_of_tokens
from maskless.torch._probe.trees import tensors_of

Features = Mapping[str, Any]
_PADDING_ID = 2**63 - 1


class Contents(NamedTuple):
    """Says which of its samples each row or token of a batch belongs to."""

    count: int  # type: ignore[assignment]
    # Each token has its sample's number, or -1. None means one sample to a row, from its start.
    numbers: np.ndarray | None = None
    positions: np.ndarray | None = None
    has_holes: bool = False  # Some row has padding between its tokens.
    is_real: np.ndarray | None = None  # This marks the tokens that are not padding.

    @property
    def is_packed(self) -> bool:
        return self.numbers is not None and len(self.numbers) != self.count

    def batch(self, ids: np.ndarray) -> Batch:
        if self.numbers is None or self.positions is None:
            return batch_of_rows(ids)
        return batch_of_tokens(np.append(ids, _PADDING_ID)[self.numbers], self.positions)


def features_of_call(module: nn.Module, args: tuple[Any, ...], kwargs: Features) -> Features:
    """Gives the arguments of a module's call their names."""
    if args and isinstance(args[0], Mapping):
        return {**args[0], **{str(at): each for at, each in enumerate(args) if at}, **kwargs}
    names = (
        list(inspect.signature(module.forward).parameters) if args and not isinstance(module, jit.ScriptModule) else []
    )
    return {**{names[at] if at < len(names) else str(at): each for at, each in enumerate(args)}, **kwargs}


def _tokens_in(features: Features) -> tuple[str, Tensor | None]:
    """Returns the first tensor of tokens, with the prefix of its name. Each column of a batch may have its own."""
    for suffix, rank in (("input_ids", 2), ("inputs_embeds", 3)):
        names = [name for name in (suffix, *features) if isinstance(name, str) and name.endswith(suffix)]
        for name in (name for name in names if name != "decoder_input_ids"):
            if isinstance(tokens := features.get(name), Tensor) and tokens.dim() == rank and tokens.shape[1]:
                return name.removesuffix(suffix), tokens
    return "", None


def _matrix(value: object, like: Tensor) -> np.ndarray | None:
    return value.numpy(force=True) if isinstance(value, Tensor) and value.shape == like.shape[:2] else None


def contents_of(batch: object, pad_token: int | None = None, closes_holes: bool = False) -> Contents | None:
    """Returns None if no tensor has a batch axis.

    A packed row may end in a stretch of `pad_token`. With `closes_holes`, padding inside a row takes up no positions.
    """
    features = batch if isinstance(batch, Mapping) else {}
    prefix, tokens = _tokens_in(features)
    if tokens is None:
        return next((Contents(len(each)) for each in tensors_of(batch) if each.dim()), None)
    mask, given = (_matrix(features.get(prefix + name), tokens) for name in ("attention_mask", "position_ids"))
    is_real = np.ones(tokens.shape[:2], bool) if mask is None else mask != 0
    columns, first = np.arange(tokens.shape[1]), is_real.argmax(1)[:, None]
    has_holes = bool((is_real[:, 1:] & ~is_real[:, :-1] & (columns[1:] > first)).any())
    starts = columns == first
    if given is not None:  # RoBERTa's positions start at 2.
        falls_back = (np.diff(given, prepend=0) < 0) & (given == np.take_along_axis(given, first, 1))
        starts |= ((given == 0) | falls_back) & is_real
    if has_holes and closes_holes:
        return Contents(len(tokens), np.indices(is_real.shape)[0], is_real.cumsum(1) - 1, has_holes, is_real)
    if not starts[:, 1:].any():
        return Contents(len(tokens), has_holes=has_holes, is_real=is_real)
    origins = np.maximum(np.maximum.accumulate(starts * columns, 1), first)
    is_padding = np.zeros_like(starts)
    if pad_token is not None and tokens.dim() == 2:
        is_last = (origins == origins[:, -1:]) & (origins > first)
        is_padding = is_last & ((tokens.numpy(force=True) == pad_token) | ~is_last).all(1, keepdims=True)
    starts &= ~is_padding
    numbers = np.cumsum(starts).reshape(starts.shape) - 1 + (columns < first)
    return Contents(int(starts.sum()), np.where(is_padding, -1, numbers), columns - origins, has_holes, is_real)
