"""HOG with one kernel for each stage, and one thread for each of the stage's outputs in any region.

Each stage's output is fully materialized instead of ring-buffered, with the regions concatenated.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from besra.jit import F32Ptr, Float, I32Ptr, I64Ptr, Int, Value, Variable, f32, i32, i64, kernel, literal
from besra.jit.control import loop, when, while_
from besra.jit.gpu_intrinsics import atomic_add, grid_stride_range
from besra.jit.intrinsics import fma, where
from besra.kernels.frame_sampling import FrameTables
from besra.kernels.hog.blocks import BlockStage, ScoreStage
from besra.kernels.hog.gradients import GradientStage
from besra.kernels.hog.histograms import HistogramStage
from besra.kernels.hog.stage import CopyStage, PyramidRegion, RowRing


@dataclass(frozen=True)
class ReceptiveField:
    """The size of the input area of one of a stage's outputs, and the stride between them, in pixels."""

    width: Int
    height: Int
    stride_x: Int
    stride_y: Int


@dataclass(frozen=True)
class RegionTable:
    records: I64Ptr
    record_length: Int
    count: Int
    pixel_prefix_sum: I64Ptr
    """[count + 1]"""
    results: F32Ptr

    def get_region(self, index: Value) -> PyramidRegion:
        return PyramidRegion(self.records + index * self.record_length, self.results, 1)

    def slice_buffer(self, buffer: RowRing, index: Value, field: ReceptiveField) -> RowRing:
        """Return the part of a stage's `buffer` that belongs to region `index`."""
        pitch = self.get_region(index).record[2] // field.stride_x
        base = buffer.base + self._get_start(index, field) * buffer.channel_count
        return replace(buffer, base=base, pitch=pitch)

    def iterate_outputs(
        self, field: ReceptiveField, repeat_count: Value | int = 1
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Yield (region, y, x, repeat) indices in a grid-stride loop. A binary search finds the region."""
        total = self._get_start(self.count, field)
        for iteration in grid_stride_range(total * repeat_count):
            index, low, high = iteration % total, Variable(0), Variable(self.count)
            with while_(lambda: high - low > 1):
                middle = (low + high) >> 1
                is_after = self._get_start(middle, field) <= index
                low.set(where(is_after, middle, low))
                high.set(where(is_after, high, middle))
            width, height = (self.get_region(low).record[i] for i in (2, 3))
            with when(width >= field.stride_x):
                local_index = index - self._get_start(low, field)
                pitch = width // field.stride_x
                y, x = local_index // pitch, local_index % pitch
                right, bottom = x * field.stride_x + field.width, y * field.stride_y + field.height
                with when((right <= width) & (bottom <= height)):
                    yield low.get(), y, x, iteration // total

    def _get_start(self, index: Value, field: ReceptiveField) -> Value:
        return self.pixel_prefix_sum[index] // (field.stride_x * field.stride_y)


@kernel
def compute_gradients(
    frame: FrameTables, regions: RegionTable, stage: GradientStage, field: ReceptiveField
) -> None:
    for index, y, x, _ in regions.iterate_outputs(field):
        left, top = (regions.get_region(index).record[i] for i in (0, 1))
        above, row, below = (stage.create_sampler(frame, top + y + i, 1, byte_loads=True) for i in range(3))
        neighbors = row(left + x), row(left + x + 2), above(left + x + 1), below(left + x + 1)
        gradients = [(b - a, d - c) for a, b, c, d in zip(*neighbors, strict=True)]
        for channel, value in enumerate(stage.convert_to_polar(gradients)):
            regions.slice_buffer(stage.result, index, field).get_line(y, channel)[x] = value


@kernel
def compute_histograms(
    regions: RegionTable,
    source: RowRing,
    source_field: ReceptiveField,
    stage: HistogramStage,
    field: ReceptiveField,
) -> None:
    """Use one thread for each `bin_unroll` bins of a patch."""
    x_axis, y_axis, unroll = stage.x_axis, stage.y_axis, stage.bin_unroll
    for index, y, x, repeat in regions.iterate_outputs(field, (stage.bin_count + (unroll - 1)) // unroll):
        pixels = regions.slice_buffer(source, index, source_field)
        result = regions.slice_buffer(stage.result, index, field)
        first_bin = repeat * unroll
        keys = product(range(unroll), range(x_axis.cell_count), range(y_axis.cell_count))
        sums = {key: Variable(literal(0, f32)) for key in keys}
        for i in loop(x_axis.size):
            column = stage.sum_column(pixels, y * y_axis.stride, x * x_axis.stride + i, first_bin, 1)
            for (bin, cell_x, cell_y), total in sums.items():
                total.set(fma(column[bin][cell_y], stage.x_weights[i * x_axis.cell_count + cell_x], total))
        for (bin, cell_x, cell_y), total in sums.items():
            channel = (cell_x * y_axis.cell_count + cell_y) * stage.bin_count + first_bin + bin
            result.get_line(y, channel).store(x, total, first_bin + bin < stage.bin_count)


@kernel
def normalize_blocks(
    regions: RegionTable,
    source: RowRing,
    source_field: ReceptiveField,
    stage: BlockStage,
    field: ReceptiveField,
) -> None:
    for index, y, x, _ in regions.iterate_outputs(field):
        local = replace(stage, result=regions.slice_buffer(stage.result, index, field))
        histograms = regions.slice_buffer(source, index, source_field)
        local.normalize_block(histograms, y * stage.row_stride, y, x, 1)


@kernel
def write_outputs(
    regions: RegionTable, source: RowRing, source_field: ReceptiveField, stage: ScoreStage | CopyStage
) -> None:
    for index, y, x, _ in regions.iterate_outputs(source_field):
        region = regions.get_region(index)
        blocks = regions.slice_buffer(source, index, source_field)
        _, height, width = region.get_extent(stage.output_index)
        with when((y < height) & (x < width)):
            stage.write_output(region, blocks, y, x)


@kernel
def compact_scores(
    scores: F32Ptr, length: Int, min_score: Float, count: I32Ptr, indices: I32Ptr, values: F32Ptr
) -> None:
    """Write the scores of at least `min_score` and their indices, in any order. `count` must start as 0."""
    for i in grid_stride_range(length):
        with when(scores[i] >= min_score):
            slot = atomic_add(count, 1).to(i64)
            indices[slot], values[slot] = i.to(i32), scores[i]
