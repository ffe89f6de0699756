import pytest
import torch
from hypothesis import HealthCheck, settings

from support import DEVICE, Front

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(params=["numpy", "torch"] if DEVICE == "cpu" else ["torch"])
def front(request):
    return Front(request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
