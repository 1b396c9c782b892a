"""The kernel of `TakeValidPrefix`."""

from besra.jit import F32Ptr, I32Ptr, I64Ptr, Int, i32, kernel, minimum, when
from besra.jit.gpu_intrinsics import grid_stride_range


@kernel
def take_valid_prefix(
    scores: F32Ptr,
    indices: I64Ptr,
    limit: I64Ptr,
    length: Int,
    kept_indices: I64Ptr,
    kept_scores: F32Ptr,
    count: I32Ptr,
) -> None:
    """The count is written at the one position from 0 to `length` where the valid entries end."""
    for i in grid_stride_range(length + 1):
        current, previous = scores[minimum(i, length - 1)], scores[i - minimum(i, 1)]
        with when(i < length):
            kept_indices[i], kept_scores[i] = indices[i], current
        with when(((i == 0) | (previous == previous)) & ((i == length) | (current != current))):
            count[0] = minimum(i, limit[0]).to(i32)
