"""Computes dropout, a residual and a layer or RMS norm, forward and backward."""

from collections.abc import Callable

from maskless._cpu.codegen.memory import Lanes, Row, biased, decode, encode, prefetch_next_rows, vectors
from maskless._cpu.codegen.simd import I64, Value, Variable, constant, intrinsic, loop, multiply_add
from maskless._cpu.codegen.target import LANES
from maskless._cpu.kernels.masks import Decisions, decisions_for, dropped
from maskless._cpu.runtime.tiling import Options, Walk, accumulate, row_binder
from maskless._ops.norm import NormBackward, NormForward
from maskless._ops.problem import Binder, Problem

Forward = NormForward[Row, Value]
Backward = NormBackward[Row, Value]


def prepare(problem: Problem) -> Binder:
    return row_binder(problem, norm, scratch_rows=1)


def norm(options: Options, block: Value) -> None:
    walk = Walk(options, block)
    decisions, (held,) = decisions_for(walk), walk.scratch_rows(1)
    for strip in walk.strips():
        for row in loop(0, strip.rows):
            origins = walk.advance(strip.origins, row)
            decisions.choose_key(origins["entry"])
            rows = walk.rows_at(origins)
            direction = _backward if isinstance(rows, NormBackward) else _forward
            direction(walk, rows, held, decisions, origins["index"])


class _Sum:
    """Keeps a sum along the row, lane by lane."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._total = walk, walk.options.row_total
        self._lanes = Variable(constant(self._total, 0.0, LANES))

    def add(self, value: Value) -> None:
        self._lanes.value += value.to(self._total)

    def add_square(self, value: Value) -> None:
        self._lanes.value = multiply_add(value.to(self._total), value.to(self._total), self._lanes.value)

    def total(self) -> Value:
        return self._lanes.value.sum().to(self._walk.real)

    def mean(self) -> Value:
        return (self._lanes.value.sum() / self._walk.columns.to(self._total)).to(self._walk.real)


def _standardiser(
    walk: Walk, rows: Forward | Backward, held: Row, sums: _Sum
) -> tuple[Callable[[Lanes], Value], Value]:
    """Return a function that gives the row with mean 0 and variance 1, and the reciprocal of its deviation.

    The second pass also measures the first mean's rounding error, which matters in rows far from zero.
    """
    real, centres = walk.real, rows.centred
    mean = sums.mean() if centres else 0.0
    errors, squares = _Sum(walk), _Sum(walk)
    for at in vectors(constant(I64, 0), walk.columns):
        centred = at.only(held.load(at, real) - mean)
        errors.add(centred)
        squares.add_square(centred)
    error = errors.mean() if centres else 0.0
    variance = abs(squares.mean() - error * error)
    reciprocal = 1.0 / intrinsic("sqrt", variance + rows.eps.to(real))
    return lambda at: (held.load(at, real) - mean - error) * reciprocal, reciprocal


def _times(value: Value, at: Lanes, *factors: Row | None) -> Value:
    for factor in filter(None, factors):
        value *= factor.load(at, value.element)
    return value


def _forward(walk: Walk, rows: Forward, held: Row, decisions: Decisions, index: Value) -> None:
    real, sums, stream = walk.real, _Sum(walk), rows.h
    for at, keep in decisions.vectors(index, constant(I64, 0), walk.columns):
        prefetch_next_rows(at, rows.x, rows.residual)
        h = dropped(keep, biased(rows.x, rows.x_bias, at, real) * walk.arguments.scale.to(real))
        h = _times(h, at, rows.row_scale, rows.column_scale)
        if rows.residual:
            h += rows.residual.load(at, real)
        stored = encode(h, stream.dtype)
        stream.store_encoded(at, stored)
        h = decode(stored, stream.dtype).to(real)  # Backward sees h as it was stored.
        held.store(at, h)
        sums.add(at.only(h))
    standard, _ = _standardiser(walk, rows, held, sums)
    for at in vectors(constant(I64, 0), walk.columns):
        prefetch_next_rows(at, rows.out, rows.h)
        y = standard(at) * rows.weight.load(at, real) if rows.weight else standard(at)
        rows.out.store(at, y + rows.bias.load(at, real) if rows.bias else y)


def _backward(walk: Walk, rows: Backward, held: Row, decisions: Decisions, index: Value) -> None:
    real, sums, zero = walk.real, _Sum(walk), constant(I64, 0)

    def weighted(at: Lanes) -> Value:
        return rows.dy.load(at, real) * rows.weight.load(at, real) if rows.weight else rows.dy.load(at, real)

    for at in vectors(zero, walk.columns):
        h = rows.h.load(at, real)
        held.store(at, h)
        sums.add(at.only(h))
    standard, reciprocal = _standardiser(walk, rows, held, sums)
    plain, along = _Sum(walk), _Sum(walk)
    for at in vectors(zero, walk.columns):
        prefetch_next_rows(at, rows.h, rows.dy, rows.dh)
        dy, normed, gradient = rows.dy.load(at, real), standard(at), weighted(at)
        held.store(at, normed)
        plain.add(at.only(gradient))
        along.add(at.only(gradient * normed))
        if rows.dweight:
            accumulate(rows.dweight, at, dy * normed)
        if rows.dbias:
            accumulate(rows.dbias, at, dy)
    mean, projection = plain.mean() if rows.centred else 0.0, along.mean()
    drow_scale = _Sum(walk)
    for at, keep in decisions.vectors(index, zero, walk.columns):
        prefetch_next_rows(at, rows.dx, rows.dresidual)
        dh = (weighted(at) - mean - held.load(at, real) * projection) * reciprocal
        if rows.dh:
            dh += rows.dh.load(at, real)
        if rows.dresidual:
            rows.dresidual.store(at, dh)
        dh *= walk.arguments.scale.to(real)
        if rows.x:
            through_x = dropped(keep, dh * biased(rows.x, rows.x_bias, at, real))
            drow_scale.add(at.only(_times(through_x, at, rows.column_scale)))
            if rows.dcolumn_scale:
                accumulate(rows.dcolumn_scale, at, _times(through_x, at, rows.row_scale))
        dx = dropped(keep, _times(dh, at, rows.row_scale, rows.column_scale))
        rows.dx.store(at, dx)
        if rows.dx_bias:
            accumulate(rows.dx_bias, at, dx)
    if rows.drow_scale:
        rows.drow_scale.store(Lanes(zero, constant(I64, 1)), drow_scale.total().broadcast(LANES))
