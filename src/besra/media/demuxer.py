"""Read a container's video packets, and detect data that the demuxer skips silently."""

from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from besra.errors import require
from besra.media.containers import VideoInput, av

_MAX_CONSECUTIVE_READ_ERRORS = 100
_PACKET_HEADER_BYTES = 32
_PADDING_BYTES = {"flv": 96, "matroska": 96, "mpeg": 4096, "nut": 256, "ogg": 1024}
"""By format, the normal maximum between two video packets, excluding other packets and headers."""
_SUSPECT_PACKET_COUNT = 4
_MAX_CHECKED_BYTES = 1 << 24
_UNKNOWN_AVI_LENGTH = 1 << 30
_FRAGMENT_HEADER_BYTES = 8192
_MATROSKA_HEADER_BYTES = 16384


class Hole(NamedTuple):
    """Evidence that packets may be missing before the next one."""

    packet_count: int = 0
    """The number of missing packets if an index shows it, and otherwise 0."""


class Demuxer:
    def __init__(self, video: VideoInput) -> None:
        self._video = video
        self._format_name = video.format_name
        self._time_bases = [float(stream.time_base or 0) for stream in video.container.streams]
        self._end_seconds = [0.0] * len(self._time_bases)
        self._video_packet_count = self._packet_count = 0
        self._packet_spans: dict[int, list[int]] = {}
        """By stream, the offsets of its first and last packet."""
        self._payload_bytes = self._end_offset = 0
        self._packet_count_at_max = 0
        self._max_overhead_bytes = self._skipped_chunk_count = 0

    def read_packets(self) -> Iterator[Any]:
        """Yield the video stream's packets, with a `Hole` wherever data was skipped."""
        video_index, last_dts, last_offset = self._video.stream.index, None, 0
        max_interval = 1.5 / (float(self._video.rate) * (self._time_bases[video_index] or 1))
        suspect_count = 0  # the evidence for a hole may precede it by a few packets
        for packet in self._demux():
            if isinstance(packet, Hole):
                yield packet
                continue
            is_video = packet.stream_index == video_index
            suspect_count = _SUSPECT_PACKET_COUNT if packet.is_corrupt else suspect_count
            if is_video and packet.size:  # an empty packet would drain the decoder
                may_follow_gap = None in (packet.dts, last_dts) or packet.dts - last_dts > max_interval
                if packet.pos is not None and (hole := self._find_hole(packet)):
                    yield hole
                    suspect_count = _SUSPECT_PACKET_COUNT
                elif may_follow_gap and (
                    (suspect_count > 0 and not packet.is_keyframe)  # concatenated files resume at a keyframe
                    or self._has_invalid_page(last_offset, packet.pos or 0)
                ):
                    yield Hole()
                last_dts, last_offset, suspect_count = packet.dts, packet.pos or 0, suspect_count - 1
            self._add_to_totals(packet, is_video)
            if is_video and packet.size:
                yield packet

    def describe_truncation(self) -> str | None:
        """After the last packet, return a message if the container holds or declares more than was read."""
        video, stream = self._video, self._video.stream
        if video.is_live:
            return None
        actual, expected = max(self._end_seconds), video.declared_seconds or 0
        if self._format_name in ("hls", "mov"):  # other formats count their duration from time 0
            actual -= (video.container.start_time or 0) / av.time_base
        if self._format_name == "avi":  # FFmpeg scales the duration to the file's size, but not `frames`
            actual = self._end_seconds[stream.index]
            chunk_count = stream.frames % _UNKNOWN_AVI_LENGTH - self._skipped_chunk_count
            expected = chunk_count * self._time_bases[stream.index]
        if actual + max(float(3 / video.rate), min(0.02 * actual, 1)) < expected:
            return f"the video ends at {actual:.1f} of {expected:.1f} seconds"
        if (missing_bytes := video.layout.size - (video.container.size or 0)) > 0:
            return f"the file is {missing_bytes} bytes shorter than its header declares"
        if self._format_name in ("avi", "mov") and self._video_packet_count < len(stream.index_entries):
            return f"the file has {self._video_packet_count} of {len(stream.index_entries)} indexed frames"
        if self._format_name == "mxf" and video.declared_seconds:  # its timestamps skip no missing frame
            frame_count = round((stream.duration or 0) * self._time_bases[stream.index] * video.rate)
            if self._video_packet_count < frame_count:
                return f"the file has {self._video_packet_count} of the {frame_count} frames that it declares"
        unread_bytes = (video.container.size or 0) - self._end_offset
        max_index_bytes = 1024 + _PACKET_HEADER_BYTES * self._packet_count
        if self._is_fragmented() and unread_bytes > max_index_bytes:
            return f"the last {unread_bytes} bytes cannot be read"
        return None

    def check_other_streams(self) -> None:
        """After the last packet, raise `Error` if a concatenated MPEG-TS file continues in another stream."""
        if self._format_name != "mpegts" or not (span := self._packet_spans.get(self._video.stream.index)):
            return
        for stream in self._video.container.streams.video:
            first, last = self._packet_spans.get(stream.index, span)
            require(
                first <= span[1] and span[0] <= last,
                f"video stream {stream.index} was not read, since the file concatenates recordings with "
                "different stream ids; pass the recordings as separate files",
            )

    def _demux(self) -> Iterator[Any]:
        error_count = 0
        while True:
            try:
                for packet in self._video.container.demux():
                    error_count = 0
                    yield packet
                return
            except av.error.InvalidDataError:
                error_count += 1
                if error_count == _MAX_CONSECUTIVE_READ_ERRORS:
                    raise
            yield Hole()

    def _is_fragmented(self) -> bool:
        return self._format_name == "mov" and self._video.stream.frames < self._video_packet_count

    def _add_to_totals(self, packet: Any, is_video: bool) -> None:
        self._packet_count += 1
        if packet.pos is not None:
            self._packet_spans.setdefault(packet.stream_index, [packet.pos] * 2)[1] = packet.pos
        self._payload_bytes += packet.size
        if self._format_name == "matroska" and packet.has_sidedata("matroska_block_additional"):
            self._payload_bytes += packet.get_sidedata("matroska_block_additional").data_size  # such as alpha
        self._end_offset = max(self._end_offset, (packet.pos or 0) + packet.size)
        timestamp = packet.dts if packet.pts is None or self._format_name == "avi" else packet.pts
        if timestamp is not None and (index := packet.stream_index) < len(self._time_bases):
            self._video_packet_count += is_video
            end_seconds = (timestamp + (packet.duration or 0)) * self._time_bases[index]
            self._end_seconds[index] = max(self._end_seconds[index], end_seconds)

    def _find_hole(self, packet: Any) -> Hole | None:
        """Compare a video packet's offset with the sizes of the packets before it."""
        if self._format_name == "avi":
            return self._find_hole_in_index(packet.pos)
        padding_bytes = _FRAGMENT_HEADER_BYTES if self._is_fragmented() else None
        padding_bytes = _PADDING_BYTES.get(self._format_name, padding_bytes)
        overhead_bytes = packet.pos - self._payload_bytes
        growth = overhead_bytes - self._max_overhead_bytes
        header_bytes = _PACKET_HEADER_BYTES * (self._packet_count - self._packet_count_at_max)
        if growth >= 0:  # interleaving makes the overhead fluctuate below its maximum
            self._max_overhead_bytes = overhead_bytes
            self._packet_count_at_max = self._packet_count
        if not self._video_packet_count:
            starts_late = self._format_name == "matroska" and self._video.container.start_time
            return Hole() if starts_late and growth > _MATROSKA_HEADER_BYTES else None
        return Hole() if padding_bytes and growth > padding_bytes + header_bytes else None

    def _find_hole_in_index(self, offset: int) -> Hole | None:
        """AVI's timestamps only count the chunks that were read, but its index lists all of them."""
        entries = self._video.stream.index_entries
        expected_index = self._video_packet_count
        if expected_index >= len(entries) or offset <= entries[expected_index].pos + 8:  # a chunk's header
            return None
        index = bisect_left(entries, offset - 8, lo=expected_index, key=lambda entry: entry.pos)
        if index == len(entries) or entries[index].pos > offset:
            return None
        self._video_packet_count = index
        self._skipped_chunk_count += index - expected_index
        return Hole(index - expected_index)

    def _has_invalid_page(self, start: int, stop: int) -> bool:
        """Return whether a page between these offsets, or directly after them, lacks its prefix."""
        offsets, prefix = self._video.layout.page_offsets, self._video.layout.page_prefix
        first, last = (max(0, offset - offsets.start) // offsets.step for offset in (start, stop))
        nearby = offsets[first : last + 2]
        if not nearby:
            return False
        with Path(self._video.source.location).open("rb") as file:
            file.seek(nearby.start)
            data = file.read(min(len(nearby) * nearby.step, _MAX_CHECKED_BYTES))
        return any(data[index :: nearby.step].strip(bytes([byte])) for index, byte in enumerate(prefix))
