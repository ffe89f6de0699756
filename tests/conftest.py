import pytest
import torch
from hypothesis import HealthCheck, settings

from support import DEVICE, INTERPRETED, Front

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


# The interpreter is slow, and test_numpy.py already takes NumPy arrays through it.
@pytest.fixture(params=["numpy", "torch"] if DEVICE == "cpu" and not INTERPRETED else ["torch"])
def front(request):
    return Front(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
