"""Fused attention with an online softmax, as in FlashAttention: the score matrix never leaves the L1 cache.

Each lane holds one query, so the softmax needs no reduction across lanes, and any head size fills a vector.
Keys and values are the scalar operands of the two products, and each head's are first copied, since rows
that are a token's size apart would share few cache sets.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from besra.jit import F32Ptr, Float, Int, Operand, Pointer, Value, Variable, f32, kernel, literal, loop, when
from besra.jit.control import interleave
from besra.jit.intrinsics import maximum, minimum, prefetch, prefix_mask, where
from besra.jit.values import as_value
from besra.kernels.arithmetic import exp2_avx512, exp_nonpositive
from besra.kernels.cpu.conv_gemm import CACHE_LINE_FLOATS
from besra.kernels.cpu.elementwise import transpose_vectors
from besra.kernels.cpu.matmul import accumulate_products
from besra.kernels.elementwise import iterate_vectors

KEY_BLOCK_SIZE = 64
_AVX512_LANES = 16
_LOG2_E = math.log2(math.e)

# The initial maximum is finite, so that a block of masked keys does not compute infinity minus infinity.
_LOWEST = float(np.finfo(np.float32).min)


class AttentionTile(NamedTuple):
    """The register tiles of the two products. Both are `vectors` vectors of queries wide."""

    keys: int
    """A divisor of `KEY_BLOCK_SIZE`."""
    channels: int
    """A divisor of the number of value channels."""
    vectors: int
    lanes: int
    key_size: int
    """The channels of a query or a key. As constants, these sizes save address arithmetic."""
    value_size: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class HeadMatrices:
    """[batch, head, row, column], with contiguous columns."""

    base: F32Ptr
    batch_stride: Int
    head_stride: Int
    row_stride: Int
    row_count: Int
    column_count: Int
    has_one_column: bool = False
    """Whether the only column is broadcast, as in a bias that masks keys."""

    def select_head(self, batch: Operand, head: Value) -> Callable[[Value], Pointer]:
        """Return a function from a row index, which it clamps to the last row, to that row's address."""
        base = self.base + (batch * self.batch_stride + head * self.head_stride)
        return lambda row: base + minimum(row, self.row_count - 1) * self.row_stride


class _Panel(NamedTuple):
    """[row, query] in scratch memory."""

    base: Pointer
    tile: AttentionTile

    def get_row(self, row: Operand) -> Pointer:
        return self.base + row * self.tile.width

    def load_row(self, row: Operand) -> list[Value]:
        return [
            self.get_row(row).load(x, self.tile.lanes) for x in range(0, self.tile.width, self.tile.lanes)
        ]

    def store_row(self, row: Operand, vectors: list[Value] | list[Variable]) -> None:
        for index, vector in enumerate(vectors):
            self.get_row(row)[index * self.tile.lanes] = vector

    def create_row(self, value: float) -> list[Variable]:
        """Return a row of variables, each initialized to `value`."""
        return [Variable(literal(value, f32.vector(self.tile.lanes))) for _ in range(self.tile.vectors)]


def count_scratch_floats(key_count: int, tile: AttentionTile) -> int:
    """The panels of queries and outputs are each padded by `lanes` rows, for their transposition."""
    size = tile.key_size + tile.value_size
    return (KEY_BLOCK_SIZE + size + 2 * tile.lanes) * tile.width + (key_count + tile.keys) * size


