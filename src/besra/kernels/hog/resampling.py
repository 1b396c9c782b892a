"""OpenCV's INTER_LINEAR_EXACT on the CPU: a vertical pass over contiguous bytes, then a horizontal pass.

It rounds only once, so the order of the passes does not matter. With this order, the per-pixel loads and
shuffles of the horizontal pass happen once, and not for each of two source rows.
"""

from collections.abc import Callable

from besra.graph.sampling import FETCH_BYTES, PADDING_WEIGHT
from besra.jit import Pointer, Value, Variable, i32, i64, literal, loop, u8, u16
from besra.jit.intrinsics import dot_int16, maximum, minimum, prefetch, reduce_lanes, shuffle_bytes, where
from besra.kernels.frame_sampling import FrameTables
from besra.kernels.transposition import load_rows, transpose_rows

_SIGN_BIT = 2**15  # subtracted from a vertical blend, since `dot_int16` takes signed factors
_BIAS = _SIGN_BIT * 256 + 2**15  # restores it, as the weights add up to 256, and rounds to nearest


class RowResampler:
    """Resamples the `width` columns from `left` in the tables of `frame`, which are padded to whole vectors.

    `blends` has a 16-bit value for each byte of a source row, and `FETCH_BYTES` more.
    """

    def __init__(self, frame: FrameTables, blends: Pointer, left: Value, width: Value, lanes: int) -> None:
        self._frame, self._blends, self._lanes = frame, blends.view(u16), lanes
        self._columns = frame.columns + left
        low, high = (Variable(self._columns.load(0, lanes)) for _ in range(2))
        for x in loop(0, width, lanes):
            low.set(minimum(low, self._columns.load(x, lanes)))
            high.set(maximum(high, self._columns.load(x, lanes)))
        self._start = reduce_lanes(minimum, low.get()).to(i64)
        self._stop = reduce_lanes(maximum, high.get()).to(i64) + FETCH_BYTES
        self._end, step, *channels = (frame.pixel_format[index] for index in range(5))
        # In each 16 bytes, word c pairs the blends of channel c in the left and in the right pixel.
        first, second, third = ((c | (c + step) << 16) * 0x0202 + 0x01000100 for c in channels)
        halves = where(literal([1, 0] * (lanes // 4), i64) == 1, first | second << 32, third)
        self._pairing = halves.view(u8)

    def create_sampler(
        self, y: Value, channel_count: int, fill: Value | None
    ) -> Callable[[Value], list[Value]]:
        """Run the vertical pass for row `y`. Return a function from x to a vector for each channel."""
        upper, lower, top_weight, bottom_weight = (self._load_row_field(field, y) for field in range(4))
        next_rows = [self._load_row_field(field, minimum(y + 1, self._frame.height - 1)) for field in (0, 1)]
        stop, step = minimum(self._stop, self._end - maximum(upper, lower)), 2 * self._lanes
        tail_start = stop - (stop - self._start) % step
        for start, end, lanes in [(self._start, tail_start, step), (tail_start, stop, 1)]:
            for i in loop(start, end, lanes):
                top, bottom = (self._frame.pixels.load(row + i, lanes).to(u16) for row in (upper, lower))
                self._blends[i] = (top * top_weight.to(u16) + bottom * bottom_weight.to(u16)) ^ _SIGN_BIT
                for row in next_rows:
                    prefetch(self._frame.pixels + row + i)

        def sample(x: Value) -> list[Value]:
            left, right = (self._columns.load(i * self._frame.width + x, self._lanes) for i in (1, 2))
            pixels = load_rows([(self._blends + self._columns[x + i]).view(i32) for i in range(self._lanes)])
            pairs = transpose_rows([shuffle_bytes(row.view(u8), self._pairing).view(i32) for row in pixels])
            values = [(dot_int16(pair, left | right << 16) + _BIAS) >> 16 for pair in pairs[:channel_count]]
            is_image = (right != PADDING_WEIGHT) & (bottom_weight != PADDING_WEIGHT)
            return values if fill is None else [where(is_image, value, fill.to(i32)) for value in values]

        return sample

    def _load_row_field(self, field: int, y: Value) -> Value:
        return self._frame.rows[field * self._frame.height + y]
