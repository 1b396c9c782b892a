"""Fixed-point bilinear sampling of a uint8 frame, driven by the tables of `graph.sampling`.

The tables encode the resize, letterbox padding, strides and channel order, so one kernel serves any frame.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product

from besra.graph.sampling import FETCH_BYTES, FRACTION_BITS, LUMA, LUMA_BITS, PADDING_WEIGHT, WEIGHT_BITS
from besra.jit import Value, Variable, clamp, fma, literal, maximum, minimum, shuffle, where
from besra.jit.control import else_, when
from besra.jit.intrinsics import (
    any_lane,
    build_vector,
    concatenate_vectors,
    dot_int16,
    multiply_high,
    prefetch,
    prefix_mask,
    shuffle_bytes,
)
from besra.jit.ir import f32, i32, i64, u8, u16, u32, u64
from besra.jit.kernel import F32Ptr, I32Ptr, I64Ptr, Int, U8Ptr

_DROPPED_BITS = 2 * WEIGHT_BITS - FRACTION_BITS
_GROUP_BYTES = 16  # the range of `shuffle_bytes`
_ZERO_ODD_BYTES = 0x80008000  # indices for which that yields zero


@dataclass(frozen=True)
class FrameTables:
    """A frame's bytes and its sampling tables. `height` and `width` are the lengths of the tables."""

    pixels: U8Ptr
    rows: I64Ptr
    columns: I32Ptr
    pixel_format: I64Ptr
    height: Int
    width: Int

    def create_sampler(
        self,
        y: Value,
        channel_count: int,
        fill: Value,
        lanes: int,
        is_exact: bool,
        keeps_fraction: Value | None = None,
        byte_loads: bool = False,
    ) -> Callable[[Value], list[Value]]:
        """Return a function from x to a vector for each channel, with the pixels of row `y` from x on.

        It rounds as OpenCV's INTER_LINEAR does or, with `is_exact` and 8-bit weights, as INTER_LINEAR_EXACT.
        If `keeps_fraction` is true, the values have `FRACTION_BITS` fractional bits instead.
        `byte_loads` is for a device without unaligned loads, such as a GPU.
        """
        top_weight, bottom_weight = (self.rows[field * self.height + y].to(i32) for field in (2, 3))
        blender = (_RowBlender if byte_loads else _VectorRowBlender)(self, y, channel_count, lanes)

        def sample(x: Value) -> list[Value]:
            mask = prefix_mask(self.width - x, lanes)
            offsets, left, right = (self.columns.load(i * self.width + x, lanes, mask) for i in range(3))
            is_image = (right != PADDING_WEIGHT) & (bottom_weight != PADDING_WEIGHT)
            values = [Variable(fill.splat(lanes)) for _ in range(channel_count)]
            with when(any_lane(is_image)):
                blends = list(zip(values, *blender.blend_columns(x, offsets, left, right), strict=True))
                for value, top, bottom in blends:
                    if is_exact:
                        blend = (top * top_weight + bottom * bottom_weight + 2**15) >> 16
                    else:
                        total = multiply_high(top >> 4, top_weight)
                        blend = (total + multiply_high(bottom >> 4, bottom_weight) + 2) >> 2
                    value.set(where(is_image, blend, value))
                if keeps_fraction is not None:
                    with when(keeps_fraction):
                        for value, top, bottom in blends:
                            blend = top * top_weight + bottom * bottom_weight + 2 ** (_DROPPED_BITS - 1)
                            value.set(where(is_image, blend >> _DROPPED_BITS, value))
            return [value.get() for value in values]

        return sample

    def get_row_offsets(self, y: Value) -> list[Value]:
        """Return the byte offsets of the upper and the lower source row."""
        return [self.rows[field * self.height + y] for field in range(2)]


class _RowBlender:
    """Interpolates along x in both source rows of output row `y`, with byte loads."""

    def __init__(self, frame: FrameTables, y: Value, channel_count: int, lanes: int) -> None:
        self._frame, self._rows, self._lanes = frame, frame.get_row_offsets(y), lanes
        self._end, self._step, *self._channels = (frame.pixel_format[i] for i in range(2 + channel_count))

    def blend_columns(self, x: Value, offsets: Value, left: Value, right: Value) -> list[list[Value]]:
        """Return, as [row, channel], the pixels at `offsets` * `left` + their right neighbors * `right`."""

        def load_bytes(start: Value) -> Value:
            return self._frame.pixels[minimum(offsets.to(i64) + start, self._end - 1)].to(i32)

        starts = [[row + channel for channel in self._channels] for row in self._rows]
        return [[load_bytes(i) * left + load_bytes(i + self._step) * right for i in row] for row in starts]


