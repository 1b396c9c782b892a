"""Sort keys for candidates, their radix sort, and their decay in hard NMS and Soft-NMS (Bodla et al., 2017).

A key is an int64 with the encoded score in its upper half and the index in its lower half. Ascending integer
order is descending score order, with ties broken by the lower index. So the best key is the smallest.
"""

from dataclasses import dataclass

from besra.graph.reference.nms import NmsAlgorithm
from besra.jit import I32Ptr, I64Ptr, Pointer, Value, Variable, else_, f32, i32, i64, literal, loop, when
from besra.jit.intrinsics import prefix_mask, shuffle, where
from besra.kernels.arithmetic import exp

RADIX = 256
EMPTY_KEY = 2**63 - 1
"""Greater than every valid key."""

_MAX_RANK_SORT_COUNT = 96  # up to this count, comparing all pairs beats clearing and summing a histogram
_LANES = 8


def to_ordered_int(x: Value) -> Value:
    """Return an int32 that sorts as the float32 `x` does."""
    bits = x.view(i32)
    return _flip_negative(where(bits == -(2**31), 0, bits))  # -0 equals 0


def pack_key(upper: Value, index: Value) -> Value:
    return upper.to(i64) << 32 | index


def encode_key(score: Value, index: Value) -> Value:
    return pack_key(~to_ordered_int(score), index)


def decode_index(key: Value) -> Value:
    return key & 0xFFFFFFFF


def decode_score(key: Value) -> Value:
    return _flip_negative(~(key >> 32).to(i32)).view(f32)


def decay_keys(
    keys: Value, ious: Value, mask: Value, method: NmsAlgorithm, sigma: Value, min_score: Value
) -> Value:
    """Decay the `keys` in `mask` by their `ious` with a kept box. Removed keys become `EMPTY_KEY`."""
    if method == "hard":
        return where(mask, EMPTY_KEY, keys)
    iou = ious.to(f32)
    weight = exp(-(iou * iou) / sigma) if method == "gaussian" else 1 - iou if method == "linear" else 0
    scores = where(mask, decode_score(keys) * weight, decode_score(keys))
    # The score of `EMPTY_KEY` is NaN, so it stays removed.
    return where(scores >= min_score, encode_key(scores, decode_index(keys)), EMPTY_KEY)


def _flip_negative(bits: Value) -> Value:
    return bits ^ (bits >> 31) & 0x7FFFFFFF


def _accumulate_lanes(vector: Value) -> Value:
    """Return the inclusive prefix sums of the lanes."""
    lanes, zero = vector.lanes, literal(0, vector.type)
    for level in range(lanes.bit_length() - 1):
        vector = vector + shuffle(range(lanes - 2**level, 2 * lanes - 2**level), zero, vector)
    return vector


@dataclass(frozen=True)
class KeySorter:
    scratch: I64Ptr
    """As long as the keys."""
    counters: I32Ptr
    """[RADIX]"""

    def sort(self, keys: Pointer, count: Value, upper_only: bool = False) -> None:
        """Sort distinct `keys` in place. With `upper_only`, their lower halves may be ignored."""
        is_in_scratch = Variable(True)
        with when(count <= _MAX_RANK_SORT_COUNT):
            self._sort_by_rank(keys, count)
        with else_():
            varying_bits = Variable(0)
            for i in loop(count):
                varying_bits.set(varying_bits | keys[i] ^ keys[0])
            is_in_scratch.set(False)
            for shift in loop(32 * upper_only, 64, 8):
                with when(varying_bits >> shift & RADIX - 1 != 0):
                    source = where(is_in_scratch, self.scratch, keys)
                    target = where(is_in_scratch, keys, self.scratch)
                    self._sort_by_digit(source, target, count, shift)
                    is_in_scratch.set(~is_in_scratch)
        for i in loop(0, where(is_in_scratch, count, 0), _LANES):
            mask = prefix_mask(count - i, _LANES)
            keys.store(i, self.scratch.load(i, _LANES, mask), mask)

    def _sort_by_rank(self, keys: Pointer, count: Value) -> None:
        for i in loop(0, count, _LANES):
            vector = keys.load(i, _LANES, prefix_mask(count - i, _LANES))
            ranks = Variable(literal(0, i64.vector(_LANES)))
            for j in loop(count):
                ranks += (keys[j] < vector).to(i64)
            for lane in range(_LANES):
                with when(i + lane < count):
                    self.scratch[ranks[lane]] = vector[lane]

    def _sort_by_digit(self, source: Pointer, target: Pointer, count: Value, shift: Value) -> None:
        """Emit one stable pass of an LSD radix sort."""

        def get_counter(key: Value) -> Pointer:
            return self.counters + ((key ^ 1 << 63) >> shift & (RADIX - 1))

        for i in loop(0, RADIX, _LANES):
            self.counters[i] = literal(0, i32.vector(_LANES))
        for i in loop(count):
            get_counter(source[i])[0] += 1
        total = Variable(0, i32)
        for i in loop(0, RADIX, _LANES):
            sums = _accumulate_lanes(sizes := self.counters.load(i, _LANES))
            self.counters[i] = sums - sizes + total
            total += sums[_LANES - 1]
        for i in loop(count):
            key = source[i]
            position = get_counter(key)[0]
            target[position], get_counter(key)[0] = key, position + 1
