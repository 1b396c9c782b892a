"""Packs convolution weights for each multiply-accumulate strategy: a header, then 32-bit words."""

import math

import numpy as np

from besra.compiler.lowering.context import Lowering
from besra.compiler.memory_planner import Address, OffsetTable
from besra.compiler.views import BlockedView
from besra.graph import FLOAT, Array
from besra.jit.target import Target
from besra.kernels.cpu.mac import (
    ACCUMULATOR_BITS,
    MAX_PAIR_SUM,
    PIXEL_UNROLL,
    Int8Instruction,
    Scaled16BitMac,
)

_EPSILON = 1e-30
_MAX_FLOAT16_SUM = 6e4  # leaves a margin for rounding below 65,504
_SAMPLE_COUNT = 12  # weights of each filter on which a scale is tested first
_MAX_GRID_ERROR = 1e-5  # relative; float32 rounding is a hundred times smaller

_WEIGHT_CYCLES_PER_BYTE = 0.25  # to fetch a layer's weights from L3 or DRAM
_MIN_16BIT_GAIN = 0.05  # a smaller one is within the error of the estimate


def stack_words(*columns: Array) -> Array:
    """Reinterpret `columns` as int32, and concatenate them to [output, word]."""
    return np.column_stack([np.ascontiguousarray(x).view(np.int32) for x in columns])


def is_integer_valued(weights: Array) -> bool:
    """Return whether `weights` may belong to an integer layer, whose sums must be exact."""
    return np.array_equal(weights, np.rint(weights))


def recover_integers(weights: Array) -> tuple[Array, Array] | None:
    """Return the integers and per-filter scales of dequantized `weights`, or None if int8 cannot run them.

    Constant folding has turned them into floats, in any model format, but they are still on a uniform grid.
    """
    rows = weights.reshape(len(weights), -1)
    maxima = abs(rows).max(1, keepdims=True)
    normalized = rows / np.where(maxima > 0, maxima, 1)

    def is_on_grid(values: Array) -> Array:
        return np.asarray((abs(values - np.rint(values)) <= _MAX_GRID_ERROR * abs(values)).all(-1))

    # Find each filter's largest integer: the smallest candidate that fits a sample, and then all weights.
    candidates, max_integers = np.arange(1, 256, dtype=FLOAT), np.zeros(len(rows), FLOAT)
    is_plausible = is_on_grid(candidates[:, None] * normalized[:, None, :_SAMPLE_COUNT])
    while len(pending := np.flatnonzero(max_integers == 0)):
        if not is_plausible[pending].any(1).all():
            return None
        indices = is_plausible[pending].argmax(1)
        is_plausible[pending, indices] = False
        max_integers[pending] = candidates[indices] * is_on_grid(
            candidates[indices, None] * normalized[pending]
        )
    integers = np.rint(normalized * max_integers[:, None]).astype(np.int32)
    can_overflow = 255 * abs(integers).sum(1, float).max() >= 2**ACCUMULATOR_BITS
    return None if can_overflow else (integers.reshape(weights.shape), maxima[:, 0] / max_integers)


def select_int8_instruction(target: Target) -> Int8Instruction:
    return target.int8_dot or ("pmaddubsw" if target.architecture == "x86" else "")


