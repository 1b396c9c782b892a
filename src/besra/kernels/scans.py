"""CumSum and the reductions of integers, which one thread accumulates in order along each row."""

from besra.graph import Operator
from besra.graph import operators as ops
from besra.jit import Int, Variable, i64, kernel, loop
from besra.jit.gpu_intrinsics import grid_stride_ndrange, grid_stride_range
from besra.kernels.arithmetic import apply_operator
from besra.kernels.indexing import AxisView

_COMBINERS: dict[type[Operator], Operator] = {
    ops.ReduceSum: ops.Add(),
    ops.ReduceMean: ops.Add(),
    ops.ReduceProd: ops.Mul(),
    ops.ReduceMax: ops.Max(),
    ops.ReduceMin: ops.Min(),
}


@kernel
def accumulate_sums(
    x: AxisView, y: AxisView, start: Int, stop: Int, length: Int, inner_size: Int, is_exclusive: bool
) -> None:
    for offset, inner in grid_stride_ndrange(stop - start, inner_size):
        outer, total = start + offset, Variable(0, x.element)
        for index in loop(length):
            previous = total.get()
            total += x.get_pointer(outer, index, inner)[0]
            y.get_pointer(outer, index, inner)[0] = previous if is_exclusive else total


@kernel
def reduce_integers(x: AxisView, y: AxisView, start: Int, stop: Int, length: Int, op: ops.Reduce) -> None:
    for row in grid_stride_range(start, stop):
        total = Variable(x.get_pointer(row, 0, 0)[0].to(i64))
        for index in loop(1, length):
            total.set(apply_operator(_COMBINERS[type(op)], total, x.get_pointer(row, index, 0)[0].to(i64)))
        y.get_pointer(row, 0, 0)[0] = (total // length if isinstance(op, ops.ReduceMean) else total).to(
            y.element
        )
