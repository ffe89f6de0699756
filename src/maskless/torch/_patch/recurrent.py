"""Runs `nn.LSTM`, `nn.GRU` and `nn.RNN` a layer at a time inside `keyed`, with our dropout between the layers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from maskless.torch._functional import dropout
from maskless.torch._patch.live import Function
from maskless.torch._runtime import ambient
from maskless.torch._sites.leftovers import has_recurrent_dropout

OWNERS = (nn.LSTM, nn.GRU, nn.RNN)


def replace_forward(forward: Function) -> Function:
    @functools.wraps(forward)
    def stand_in(self: nn.RNNBase, input: Tensor | PackedSequence, hx: Any = None) -> object:
        data = input.data if isinstance(input, PackedSequence) else input
        if not (self.training and has_recurrent_dropout(self) and ambient.chooser.is_keyed_here(data.device)):
            return forward(self, input, hx)
        if isinstance(input, PackedSequence) or input.dim() != 2:
            return _layer_by_layer(self, input, hx)
        axis = 0 if self.batch_first else 1
        out, last = _layer_by_layer(self, input.unsqueeze(axis), _for_each(hx, lambda each: each.unsqueeze(1)))
        return out.squeeze(axis), _for_each(last, lambda each: each.squeeze(1))

    return stand_in


def _for_each(state: Any, function: Function) -> Any:
    """An LSTM's state is two tensors, and the others' is one."""
    return state if state is None else function(state) if isinstance(state, Tensor) else tuple(map(function, state))


def _dropped(module: nn.RNNBase, x: Tensor, packed: PackedSequence | None) -> Tensor:
    """Drops as (batch, tokens, features), so a sample's mask is the same in every layout."""
    p = float(module.dropout)
    if packed is None:
        return dropout(x, p) if module.batch_first else dropout(x.transpose(0, 1), p).transpose(0, 1)
    padded, lengths = pad_packed_sequence(packed._replace(data=x), batch_first=True)
    order = slice(None) if packed.sorted_indices is None else packed.sorted_indices.cpu()
    return pack_padded_sequence(dropout(padded, p)[order], lengths[order], batch_first=True).data


def _compacted(weights: Sequence[Tensor]) -> list[Tensor]:
    """Copies a layer's weights into one buffer as cuDNN lays it out: the matrices, and then the biases.

    Torch warns unless that buffer starts its storage, and the module's own has every layer's matrices before any bias.
    cuDNN reads two biases for each direction even if the module has none, so zeros stand in for them.
    """
    matrices, biases = ([each for each in weights if each.dim() == axes] for axes in (2, 1))
    parts = matrices + (biases or [weights[0].new_zeros(4 * len(weights[0]))])
    pieces = torch.cat([each.flatten() for each in parts]).split([each.numel() for each in parts])
    copies = dict(zip(parts, pieces, strict=True))
    return [copies[each].view_as(each) for each in weights]


def _layer_by_layer(module: nn.RNNBase, input: Tensor | PackedSequence, hx: Any) -> tuple[Any, Any]:
    packed = input if isinstance(input, PackedSequence) else None
    x, sizes = (input, None) if isinstance(input, Tensor) else (input.data, input.batch_sizes)
    if hx is None:
        hx = x.new_zeros(module.get_expected_hidden_size(x, sizes))
        hx = (hx, x.new_zeros(module.get_expected_cell_size(x, sizes))) if isinstance(module, nn.LSTM) else hx
    module.check_forward_args(x, hx, sizes)
    hx = module.permute_hidden(hx, packed and packed.sorted_indices)
    run, ways, lasts = getattr(torch, module.mode.lower()), 1 + module.bidirectional, []
    for layer in range(module.num_layers):
        x, own = _dropped(module, x, packed) if layer else x, slice(layer * ways, (layer + 1) * ways)
        weights = [weight for way in module.all_weights[own] for weight in way]
        state = _for_each(hx, lambda each, own=own: each[own])
        settings = state, _compacted(weights) if x.is_cuda else weights, module.bias, 1, 0.0, True, module.bidirectional
        x, *last = run(x, *settings, module.batch_first) if packed is None else run(x, sizes, *settings)
        lasts.append(last)
    states = tuple(torch.cat(each) for each in zip(*lasts, strict=True))
    last_state: Any = states if isinstance(module, nn.LSTM) else states[0]
    return x if packed is None else packed._replace(data=x), module.permute_hidden(
        last_state, packed and packed.unsorted_indices
    )