class _VectorRowBlender(_RowBlender):
    """Loads a source row into two vectors, with a 16-byte group for each pair of adjacent outputs.

    A group is one load if the pair's sources are close enough, and otherwise two 64-bit words. Successive
    groups alternate between the vectors, so that no shuffle crosses a 16-byte boundary.
    """

    def __init__(self, frame: FrameTables, y: Value, channel_count: int, lanes: int) -> None:
        super().__init__(frame, y, channel_count, lanes)
        self._halves = [[lane for lane in range(lanes) if lane & 2 == half] for half in (0, 2)]
        self._next_rows = frame.get_row_offsets(minimum(y + 1, frame.height - 1))
        self._max_offset = clamp(self._end - _GROUP_BYTES - maximum(*self._rows), -1, 2**31 - 1).to(i32)
        self._max_distance = (_GROUP_BYTES - 1 - self._step - reduce(maximum, self._channels)).to(u32)
        # A shuffled group has a dword for each output with the left and right value of the first channel as
        # int16, then a dword for each output with those of the other two channels interleaved.
        first, second, third = [(c | (c + self._step) << 16).to(u32) for c in self._channels * 3][:3]
        group_order = [first | _ZERO_ODD_BYTES] * 2 + [second | third << 8] * 2
        self._byte_order = build_vector(group_order * (lanes // 4)).view(u8)

    def blend_columns(self, x: Value, offsets: Value, left: Value, right: Value) -> list[list[Value]]:
        frame, lanes = self._frame, self._lanes
        vectors = [[Variable(literal(0, u64.vector(lanes // 2))) for _ in self._rows] for _ in self._halves]

        def read_vectors(read_groups: Callable[[list[int], Value], Value], distances: Value) -> None:
            for half, half_vectors in zip(self._halves, vectors, strict=True):
                order = self._get_byte_order(half, distances)
                for row, vector in zip(self._rows, half_vectors, strict=True):
                    vector.set(shuffle_bytes(read_groups(half, row).view(u8), order).view(u64))

        word_distances = literal(FETCH_BYTES, u32.vector(lanes))
        with when((x + lanes <= frame.width) & ~any_lane(offsets > self._max_offset)):  # gathers are slower
            for row, lane in product(self._next_rows, range(0, lanes, 4)):
                prefetch(frame.pixels + row + frame.columns[x + lane])
            distances = (offsets - shuffle([lane & ~1 for lane in range(lanes)], offsets)).view(u32)
            with when(any_lane(distances > self._max_distance)):
                read_vectors(partial(self._load_groups, x, 1), word_distances)
            with else_():
                read_vectors(partial(self._load_groups, x, 2), distances)
        with else_():
            read_vectors(partial(self._gather_groups, offsets), word_distances)
        rows = [_unpack_channels(*pair)[: len(self._channels)] for pair in zip(*vectors, strict=True)]
        return [[dot_int16(channel, left | right << 16) for channel in row] for row in rows]

    def _load_groups(self, x: Value, words_per_load: int, half: list[int], row: Value) -> Value:
        starts = [self._frame.pixels + row + self._frame.columns[x + lane] for lane in half[::words_per_load]]
        return concatenate_vectors([start.view(u64).load(0, words_per_load) for start in starts])

    def _gather_groups(self, offsets: Value, half: list[int], row: Value) -> Value:
        """Gather 64-bit words without reading past the frame's end."""
        indices = shuffle(half, offsets).to(i64) + row
        clamped = minimum(indices, self._end - FETCH_BYTES)
        return self._frame.pixels.gather(clamped, type=u64) >> ((indices - clamped) * 8).to(u64)

    def _get_byte_order(self, half: list[int], distances: Value) -> Value:
        """`distances` has, in the lane of each pair's second output, its byte offset within the group."""
        byte_count = self._byte_order.lanes
        indices = [4 * half[i // _GROUP_BYTES * 2 + 1] if i & 4 else byte_count for i in range(byte_count)]
        return self._byte_order + shuffle(indices, distances.view(u8), literal(0, self._byte_order.type))


def _unpack_channels(first: Value, second: Value) -> list[Value]:
    """Return each channel's left and right values as pairs of int16, from both vectors of shuffled groups."""
    indices = [i // 2 * 2 + i % 2 * first.lanes for i in range(first.lanes)]
    low, high = (shuffle([i + word for i in indices], first, second).view(u16) for word in (0, 1))
    return [low, high & 255, high >> 8]


def rgb_to_gray(rgb: Sequence[Value]) -> Value:
    red, green, blue = (value * weight for value, weight in zip(rgb, LUMA, strict=True))
    return (red + green + blue + 2 ** (LUMA_BITS - 1)) >> LUMA_BITS


@dataclass(frozen=True)
class NormalizedFrame:
    """A frame as a network's input: resized, padded with `fill`, scaled and shifted."""

    frame: FrameTables
    normalization: F32Ptr
    """[channel, (scale, shift)]"""
    fill: Int

    @property
    def size(self) -> tuple[Value, Value]:
        return self.frame.height, self.frame.width

    def create_sampler(
        self, y: Value, channel_count: int, lanes: int, byte_loads: bool = False
    ) -> Callable[[Value], list[Value]]:
        fraction_bits = self.frame.pixel_format[5].to(i32)
        scale = where(fraction_bits > 0, literal(2.0**-FRACTION_BITS, f32), 1)
        affine = [
            (self.normalization[2 * c] * scale, self.normalization[2 * c + 1]) for c in range(channel_count)
        ]
        fill = self.fill.to(i32) << fraction_bits
        sample = self.frame.create_sampler(
            y, 3, fill, lanes, is_exact=False, keeps_fraction=fraction_bits > 0, byte_loads=byte_loads
        )

        def sample_normalized(x: Value) -> list[Value]:
            values = sample(x) if channel_count == 3 else [rgb_to_gray(sample(x))]
            return [fma(value.to(f32), *pair) for value, pair in zip(values, affine, strict=True)]

        return sample_normalized
