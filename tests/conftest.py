import dataclasses
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import DEVICE, INTERPRETED, Front

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if INTERPRETED:
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # It would compute each integer sum and product twice, for an assertion that is only made when debugging.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    def _call(self, *arguments, own=InterpretedFunction.__call__, **keywords):
        """The launch has patched `triton.language` for our helpers. Doing so for each takes a third of the time."""
        if self.fn.__module__.startswith("maskless"):
            return self.rewrite()(*arguments, **keywords)
        return own(self, *arguments, **keywords)

    InterpretedFunction.__call__ = _call


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="run each test, but only about one in so many of its cases")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The choice is the same in every run. Tests that only one environment can run are all kept."""
    seen, kept, left = set(), [], []
    for item in items:
        test, is_chosen = item.nodeid.partition("[")[0], not zlib.crc32(item.nodeid.encode()) % config.option.one_in
        (kept if is_chosen or test not in seen or item.get_closest_marker("vision") else left).append(item)
        seen.add(test)
    config.hook.pytest_deselected(items=left)
    items[:] = kept


# The interpreter is slow, and test_numpy.py already takes NumPy arrays through it.
@pytest.fixture(params=["numpy", "torch"] if DEVICE == "cpu" and not INTERPRETED else ["torch"])
def front(request):
    return Front(request.param)


@pytest.fixture(autouse=True)
def _fusing_small_tensors(request, monkeypatch):
    """These tests' tensors are too small to be fused by default. The other folders cover that way."""
    if request.path.parent.name in ("fusion", "keyed", "patch", "stored"):
        monkeypatch.setattr("maskless.torch._runtime.devices.LEAST_FUSED", 0)
        monkeypatch.setattr("maskless.torch._runtime.devices.LEAST_ON_A_GPU", 0)
        monkeypatch.setattr("maskless.torch._runtime.devices.LEAST_IN_A_COMPILED_PATH", 0)


@pytest.fixture(autouse=True)
def _skipping_small_branches(request, monkeypatch):
    """Most tests' branches are too small to be skipped by default."""
    if request.path.name not in ("test_small_branches.py", "test_docs.py"):
        monkeypatch.setattr("maskless.torch._subsets.LEAST_SPARED", 0)
        monkeypatch.setattr("maskless.torch._subsets.LEAST_SPARED_ON_A_GPU", 0)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
