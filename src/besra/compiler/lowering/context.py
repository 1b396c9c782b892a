"""The context that rules receive. It tracks the view of each tensor, and converts between layouts."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from besra.compiler.lowering.step_builder import StepBuilder
from besra.compiler.memory_planner import Address, Buffer
from besra.compiler.options import CompileOptions
from besra.compiler.views import NHWC, BlockedBuffer, BlockedView, ChannelSegment, StridedView
from besra.graph import FLOAT, Array, Layer, Operator, Pin, Shape
from besra.graph.operators import Identity
from besra.jit.target import Target
from besra.runtime.plan import ERROR_FLAGS, ErrorFlag

TensorView: TypeAlias = StridedView | BlockedView
RuleResult: TypeAlias = TensorView | Sequence[TensorView] | None
"""The views of a layer's outputs, or None if the rule does not apply and the layer must run in NumPy."""
LoweringRules: TypeAlias = dict[type[Operator], Callable[[Any, Layer, Any], RuleResult]]
"""A rule's arguments are the back end's `Lowering`, the layer and its operator."""
LowerSegment: TypeAlias = Callable[[ChannelSegment, BlockedBuffer], None]


class Lowering(StepBuilder):
    """Each back end has a subclass. `get_blocked` and `get_strided` reorder a tensor at most once."""

    def __init__(self, target: Target, options: CompileOptions, first_layer: Layer) -> None:
        super().__init__(target, options, first_layer)
        self.views: dict[Pin, TensorView] = {}
        self.outputs: set[Pin] = set()
        """The graph's outputs, which need no copy if they are row-major."""
        self.error_flags: list[ErrorFlag] = []
        self._strided_views: dict[Pin, StridedView] = {}
        self._blocked_views: dict[Pin, BlockedView] = {}

    @abstractmethod
    def copy_channels(self, source: BlockedView, destination: BlockedView) -> None:
        """Copy between unquantized feature maps. `destination` is the only user of its storage."""

    def add_error_flag(self, message: str) -> Address:
        """Return the address of a new `ErrorFlag` of the current layer."""
        offset = 8 * len(self.error_flags)
        self.error_flags.append(ErrorFlag(f"{type(self.layer.op).__name__} {self.layer.name!r}", message))
        # Each flag is a separate buffer, so that the GPU scheduler does not serialize the layers.
        return Address(Buffer(8, symbol=ERROR_FLAGS), offset)

    def get_quant_params(self, pin: Pin) -> Address | None:
        """Return the parameters with which `pin` is or can be stored as uint8, if the back end does that."""
        return None

    def dequantize(self, x: BlockedView) -> BlockedView:
        return x

    def is_blocked(self, pin: Pin) -> bool:
        """Return whether `pin` is already in the device's blocked layout."""
        if not isinstance(view := self.views.get(pin), BlockedView):
            return False
        return view.first_storage.lanes == self.lanes and not view.first_storage.is_packed_image

    def get_view(self, pin: Pin) -> TensorView:
        """Return `pin` in its current layout."""
        return self.views[pin] if pin.value is None else self.get_strided(pin)

    def get_blocked(self, pin: Pin) -> BlockedView:
        if isinstance(view := self.views.get(pin), BlockedView) and self.is_blocked(pin):
            return view
        if pin not in self._blocked_views:
            self._blocked_views[pin] = self.emit_reorder(self.get_strided(pin))
        return self._blocked_views[pin]

    def get_float_blocked(self, pin: Pin) -> BlockedView:
        return self.dequantize(self.get_blocked(pin))

    def get_strided(self, pin: Pin) -> StridedView:
        if pin not in self._strided_views:
            view = self.views[pin] if pin.value is None else self.add_constant_tensor(pin.value)
            self._strided_views[pin] = view if isinstance(view, StridedView) else self._convert_to_nhwc(view)
        return self._strided_views[pin]

    def _convert_to_nhwc(self, x: BlockedView) -> StridedView:
        x = self.dequantize(x)
        (_, _, run), *other_runs = x.iterate_runs()
        if not other_runs and run.dtype == FLOAT and (view := run.try_reshape(x.shape)):
            return view
        return self.emit_copy(x, StridedView.allocate(x.shape, order=NHWC))

    def get_address(self, pin: Pin) -> Address:
        """Return the address of the elements of `pin` in row-major order."""
        return self.make_contiguous(self.get_view(pin)).address

    def make_contiguous(self, x: TensorView) -> StridedView:
        if isinstance(x, StridedView) and x.is_contiguous:
            return x
        dtype = x.dtype if isinstance(x, StridedView) else FLOAT
        return self.emit_copy(x, StridedView.allocate(x.shape, dtype))

    def reshape(self, x: StridedView, shape: Shape) -> StridedView:
        return x.try_reshape(shape) or self.reshape(self.make_contiguous(x), shape)

    def emit_copy(self, x: TensorView, output: StridedView) -> StridedView:
        if isinstance(x, StridedView):
            self.add_elementwise_step(Identity(), [x], output)
        else:
            for start, stop, run in self.dequantize(x).iterate_runs():
                self.emit_copy(run, output.slice_axis(1, start, stop).split_axis(1, run.shape[2]))
        return output

    def emit_reorder(self, x: TensorView, slots: Array | None = None, min_blocks: int = 0) -> BlockedView:
        """Copy `x` into one new `BlockedBuffer`, with its channels in `slots`, or else in order."""
        slots = np.arange(x.shape[1]) if slots is None else slots
        block_count = max(min_blocks, int(slots.max()) // self.lanes + 1)
        result = BlockedView.from_slots(self.allocate_blocked(block_count, x.shape), slots)
        if isinstance(x, BlockedView):
            self.copy_channels(self.dequantize(x), result)
        else:
            for start, stop, run in result.iterate_runs():
                self.emit_copy(x.slice_axis(1, start, stop).split_axis(1, run.shape[2]), run)
        return result

    def merge_segments(self, x: BlockedView) -> BlockedView:
        """Return `x` in a single `BlockedBuffer`."""
        return x if len(x.get_segments()) == 1 else self.emit_reorder(x)

    def unalias_channels(self, x: BlockedView) -> BlockedView:
        """Return `x` with a separate slot for each channel."""
        return x if len(set(x.locations)) == len(x.locations) else self.emit_reorder(x)

    def match_layout(self, x: BlockedView, layout: ChannelSegment, block_count: int) -> ChannelSegment:
        """Return `layout.channels` of `x` in `layout.slots`, with at least `block_count` readable blocks."""
        x = x.select_channels(layout.channels)
        segment, *others = x.get_segments()
        is_in_order = np.array_equal(segment.channels, np.arange(len(layout.slots)))
        is_match = not others and is_in_order and np.array_equal(segment.slots, layout.slots)
        if is_match and segment.first_block + block_count <= segment.storage.block_count:
            return segment
        return self.emit_reorder(x, layout.slots, block_count).get_segments()[0]

    def map_segments(self, x: BlockedView, lower: LowerSegment, keeps_values: bool = False) -> BlockedView:
        """Lower a channelwise layer: `lower` computes a new buffer from each segment of `x`.

        With `keeps_values`, the layer only selects among its inputs, and so keeps their quantization.
        """

        def lower_segment(segment: ChannelSegment) -> BlockedBuffer:
            pin = self.layer.outputs[0]
            quant_params = segment.storage.quant_params if keeps_values else self.get_quant_params(pin)
            lower(segment, output := self.allocate_blocked(segment.block_count, pin.shape, quant_params))
            return output

        return x.replace_storage(lower_segment)