@kernel
def compute_attention(
    queries: HeadMatrices,
    keys: HeadMatrices,
    values: HeadMatrices,
    bias: HeadMatrices | None,
    target: HeadMatrices,
    head_count: Int,
    scale: Float,
    replaces_nan: bool,
    scratch: F32Ptr,
    start: Int,
    stop: Int,
    tile: AttentionTile,
) -> None:
    """Compute the query panels [start, stop), numbered across all heads. `bias` is [key, query]."""
    scores = _Panel(scratch, tile)
    query_panel = _Panel(scores.get_row(KEY_BLOCK_SIZE), tile)
    outputs = _Panel(query_panel.get_row(tile.key_size + tile.lanes), tile)
    packed_keys = outputs.get_row(tile.value_size + tile.lanes)
    packed_values = packed_keys + (keys.row_count + tile.keys) * tile.key_size
    # The queries absorb log2(e), unless there is a bias: a mask near float32's limit would then overflow.
    exponent_scale = _LOG2_E if bias else 1
    exp = partial(_exp2, factor=exponent_scale)
    panels_per_head = (queries.row_count + tile.width - 1) // tile.width
    for index in loop(start, stop):
        matrix, first_query = index // panels_per_head, index % panels_per_head * tile.width
        head = matrix // head_count, matrix % head_count
        with when((index == start) | (first_query == 0)):
            _pack_rows(keys, head, keys.row_count + tile.keys, tile.key_size, packed_keys, tile.lanes)
            _pack_rows(values, head, keys.row_count, tile.value_size, packed_values, tile.lanes)
        _pack_queries(queries, head, first_query, scale * (_LOG2_E / exponent_scale), query_panel)
        for channel in loop(tile.value_size):
            outputs.store_row(channel, outputs.create_row(0))
        upcoming = _list_upcoming_rows((queries, keys, values, target), head_count, matrix, first_query, tile)
        maxima, sums = scores.create_row(_LOWEST), scores.create_row(0)

        for first_key in loop(0, keys.row_count, KEY_BLOCK_SIZE):
            key_count = minimum(KEY_BLOCK_SIZE, keys.row_count - first_key)
            previous_maxima = [x.get() for x in maxima]
            for row in loop(0, key_count, tile.keys):
                tile_keys = [first_key + row + i for i in range(tile.keys)]
                products = [scores.create_row(0) for _ in tile_keys]
                scalars = [packed_keys + key * tile.key_size for key in tile_keys]
                for stream in upcoming:
                    stream.prefetch_part((first_key + row) // tile.keys)
                accumulate_products(products, scalars, 1, query_panel.base, tile.key_size)
                for i, (key, totals) in enumerate(zip(tile_keys, products, strict=True)):
                    if bias:
                        _add_bias(totals, bias, bias.select_head(*head)(key), first_query)
                    scores.store_row(row + i, totals)
                    for running, total in zip(maxima, totals, strict=True):
                        running.set(maximum(total, running))

            factors = [exp(old - new) for old, new in zip(previous_maxima, maxima, strict=True)]
            for total, factor in zip(sums, factors, strict=True):
                total.set(total * factor)
            for row in loop(key_count):
                pairs = zip(scores.load_row(row), maxima, strict=True)
                weights = [exp(score - highest) for score, highest in interleave(pairs)]
                scores.store_row(row, weights)
                for total, weight in zip(sums, weights, strict=True):
                    total += weight

            for channel in loop(0, tile.value_size, tile.channels):
                rows = [outputs.load_row(channel + i) for i in range(tile.channels)]
                products = [[Variable(x * f) for x, f in zip(row, factors, strict=True)] for row in rows]
                first_value = packed_values + first_key * tile.value_size + channel
                scalars = [first_value + i for i in range(tile.channels)]
                accumulate_products(products, scalars, tile.value_size, scores.base, key_count)
                for i, totals in enumerate(products):
                    outputs.store_row(channel + i, totals)

        scores.store_row(0, sums)
        _unpack_outputs(outputs, scores.base, replaces_nan, target, head, first_query)


class _RowStream(NamedTuple):
    """Rows to prefetch, `part_size` for each tile of keys. They are too far apart for the hardware."""

    get_row: Callable[[Value], Pointer]
    row_size: int
    first_row: Value
    part_size: Value

    def prefetch_part(self, index: Value) -> None:
        for row in loop(index * self.part_size, (index + 1) * self.part_size):
            for x in range(0, self.row_size, CACHE_LINE_FLOATS):
                prefetch(self.get_row(self.first_row + row) + x, level=2)


def _list_upcoming_rows(
    operands: Sequence[HeadMatrices],
    head_count: Value,
    matrix: Value,
    first_query: Value,
    tile: AttentionTile,
) -> list[_RowStream]:
    """Return a panel's outputs, the next panel's queries, and a part of the next head's keys and values."""
    queries, keys, values, target = operands

    def select_head(x: HeadMatrices, index: Value) -> Callable[[Value], Pointer]:
        return x.select_head(index // head_count, index % head_count)

    part_count, panel_count = (keys.row_count - 1) // tile.keys + 1, (queries.row_count - 1) // tile.width + 1
    query_count = (tile.width + part_count - 1) // part_count
    key_count = (tile.keys + panel_count - 1) // panel_count
    first_key = first_query // tile.width * part_count * key_count
    is_last = first_query + tile.width >= queries.row_count
    next_matrix, next_query = where(is_last, matrix + 1, matrix), where(is_last, 0, first_query + tile.width)
    return [
        _RowStream(select_head(target, matrix), tile.value_size, first_query, query_count),
        _RowStream(select_head(queries, next_matrix), tile.key_size, next_query, query_count),
        _RowStream(select_head(keys, matrix + 1), tile.key_size, first_key, key_count),
        _RowStream(select_head(values, matrix + 1), tile.value_size, first_key, key_count),
    ]


def _exp2(x: Value, factor: float) -> Value:
    """Return 2 ** (x * factor), for x <= 0."""
    return exp2_avx512(x * factor) if x.lanes == _AVX512_LANES else exp_nonpositive(x, factor)


def _pack_rows(
    source: HeadMatrices, head: tuple[Value, Value], row_count: Value, size: int, target: Pointer, lanes: int
) -> None:
    get_row = source.select_head(*head)
    for row in loop(row_count):
        for x, mask in iterate_vectors(0, as_value(size), lanes):
            target.store(row * size + x, get_row(row).load(x, lanes, mask), mask)


def _add_bias(totals: list[Variable], bias: HeadMatrices, row: Pointer, first_query: Value) -> None:
    for index, total in enumerate(totals):
        query, lanes = first_query + index * total.lanes, total.lanes
        mask = prefix_mask(bias.column_count - query, lanes)
        total += row[0] if bias.has_one_column else row.load(query, lanes, mask)


def _pack_queries(
    queries: HeadMatrices, head: tuple[Value, Value], first_query: Value, scale: Value, panel: _Panel
) -> None:
    lanes, get_query = panel.tile.lanes, queries.select_head(*head)
    for x in loop(0, panel.tile.width, lanes):
        for channel in loop(0, queries.column_count, lanes):
            mask = prefix_mask(queries.column_count - channel, lanes)
            rows = [get_query(first_query + x + i).load(channel, lanes, mask) for i in range(lanes)]
            for i, column in enumerate(transpose_vectors(rows)):
                panel.get_row(channel + i)[x] = column * scale


def _unpack_outputs(
    panel: _Panel,
    sums: Pointer,
    replaces_nan: bool,
    target: HeadMatrices,
    head: tuple[Value, Value],
    first_query: Value,
) -> None:
    """Divide the columns of `panel` by `sums`, and store them as rows of `target`."""
    lanes, get_output = panel.tile.lanes, target.select_head(*head)
    query_count = minimum(panel.tile.width, target.row_count - first_query)
    for x in loop(0, query_count, lanes):
        total = sums.load(x, lanes)
        inverse = 1 / total
        for channel in loop(0, target.column_count, lanes):
            mask = prefix_mask(target.column_count - channel, lanes)
            columns = [panel.get_row(channel + i).load(x, lanes) * inverse for i in range(lanes)]
            columns = [where(total > 0, column, 0) for column in columns] if replaces_nan else columns
            for i, row in enumerate(transpose_vectors(columns)):
                with when(x + i < query_count):
                    get_output(first_query + x + i).store(channel, row, mask)
