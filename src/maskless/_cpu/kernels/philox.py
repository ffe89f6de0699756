"""Computes Philox4x32 on vectors, and the keep decisions that it yields."""

from collections.abc import Callable, Sequence

from maskless._core.mask import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS
from maskless._cpu.codegen.simd import (
    I8,
    I16,
    I32,
    I64,
    Value,
    Variable,
    call,
    constant,
    intrinsic,
    lane_numbers,
    minimum,
    select,
    vector_type,
    when,
)
from maskless._cpu.codegen.target import LANES, PHILOX_LANES, VECTOR_NAME

_LOW = 0xFFFFFFFF
_SATURATING_PACKS = {"AVX2": "llvm.x86.avx2.packsswb", "AVX-512": "llvm.x86.avx512.packsswb.512"}


def _products(words: list[Value]) -> list[Value]:
    return [(word & _LOW) * factor for word, factor in zip(words[::2], PHILOX_MULTIPLIERS, strict=True)]


def philox(words: list[Value], seed: Value, rounds: int = 10) -> list[Value]:
    """Returns the four words for a counter of four words. Those that are scalars make the first rounds cheaper.

    Each word is the low half of a 64-bit lane, whose upper half is junk. That makes the 32 x 32 -> 64 bit product one
    instruction, with no shuffles around it.
    """
    keys = [seed, seed >> 32]
    for _ in range(rounds):
        first, second = _products(words)
        words = [(second >> 32) ^ (words[1] ^ keys[0]), second, (first >> 32) ^ (words[3] ^ keys[1]), first]
        keys = [key + step for key, step in zip(keys, PHILOX_KEY_STEPS, strict=True)]
    return words


def sample_stream(sample: Value, seed: Value, stream: Value) -> Value:
    low, high, *_ = philox([sample, sample >> 32, stream, stream >> 32], seed)
    return (low & _LOW) | (high << 32)


def _paired(first: Value, second: Value) -> Value:
    """Puts the two words side by side in each 64-bit lane."""
    lanes = 2 * first.lanes
    return first.view(I32).shuffle([lane - 1 + lanes if lane % 2 else lane for lane in range(lanes)], second.view(I32))


def _philox_in_pairs(low: Value, high: Value, seed: Value, stream: Value) -> list[Value]:
    """Returns words 0 and 2 side by side, and words 1 and 3. Pairing within the last round saves its shifts."""
    words = philox([low, high, stream, stream >> 32], seed, rounds=9)
    first, second = _products(words)
    keys = [
        (key + 9 * step).broadcast(low.lanes) for key, step in zip((seed, seed >> 32), PHILOX_KEY_STEPS, strict=True)
    ]
    return [_paired(second >> 32, first >> 32) ^ _paired(words[1], words[3]) ^ _paired(*keys), _paired(second, first)]


def _four_bytes(words: list[Value], threshold: Value) -> Value:
    """Returns the decisions of two words, in each 32-bit lane."""
    kept = (threshold >> 32).equals(0).to(I32)  # Only the threshold of p = 1 needs a 33rd bit.
    decisions = constant(I32, 0)
    for pair, odd in enumerate(words):
        even = odd.view(I16).shuffle([half ^ 1 for half in range(2 * odd.lanes)]).view(I32)
        for byte, draws in enumerate((even, odd), 2 * pair):
            decisions = decisions | select(draws.unsigned_at_least(threshold.to(I32)), kept << 8 * byte, 0)
    return decisions


def keep_bytes(low: Value, high: Value, seed: Value, stream: Value, threshold: Value) -> Value:
    """Returns eight bytes for each counter of two words: 1 where the element is kept and 0 where it is dropped."""
    return _four_bytes(_philox_in_pairs(low, high, seed, stream), threshold).view(I8)


def _narrowed(first: Value, second: Value) -> Value:
    """Narrows the halves of two words to the four bytes of each 32-bit lane. Only 0 gives 0, and only 1 gives 1."""
    registers = [
        [each.shuffle(range(at, at + LANES)).ir for each in (first, second)] for at in range(0, first.lanes, LANES)
    ]
    parts = [Value(call(_SATURATING_PACKS[VECTOR_NAME], vector_type(I8, 2 * LANES), *pair)) for pair in registers]
    while len(parts) > 1:
        parts = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    order = [eight + lane + word for eight in range(0, first.lanes, 8) for lane in range(4) for word in (0, 4)]
    return parts[0].view(I16).shuffle(order).view(I32)


def _four_bytes_by_halves(words: list[Value], threshold: Value) -> tuple[Value, Value]:
    """Does `_four_bytes` in fewer instructions of x86, and says which bytes it left undecided. Any byte but 0 keeps.

    An element's own half of its word decides, unless that equals the threshold's upper half: once in 65,536.
    """
    upper = minimum(threshold >> 16, 0xFFFF)
    tie = minimum(upper, 1)  # This is the excess of such a half. Lower ones have 0, and higher ones more.
    excess = _narrowed(*(intrinsic("usub.sat", word.view(I16), (upper - tie).to(I16)) for word in words))
    return excess, excess.view(I8).equals(tie.to(I8))


