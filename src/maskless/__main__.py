"""`python -m maskless` reports what is installed, whether it draws the right mask, and how fast it does so."""

import hashlib
import sys
import timeit
from importlib import metadata, util

import numpy as np

import maskless
import maskless.numpy
from maskless._cpu.codegen import target
from maskless._cpu.runtime import threads

_KNOWN_DIGEST = "c44a0d1ff70abf144499813011b68d456e24e136321d03b291b4009e40c0616a"


def _installed(package: str) -> str:
    if util.find_spec(package) is None:
        return f"{package} is not installed"
    return f"{package} {next((found.version for found in metadata.distributions(name=package)), 'is installed')}"


def _main() -> int:
    print(f"maskless {maskless.__version__}")
    print(f"front ends: {_installed('numpy')}; {_installed('torch')}")
    print(f"CPU back end: {_installed('numba')}, {target.CPU_NAME}, {target.VECTOR_NAME} ({target.VECTOR_BITS} bits)")
    print(f"GPU back end: {_installed('triton')}")
    print(f"threads: {threads.numpy_threads()} for NumPy arrays; tensors follow torch.get_num_threads()")
    mask = maskless.numpy.keep_mask((37, 129), 0.5, rng=maskless.Key(7, 3), dtype=np.uint8)
    if hashlib.sha256(mask.tobytes()).hexdigest() != _KNOWN_DIGEST:
        print("known mask: WRONG")
        return 1
    print("known mask: ok")
    x, out = np.ones((2, 4096, 1024), np.float32)
    calls = (lambda: maskless.numpy.dropout(x, 0.1, out=out), lambda: np.multiply(x, 2, out=out))
    ours, plain = (1e3 * np.median(timeit.repeat(call, number=1, repeat=21)) for call in calls)
    print(f"dropout of 4096 x 1024 float32: {ours:.2f} ms (NumPy's x * 2, on one thread: {plain:.2f} ms)")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
