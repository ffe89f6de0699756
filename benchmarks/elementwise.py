"""The elementwise kernels."""

import tempfile
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import maskless.numpy as mn
import maskless.torch as ml
from measuring import DTYPES, OURS, RUNS, P, Row, both_ways, in_new_process, leaves, races, row, saved_bytes

SHAPES = [(1024, 768), (4096, 1024), (8192, 4096)]
MIDDLE = SHAPES[1]


def against_a_pass(x: torch.Tensor, **where: object) -> list[Row]:
    return races({"`x * 2`": lambda: x * 2, OURS: lambda: ml.dropout(x, P, **where)}, 0.3)


def apart(shape: tuple[int, ...], dtype: torch.dtype, **environment: str) -> list[Row]:
    """`against_a_pass` in a process with other settings."""
    call = f"elementwise.against_a_pass(torch.randn({shape}).to({dtype}))"
    return in_new_process(f"import json, torch, elementwise; print(json.dumps({call}))", **environment)


def forward() -> Iterator[Row]:
    compiled = torch.compile(lambda x: F.dropout(x, P), dynamic=False)
    for name, dtype in DTYPES.items():
        for shape in SHAPES:
            x = torch.randn(shape).to(dtype)
            yield row("forward", f"{shape} {name}", *against_a_pass(x))
            if shape == MIDDLE:  # a race of its own: what the slow ones free would change the others' page faults
                rivals = {"torch": partial(F.dropout, x, P), "`torch.compile`": partial(compiled, x)}
                yield row("rivals", f"{shape} {name}", *races({OURS: partial(ml.dropout, x, P), **rivals}))
        yield row("small pages", f"{SHAPES[-1]} {name}", *apart(SHAPES[-1], dtype, THP_MEM_ALLOC_ENABLE="0"))


def numpy_peers() -> Iterator[Row]:
    import jax

    @jax.jit
    def jax_dropout(key: jax.Array, x: jax.Array) -> jax.Array:
        return jax.numpy.where(jax.random.bernoulli(key, 1 - P, x.shape), x / (1 - P), 0)

    key, generator = jax.random.key(0, impl="philox2x32"), np.random.default_rng(0)
    for name in DTYPES:
        for shape in SHAPES[:2]:
            x = generator.standard_normal(shape, np.float32).astype(name)
            contenders = {
                "JAX": partial(lambda x: jax_dropout(key, x).block_until_ready(), jax.numpy.asarray(x)),
                OURS: partial(mn.dropout, x, P),
                "plain NumPy": lambda x=x: x * (generator.random(x.shape, np.float32) >= P) * x.dtype.type(1 / (1 - P)),
            }
            yield row("numpy", f"{shape} {name}", *races(contenders))


def fusions() -> Iterator[Row]:
    adds = {"no dropout": lambda x, b, r: x + b + r, OURS: lambda x, b, r: ml.bias_dropout_add(x, b, r, P)}
    gelus = {"no dropout": lambda x, b: F.gelu(x + b), OURS: lambda x, b: ml.bias_act_dropout(x, b, "gelu", P)}
    for title, functions, count in [("`bias_dropout_add`", adds, 3), ("`bias_act_dropout`", gelus, 2)]:
        for name, dtype in DTYPES.items():
            for shape in SHAPES:
                dy, *inputs = leaves(dtype, shape, *[shape, shape[1], shape][:count])
                yield row("fusions", f"{title} {shape} {name}", *races(both_ways(functions, inputs, dy)))
        assert saved_bytes(partial(functions[OURS], *inputs), inputs) == 0


def layouts() -> Iterator[Row]:
    for name, dtype in DTYPES.items():
        x, images = torch.randn(MIDDLE).to(dtype), torch.randn(32, 64, 45, 45).to(dtype)
        channels_last = images.contiguous(memory_format=torch.channels_last)
        variants = {
            "rows of 37 in a wider matrix": (x.view(-1, 64)[:, :37], {}),
            "every second column": (x[:, ::2], {}),
            "channels-last": (channels_last, {}),
            "`shared_axes=(2, 3)`": (images, {"shared_axes": (2, 3)}),
        }
        for title, (tensor, where) in variants.items():
            yield row("layouts", f"{title}, {name}", *against_a_pass(tensor, **where))
        torch.set_num_threads(1)
        yield row("layouts", f"one thread, {name}", *against_a_pass(x))
        torch.set_num_threads(2)
        avx2 = apart(MIDDLE, dtype, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")
        yield row("layouts", f"AVX2 build, {name}", *avx2)


def first_calls() -> Iterator[Row]:
    calls = {
        "`dropout`": ("", "ml.dropout(x, 0.1)"),
        "attention backward": ("y = ml.scaled_dot_product_attention(x, x, x, None, 0.1)", "y.backward(x)"),
    }
    for title, (before, call) in calls.items():
        code = f"""import time, torch, maskless.torch as ml
x = torch.ones(64, 64, requires_grad=True)
(x * 2).backward(x)  # torch's own first backward imports a good deal
{before}
start = time.perf_counter(); {call}; print(time.perf_counter() - start)"""
        runs = []
        for _ in range(RUNS):
            with tempfile.TemporaryDirectory() as cache:
                runs.append({state: in_new_process(code, NUMBA_CACHE_DIR=cache) for state in ("cold cache", "warm")})
        yield row("first calls", title, *runs)


def rows() -> Iterator[Row]:
    for part in (forward, fusions, layouts, first_calls, numpy_peers):
        yield from part()
