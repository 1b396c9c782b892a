"""The CPU's lowering context, which can also store feature maps quantized to uint8."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from besra.compiler.cpu.int8_costs import get_output_quantization
from besra.compiler.lowering.context import Lowering
from besra.compiler.lowering.loops import LoopNest
from besra.compiler.memory_planner import Address
from besra.compiler.options import CompileOptions
from besra.compiler.steps import StepInput, TaskMemory
from besra.compiler.views import BlockedBuffer, BlockedView, ChannelSegment
from besra.graph import FLOAT, Array, Layer, Pin
from besra.graph.operators import Identity, Unary
from besra.graph.operators.fused import FakeQuantize
from besra.jit import Call, f32
from besra.jit.target import Target
from besra.kernels.cpu.elementwise import STRIP_SIZE, map_vectors, transpose_matrices
from besra.kernels.cpu.quantization import convert_rows, encode_quant_params
from besra.kernels.feature_map import QUANT_ZERO_BYTES


class CpuLowering(Lowering):
    def __init__(self, target: Target, options: CompileOptions, first_layer: Layer) -> None:
        super().__init__(target, options, first_layer)
        self.winograd_weights = WeakValueDictionary[Hashable, Array]()
        """A memo of transformed weights, for layers that share theirs, as a head's pyramid levels do."""
        self.winograd_formats = defaultdict[bytes, set[tuple[Hashable, ...]]](set)
        """The formats in which weights are stored so far, by their first filter."""
        self._zero_pixel = self.add_constant(np.zeros(self.lanes, FLOAT))
        self._quant_params: dict[FakeQuantize, Address] = {}
        self._conversions: dict[Hashable, BlockedBuffer] = {}

    def get_block_format(self) -> tuple[np.dtype[Any], int]:
        return FLOAT, self.target.lanes

    def emit_loop_nest(self, nest: LoopNest) -> Call:
        is_strided = any(source.inner_stride not in (0, 1) for source in nest.sources)
        if is_strided and (call := _emit_transpose(nest, self.lanes)):
            return call
        strip_size = STRIP_SIZE if is_strided else nest.sizes[-1]
        return map_vectors(nest.op, nest.sources, nest.output, *nest.sizes, strip_size, self.lanes)

    def copy_channels(self, source: BlockedView, destination: BlockedView) -> None:
        for start, stop, run in destination.iterate_runs():
            for block, first in enumerate(range(start, stop, run.shape[2])):
                channels = source.select_channels(range(first, first + run.shape[2]))
                self.emit_copy(channels, self.reshape(run.slice_axis(1, block, block + 1), channels.shape))

    def get_zero_pixel(self, quant_params: Address | None = None) -> Address:
        return quant_params.advance_words(QUANT_ZERO_BYTES) if quant_params else self._zero_pixel

    def get_quant_params(self, pin: Pin) -> Address | None:
        view = self.views.get(pin)
        quant_params, *others = view.quant_params if isinstance(view, BlockedView) else [None]
        if quant_params and not others:
            return quant_params
        if not (op := get_output_quantization(pin.layer)) or not op.stores_bytes:
            return None
        return self._quant_params.setdefault(op, self.add_constant(encode_quant_params(op)))

    def dequantize(self, x: BlockedView) -> BlockedView:
        return self.requantize(x, None)

    def requantize(
        self,
        x: BlockedView,
        params: Address | None,
        store_params: Address | None = None,
        activations: tuple[Unary, ...] = (),
    ) -> BlockedView:
        """Return `x` as uint8 with `params`, or as floats for None. Each segment is converted once.

        With `store_params`, those quantize the values, and readers reinterpret them with `params`.
        `activations` apply before the store.
        """

        def convert_segment(segment: ChannelSegment) -> BlockedBuffer | None:
            storage, first_block, block_count = segment.storage, segment.first_block, segment.block_count
            key = storage, first_block, block_count, params, activations
            if (storage.quant_params == params and not activations) or key in self._conversions:
                return self._conversions.get(key)
            output = self.allocate_blocked(block_count, x.shape, params, storage.lanes)
            self._conversions[key] = output

            def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
                source = memory.get_feature_map(storage, first_block, image)
                result = memory.get_feature_map(output, 0, image)
                result = replace(result, quant_params=store_params or params)
                yield convert_rows(
                    source, block_count, activations, result, rows.start, rows.stop, self.lanes
                )

            self.add_row_step(output, [StepInput(storage)], emit, cycles_per_vector=2)
            return output

        return x.replace_storage(convert_segment)


def _emit_transpose(nest: LoopNest, lanes: int) -> Call | None:
    """Return a call that shuffles instead of gathering, if `nest` is a transposing copy of floats."""
    source, width = nest.sources[0], nest.sizes[-1]
    if nest.op != Identity() or not source.element == nest.output.element == f32 or width < lanes:
        return None
    source_strides, output_strides = ((x.stride0, x.stride1, x.stride2) for x in (source, nest.output))
    loops = zip(nest.sizes, source_strides, output_strides, strict=False)
    sizes, *strides = zip(*sorted(loops, key=lambda loop: loop[1] == 1), strict=True)
    if strides[0][2] != 1 or sizes[2] < lanes:
        return None
    source, output = (
        replace(x, stride0=a, stride1=b, stride2=c)
        for x, (a, b, c) in zip((source, nest.output), strides, strict=True)
    )
    return transpose_matrices(source, output, sizes[0], sizes[1], sizes[2], width, lanes)
