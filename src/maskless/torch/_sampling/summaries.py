"""Sums up the draws of `sample_outputs`."""

import torch
from torch import Tensor

from maskless._core.mask import check_int
from maskless.torch._runtime.operation import working_dtype

_SUM_TOLERANCE = 0.02  # Probabilities in bfloat16 sum to within 0.4% of 1.
_ARGUMENTS = """

    Args:
        outputs: The draws, as (draws, batch, ...).
        logits: Whether they are logits, of which a softmax is taken first.
        axis: The axis of `outputs` that holds the classes.
    """


def _values(outputs: Tensor, logits: bool, axis: int, least_draws: int = 1, has_classes: bool = False) -> Tensor:
    """Checks the arguments, and gives the draws in 32 bits or more."""
    if not isinstance(outputs, Tensor) or outputs.is_complex():
        raise TypeError(f"outputs must be a real tensor, got {getattr(outputs, 'dtype', type(outputs).__name__)}")
    if not isinstance(logits, bool):
        raise TypeError(f"logits must be True or False, got {logits!r}")
    shape, values = tuple(outputs.shape), outputs.to(working_dtype(outputs.dtype))
    if not shape or shape[0] < least_draws:
        raise ValueError(f"outputs must have {least_draws} or more draws as its first axis, got shape {shape}")
    if not (logits or has_classes):
        return values
    if not check_int("axis", axis, -len(shape), len(shape)) % len(shape) or shape[axis] < 2:
        raise ValueError(
            f"axis must be one of two or more classes in shape {shape}, got {axis}. For a single logit z, stack 0 and z"
        )
    if logits:
        return values.softmax(axis)
    if (values < 0).any() or ((values.sum(axis) - 1).abs() > _SUM_TOLERANCE).any():
        raise ValueError(f"outputs must be probabilities that sum to 1 along axis {axis}. For logits, pass logits=True")
    return values


def _entropy(probabilities: Tensor, axis: int) -> Tensor:
    return torch.special.entr(probabilities).sum(axis)


def predictive_mean(outputs: Tensor, *, logits: bool = False, axis: int = -1) -> Tensor:
    """Return the mean of the draws, which is the prediction."""
    return _values(outputs, logits, axis).mean(0)


def predictive_spread(outputs: Tensor, *, logits: bool = False, axis: int = -1) -> Tensor:
    """Return the standard deviation of the draws, with Bessel's correction."""
    return _values(outputs, logits, axis, least_draws=2).std(0)


def predictive_entropy(outputs: Tensor, *, logits: bool = False, axis: int = -1) -> Tensor:
    """Return the entropy of the mean probabilities, in nats: all of the model's uncertainty."""
    return _entropy(_values(outputs, logits, axis, has_classes=True).mean(0, keepdim=True), axis)[0]


def mutual_information(outputs: Tensor, *, logits: bool = False, axis: int = -1) -> Tensor:
    """Return the predictive entropy less the draws' mean entropy (BALD): the part on which the draws disagree."""
    values = _values(outputs, logits, axis, least_draws=2, has_classes=True)
    return (_entropy(values.mean(0, keepdim=True), axis)[0] - _entropy(values, axis).mean(0)).clamp(min=0)


for _function in (predictive_mean, predictive_spread, predictive_entropy, mutual_information):
    _function.__doc__ = f"{_function.__doc__}{_ARGUMENTS}"
