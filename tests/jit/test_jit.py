"""The kernel language: a traced kernel computes what the equivalent Python does."""

from dataclasses import dataclass

import numpy as np
import pytest

from besra.devices import Cpu
from besra.jit import (
    F32Ptr,
    Float,
    I32Ptr,
    I64Ptr,
    Int,
    U8Ptr,
    Variable,
    break_,
    codegen_c,
    codegen_llvm,
    else_,
    f32,
    i32,
    in_bounds,
    iota,
    iterate_active_lanes,
    kernel,
    loop,
    maximum,
    prefix_mask,
    reduce_lanes,
    rint,
    shuffle,
    when,
    while_,
)
from besra.jit.ir import Node, Op


def run_kernel(call):
    Cpu(threads=1).run_once([call])


def test_loops_conditions_and_variables():
    @kernel
    def collatz(steps: I64Ptr, count: Int, max_steps: Int):
        for start in loop(1, count):
            n, step_count = Variable(start), Variable(0)
            with while_(lambda: n != 1):
                with when(step_count == max_steps):
                    break_()
                with when(n % 2 == 0):
                    n.set(n // 2)
                with else_():
                    n.set(3 * n + 1)
                step_count += 1
            steps[start] = step_count

    steps = np.full(9, -1)
    run_kernel(collatz(steps, 8, 10))
    assert steps.tolist() == [-1, 0, 1, 7, 2, 5, 8, 10, -1]


@pytest.mark.parametrize("n", [-7, 0, 4, 5])
def test_integers_behave_as_in_c(n):
    @kernel
    def compute_integers(results: I64Ptr, n: Int):
        for index, value in enumerate([n // 2, n % 2, n >> 1, -n, ~n, in_bounds(n, 5).to(n.type)]):
            results[index] = value

    run_kernel(compute_integers(results := np.zeros(6, np.int64), n))
    assert results.tolist() == [int(n / 2), np.fmod(n, 2), n >> 1, -n, ~n, 0 <= n < 5]


def test_conversions_and_views(target):
    @kernel
    def convert(x: F32Ptr, pixels: U8Ptr, results: I32Ptr):
        results[0] = x.load(0, 4).to(i32)
        results[4] = rint(x.load(0, 4)).to(i32)
        results[8] = x.load(0, 4).view(i32)
        results[12] = pixels.load(0, 4).to(i32)

    x, pixels = np.float32([-2.5, 0.5, 1.5, 2.75]), np.uint8([0, 127, 128, 255])
    run_kernel(convert(x, pixels, results := np.zeros((4, 4), np.int32)))
    np.testing.assert_array_equal(results, [np.trunc(x), np.rint(x), x.view(np.int32), pixels])


def test_masked_lanes_are_neither_read_nor_written(target):
    @kernel
    def copy(source: F32Ptr, results: F32Ptr, count: Int, lanes: int):
        mask = prefix_mask(count, lanes)
        results.store(0, source.load(0, lanes), mask)
        results[lanes] = source.load(0, lanes, mask)
        results[2 * lanes] = source.gather(iota(lanes) * 2, mask)

    lanes, x = target.lanes, np.arange(1, 33, dtype=np.float32)
    for count in range(lanes + 2):
        run_kernel(copy(x, results := np.full((3, lanes), -1, np.float32), count, lanes))
        expected = np.where(
            np.arange(lanes) < count, [x[:lanes], x[:lanes], x[::2][:lanes]], [[-1], [0], [0]]
        )
        np.testing.assert_array_equal(results, expected)


def test_cross_lane_operations(target):
    @kernel
    def combine_lanes(x: F32Ptr, threshold: Float, results: F32Ptr, lanes: int):
        vector = x.load(0, lanes)
        results[0] = reduce_lanes(maximum, vector)
        for lane in iterate_active_lanes(vector > threshold):
            results[1] = results[1] * 10 + lane.to(f32)
        results[2] = shuffle([lanes, 1], vector, -vector)

    x = np.float32([3, 1, 9, 7, *[2] * 12])
    run_kernel(combine_lanes(x, 6.5, results := np.zeros(4, np.float32), target.lanes))
    assert results.tolist() == [9, 23, -3, 1]


@dataclass(frozen=True)
class Ramp:
    start: Float
    length: int


@kernel
def write_ramp(ramp: Ramp, results: F32Ptr):
    for index in range(ramp.length):
        results[index] = ramp.start + index


def test_only_compile_time_arguments_select_the_specialization():
    results = np.zeros(4, np.float32)
    base, shifted, longer = (write_ramp(Ramp(*fields), results) for fields in [(1, 3), (0.5, 3), (1, 4)])
    assert base.specialization == shifted.specialization != longer.specialization
    run_kernel(shifted)
    assert results.tolist() == [0.5, 1.5, 2.5, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [(lambda n, x: n > 0 and x, r"use when\(\)"), (lambda n, x: x + n, "expected .* float32, got int64")],
    ids=["Python condition", "mixed types"],
)
def test_type_errors_are_raised_during_tracing(body, message):
    @kernel
    def invalid_kernel(n: Int, x: Float):
        body(n, x)

    with pytest.raises(TypeError, match=message):
        invalid_kernel(1, 1.0).specialization.trace()


@pytest.mark.parametrize(
    "node",
    [Node(Op.BARRIER), Node(Op.POPCOUNT, i32), Node(Op.SHARED_ARRAY, f32.pointer_type), Node("tan", f32)],
)
def test_llvm_code_generator_rejects_unsupported_operations(node):
    with pytest.raises(NotImplementedError, match=f"LLVM code generator .* operation .*{node.op}"):
        codegen_llvm.generate_llvm_ir("k", [node], "x86")


@pytest.mark.parametrize(
    "node",
    [Node(Op.PAUSE), Node(Op.DOT_INT8, i32), Node(Op.INT_TO_POINTER, f32.pointer_type), Node("tan", f32)],
)
def test_c_code_generator_rejects_unsupported_operations(node):
    with pytest.raises(NotImplementedError, match=f"C code generator .* operation .*{node.op}"):
        codegen_c.generate_c_source("k", [node], "cuda")
