"""Computes softmax followed by dropout, and its gradient. A row is read once, and later passes find it in the cache."""

import math
from typing import NamedTuple

from maskless._cpu.codegen.memory import Lanes, Row, prefetch_next_rows, vectors
from maskless._cpu.codegen.simd import (
    I64,
    Type,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    multiply_add,
    select,
)
from maskless._cpu.codegen.target import LANES
from maskless._cpu.kernels.functions import exp_of_negative
from maskless._cpu.kernels.masks import Decisions, decisions_for, dropped
from maskless._cpu.runtime.tiling import Options, Walk, row_binder
from maskless._ops.problem import Binder, Problem
from maskless._ops.softmax import SoftmaxBackward, SoftmaxForward


def prepare(problem: Problem) -> Binder:
    return row_binder(problem, softmax, scratch_rows=2)


Rows = SoftmaxForward[Row, Value] | SoftmaxBackward[Row, Value]


def softmax(options: Options, block: Value) -> None:
    walk = Walk(options, block)
    kernel = SoftmaxRow(walk.real, options.row_total, decisions_for(walk), walk.arguments.scale.to(walk.real))
    scratch = walk.scratch_rows(2)
    for strip in walk.strips():
        for row in loop(0, strip.rows):
            origins = walk.advance(strip.origins, row)
            kernel.decisions.choose_key(origins["entry"])
            rows: Rows = walk.rows_at(origins)
            visible = visible_keys(origins["position"], rows.diagonal, walk.columns) if rows.causal else walk.columns
            kernel.run(rows, scratch, origins["index"], visible, walk.columns)


def visible_keys(query: Value, diagonal: Value, keys: Value) -> Value:
    return minimum(maximum(query + diagonal.to(I64) + 1, 0), keys)


class SoftmaxRow(NamedTuple):
    real: Type
    total: Type  # The sums along the row have this type.
    decisions: Decisions
    dropout_scale: Value

    def run(self, rows: Rows, scratch: list[Row], index: Value, visible: Value, end: Value) -> None:
        """Outputs are zero from `visible` to `end`. The second scratch row may be `dy` itself."""
        real, (weights, upstream), zero = self.real, scratch, constant(I64, 0)
        backward = rows if isinstance(rows, SoftmaxBackward) else None
        peaks = Variable(constant(real, -math.inf, LANES))
        for at in vectors(zero, visible):
            scores = self._scores(rows, at)
            weights.store(Lanes(at.column, None), scores)
            peaks.value = maximum(peaks.value, scores)
        peak = peaks.value.fold(maximum)
        peak = select(peak.equals(-math.inf), 0.0, peak)  # A row with no key left gives zeros.

        totals = Variable(constant(self.total, 0.0, LANES))
        for column in loop(0, visible, LANES):
            at = Lanes(column, None)
            prefetch_next_rows(at, *rows.operands(rows))
            powers = exp_of_negative(weights.load(at, real) - peak)
            weights.store(at, powers)
            totals.value += powers.to(self.total)
        total = totals.value.sum().to(real)
        normaliser = select(total.equals(0.0), 0.0, 1.0 / total)

        products = Variable(constant(self.total, 0.0, LANES))
        for at, keep in self.decisions.vectors(index, zero, visible):
            powers = weights.load(at, real)
            if backward:
                gradient = dropped(keep, backward.dy.load(at, real) * self.dropout_scale)
                products.value = multiply_add(powers.to(self.total), at.only(gradient).to(self.total), products.value)
                upstream.store(at, gradient)
            if rows.out:
                rows.out.store(at, dropped(keep, powers * (normaliser * self.dropout_scale)))
        if backward:
            mean = products.value.sum().to(real) * normaliser
            for at in vectors(zero, visible):
                centred = upstream.load(at, real) - mean
                factor = normaliser * backward.gradient_scale.to(real)
                backward.dx.store(at, weights.load(at, real) * factor * centred)
        if visible is not end:
            for at in vectors(visible, end):
                for output in filter(None, (rows.out, backward.dx if backward else None)):
                    output.store(at, constant(real, 0.0, LANES))

    def _scores(self, rows: Rows, at: Lanes) -> Value:
        scores, mask = rows.x.load(at, self.real) * rows.scale.to(self.real), rows.attn_mask
        if mask is not None and mask.dtype == "bool":
            scores = select(mask.load_stored(at).equals(0), -math.inf, scores)
        elif mask is not None:
            scores += mask.load(at, self.real)
        return at.only(scores, -math.inf)
