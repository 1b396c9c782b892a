"""Batched multiplication of row-major matrices by packed panels.

Unlike a convolution's, the micro-kernel has a pointer for each row and no offset table, as the distance
between rows is a run-time value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from besra.jit import I64Ptr, Int, Operand, Pointer, Value, Variable, kernel, loop, when, while_
from besra.jit.intrinsics import fma, minimum, prefetch, prefix_mask, where
from besra.jit.values import as_value
from besra.kernels.cpu.conv_gemm import PrefetchAddress, WeightStream
from besra.kernels.gemm_operands import BatchedMatrix, GemmWeights, MatrixEpilogue, RegisterTile

_UNROLL = 2
_MAX_CHUNK_TILES = 24  # the rows that share one pass over the weights


def accumulate_products(
    sums: Sequence[Sequence[Variable]],
    rows: Sequence[Pointer],
    stride: Operand,
    panel: Pointer,
    depth: Operand,
    prefetch_address: PrefetchAddress = None,
) -> None:
    """Add rows[i][k * stride] times row k of `panel` to the vectors sums[i], for each k below `depth`."""
    width, tail = len(sums[0]) * sums[0][0].lanes, as_value(depth) & -_UNROLL
    for start, stop, unroll in [(as_value(0), tail, _UNROLL), (tail, as_value(depth), 1)]:
        for first in loop(start, stop, unroll):
            for k in (first + i for i in range(unroll)):
                if prefetch_address:
                    prefetch(prefetch_address(k, panel))
                add_outer_product(sums, [row + k * stride for row in rows], panel + k * width)


def add_outer_product(sums: Sequence[Sequence[Variable]], scalars: Sequence[Pointer], row: Pointer) -> None:
    """Add scalars[i][0] times the vectors at `row` to the vectors sums[i]."""
    vectors = [row.load(index * total.lanes, total.lanes) for index, total in enumerate(sums[0])]
    for address, totals in zip(scalars, sums, strict=True):
        scalar = address[0]
        for total, vector in zip(totals, vectors, strict=True):
            total.set(fma(scalar, vector, total))


@kernel
def multiply_matrices(
    left: BatchedMatrix,
    right: GemmWeights,
    right_stride: Int,
    epilogue: MatrixEpilogue,
    target: BatchedMatrix,
    valid_row_count: I64Ptr | None,
    start: Int,
    stop: Int,
    block_depth: Int,
    tile: RegisterTile,
    has_partial_panel: bool,
) -> None:
    """Compute the rows [start, stop), numbered across the batch. `left` has contiguous columns.

    The depth is cache-blocked by `block_depth`, with the partial sums in `target`.
    """
    width, lanes = tile.vectors * tile.lanes, tile.lanes
    stop = stop if valid_row_count is None else minimum(stop, valid_row_count[0])

    def get_mask(column: Value) -> Value | None:  # masked stores are slow on AMD's CPUs with AVX2
        return prefix_mask(target.column_count - column, lanes) if has_partial_panel else None

    for matrix, first_row, row_count in _iterate_chunks(start, stop, target.row_count, tile):
        weights = replace(right, weights=right.weights + matrix * right_stride)
        stream = WeightStream(tile, row_count)
        for k in loop(0, right.depth, block_depth):
            depth = minimum(block_depth, right.depth - k)
            for n in loop(right.panel_count):
                panel, is_last = weights.get_panel(n, tile), n + 1 == right.panel_count
                next_k = where(is_last, (k + depth) % right.depth, k)
                next_block = weights.get_panel(where(is_last, 0, n + 1), tile) + next_k * width
                columns = [n * width + x for x in range(0, width, lanes)]
                masks = list(map(get_mask, columns))
                for index in loop(stream.pass_count):
                    # The last tile repeats the last row.
                    offsets = (minimum(index * tile.pixels + i, row_count - 1) for i in range(tile.pixels))
                    rows = [first_row + offset for offset in offsets]
                    starts = [where(k == 0, panel, target.get_row(matrix, row) + columns[0]) for row in rows]
                    sums = [_load_sums(pointer, masks, lanes) for pointer in starts]
                    inputs = [left.get_row(matrix, row) + k for row in rows]
                    next_weights = stream.get_prefetch_address(next_block, depth, index)
                    accumulate_products(sums, inputs, 1, panel + (k + 1) * width, depth, next_weights)
                    for row, totals in zip(rows, sums, strict=True):
                        with when(k + depth == right.depth):
                            for column, mask, total in zip(columns, masks, totals, strict=True):
                                total.set(epilogue.apply_to(total, matrix, row, column, mask))
                        for column, mask, total in zip(columns, masks, totals, strict=True):
                            target.get_row(matrix, row).store(column, total, mask)


def _load_sums(row: Pointer, masks: Sequence[Value | None], lanes: int) -> list[Variable]:
    return [Variable(row.load(index * lanes, lanes, mask)) for index, mask in enumerate(masks)]


def _iterate_chunks(
    start: Value, stop: Value, matrix_rows: Value, tile: RegisterTile
) -> Iterator[tuple[Value, Value, Value]]:
    """Yield the (matrix, first row, row count) of nearly equal chunks of the rows [start, stop)."""
    position = Variable(start)
    with while_(lambda: position < stop):
        matrix, first_row = position // matrix_rows, position % matrix_rows
        remaining = minimum(stop - position, matrix_rows - first_row)
        chunk_count = (remaining - 1) // (_MAX_CHUNK_TILES * tile.pixels) + 1
        row_count = minimum(remaining, ((remaining - 1) // (chunk_count * tile.pixels) + 1) * tile.pixels)
        yield matrix, first_row, row_count
        position += row_count
