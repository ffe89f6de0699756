"""`python -m maskless` reports what is installed, whether it draws the right mask, and how fast it does so."""

import argparse
import hashlib
import sys
import timeit
from importlib import metadata, util

import numpy as np

import maskless
import maskless.numpy
from maskless._core.mask import KNOWN_DIGEST, KNOWN_DRAW, KNOWN_SHAPE
from maskless._cpu.codegen import target
from maskless._cpu.runtime import threads


def _installed(package: str) -> str:
    if util.find_spec(package) is None:
        return f"{package} is not installed"
    return f"{package} {next((found.version for found in metadata.distributions(name=package)), 'is installed')}"


def _check_device(name: str | None) -> bool:
    if name is None and util.find_spec("torch") is None:
        return True
    import torch

    device = torch.accelerator.current_accelerator(check_available=True) if name is None else torch.device(name)
    if device is None:
        return True
    from maskless import _race

    return _race.report(device)


def _main() -> int:
    parser = argparse.ArgumentParser("python -m maskless", description=__doc__)
    parser.add_argument("--device", help="check and race each kernel there (default: torch's accelerator, if any)")
    device = parser.parse_args().device
    print(f"maskless {maskless.__version__}")
    print(f"front ends: {_installed('numpy')}; {_installed('torch')}")
    print(f"CPU back end: {_installed('numba')}, {target.CPU_NAME}, {target.VECTOR_NAME} ({target.VECTOR_BITS} bits)")
    print(f"GPU back end: {_installed('triton')}")
    print(f"threads: {threads.numpy_threads()} for NumPy arrays; tensors follow torch.get_num_threads()")
    mask = maskless.numpy.keep_mask(KNOWN_SHAPE, KNOWN_DRAW.p, rng=maskless.Key(*KNOWN_DRAW.key), dtype=np.uint8)
    if hashlib.sha256(mask.tobytes()).hexdigest() != KNOWN_DIGEST:
        print("known mask: WRONG")
        return 1
    print("known mask: ok")
    x, out = np.ones((2, 4096, 1024), np.float32)
    calls = (lambda: maskless.numpy.dropout(x, 0.1, out=out), lambda: np.multiply(x, 2, out=out))
    ours, plain = (1e3 * np.median(timeit.repeat(call, number=1, repeat=21)) for call in calls)
    print(f"dropout of 4096 x 1024 float32: {ours:.2f} ms (NumPy's x * 2, on one thread: {plain:.2f} ms)")
    return 0 if _check_device(device) else 1


if __name__ == "__main__":
    sys.exit(_main())
