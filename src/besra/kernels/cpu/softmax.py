"""Softmax of rows that are no longer than a vector, with one row in each lane."""

from functools import reduce

from besra.jit import F32Ptr, Int, Value, kernel, loop
from besra.jit.intrinsics import maximum, minimum, prefix_mask
from besra.kernels.arithmetic import exp_nonpositive
from besra.kernels.cpu.elementwise import transpose_vectors


@kernel
def softmax_short_rows(
    source: F32Ptr, stride: Int, target: F32Ptr, count: Int, length: int, lanes: int
) -> None:
    """Transposing `lanes` rows at a time is cheaper than two reductions across the lanes for each."""
    mask = prefix_mask(length, lanes)
    for first in loop(0, count, lanes):
        indices = [minimum(first + lane, count - 1) for lane in range(lanes)]  # the last row may repeat
        columns = transpose_vectors([source.load(index * stride, lanes, mask) for index in indices])
        row_max = reduce(maximum, columns[:length])
        exponentials = [exp_nonpositive(column - row_max) for column in columns[:length]]
        inverse_sum = 1 / reduce(Value.__add__, exponentials)
        results = [exponentials[lane % length] * inverse_sum for lane in range(lanes)]
        for index, row in zip(indices, transpose_vectors(results), strict=True):
            target.store(index * length, row, mask)