def keep_bytes_for_avx512(first: Value, seed: Value, stream: Value, threshold: Value) -> Value:
    """Does `keep_bytes` for 32 consecutive counters from a multiple of 32. Any byte but 0 keeps."""
    pairs = _philox_in_pairs(first | lane_numbers(PHILOX_LANES), first >> 32, seed, stream)
    quick, ties = _four_bytes_by_halves(pairs, threshold)
    decisions = Variable(quick)
    with when(ties.any()):
        decisions.value = _four_bytes(pairs, threshold)
    return decisions.value.view(I8)


def _philox_in_32_bit_lanes(
    first: Value, lanes: Sequence[int], seed: Value, stream: Value, halves: Callable[[Value, int], tuple[Value, Value]]
) -> list[Value]:
    """Returns the four words for the counters `first | lanes`. `halves` is `_scalar_halves` for vectors."""
    words = [first.to(I32) | constant(I32, lanes), *(each.to(I32) for each in (first >> 32, stream, stream >> 32))]
    keys = [seed.to(I32), (seed >> 32).to(I32)]
    for _ in range(10):
        (high_0, low_0), (high_2, low_2) = (
            (halves if word.lanes else _scalar_halves)(word, factor)
            for word, factor in zip(words[::2], PHILOX_MULTIPLIERS, strict=True)
        )
        words = [high_2 ^ (words[1] ^ keys[0]), low_2, high_0 ^ (words[3] ^ keys[1]), low_0]
        keys = [key + step for key, step in zip(keys, PHILOX_KEY_STEPS, strict=True)]
    return words


def _scalar_halves(word: Value, factor: int) -> tuple[Value, Value]:
    """Returns the high and the low half of the product."""
    product = word.to(I64) * factor
    return (product >> 32).to(I32), product.to(I32)


def _unzipped_halves(word: Value, factor: int) -> tuple[Value, Value]:
    products = (word.to(I64) * factor).view(I32)
    return products.shuffle(range(1, products.lanes, 2)), products.shuffle(range(0, products.lanes, 2))


def keep_bytes_for_neon(first: Value, seed: Value, stream: Value, threshold: Value) -> Value:
    """Does `keep_bytes` for consecutive counters. NEON multiplies 32-bit lanes, so wider ones cost a narrowing."""
    words = _philox_in_32_bit_lanes(first, range(PHILOX_LANES), seed, stream, _unzipped_halves)
    order = [lane + word for lane in range(PHILOX_LANES) for word in (0, PHILOX_LANES)]
    return _four_bytes(words[:2], threshold).shuffle(order, _four_bytes(words[2:], threshold)).view(I8)


def _halves_of_products(word: Value, factor: int) -> tuple[Value, Value]:
    """Returns the high and low halves in 32-bit lanes. To need one shuffle, each four have the middle two swapped."""
    even, odd = ((half * factor).view(I32) for half in (word.view(I64) & _LOW, word.view(I64) >> 32))
    low = [four + lane for four in range(0, word.lanes, 4) for lane in (0, 2, word.lanes, word.lanes + 2)]
    return even.shuffle([lane + 1 for lane in low], odd), even.shuffle(low, odd)


def _middles_swapped(count: int) -> list[int]:
    return [four + place for four in range(0, count, 4) for place in (0, 2, 1, 3)]


def keep_bytes_for_avx2(first: Value, seed: Value, stream: Value, threshold: Value) -> Value:
    """Does `keep_bytes` for 16 consecutive counters from a multiple of 16, in half the registers. Any byte but 0 keeps.

    A product changes the order of the lanes, and a second one changes it back. So words 0 and 1 always have the
    order that the counters start in, and words 2 and 3 the other.
    """
    assert PHILOX_LANES == 16, "the shuffles below are written for 16 counters"
    # With this start, the last shuffle moves nothing between the halves of a register, which is slow.
    lanes, swapped = [2 * pair + lane for pair in _middles_swapped(8) for lane in (0, 1)], _middles_swapped(16)
    words = _philox_in_32_bit_lanes(first, lanes, seed, stream, _halves_of_products)
    (early, early_ties), (late, late_ties) = (_four_bytes_by_halves(two, threshold) for two in (words[:2], words[2:]))
    first_four, last_four = Variable(early), Variable(late.shuffle(swapped))
    with when((early_ties | late_ties).any()):
        first_four.value = _four_bytes(words[:2], threshold)
        last_four.value = _four_bytes(words[2:], threshold).shuffle(swapped)
    return first_four.value.shuffle([lane + word for lane in lanes for word in (0, 16)], last_four.value).view(I8)
