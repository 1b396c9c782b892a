"""HOG with one thread for each pyramid region, whose rows pass through the ring buffers of all stages."""

from besra.jit import F32Ptr, I64Ptr, Int, kernel, loop, when
from besra.jit.intrinsics import atomic_exchange
from besra.kernels.frame_sampling import FrameTables
from besra.kernels.hog.gradients import GradientStage
from besra.kernels.hog.stage import PyramidRegion


@kernel
def scan_regions(
    frame: FrameTables,
    gradients: GradientStage,
    records: I64Ptr,
    count: Int,
    record_length: Int,
    is_claimed: I64Ptr,
    results: F32Ptr,
    lanes: int,
) -> None:
    """Process each region that this thread claims first, with an atomic exchange on `is_claimed`."""
    for index in loop(count):
        with when(atomic_exchange(is_claimed + index, 1) == 0):
            gradients.process_region(frame, PyramidRegion(records + index * record_length, results, lanes))
