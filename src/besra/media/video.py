"""Decode videos, streams and cameras through PyAV, and continue after damaged data."""

import math
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from besra.errors import Error, require
from besra.graph import Array
from besra.media.containers import VideoInput, av, open_video
from besra.media.demuxer import Demuxer, Hole
from besra.media.frame_counter import FrameCounter, NumberedFrame
from besra.media.sources import Source

_MAX_QUEUED_ERRORS = 1000


class DecodedFrame(NamedTuple):
    number: int
    pixels: Array
    """In display orientation and BGR order."""
    rate: Fraction
    """Frames per second, divided by the stride."""
    is_live: bool


_FrameGenerator: TypeAlias = Generator[DecodedFrame | Error, None, None]


class _DrainInterruptedError(Exception):
    """With frame threading, an error in the last packets makes PyAV discard the subsequent frames."""


def read_frames(source: Source, stride: int = 1, start: int = 0) -> _FrameGenerator:
    """Yield every `stride`-th frame, beginning at number `start`. A live source yields its latest frame.

    Damage to a finite video raises `Error` after its last frame. A live source has no last frame, so its
    damage is yielded as it occurs.
    """
    items = _convert_frames(source, stride, start)
    item = next(items, None)
    if isinstance(item, Error) or (item and item.is_live):
        yield from _drop_stale_frames(item, items)
    elif item:
        with closing(items):
            yield item
            del item  # or its pixels would stay in memory
            yield from items


def count_frames(source: Source, stride: int) -> int | None:
    """Return the frame count that the container declares, divided by `stride`, or None if it is unknown."""
    if source.is_file and not source.is_regular_file:  # a pipe can be read only once
        return None
    with suppress(Error), open_video(source) as video:
        frames = video.stream.frames or (video.container.duration or 0) / av.time_base * video.rate
        return math.ceil(frames / stride) or None
    return None


def _convert_frames(source: Source, stride: int, start: int) -> _FrameGenerator:
    converter = av.video.reformatter.VideoReformatter()
    for use_frame_threads in (True, False):
        with suppress(_DrainInterruptedError), open_video(source) as video:
            counter, rate = FrameCounter(video), video.rate / stride
            start = 0 if video.is_live else start
            # Frame threading would add latency to a live source.
            for number, frame in _decode_frames(video, counter, use_frame_threads and not video.is_live):
                if video.is_live and counter.has_damage():
                    yield Error(f"{source}: {'; '.join(counter.pop_damage())}; check the connection")
                if number % stride == 0 and number >= start:
                    start = number + 1
                    pixels = converter.reformat(frame, format="bgr24").to_ndarray()
                    yield DecodedFrame(number, _apply_display_matrix(pixels, frame), rate, video.is_live)
            return


def _decode_frames(
    video: VideoInput, counter: FrameCounter, use_frame_threads: bool
) -> Iterator[NumberedFrame]:
    """Yield every frame that can be decoded. Then raise `Error` if any is damaged or missing."""
    demuxer, decoder = Demuxer(video), video.stream.cctx
    decoder.thread_type = "AUTO" if use_frame_threads else "SLICE"
    lenient_decoder = _make_mjpeg_strict(decoder) if decoder.name == "mjpeg" else None

    def decode_packet(packet: Any) -> list[tuple[Any, bool]]:
        """Return the frames, each with whether it is damaged."""
        with suppress(av.FFmpegError):
            return [(x, bool(x.is_corrupt or x.decode_error_flags)) for x in decoder.decode(packet)]
        if lenient_decoder and packet is not None:
            with suppress(av.FFmpegError):
                return [(frame, True) for frame in lenient_decoder.decode(packet)]
        counter.add_decoder_error()
        return []

    read_error = None
    try:
        for packet in demuxer.read_packets():
            if isinstance(packet, Hole):
                counter.add_hole(packet.packet_count)
                continue
            counter.add_packet(packet)
            for frame, is_damaged in decode_packet(packet):
                yield from counter.add_frame(frame, is_damaged)
    except av.FFmpegError as error:
        read_error = f"cannot read further packets: {error.strerror}"
    last_frames = decode_packet(None)
    if use_frame_threads and counter.count_pending_frames() > len(last_frames):
        if video.can_reopen and not read_error:
            raise _DrainInterruptedError
        counter.add_decoder_error()
    if read_error := read_error or demuxer.describe_truncation():
        counter.add_hole()
    for frame, is_damaged in last_frames:
        yield from counter.add_frame(frame, is_damaged)
    yield from counter.release_frames()
    require(counter.next_number, read_error or "no frame can be decoded")
    if not video.is_live:  # a live stream may be closed in the middle of a frame
        counter.mark_pending_as_lost()
    messages = [*counter.pop_damage(), *([read_error] if read_error else [])]
    remedy = "check the connection" if video.is_live else "fetch the file again"
    require(not messages, "; ".join([*messages, remedy]))
    demuxer.check_other_streams()


def _make_mjpeg_strict(decoder: Any) -> Any:
    """Make `decoder` reject an incomplete JPEG, which it does not flag. Return one that accepts it."""
    decoder.options["err_detect"] = "explode"
    lenient_decoder = av.CodecContext.create("mjpeg", "r")
    lenient_decoder.width, lenient_decoder.height = decoder.width, decoder.height
    lenient_decoder.extradata = decoder.extradata
    return lenient_decoder


def _apply_display_matrix(pixels: Array, frame: Any) -> Array:
    """Return a view, transformed by the nearest of the eight rotations and reflections."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return pixels
    # The stored pixel (x, y) is displayed at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(side_data, np.int32)[:5].tolist()
    if abs(b * c) > abs(a * d):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _drop_stale_frames(first_item: DecodedFrame | Error, items: _FrameGenerator) -> _FrameGenerator:
    """Read `items` in a thread, where each frame replaces the previous one if that is unconsumed."""
    latest = deque[DecodedFrame | Error](maxlen=1)
    errors = deque[Error](maxlen=_MAX_QUEUED_ERRORS)
    outcome: list[BaseException | None] = []
    condition, stop_requested = threading.Condition(), threading.Event()

    def enqueue(item: DecodedFrame | Error) -> None:
        with condition:
            errors.append(item) if isinstance(item, Error) else latest.append(item)
            condition.notify()

    def read_items() -> None:
        failure = None
        try:
            with closing(items):
                for item in items:
                    enqueue(item)
                    if stop_requested.is_set():
                        break
        except BaseException as error:
            failure = error
        with condition:
            outcome.append(failure)
            condition.notify()

    enqueue(first_item)
    threading.Thread(target=read_items, name="besra-reader", daemon=True).start()
    try:
        while True:
            with condition:
                condition.wait_for(lambda: errors or latest or outcome)
                if not (errors or latest):
                    break
                item = (errors or latest).popleft()
            yield item
    finally:
        stop_requested.set()
    if outcome[0]:
        raise outcome[0]
