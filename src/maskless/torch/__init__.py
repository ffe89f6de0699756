"""Dropout on torch tensors, with autograd. See docs/interface.md for the arguments that all functions share."""

from maskless.torch._functional import apply_mask, bias_act_dropout, bias_dropout_add, dropout, keep_mask
from maskless.torch._modules import Dropout

__all__ = ["Dropout", "apply_mask", "bias_act_dropout", "bias_dropout_add", "dropout", "keep_mask"]
