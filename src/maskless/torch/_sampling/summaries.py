"""Sums up the draws of `sample_outputs`."""

import torch
from torch import Tensor

from maskless._core.mask import check_int
from maskless.torch._runtime.operation import working_dtype

_SUM_TOLERANCE = 0.02  # Probabilities in bfloat16 sum to within 0.4% of 1.
_FOR_ONE_LOGIT = "If each value is a probability or a logit of its own, pass binary=True"
_FOR_CHANNELS = "If the classes follow the batch in the model's output, pass axis=2. If they are last, pass axis=-1"
_ARGUMENTS = """

    Args:
        outputs: The draws, as (draws, batch, ...).
        logits: Whether they are logits, of which a softmax is taken first, or with `binary` a sigmoid.
        axis: The axis of `outputs` that holds the classes, counted with the draws' axis. By default it is the last,
            except for images and volumes, which need it given.
        binary: Each value is a probability, or a logit, of its own, as with one output or with several labels. The
            result then has an entry for each.
    """

_FOR_OTHER_TYPES = "Sum up several outputs one at a time, and give an array to torch.as_tensor"


def _class_axis(shape: tuple[int, ...], axis: int | None) -> int:
    """The first two axes hold the draws and the batch."""
    if len(shape) < 3:
        raise ValueError(
            f"outputs must be (draws, batch, classes), got shape {shape}. For one sample's classes, pass "
            f"outputs[:, None]. {_FOR_ONE_LOGIT}"
        )
    if axis is None and len(shape) > 4:
        raise ValueError(f"axis must be given for images or volumes, got shape {shape}. {_FOR_CHANNELS}")
    place = len(shape) - 1 if axis is None else check_int("axis", axis, -len(shape), len(shape)) % len(shape)
    if place < 2:
        raise ValueError(f"axis must be neither the draws' nor the batch's in {shape}, got {axis}. {_FOR_CHANNELS}")
    if shape[place] < 2:
        raise ValueError(f"axis must have two or more classes in {shape}, got {place}. {_FOR_ONE_LOGIT}")
    return place


def _values(outputs: Tensor, least_draws: int = 1) -> Tensor:
    """Checks the draws, and gives them in 32 bits or more."""
    if not isinstance(outputs, Tensor):
        raise TypeError(f"outputs must be a torch tensor, got {type(outputs).__name__}. {_FOR_OTHER_TYPES}")
    if outputs.is_complex():
        raise TypeError(f"outputs must be real, got {outputs.dtype}")
    if not outputs.dim() or len(outputs) < least_draws:
        shape = tuple(outputs.shape)
        raise ValueError(f"outputs must have {least_draws} or more draws as its first axis, got shape {shape}")
    return outputs.to(working_dtype(outputs.dtype))


def _softened(values: Tensor, logits: bool, axis: int | None, binary: bool) -> Tensor:
    for name, flag in (("logits", logits), ("binary", binary)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    if binary and axis is not None:
        raise ValueError(f"axis must be left out with binary=True, since no axis holds classes, got {axis}")
    if not logits:
        return values
    return values.sigmoid() if binary else values.softmax(_class_axis(tuple(values.shape), axis))


def _probabilities(outputs: Tensor, logits: bool, axis: int | None, binary: bool) -> Tensor:
    """Returns them with the classes last. A binary value gets two."""
    values = _softened(outputs, logits, axis, binary)
    if binary:
        if ((values < 0) | (values > 1)).any():
            raise ValueError("outputs must be probabilities from 0 to 1. For logits, pass logits=True")
        # Near 1, a sigmoid has too few digits for what remains.
        return torch.stack([(-outputs).sigmoid() if logits else 1 - values, values], -1)
    values = values.movedim(place := _class_axis(tuple(values.shape), axis), -1)
    if not logits and ((values < 0).any() or ((values.sum(-1) - 1).abs() > _SUM_TOLERANCE).any()):
        raise ValueError(
            f"outputs must be probabilities that sum to 1 along axis {place}. For logits, pass logits=True. "
            f"{_FOR_ONE_LOGIT}"
        )
    return values


def _entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)


def predictive_mean(outputs: Tensor, *, logits: bool = False, axis: int | None = None, binary: bool = False) -> Tensor:
    """Return the mean of the draws, which is the prediction."""
    return _softened(_values(outputs), logits, axis, binary).mean(0)


def predictive_spread(
    outputs: Tensor, *, logits: bool = False, axis: int | None = None, binary: bool = False
) -> Tensor:
    """Return the standard deviation of the draws, with Bessel's correction."""
    return _softened(_values(outputs, least_draws=2), logits, axis, binary).std(0)


def predictive_entropy(
    outputs: Tensor, *, logits: bool = False, axis: int | None = None, binary: bool = False
) -> Tensor:
    """Return the entropy of the mean probabilities, in nats: all of the model's uncertainty."""
    return _entropy(_probabilities(_values(outputs), logits, axis, binary).mean(0))


def mutual_information(
    outputs: Tensor, *, logits: bool = False, axis: int | None = None, binary: bool = False
) -> Tensor:
    """Return the predictive entropy less the draws' mean entropy (BALD): the part on which the draws disagree."""
    values = _probabilities(_values(outputs, least_draws=2), logits, axis, binary)
    return (_entropy(values.mean(0)) - _entropy(values).mean(0)).clamp(min=0)


for _function in (predictive_mean, predictive_spread, predictive_entropy, mutual_information):
    _function.__doc__ = f"{_function.__doc__}{_ARGUMENTS}"
