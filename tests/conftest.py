import pytest
import torch
from hypothesis import HealthCheck, settings

from support import DEVICE, INTERPRETED, Front

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if INTERPRETED:
    from triton.runtime.interpreter import InterpretedFunction

    def _call(self, *arguments, own=InterpretedFunction.__call__, **keywords):
        """The launch has patched `triton.language` for our helpers. Doing so for each takes a third of the time."""
        if self.fn.__module__.startswith("maskless"):
            return self.rewrite()(*arguments, **keywords)
        return own(self, *arguments, **keywords)

    InterpretedFunction.__call__ = _call


# The interpreter is slow, and test_numpy.py already takes NumPy arrays through it.
@pytest.fixture(params=["numpy", "torch"] if DEVICE == "cpu" and not INTERPRETED else ["torch"])
def front(request):
    return Front(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
