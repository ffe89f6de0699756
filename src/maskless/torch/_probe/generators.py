"""Reads where torch's default generators stand, on every device in use. A changed state shows that something drew."""

import ctypes
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from maskless.torch._internals import cpu_generator_state, without_dispatch_modes
from maskless.torch._runtime.devices import accelerators
from maskless.torch._runtime.keys import is_capturing

States = dict[torch.device, bytes]
CPU = torch.device("cpu")


def state_of(device: torch.device) -> bytes:
    with without_dispatch_modes():
        state = torch.get_device_module(device).get_rng_state(device)
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def states() -> States:
    return {CPU: cpu_generator_state()} | {each: state_of(each) for each in (() if is_capturing() else accelerators())}


def restorer() -> Callable[[], None]:
    """Returns a function that puts the generators back where they stand now."""
    own = torch.get_rng_state()
    others = {device: torch.get_device_module(device).get_rng_state(device) for device in accelerators()}

    def restore() -> None:
        torch.set_rng_state(own)
        for device, state in others.items():
            torch.get_device_module(device).set_rng_state(state, device)

    return restore


def moved(before: States, after: States) -> list[torch.device]:
    """Returns the devices whose state has changed. One that came into use in between does not count."""
    return [device for device, state in before.items() if after.get(device, state) != state]


def current_accelerator() -> torch.device:
    kind = torch.accelerator.current_accelerator() or CPU
    return torch.device(kind.type, torch.get_device_module(kind).current_device())


def python_positions() -> tuple[int, int]:
    """Tells where the global generators of NumPy and `random` stand, among the 624 words that each makes at a time."""
    state: dict[str, Any] = np.random.get_state(legacy=False)["state"]
    return state.get("pos", 0), random.getstate()[1][-1]
