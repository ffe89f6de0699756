"""What all tests share: the device, conversions, the one table of tolerances, and the front ends."""

import hashlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import maskless.numpy
import maskless.torch

DEVICE = os.environ.get("MASKLESS_TEST_DEVICE", "cpu")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PORTABLE = DEVICE == "other" or os.environ.get("MASKLESS_BACKEND") == "portable"
USES_TRITON = (DEVICE != "cpu" or INTERPRETED) and not PORTABLE
SAVED_KEY_BYTES = 16 if DEVICE == "other" else 0  # Calls there take the registered operators, whose key is a tensor.
if DEVICE == "other":
    import other_device  # noqa: F401
ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
VECTORS = json.loads((STORED / "vectors.json").read_text())
DTYPES = ("float32", "float64", "float16", "bfloat16")

# The largest error, as a share of the expected value's magnitude plus that of a typical one.
# For the 16-bit types it is two units in the last place, as the interpreter truncates where hardware rounds.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}
# Triton's attention also rounds the weights, and their gradients, before they go into a product.
TOLERANCES |= {"float16 on the way": 2**-7, "bfloat16 on the way": 2**-4}


def array(value):
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = value.detach().cpu()
    return value.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if value.dtype == torch.bfloat16 else value.numpy()


def tensor(values, grad=False):
    values = np.array(values)
    if values.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(DEVICE).requires_grad_(grad)
    return torch.from_numpy(values).to(DEVICE).requires_grad_(grad)


def normal(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def leaves(*shapes, dtype="float32"):
    return [tensor(normal(shape, dtype, seed), grad=True) for seed, shape in enumerate(shapes)]


def assert_close(actual, expected, dtype=None):
    actual, expected = array(actual), array(expected).astype(np.float64)
    assert actual.shape == expected.shape
    tolerance = TOLERANCES[dtype or str(actual.dtype)]
    finite = expected[np.isfinite(expected)]
    typical = np.sqrt(np.mean(finite**2)) if finite.any() else 1.0
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance * typical)


def assert_equal(actual, expected):
    actual, expected = array(actual), array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))


def assert_share(flags, share):
    """Within five standard deviations."""
    flags = array(flags)
    assert abs(flags.mean() - share) <= 5 * np.sqrt(share * (1 - share) / flags.size)


def assert_independent(first, second, p):
    assert_share((array(first) != 0) == (array(second) != 0), p**2 + (1 - p) ** 2)


def site_key(key, name, count=0):
    return maskless.Key(
        key.seed, int.from_bytes(hashlib.sha256(f"{key.stream} {count} {name}".encode()).digest()[:8], "little")
    )


class Front:
    """A front end, with a way to make its kind of array."""

    def __init__(self, name):
        self.is_torch = name == "torch"
        self.ops, self.put = (maskless.torch, tensor) if self.is_torch else (maskless.numpy, np.array)

    def normal(self, shape, dtype="float32", seed=0):
        return self.put(normal(shape, dtype, seed))

    def full(self, shape, value, dtype="float32"):
        return self.put(np.full(shape, value, dtype))

    def keep_mask(self, *arguments, dtype="bool", **keywords):
        if self.is_torch:
            return self.ops.keep_mask(*arguments, dtype=getattr(torch, dtype), device=DEVICE, **keywords)
        return self.ops.keep_mask(*arguments, dtype=dtype, **keywords)


def start_python(code, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run_python(code, *arguments, **environment):
    return output_of(start_python(code, *arguments, **environment))
