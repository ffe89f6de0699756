"""Tells which fused kernels a call runs, since a model that has lost its fusion still gives the right results."""

from collections import Counter

import torch

NORM, ADD, ACTIVATION, ATTENTION = "dropout_add_norm", "bias_dropout_add", "bias_act_dropout", "attention"
ADAPTER = "dropout_linear"


def fused_kernels(function, *arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    names = [event.name.removeprefix("maskless::") for event in profile.events() if "maskless::" in event.name]
    names = [name.removeprefix("flash_") for name in names]
    return Counter(name for name in names if name in (NORM, ADD, ACTIVATION, ATTENTION, ADAPTER))