def pack_int8_quads(x: BlockedView, integers: Array, target: Target) -> tuple[BlockedView, Array]:
    """Return one channel per word of `x`, and their int8 quads as int32 [output, word, row, column]."""
    words = list(dict.fromkeys((storage, slot // 4 * 4) for storage, slot in x.locations))
    word_indices = {word: index for index, word in enumerate(words)}
    quads = np.zeros((len(integers), len(words), *integers.shape[2:], 4), np.int32)
    for channel, (storage, slot) in enumerate(x.locations):
        quads[:, word_indices[storage, slot // 4 * 4], ..., slot % 4] += integers[:, channel]
    indices, terms = _split_quads(quads, target)
    return BlockedView(tuple(words[index] for index in indices)), terms.view(np.int32)[..., 0]


def count_int8_words(integers: Array, target: Target) -> int:
    """Return the depth of the GEMM for the filters `integers`, if their input channels are consecutive."""
    padded = np.pad(integers, [(0, 0), (0, -integers.shape[1] % 4), (0, 0), (0, 0)])
    quads = np.moveaxis(padded.reshape(len(integers), -1, 4, *integers.shape[2:]), 2, -1)
    return len(_split_quads(quads, target)[0]) * math.prod(integers.shape[2:])


def _split_quads(quads: Array, target: Target) -> tuple[Array, Array]:
    """Express [output, word, row, column, byte] as a sum of int8 terms. Return their word indices, and them.

    A word is repeated while any weight exceeds int8, as uint8 minus a zero point can, or could saturate.
    """
    indices, terms = [np.arange(quads.shape[1])], []
    while len(indices[-1]):
        term = quads.clip(-128, 127)
        if select_int8_instruction(target) == "pmaddubsw":
            even, odd = term[..., ::2], term[..., 1::2]
            odd.clip(-MAX_PAIR_SUM - even.clip(max=0), MAX_PAIR_SUM - even.clip(min=0), out=odd)
        terms.append(term.astype(np.int8, order="C"))
        has_remainder = (quads != term).any((0, 2, 3, 4))
        indices.append(indices[-1][has_remainder])
        quads = quads[:, has_remainder] - term[:, has_remainder]
    return np.concatenate(indices), np.concatenate(terms, 1)


def get_fma_cycles(target: Target) -> float:
    return 1 if target.name == "baseline" else 0.5  # which multiplies and adds separately


def estimate_16bit_cycles(target: Target, slots: Array, output_count: int) -> float:
    """Return the cost per pixel of a 16-bit GEMM whose inputs are in `slots`, with its weights in cache."""
    if target.has_add_pipes or target.architecture != "x86":  # measured on Zen 5
        word_cycles, narrowing_cycles, reduction_cycles, widening_cycles = 0.5, 1.0, 2, 1.0
    else:  # measured on Skylake, where PMADDWD and its addition share three ports, or two in 512-bit code
        word_cycles = 0.5 if target.int8_dot else 1 if target.name == "avx512" else 0.8
        narrowing_cycles, reduction_cycles, widening_cycles = 4, 10, 1.5
    narrowing = (int(slots.max()) // target.lanes + 1) * narrowing_cycles + reduction_cycles
    block_count = math.ceil(output_count / target.lanes)
    return block_count * (len(np.unique(slots // 2)) * word_cycles + widening_cycles) + narrowing


def prefers_16bit(target: Target, slots: Array, output_count: int, pixel_count: float = math.inf) -> bool:
    """Return whether half precision is faster. With few pixels it can be so only by halving the weights."""
    if not target.is_half_precision:
        return False
    fetch_cycles = 4 * len(slots) * output_count * _WEIGHT_CYCLES_PER_BYTE / pixel_count
    fp32_cycles = len(slots) * output_count / target.lanes * get_fma_cycles(target) + fetch_cycles
    half_cycles = estimate_16bit_cycles(target, slots, output_count) + fetch_cycles / 2
    return half_cycles < (1 - _MIN_16BIT_GAIN) * fp32_cycles


class Scaled16BitLayout:
    """The block floating point operands of one GEMM, for distinct input `slots` and `chunk_size` pixels."""

    def __init__(self, lowering: Lowering, slots: Array, filters: Array, chunk_size: int) -> None:
        lanes, self._is_float = lowering.lanes, lowering.target.native_16bit_type == "float16"
        self._slots, self._used_words = slots, np.unique(slots // 2)
        self._block_count = int(slots.max()) // lanes + 1
        # Each input is scaled by its largest relative weight, so that a huge input with tiny weights
        # does not reduce the precision of the others.
        magnitudes = abs(filters).reshape(*filters.shape[:2], -1).max(2)
        self._gains = np.zeros(self._block_count * lanes, FLOAT)
        self._gains[slots] = (magnitudes / magnitudes.max(1, keepdims=True).clip(_EPSILON)).max(0)
        self._gain_address = lowering.add_constant(self._gains)
        # Inputs and weights share an int32's bits. Each doubling of the depth costs both half a bit.
        int16_bits = min(14, (ACCUMULATOR_BITS + 3 - math.ceil(math.log2(len(slots)))) // 2)
        self._bits = 7 if self._is_float else int16_bits
        self._stride = (chunk_size + PIXEL_UNROLL | 1) * (lanes // 2)
        block, word = np.divmod(self._used_words, lanes // 2)
        self.offsets = lowering.add_constant(((block + 1) * self._stride + word).astype(np.int32))
        self.panel_bytes = 4 * (self._block_count + 1) * self._stride + 4 * lanes * lanes

    def pack_weights(self, biases: Array, weights: Array) -> Array:
        """Convert `weights` from float [output, input] to int32 [output, header + word]."""
        by_slot = np.zeros((len(weights), len(self._gains)), FLOAT)
        by_slot[:, self._slots] = weights / self._gains[self._slots].clip(_EPSILON)
        magnitudes = abs(by_slot).astype(float)
        max_sum = (_MAX_FLOAT16_SUM if self._is_float else 2**ACCUMULATOR_BITS - 1) / 2**self._bits
        max_sum -= 0 if self._is_float else len(self._slots) / 2  # each weight may round up
        scales = np.maximum(magnitudes.sum(1) / max_sum, magnitudes.max(1) / 32767).clip(_EPSILON)
        pairs = by_slot.reshape(len(weights), -1, 2)[:, self._used_words]
        scaled = pairs.reshape(len(weights), -1) / scales[:, None]
        narrow = scaled.astype(np.float16) if self._is_float else np.rint(scaled).astype(np.int16)
        output_scales = scales * 2.0 ** (1 - self._bits + ACCUMULATOR_BITS)
        return stack_words(biases, output_scales.astype(FLOAT), narrow)

    def create_mac(self, block_offsets: Address | OffsetTable, panel: Address) -> Scaled16BitMac:
        inputs = block_offsets, self._gain_address, self._block_count
        return Scaled16BitMac(*inputs, panel, self._stride, self._bits, self._is_float)
