"""Builds small graphs in Python, and checks that the compiled engine agrees with the NumPy references."""

import subprocess
import sys
import textwrap
from dataclasses import replace
from functools import partial

import numpy as np

from besra.compiler import pipeline
from besra.compiler.options import CompileOptions, CostModel
from besra.compiler.pipeline import compile_plan
from besra.devices import open_device
from besra.graph import Graph, TensorInfo
from besra.graph import operators as ops
from besra.network.model_source import ModelSource
from besra.network.network import Network
from besra.runtime import plan_cache
from tests.support.device import get_test_device
from tests.support.reference import compute_reference_outputs

TEST_OPTIONS = CompileOptions(cost_model=CostModel(min_task_cycles=1))
"""CPU threads partition even the smallest steps."""
EAGER_FUSION = {"spill_cycles_per_byte": 1e6, "row_tile_pixels": 1}
"""Costs for the largest fusion groups and smallest row tiles, so that small maps become ring buffers too."""


def set_default_options(patch, options):
    """Apply `options` to the APIs that take none, and add them to the plan-cache key.

    `ops` passes its own options, of which only the default cost model is replaced.
    """
    create_backend = pipeline.create_backend

    def create_with_cost_model(device, requested):
        if requested.cost_model == CostModel():
            requested = replace(requested, cost_model=options.cost_model)
        return create_backend(device, requested)

    patch.setattr(pipeline, "DEFAULT_OPTIONS", options)
    patch.setattr(pipeline, "create_backend", create_with_cost_model)
    patch.setattr(plan_cache, "build_key", partial(plan_cache.build_key, options))


def run_python(script, *arguments):
    """Run `script` in a new process, and return its stdout."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert process.returncode == 0, process.stderr
    return process.stdout


def load_network(model, config=None, *, precision="fp32", threads=None, options=TEST_OPTIONS):
    """`besra.load` for the device under test, with compile options."""
    device = open_device(get_test_device(), precision, threads)
    if precision == "half" and not device.target.is_gpu:  # with these costs, small layers use 16 bits too
        device.target = device.target._replace(has_add_pipes=True)
    return Network(ModelSource(model, config), device, options)


class GraphBuilder(Graph):
    """A static graph that generates random inputs and weights, and is compiled with `options`."""

    def __init__(self, seed=0):
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.data = {}
        self.options = TEST_OPTIONS

    def override_costs(self, **costs):
        self.options = replace(self.options, cost_model=replace(self.options.cost_model, **costs))

    def sample_normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def add_array_input(self, array):
        name = f"x{len(self.data)}"
        self.data[name] = array
        return self.add_static_input(name, TensorInfo(array.shape, array.dtype))

    def add_random_input(self, *shape):
        return self.add_array_input(self.sample_normal(*shape))

    def add_blocked_input(self, *shape):
        """Add a random input in the blocked layout, like the output of a convolution."""
        return self.add(ops.MaxPool((1, 1)), self.add_random_input(*shape))

    def add_conv(self, x, output_count, kernel=1, stride=1, group=1, dilation=1, pads=None, name=None):
        """Add a convolution that roughly preserves magnitudes. By default, padding preserves the size."""
        kernel, stride, dilation = (tuple(np.broadcast_to(n, 2).tolist()) for n in (kernel, stride, dilation))
        pads = pads or tuple(k // 2 * d for k, d in zip(kernel, dilation, strict=True)) * 2
        weights = self.sample_normal(output_count, x.shape[1] // group, *kernel)
        op = ops.Conv(group, strides=stride, dilations=dilation, pads=pads)
        return self.add(
            op, x, weights / weights[0].size ** 0.5, self.sample_normal(output_count) / 4, name=name
        )

    def add_fake_quantize(self, x, scale=0.04, zero_point=np.uint8(128)):  # noqa: B008
        integers = self.add(ops.QuantizeLinear(), x, np.float32(scale), zero_point)
        return self.add(ops.DequantizeLinear(), integers, np.float32(scale), zero_point)

    def add_quantized_conv(self, x, output_count, kernel=1, stride=1, group=1, dilation=1):
        """Add a convolution with int8 weights and per-filter scales."""
        shape = output_count, x.shape[1] // group, kernel, kernel
        integers = self.random.integers(-127, 128, shape, np.int8)
        scales = self.random.uniform(0.5, 1, output_count).astype(np.float32) / 64 / integers[0].size ** 0.5
        op = ops.Conv(
            group, strides=(stride,) * 2, dilations=(dilation,) * 2, pads=(kernel // 2 * dilation,) * 4
        )
        weights = self.add(ops.DequantizeLinear(0), integers, scales)
        return self.add(op, x, weights, self.sample_normal(output_count) / 4)

    def add_depthwise(self, x, kernel=3, **options):
        return self.add_conv(x, x.shape[1], kernel, group=x.shape[1], **options)

    def add_reshape(self, x, *shape):
        return self.add(ops.Reshape(), x, np.array(shape))

    def add_slice(self, x, axis, start, stop, step=1):
        return self.add(ops.Slice(), x, *np.array([[start], [stop], [axis], [step]]))

    def add_split(self, x):
        return self.add(ops.Split(1, 2), x).layer.outputs

    def add_shuffle(self, x, group=2):
        """Add a channel shuffle in the form that ONNX exporters write."""
        batch, channels, *size = x.shape
        grouped = self.add_reshape(x, batch, group, channels // group, *size)
        return self.add_reshape(self.add(ops.Transpose((0, 2, 1, 3, 4)), grouped), *x.shape)

    def add_resize(self, x, height, width, *options):
        return self.add(ops.Resize(*options), x, None, np.array([height, width]))

    def to_static_graph(self):
        return self.specialise({name: x.shape for name, x in self.data.items()})

    def build_plan(self, threads=1):
        return compile_plan(
            self.to_static_graph(), open_device(get_test_device(), threads=threads), self.options
        )

    def run(self, threads=None, precision="fp32"):
        return load_network(self, precision=precision, threads=threads, options=self.options).run(self.data)

    def check_outputs(self, threads=(1, 2, 3), tolerance=1e-5):
        """Assert that each output element is within `tolerance` times that output's maximum magnitude."""
        expected = compute_reference_outputs(self, self.data)
        assert expected
        for thread_count in threads:
            actual = self.run(thread_count)
            assert list(actual) == list(expected)
            for name, expected_array in expected.items():
                np.testing.assert_allclose(
                    actual[name],
                    expected_array,
                    rtol=0,
                    atol=tolerance * abs(expected_array).max(),
                    equal_nan=False,
                    strict=True,
                    err_msg=f"{name} with {thread_count} threads",
                )
