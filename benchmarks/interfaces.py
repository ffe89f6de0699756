"""Explicit masks and the ported interfaces, on NumPy arrays of (4096, 1024)."""

from collections.abc import Iterator

import numpy as np

import maskless.numpy as mn
from maskless.compat import deepspeed, etl, lightseq, paddle, xetla
from measuring import OURS, P, Row, races, row

SHAPE = (4096, 1024)


def rows() -> Iterator[Row]:
    generator = np.random.default_rng(0)
    x, residual, out, floats = generator.standard_normal((4, *SHAPE), np.float32)
    (bias, dbias), mask = generator.standard_normal((2, SHAPE[1]), np.float32), mn.keep_mask(SHAPE, P, dtype=np.uint8)
    light, deep = lightseq.Dropout(lightseq.Config(P), x.size), deepspeed.Dropout(deepspeed.Config(P, SHAPE[1]))
    deep.set_mask(mask)
    param, tiled, stream = paddle.DropoutParam(P, True), xetla.MaskGen(256, 128, 32, 32), etl.dropout_mask(P)

    def dropout() -> object:
        return mn.dropout(x, P, out=out)

    def add() -> object:
        return mn.bias_dropout_add(x, bias, residual, P, out=out)

    def gelu_backward() -> object:
        np.copyto(out, residual)  # so that repeated work in place does not drift towards subnormals
        return mn.bias_act_dropout_backward(out, x, bias, "gelu_tanh", P, rng=1, out=out)

    pairs = {
        "LightSeq `dropout`": (dropout, lambda: light.dropout(out, x)),
        "LightSeq `bias_dropout_residual`": (add, lambda: light.bias_dropout_residual(out, x, residual, bias)),
        "LightSeq `d_bias_dropout_residual`": (
            lambda: mn.bias_dropout_add_backward(x, P, rng=1, out=out),
            lambda: light.d_bias_dropout_residual(out, dbias, x),
        ),
        "LightSeq `bias_act_dropout`": (
            lambda: mn.bias_act_dropout(x, bias, "gelu_tanh", P, out=out),
            lambda: light.bias_act_dropout(out, x, bias, "gelu"),
        ),
        "LightSeq `d_bias_act_dropout`, each after a copy": (
            gelu_backward,
            lambda: (np.copyto(out, residual), light.d_bias_act_dropout(out, dbias, x, bias, "gelu")),
        ),
        "DeepSpeed `forward`": (dropout, lambda: deep.forward(SHAPE[0], out, x)),
        "DeepSpeed `forward_with_bias_residual`": (
            add,
            lambda: deep.forward_with_bias_residual(SHAPE[0], out, x, residual, bias),
        ),
        "DeepSpeed `backward`": (lambda: mn.apply_mask(x, mask, P, out=out), lambda: deep.backward(SHAPE[0], x, out)),
        "Paddle `dropout`, against `dropout` alone": (dropout, lambda: paddle.dropout(x, floats, out, param)),
        "Paddle `dropout`, against `keep_mask` and `dropout`": (
            lambda: (mn.keep_mask(SHAPE, P, rng=1, out=floats), dropout()),
            lambda: paddle.dropout(x, floats, out, param),
        ),
        "Paddle `dropout_grad`": (
            lambda: mn.apply_mask(x, floats, P, out=out),
            lambda: paddle.dropout_grad(x, floats, out, param),
        ),
    }
    for case, (core, ported) in pairs.items():
        yield row("interfaces", case, *races({"core call": core, OURS: ported}, 0.3))

    fills = {
        "`keep_mask`, uint8": lambda: mn.keep_mask(SHAPE, P, dtype=np.uint8),
        "`keep_mask`, packed": lambda: mn.keep_mask(SHAPE, P, packed=True),
        "ETL `fill`, float32": lambda: stream.fill(floats),
        "XeTLA `MaskGen`, uint8": lambda: tiled(mask, P),
    }
    for case, fill in fills.items():
        yield row("masks", case, *races({"NumPy": lambda: generator.random(SHAPE, np.float32) >= P, OURS: fill}, 0.3))
