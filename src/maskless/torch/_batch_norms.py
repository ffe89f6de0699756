"""Recognises the batch norms that mix samples: among modules, in a traced graph, and in autograd's graph.

A torch function mode would see every eager call, but it breaks the compiled code that a branch may call.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, jit

from maskless.torch._internals import BatchNorm, is_norm_in_training, nodes_since, shape_of_result

_PLACE_OF_TRAINING = 5  # It is the same in both functions.


def mixes_samples(module: Any) -> bool:
    """A batch norm without running statistics uses those of the batch in evaluation too."""
    if isinstance(module, jit.ScriptModule):  # `jit.freeze` removes the flag.
        return "BatchNorm" in module.original_name and getattr(module, "training", False)
    return isinstance(module, BatchNorm) and (module.training or module.running_mean is None)


def is_batch_norm_function(value: object) -> bool:
    return value is F.batch_norm or value is torch.batch_norm


def takes_batch_statistics(call: torch.fx.Node) -> bool:
    if not is_batch_norm_function(call.target):
        return False
    return bool(call.args[_PLACE_OF_TRAINING] if len(call.args) > _PLACE_OF_TRAINING else call.kwargs.get("training"))


def has_mixed_samples(y: Tensor, first_node: int) -> bool:
    """Instance norms, and convolutions that standardise their weights, run a batch norm on a single row."""
    norms = [node for node in nodes_since(first_node, y) if "BatchNorm" in node.name()]
    return any(is_norm_in_training(node) and shape_of_result(node)[0] > 1 for node in norms)
