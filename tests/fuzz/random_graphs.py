"""Seeded random networks, built from the layers that detectors use. To fuzz more seeds than the suite does:

python -m tests.fuzz.random_graphs FIRST_SEED STOP_SEED [--device opencl] [--precision half|int8]

On the CPU, every buffer has a guard page, and BESRA_ISA selects the instruction set.
"""

import argparse
from dataclasses import replace

import numpy as np
import pytest

from besra.graph import FLOAT
from besra.graph import operators as ops
from besra.graph.operators.heads import ANCHOR_WIDTH, BoxCoder, DecodeBoxes, ScoreTransform
from besra.graph.operators.image import ImageInput
from besra.graph.sampling import FrameLayout, ImageRect, build_input_tables
from tests.support.device import get_test_device, set_test_device
from tests.support.engine import EAGER_FUSION, GraphBuilder
from tests.support.guards import install_guard_pages
from tests.support.reference import compute_reference_outputs


class RandomGraph(GraphBuilder):
    def __init__(self, seed):
        super().__init__(seed)
        self.maps = [self.add_first_map()]
        builders = [getattr(self, name) for name in dir(self) if name.startswith("_sample_")]
        for _ in range(2 + self.sample_size(12)):
            x = self.choose(self.maps[-1], self.maps[-1], self.maps[-1], self.choose(*self.maps))
            y = self.choose(self._sample_conv, self._sample_conv, self._sample_depthwise, *builders)(x)
            if y and y.tensor.size < 400_000:
                self.maps.append(y)
        for index, y in enumerate(self.select_outputs()):
            self.output(f"y{index}", y)

    def select_outputs(self):
        return [self.maps[-1], *(self.choose(*self.maps) for _ in range(self.choose(0, 1, 2)))]

    def add_first_map(self):
        max_size = self.choose(6, 20, 70)
        batch_size, channel_count = self.choose(1, 1, 1, 2), self.choose(1, 3, 8, 20)
        size = self.sample_size(max_size), self.sample_size(max_size)
        return self.add_random_input(batch_size, channel_count, *size)

    def choose(self, *choices):
        return choices[self.random.integers(len(choices))]

    def sample_size(self, maximum):
        return int(self.random.integers(maximum)) + 1

    def sample_operand(self, x):
        """Return a random earlier feature map, resized to the size of `x`."""
        y = self.choose(*self.maps)
        return y if y.shape[2:] == x.shape[2:] else self.add_resize(y, *x.shape[2:])

    def add_indices(self, length, shape):
        return self.add_array_input(self.random.integers(-length, length, shape))

    def _sample_conv(self, x):
        group = self.choose(1, 1, 1, *(n for n in (2, 3, 4) if x.shape[1] % n == 0))
        kernel, stride = self.choose(1, 1, 3, 3, (2, 5)), self.choose(1, 1, 1, 2, (3, 1))
        return self.add_conv(
            x, group * self.sample_size(40 // group), kernel, stride, group, self.choose(1, 1, 1, 2)
        )

    def _sample_depthwise(self, x):
        outputs = x.shape[1] * self.choose(1, 1, 1, 1, 2, 11)
        return self.add_conv(x, outputs, self.choose(3, 3, 5), self.choose(1, 1, 2), group=x.shape[1])

    def _sample_wide_padding(self, x):
        return self.add_conv(x, 8, self.choose(1, 3), pads=tuple(self.sample_size(5) for _ in range(4)))

    def _sample_transposed_conv(self, x):
        weights = self.sample_normal(x.shape[1], self.sample_size(9), 3, 2) / x.shape[1] ** 0.5
        return self.add(ops.ConvTranspose(strides=(2, 2)), x, weights)

    def _sample_pool(self, x):
        pool, stride = self.choose(ops.MaxPool, ops.AveragePool), self.choose(1, 2)
        return self.add(pool((3, 3), strides=(stride, stride), pads=(1, 1, 1, 1)), x)

    def _sample_activation(self, x):
        return self.add(self.choose(ops.LeakyRelu(0.1), ops.Tanh(), ops.Identity()), x)

    def _sample_swish(self, x):
        return self.add(ops.Mul(), x, self.add(ops.Sigmoid(), x))

    def _sample_batch_norm(self, x):
        gain, bias, mean, variance = self.sample_normal(4, x.shape[1])
        return self.add(ops.BatchNormalization(), x, gain, bias, mean, 1 + variance**2)

    def _sample_residual(self, x):
        y = self.sample_operand(x)
        y = y if y.shape == x.shape else self.add_conv(y, x.shape[1], self.choose(1, 3))
        return self.add(self.choose(ops.Add(), ops.Add(), ops.Max()), *self.choose((x, y), (y, x)))

    def _sample_gate(self, x):
        return self.add(ops.Mul(), x, self.add(ops.Sigmoid(), self.add(ops.ReduceMean((2, 3)), x)))

    def _sample_concat(self, x):
        return self.add(ops.Concat(1), x, *(self.sample_operand(x) for _ in range(self.sample_size(2))))

    def _sample_stacking(self, x):
        return self.add(ops.Concat(self.choose(2, 3)), x, x)

    def _sample_split(self, x):
        return self.choose(*self.add_split(x)) if x.shape[1] % 2 == 0 else None

    def _sample_shuffle(self, x):
        return self.add_shuffle(x) if x.shape[1] % 2 == 0 else None

    def _sample_gather(self, x):
        return self.add(ops.Gather(1), x, self.random.integers(x.shape[1], size=self.sample_size(20)))

    def _sample_indexed_gather(self, x):
        axis = self.choose(1, 2, 3)
        return self.add(ops.Gather(axis), x, self.add_indices(x.shape[axis], [self.sample_size(20)]))

    def _sample_gather_elements(self, x):
        axis = self.choose(0, 1, 2, 3)
        return self.add(ops.GatherElements(axis), x, self.add_indices(x.shape[axis], x.shape))

    def _sample_scatter(self, x):
        op = ops.ScatterElements(self.choose(0, 1, 2, 3), self.choose("none", "add", "max"))
        return self.add(op, x, self.add_indices(x.shape[op.axis], x.shape), self.add(ops.Tanh(), x))

    def _sample_top_k(self, x):
        op = ops.TopK(self.choose(1, 2, 3), self.choose(True, False))
        return self.add(op, x, np.array([self.sample_size(x.shape[op.axis])]))

    def _sample_cum_sum(self, x):
        return self.add(ops.CumSum(reverse=self.choose(False, True)), x, np.array(self.choose(1, 2, 3)))

    def _sample_grid_sample(self, x):
        grid = self.add_random_input(x.shape[0], self.sample_size(9), self.sample_size(9), 2)
        return self.add(ops.GridSample(padding_mode=self.choose("zeros", "border", "reflection")), x, grid)

    def _sample_roi_align(self, x):
        op = ops.RoiAlign("half_pixel", "avg", self.sample_size(7), self.sample_size(7), self.choose(0, 2))
        corners = np.sort(self.random.uniform(-2, max(x.shape[2:]), (x.shape[0], 2, 2)), axis=1)
        rois = self.add_array_input(corners.reshape(-1, 4).astype(FLOAT))
        return self.add(op, x, rois, self.add_indices(x.shape[0], x.shape[:1]))

    def _sample_slice(self, x):
        axis, step = self.choose(1, 2, 3), self.choose(1, 1, 2, -1)
        return self.add_slice(x, axis, self.sample_size(x.shape[axis]) - 1, 10_000 * step, step)

    def _sample_resize(self, x):
        return self.add_resize(
            x, *(self.sample_size(2 * n) for n in x.shape[2:]), self.choose("nearest", "linear")
        )

    def _sample_pad(self, x):
        return self.add(ops.Pad(), x, np.array([0, 0, 1, self.sample_size(2), 0, self.choose(0, 0, 3), 0, 1]))

    def _sample_transpose(self, x):
        return self.add(ops.Transpose(self.choose((0, 1, 3, 2), (0, 2, 3, 1), (0, 3, 1, 2))), x)

    def _sample_space_to_depth(self, x):
        return None if x.shape[2] % 2 or x.shape[3] % 2 else self.add(ops.SpaceToDepth(2), x)

    def _sample_softmax(self, x):
        return self.add(ops.Softmax(self.choose(1, 2, 3)), x)

    def _sample_product(self, x):
        return self.add(
            ops.MatMul(), x, self.sample_normal(x.shape[3], self.sample_size(20)) / x.shape[3] ** 0.5
        )


class LetterboxedGraph(RandomGraph):
    """It starts with a frame in a few rows of its input, so that many rows of its first maps are blank."""

    def add_first_map(self):
        frame = self.random.integers(0, 256, (5, 7, 3), np.uint8)
        width, height = self.sample_size(24), 40 + self.sample_size(60)
        rows = self.sample_size(height // 2)
        placement = ImageRect(0, self.choose(0, self.sample_size(height - rows)), width, rows)
        tables = build_input_tables(FrameLayout((7, 5), (3, 21), (0, 1, 2)), (width, height), placement)
        op = ImageInput((0.01,) * 3, (-1.0, 0.0, -2.0), fill=114, letterbox=True)
        return self.add_conv(self.add(op, *map(self.add_array_input, (frame.ravel(), *tables))), 20, 3)


class RewritableGraph(RandomGraph):
    """It often has layers that the compiler prunes, factors, reorders or computes in place."""

    def _sample_dead_channels(self, x):
        count = 1 + self.sample_size(40)
        is_live = (self.random.random(count) < 0.7) | (np.arange(count) == 0)
        x = self.add(ops.Relu(), self.add_conv(x, count))
        x = self.choose(x, self.add_depthwise(x, stride=self.choose(1, 2)))
        weights = self.sample_normal(self.sample_size(40), count, 1, 1) * is_live[:, None, None] / count**0.5
        return self.add(ops.Conv(), x, weights, self.sample_normal(len(weights)))

    def _sample_narrow_conv(self, x):
        x = self.add(ops.Relu(), self.add_conv(x, 31 + self.sample_size(20)))
        return self.add_conv(x, self.sample_size(6), self.choose(3, (2, 5)), dilation=self.choose(1, 2))

    def _sample_interleaved_readers(self, x):
        x = self.add_conv(x, 2 * self.sample_size(20), self.choose(1, 3))
        even, odd = (self.add(ops.Gather(1), x, np.arange(first, x.shape[1], 2)) for first in (0, 1))
        return self.add(ops.Concat(1), self.add_conv(even, self.sample_size(20)), odd)

    def _sample_normalized_sum(self, x):
        count = self.sample_size(40)
        return self._sample_batch_norm(self.add(ops.Add(), *(self.add_conv(x, count, n) for n in (1, 3))))

    def _sample_l2_normalization(self, x):
        total = self.add(ops.ReduceSum((1,)), self.add(ops.Mul(), x, x))
        return self.add(ops.Div(), x, self.add(ops.Sqrt(), self.add(ops.Add(), total, np.float32(0.1))))

    def _sample_flattened_concat(self, x):
        sources = (x, self._sample_activation(x), self.choose(*self.maps))
        parts = [self.add_reshape(y, -1) for y in sources]
        total = self.add(ops.Concat(0), self.choose(*parts), *parts)
        return self.add_reshape(self.add_slice(total, 0, -x.tensor.size - 1, -1), *x.shape)


class HeadGraph(RewritableGraph):
    """It ends with a box branch, of which only the pixels near a few cells are computed."""

    def select_outputs(self):
        x = self.add_conv(self.add_slice(self.maps[-1], 0, 0, 1), self.sample_size(40))
        self.maps = [x]
        kinds = "conv", "depthwise", "wide_padding", "narrow_conv", "pool", "residual", "concat", "resize"
        for _ in range(self.sample_size(5)):
            y = getattr(self, f"_sample_{self.choose(*kinds, *kinds[:2])}")(self.maps[-1])
            if y.tensor.size < 400_000:
                self.maps.append(self.choose(y, self.add(ops.Relu(), y)))
        boxes = self.add_conv(self.maps[-1], 4, self.choose(1, 3))
        is_active = self.random.random((1, 1, *boxes.shape[2:])) < self.choose(0, 0.02, 0.2)
        is_active.flat[self.sample_size(is_active.size) - 1] = True
        logits = self.add_array_input(np.where(is_active, 1, -1).astype(FLOAT))
        decoder = DecodeBoxes(BoxCoder("corners"), ScoreTransform("sigmoid"), (1, 1))
        constants = np.float32(0.5), np.ones(1, np.uint8), np.ones((is_active.size, ANCHOR_WIDTH), FLOAT)
        return [self.add_slice(self.add(decoder, *constants, boxes, logits), 0, 0, is_active.sum())]


class QuantizedGraph(RandomGraph):
    """Its convolutions have 8-bit weights, quantized inputs and, usually, quantized outputs."""

    def __init__(self, seed):
        super().__init__(seed)
        self.options = replace(self.options, force_int8=seed % 3 > 0)

    def add(self, op, *inputs, name=None):
        if not isinstance(op, ops.Conv):
            return super().add(op, *inputs, name=name)
        x, weights, bias = inputs
        scales = abs(weights).max((1, 2, 3), keepdims=True) / 127
        y = super().add(op, self._quantize_randomly(x), np.rint(weights / scales) * scales, bias, name=name)
        return self._quantize_randomly(y) if self.choose(True, True, False) else y

    def _quantize_randomly(self, x):
        scale = self.choose(0.04, 0.04, 0.04, self.random.uniform(0.03, 0.05))
        return self.add_fake_quantize(
            x, scale, self.choose(np.uint8(128), np.uint8(128), np.uint8(0), np.int8(-9))
        )

    def _sample_dynamic_product(self, x):
        quantized, scale, zero_point = self.add(ops.DynamicQuantizeLinear(), x).layer.outputs
        kernel = self.choose(1, 3)
        weights = self.random.integers(0, 256, (self.sample_size(40), x.shape[1], kernel, kernel), np.uint8)
        product = ops.IntegerProduct(ops.Conv(pads=(kernel // 2,) * 4))
        sums = self.add(ops.Cast(FLOAT), self.add(product, quantized, weights, zero_point, np.uint8(128)))
        return self.add(
            ops.Mul(), self.add(ops.Mul(), sums, scale), np.float32(0.01 / weights[0].size ** 0.5)
        )


def assert_mean_error_is_small(graph: GraphBuilder, threads, precision="fp32"):
    """For low-precision arithmetic, where a tie may round either way and cause a few large errors."""
    actual = graph.run(threads, precision)
    for name, expected in compute_reference_outputs(graph, graph.data).items():
        assert abs(actual[name] - expected).mean() <= 0.01 * abs(expected).max(), name


def check_seed(seed, precision):
    kinds = (RandomGraph,) * 2 + (RewritableGraph,) * 2 + (LetterboxedGraph,) * 2
    kind = (*kinds, HeadGraph if get_test_device() == "cpu" else RandomGraph)[seed % 7]
    if precision == "int8":
        kind = QuantizedGraph if kind is RandomGraph else type(kind.__name__, (QuantizedGraph, kind), {})
    graph, threads = kind(seed), 1 + seed % 3
    if seed % 4 > 1:
        graph.override_costs(**EAGER_FUSION)
    if seed % 11 < 4:
        graph.override_costs(min_sparse_size=1, strassen_sum_cost=-1)
    if seed % 5 == 0:
        graph.override_costs(max_task_cycles=5000)
    if precision == "fp32":
        graph.check_outputs([threads], tolerance=1e-4)
    else:
        assert_mean_error_is_small(graph, threads, "half" if precision == "half" else "fp32")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--device", choices=["cpu", "opencl", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "half", "int8"], default="fp32")
    options = parser.parse_args()
    set_test_device(options.device)
    for seed in range(options.first, options.stop):
        print(seed, flush=True)
        with pytest.MonkeyPatch.context() as patch:
            if options.device == "cpu":
                install_guard_pages(patch, ("start", "end")[seed % 2])
            check_seed(seed, options.precision)


if __name__ == "__main__":
    main()
