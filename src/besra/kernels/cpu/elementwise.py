"""The vectorized loop nests of elementwise operators and of transposes."""

from collections.abc import Sequence

from besra.graph import Operator
from besra.jit import Int, Value, kernel, loop
from besra.jit.intrinsics import minimum, shuffle
from besra.kernels.elementwise import StridedOperand, compute_vector, iterate_vectors

STRIP_SIZE = 128
"""The strided elements, and therefore cache lines, that are in use at a time."""


@kernel
def map_vectors(
    op: Operator,
    sources: tuple[StridedOperand, ...],
    target: StridedOperand,
    size0: Int,
    size1: Int,
    size2: Int,
    inner_size: Int,
    strip_size: Int,
    lanes: int,
) -> None:
    """Apply `op`, strip-mining the inner axis by `strip_size` so that a transpose stays in cache."""
    for start in loop(0, inner_size, strip_size):
        for i in loop(size0):
            for j in loop(size1):
                for k in loop(size2):
                    for x, mask in iterate_vectors(start, minimum(start + strip_size, inner_size), lanes):
                        compute_vector(op, sources, target, (i, j, k), x, lanes, mask)


@kernel
def transpose_matrices(
    source: StridedOperand,
    target: StridedOperand,
    size0: Int,
    size1: Int,
    height: Int,
    width: Int,
    lanes: int,
) -> None:
    """Copy in squares of `lanes`, which `height` and `width` must reach. `source.stride2` must be 1."""
    for i in loop(size0):
        for j in loop(size1):
            for strip in loop(0, width, STRIP_SIZE):
                for first_y in loop(0, height, lanes):
                    for first_x in loop(strip, minimum(strip + STRIP_SIZE, width), lanes):
                        # The last squares are shifted to stay in bounds.
                        x, y = minimum(first_x, width - lanes), minimum(first_y, height - lanes)
                        corner = source.get_row(i, j, y) + x * source.inner_stride
                        columns = [corner.load(n * source.inner_stride, lanes) for n in range(lanes)]
                        for n, row in enumerate(transpose_vectors(columns)):
                            target.get_row(i, j, y + n)[x] = row


def transpose_vectors(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square matrix in registers, by exchanging the off-diagonal blocks of each size."""
    vectors, lanes = list(rows), len(rows)
    for size in (1 << bit for bit in range(lanes.bit_length() - 1)):
        low = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        for first in (index for index in range(lanes) if not index & size):
            pair = vectors[first], vectors[first + size]
            vectors[first], vectors[first + size] = (shuffle([x + n for x in low], *pair) for n in (0, size))
    return vectors
