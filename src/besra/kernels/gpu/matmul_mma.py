"""MatMul on tensor cores. The left operand's rows are the GEMM's pixels, and are converted after loading."""

from besra.jit import I64Ptr, Int, Value, i32, i64, kernel, when
from besra.jit.gpu_intrinsics import divmod_unsigned, wait_for_dependencies
from besra.jit.mma import MMA_ROWS, MmaShape
from besra.jit.values import as_value
from besra.kernels.gpu import mma_gemm
from besra.kernels.gpu.matrices import ProductOutput, StridedMatrices
from besra.kernels.gpu.mma_gemm import VECTORS_PER_STEP, MmaGrid, MmaWeights, OperandLoader, WarpTask


def create_row_loader(
    matrix: StridedMatrices, rows: list[Value], task: WarpTask, shape: MmaShape
) -> OperandLoader:
    """Return a loader of one vector for each of `rows`, whose columns are the reduction axis."""
    lanes = mma_gemm.count_vector_elements(shape)

    def load(step: Value) -> list[Value]:
        return [
            matrix.load(row, (step * VECTORS_PER_STEP + task.lane_in_quad) * lanes, lanes) for row in rows
        ]

    return OperandLoader(load, lambda _, vectors: [mma_gemm.encode_words(x, shape) for x in vectors])


def _create_column_loader(transposed: StridedMatrices, task: WarpTask, shape: MmaShape) -> OperandLoader:
    first = task.first_channel + 2 * task.quad
    channels = [first + (start + i) for start in range(0, task.tile.channel_count, MMA_ROWS) for i in (0, 1)]
    loader = create_row_loader(transposed, channels, task, shape)

    def decode(step: Value, registers: list[Value]) -> list[Value]:
        words = loader.decode(step, registers)
        return [x for pair in map(mma_gemm.interleave_rows, words[::2], words[1::2]) for x in pair]

    return loader._replace(decode=decode)


@kernel
def multiply_mma(
    left: StridedMatrices,
    right: MmaWeights | StridedMatrices,
    output: ProductOutput,
    valid_row_count: I64Ptr | None,
    inner_count: Int,
    step_count: Int,
    grid: MmaGrid,
    shape: MmaShape,
) -> None:
    """`right` is packed if it is one constant matrix. Otherwise it is transposed: [column, depth]."""
    task, step_count = WarpTask(grid), step_count.to(i32)
    matrix = divmod_unsigned(task.group, inner_count)
    inputs = create_row_loader(left.select_matrix(*matrix), task.list_input_pixels(), task, shape)
    locations, scales = list(map(task.locate_pair, task.list_output_pairs())), None
    if isinstance(right, MmaWeights):
        weights = right.create_loader(task, step_count)
        scales = [mma_gemm.load_channel_pair(right.scales, task, channel) for _, channel in locations]
    else:
        weights = _create_column_loader(right.select_matrix(*matrix), task, shape)
    has_valid_rows = as_value(True)
    if valid_row_count is not None:
        wait_for_dependencies()
        has_valid_rows = task.block_first_pixel.to(i64) < valid_row_count[0]
    with when(has_valid_rows):
        pairs = mma_gemm.multiply_operands(inputs, weights, step_count, task, shape)
        pairs = list(map(Value.__mul__, pairs, scales)) if scales else pairs
        sums = []
        for (row, channel), pair in zip(locations, pairs, strict=True):
            column = task.first_channel + channel
            sums.append((row, column, pair + output.load_bias(column, pair.lanes)))
        output.select_matrix(*matrix).write_sums(sums)
