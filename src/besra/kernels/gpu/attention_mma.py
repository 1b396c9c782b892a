"""Fused attention on tensor cores, with an online softmax as in FlashAttention: the scores stay in registers.

A warp has 16 queries, which are the rows of both products. Thread 4 g + c gets the scores of queries g and
g + 8 for keys 2 c and 2 c + 1 of each 8. As the order of a reduction is free, those are its operands of the
second product too. The order of the value channels is also free, so it loads 4 adjacent ones of each key.
Several warps may split the keys. In `WarpTask`, pixels are queries and channels are those of the values.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from besra.jit import Float, Int, Value, Variable, build_vector, f32, fma, i32, kernel, literal, loop
from besra.jit import gpu_intrinsics as gpu
from besra.jit.intrinsics import maximum, shuffle, where
from besra.jit.mma import MMA_COLUMNS, MMA_ROWS, MmaShape
from besra.kernels.gpu.matmul_mma import create_row_loader
from besra.kernels.gpu.matrices import ALIGNED_LANES, StridedMatrices
from besra.kernels.gpu.mma_gemm import (
    VECTORS_PER_STEP,
    MmaGrid,
    WarpTask,
    count_vector_elements,
    encode_words,
    interleave_rows,
    multiply_step,
    split_operand,
)

CHANNEL_CHUNK_SIZE = MMA_COLUMNS * ALIGNED_LANES
"""The value channels that a warp loads at once."""

_LOWEST = float(np.finfo(np.float32).min)
_QUERY_OF_ACCUMULATOR = (0, 0, 1, 1)


def _exponentiate(x: Value) -> Value:
    return gpu.native_exp2(x * math.log2(math.e))


def _reduce_quad(combine: Callable[[Value, Value], Value], pair: Value) -> Value:
    return gpu.reduce_threads(combine, pair, VECTORS_PER_STEP)


@kernel
def attend_mma(
    queries: StridedMatrices,
    keys: StridedMatrices,
    values: StridedMatrices,
    bias: StridedMatrices | None,
    target: StridedMatrices,
    head_count: Int,
    scale: Float,
    replaces_nan: bool,
    step_count: int,
    grid: MmaGrid,
    shape: MmaShape,
) -> None:
    """`bias` is [query, key], and `step_count` steps cover the channels of a query."""
    task = WarpTask(grid)
    assert task.tile.pixel_count == MMA_ROWS and task.tile.channel_count % CHANNEL_CHUNK_SIZE == 0
    head = gpu.divmod_unsigned(task.group, head_count)
    queries, keys, values, target = (x.select_matrix(*head) for x in (queries, keys, values, target))
    bias, query_rows = bias and bias.select_matrix(*head), task.list_input_pixels()

    def load_steps(matrix: StridedMatrices, rows: list[Value]) -> list[list[Value]]:
        loader = create_row_loader(matrix, rows, task, shape)
        steps = (literal(x, i32) for x in range(step_count))
        return [loader.decode(step, loader.load(step)) for step in steps]

    query_steps = [_build_left_operand(words, shape) for words in load_steps(queries, query_rows)]
    # Each of these has one lane per query. The maxima are finite, so that masked keys do not give NaN.
    maxima, sums = (Variable(literal(x, f32.vector(2))) for x in (_LOWEST, 0))
    outputs = [Variable(literal(0, f32.vector(4))) for _ in range(task.tile.channel_count // MMA_COLUMNS)]
    keys_per_step, key_count = VECTORS_PER_STEP * count_vector_elements(shape), keys.row_count.to(i32)
    for first_key in loop(task.split * keys_per_step, key_count, task.tile.split_count * keys_per_step):
        fragments = [first_key + x for x in range(0, keys_per_step, MMA_COLUMNS)]
        products = [literal(0, f32.vector(4))] * len(fragments)
        key_steps = load_steps(keys, [x + task.quad for x in fragments])
        for left, columns in zip(query_steps, key_steps, strict=True):
            pairs = zip(columns, products, strict=True)
            products = [multiply_step(left, split_operand(x, shape), total, shape) for x, total in pairs]

        thread_keys = [x + 2 * task.lane_in_quad + i for x in fragments for i in (0, 1)]
        scores = [shuffle([i, i + 2], total) * scale for total in products for i in (0, 1)]
        for index, key in enumerate(thread_keys):
            if bias:
                scores[index] += build_vector([bias.load(query, key) for query in query_rows])
            scores[index] = where(key < key_count, scores[index], -math.inf)

        previous_maxima = maxima.get()
        maxima.set(_reduce_quad(maximum, reduce(lambda a, b: maximum(b, a), scores, previous_maxima)))
        factors, *weights = (_exponentiate(x - maxima) for x in (previous_maxima, *scores))
        sums.set(fma(sums, factors, reduce(Value.__add__, weights)))
        left = _build_left_operand(_encode_lanes(weights, shape), shape)
        for total, column in zip(outputs, _load_values(values, thread_keys, task, shape), strict=True):
            rescaled = total * shuffle(_QUERY_OF_ACCUMULATOR, factors)
            total.set(multiply_step(left, split_operand(column, shape), rescaled, shape))

    factors, totals = _merge_softmax(maxima.get(), _reduce_quad(Value.__add__, sums.get()), task)
    results = [x * shuffle(_QUERY_OF_ACCUMULATOR, factors / totals) for x in outputs]
    if replaces_nan:
        results = [where(shuffle(_QUERY_OF_ACCUMULATOR, totals) > 0, x, 0) for x in results]
    _store_outputs(results, target, task)


def _build_left_operand(rows: Sequence[Value], shape: MmaShape) -> list[list[Value]]:
    return [split_operand(x, shape) for x in interleave_rows(*rows)]


def _encode_lanes(vectors: Sequence[Value], shape: MmaShape) -> list[Value]:
    """Transpose `vectors`, one for each key of this thread, into a vector of words for each lane."""
    return [encode_words(build_vector([x[lane] for x in vectors]), shape) for lane in range(vectors[0].lanes)]


def _load_values(values: StridedMatrices, keys: list[Value], task: WarpTask, shape: MmaShape) -> list[Value]:
    """Return the right operands. Column g of operand i of a chunk is that chunk's channel 4 g + i."""
    columns = []
    for chunk in range(0, task.tile.channel_count, CHANNEL_CHUNK_SIZE):
        channel = task.first_channel + chunk + ALIGNED_LANES * task.quad
        columns += _encode_lanes([values.load(key, channel, ALIGNED_LANES) for key in keys], shape)
    return columns


