"""Image layouts for a first convolution: planar float32, or one 32-bit word of uint8 channels per pixel."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from besra.compiler.cpu.context import CpuLowering
from besra.compiler.lowering.context import TensorView
from besra.compiler.lowering.images import create_frame_sampler
from besra.compiler.memory_planner import Address, allocate_buffer
from besra.compiler.steps import LetterboxPadding, SkipCondition, StepInput, TaskMemory
from besra.compiler.views import BlockedBuffer, BlockedView, StridedView
from besra.graph import Layer, Pin
from besra.graph.operators.image import ImageInput
from besra.graph.operators.windows import Pads
from besra.graph.sampling import PADDING_WEIGHT, FrameLayout, ImageRect, build_input_tables
from besra.jit import Call
from besra.kernels.cpu.preprocess import PlanarImage, QuantizedImage, preprocess_rows
from besra.kernels.feature_map import FeatureMap
from besra.kernels.frame_sampling import FrameTables, NormalizedFrame
from besra.kernels.row_skipping import count_image_rows

_MAX_IMAGE_CHANNELS = 4  # up to this count, most lanes of a channel block would be unused


def is_image(lowering: CpuLowering, x: Pin) -> bool:
    return len(x.shape) == 4 and x.shape[1] <= _MAX_IMAGE_CHANNELS and not lowering.is_blocked(x)


def lower_image_input(lowering: CpuLowering, layer: Layer, op: ImageInput) -> BlockedView:
    _, channel_count, height, width = layer.tensors[0].shape
    top, left, _, _ = op.margin
    output, lanes = BlockedBuffer(channel_count, 1, height, width, lanes=1), lowering.lanes
    sampler, zero = create_frame_sampler(lowering, layer, op), lowering.get_zero_pixel()

    def emit(source: NormalizedFrame, memory: TaskMemory, rows: range) -> Iterator[Call]:
        result = memory.get_feature_map(output)
        yield preprocess_rows(source, zero, result, top, left, rows.start, rows.stop, channel_count, lanes)

    prefix_sum = allocate_buffer(4 * (height + 1))
    if skips_rows := op.letterbox and lowering.options.skip_rows:
        lowering.add_unpartitioned_step(count_image_rows(sampler.frame, top, height, prefix_sum))
    step = lowering.add_row_step(output, [], lambda memory, _, rows: emit(sampler, memory, rows), 1)
    if skips_rows:
        condition = SkipCondition(prefix_sum, height, np.arange(height), np.arange(height) + 1)
        emit_blank = partial(emit, _create_blank_sampler(lowering, sampler))
        step.letterbox_padding = LetterboxPadding(condition, emit_blank)
    return BlockedView.from_slots(output, range(channel_count))


def _create_blank_sampler(lowering: CpuLowering, sampler: NormalizedFrame) -> NormalizedFrame:
    """Return `sampler` with constant tables in which every row is padding."""
    size, layout = (sampler.frame.width, sampler.frame.height), FrameLayout((1, 1), (3, 3), (0, 1, 2))
    tables = build_input_tables(layout, size, ImageRect(0, 0, 1, 1))
    tables.rows[2:] = PADDING_WEIGHT
    pixels, rows, columns, pixel = map(lowering.add_constant, (np.zeros(3, np.uint8), *tables))
    return replace(sampler, frame=FrameTables(pixels, rows, columns, pixel, *size[::-1]))


def convert_to_image(
    lowering: CpuLowering, x: TensorView, pads: Pads, params: Address | None, store_params: Address | None
) -> BlockedView:
    """Return `x` padded and in an image layout, copied only if necessary. See `CpuLowering.requantize`."""
    batch_size, channel_count, height, width = x.shape
    top, left, bottom, right = pads
    source = make_rows_contiguous(lowering, x, params)
    source_params = source.quant_params if isinstance(source, BlockedBuffer) else None
    if isinstance(source, BlockedBuffer) and source_params == params and not any(pads):
        return BlockedView.from_slots(source, range(channel_count))

    size = batch_size, top + height + bottom, left + width + right
    if params:
        output = BlockedBuffer(1, *size, 4, np.dtype(np.uint8), params, is_packed_image=True)
    else:
        output = BlockedBuffer(channel_count, *size, lanes=1)
    zero, lanes = lowering.get_zero_pixel(params), lowering.lanes

    def emit(memory: TaskMemory, image: int, rows: range) -> Iterator[Call]:
        reader = create_planar_reader(memory, source, image)
        if params and not source_params:
            reader = QuantizedImage(reader.planes, reader.row_stride, store_params or params, channel_count)
        result, plane_count = memory.get_word_map(output, 0, image), output.block_count
        yield preprocess_rows(reader, zero, result, top, left, rows.start, rows.stop, plane_count, lanes)

    def get_receptive_rows(rows: range) -> range:
        return range(rows.start - top, rows.stop - top)

    inputs = [StepInput(source, get_receptive_rows)] if isinstance(source, BlockedBuffer) else []
    lowering.add_row_step(output, inputs, emit, cycles_per_vector=0.3)
    return BlockedView.from_slots(output, range(channel_count))


def make_rows_contiguous(
    lowering: CpuLowering, x: TensorView, params: Address | None
) -> BlockedBuffer | StridedView:
    """Return `x` with the pixels of a row in consecutive words, as floats or quantized by `params`."""
    if isinstance(x, BlockedView):
        storage = x.first_storage
        is_in_order = x == BlockedView.from_slots(storage, range(x.shape[1]))
        if is_in_order and storage.words_per_pixel == 1 and storage.quant_params in (None, params):
            return storage
    # A strided view of a blocked buffer would hide its row dependencies from a fusion group.
    elif x.strides[3] == 1 and not x.address.buffer.allows_overread:
        return x
    return lowering.emit_copy(x, StridedView.allocate(x.shape))


def create_planar_reader(memory: TaskMemory, x: BlockedBuffer | StridedView, image: int) -> PlanarImage:
    if isinstance(x, BlockedBuffer):
        return PlanarImage(memory.get_word_map(x, 0, image), x.width)
    image_stride, channel_stride, row_stride, _ = x.strides
    base = x.address.advance_words(image * image_stride)
    planes = FeatureMap(base, channel_stride, x.shape[2], x.shape[3], ring_mask=-1, lanes=1)
    return PlanarImage(planes, row_stride)