def _merge_softmax(maxima: Value, sums: Value, task: WarpTask) -> tuple[Value, Value]:
    """Return the factors that rescale this warp's outputs to the maxima of all splits, and the total sums."""
    if task.tile.split_count == 1:
        return literal(1, sums.type), sums
    all_maxima, all_sums = map(task.exchange_pairs([maxima, sums]), (0, 1))
    highest = reduce(maximum, all_maxima)
    rescaled = (x * _exponentiate(y - highest) for x, y in zip(all_sums, all_maxima, strict=True))
    return _exponentiate(maxima - highest), reduce(Value.__add__, rescaled)


def _store_outputs(results: list[Value], target: StridedMatrices, task: WarpTask) -> None:
    """Number the pairs of adjacent channels as [chunk, query, pair]. A thread has 8 channels of a chunk."""
    pairs = [
        shuffle([accumulator, accumulator + 4], *results[index : index + 2])
        for first in range(0, len(results), ALIGNED_LANES)
        for accumulator in range(4)
        for index in (first, first + 2)
    ]
    for pair, total in zip(task.list_output_pairs(), task.sum_splits(pairs), strict=True):
        query = task.first_pixel + task.quad + MMA_COLUMNS * (pair >> 2 & 1)
        channel = CHANNEL_CHUNK_SIZE * (pair >> 3) + 2 * ALIGNED_LANES * task.lane_in_quad + 2 * (pair & 3)
        target.store(query, task.first_channel + channel, total)
