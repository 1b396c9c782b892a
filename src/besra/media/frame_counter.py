"""Number a video's frames so that damage does not shift the numbers, and describe what was lost.

A timestamp gap does not prove a loss, since frame rates vary and files are concatenated. Frames count as
lost if their packets produced no frame, or if a gap coincides with evidence that data was skipped.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any, TypeAlias

from besra.media.containers import VideoInput, av

_REORDER_DISTANCE = 8  # packets between a frame's position in decoding order and in presentation order
_MAX_DECODER_DELAY = 64  # packets
_MAX_GAP_SECONDS = 600  # without a declared duration, a longer gap is a discontinuity
_MAX_LISTED_RANGES = 20
_INDEXED_FORMATS = ("avi", "matroska", "mov")
"""These start at a keyframe, and missing data in them is detectable."""
_ONE_FRAME_PER_PACKET_CODECS = ("h264", "hevc", "mpeg2video")
"""Other codecs have packets that produce no frame by design, such as VP8's alternate reference frames."""

NumberedFrame: TypeAlias = tuple[int, Any]


@dataclass(slots=True)
class _PacketRecord:
    index: int
    """In decoding order."""
    seconds: float | None = None
    """The presentation time, if it is reliable."""
    is_optional: bool = False
    """Whether the packet may produce no frame in an undamaged video."""
    is_damaged: bool = False

    def precedes(self, other: "_PacketRecord") -> bool:
        """Return whether the packet precedes `other` in both decoding and presentation order."""
        if self.seconds is None or other.seconds is None:
            return False
        return self.index < other.index and self.seconds < other.seconds


class FrameCounter:
    """Tracks every packet that enters the decoder, and every frame that it outputs."""

    def __init__(self, video: VideoInput) -> None:
        self._video, self._decoder, self._format_name = video, video.stream.cctx, video.format_name
        self._time_base, self._rate = float(video.stream.time_base or 0), float(video.rate)
        self._pending: dict[int, _PacketRecord] = {}
        """The packets that have produced no frame yet."""
        self._buffered: list[tuple[_PacketRecord, Any]] = []
        """A reorder buffer of unnumbered frames. After damage, a decoder may output frames out of order."""
        self._holes = deque[int](maxlen=_MAX_DECODER_DELAY)
        """The indices of the latest packets that follow skipped data."""
        self._lost_indices = deque[int](maxlen=_MAX_DECODER_DELAY)
        self._next_index = 0
        self._start_seconds = 0.0
        self._starts_at_keyframe = self._format_name in _INDEXED_FORMATS and not video.is_live
        self._first_keyframe: _PacketRecord | None = None
        self._previous = _PacketRecord(-1)
        self._error_index: int | None = None
        """The packet index of the last decoder error, unless it has since recovered at a keyframe."""
        self._error_count = 0
        self._lost: list[range] = []
        self._damaged: list[range] = []
        self.next_number = 0

    def add_packet(self, packet: Any) -> None:
        """Record `packet`, and replace its `pts` by its index, which the decoder copies to the frame."""
        record = self._add_record()
        if packet.pts is not None and self._format_name != "avi":  # which stores no presentation times
            record.seconds = packet.pts * self._time_base
        if not record.index and not self._holes:
            self._start_seconds = record.seconds or 0
            self._starts_at_keyframe |= packet.is_keyframe and not self._video.is_live
        record.is_optional = self._precedes_first_keyframe(packet, record) or packet.is_discard
        packet.pts = record.index

    def add_hole(self, packet_count: int = 0) -> None:
        """Record that `packet_count` packets are missing before the next one; if 0, that some may be."""
        if self._starts_at_keyframe and self._previous.index < 0:
            self._previous.seconds = self._start_seconds - 1 / self._rate
        self._holes.append(self._next_index)
        for _ in range(packet_count):
            self._error_index = self._add_record().index

    def add_decoder_error(self) -> None:
        if self._starts_at_keyframe or self.next_number or self._buffered:
            self._error_index = self._next_index
            self._error_count += 1

    def add_frame(self, frame: Any, is_damaged: bool) -> list[NumberedFrame]:
        """Return the frames that are now in order, with the numbers that they have in the undamaged video."""
        record = self._pending.pop(frame.pts, None) or _PacketRecord(self._previous.index)
        if frame.interlaced_frame and (second_field := self._pending.get(record.index + 1)):
            second_field.is_optional = True
        if is_damaged and self._first_keyframe and record.index >= self._first_keyframe.index:
            record.is_damaged = True
            self._error_index = max(record.index, self._error_index or 0)
            if self._format_name != "mov":  # whose index lists every packet
                self._holes.append(record.index + 1)
        is_near_hole = self._is_near_hole(self._previous.index, self._next_index)
        is_near_damage = is_near_hole or self._error_index is not None
        if frame.pts in self._lost_indices or (is_near_damage and record.precedes(self._previous)):
            return []  # too late: it was counted as lost
        position = len(self._buffered)
        while position and record.precedes(self._buffered[position - 1][0]):
            position -= 1
        self._buffered.insert(position, (record, frame))
        return self.release_frames(_REORDER_DISTANCE if is_near_damage and self._decoder.has_b_frames else 0)

    def release_frames(self, retained_count: int = 0) -> list[NumberedFrame]:
        """Number and return the buffered frames, except the last `retained_count`."""
        released_count = len(self._buffered) - retained_count
        return [self._number_frame(*self._buffered.pop(0)) for _ in range(released_count)]

    def count_pending_frames(self) -> int:
        """Count the packets that should still produce a frame."""
        return sum(not record.is_optional for record in self._pending.values())

    def mark_pending_as_lost(self) -> None:
        """Count the packets that are still pending after the decoder was drained as lost frames."""
        if self._error_index is not None:
            self._add_lost(self.count_pending_frames())

    def has_damage(self) -> bool:
        return bool(self._lost or self._damaged)

    def pop_damage(self) -> list[str]:
        """Describe the damage since the last call."""
        by_state = {"lost": self._lost, "damaged": self._damaged}
        descriptions = [f"{_format_ranges(ranges)} {state}" for state, ranges in by_state.items() if ranges]
        if self._error_count and not descriptions and not self._video.is_live:
            descriptions.append(f"the decoder rejected {self._error_count} packets")
        self._lost, self._damaged, self._error_count = [], [], 0
        return descriptions

    def _add_record(self) -> _PacketRecord:
        record = self._pending[self._next_index] = _PacketRecord(self._next_index)
        self._next_index += 1
        return record

    def _add_lost(self, count: int) -> None:
        if count:
            _append_range(self._lost, self.next_number, count)
            self.next_number += count

    def _precedes_first_keyframe(self, packet: Any, record: _PacketRecord) -> bool:
        """A recording or a connection may start anywhere, and its first packets then lack references."""
        if not self._first_keyframe:
            self._first_keyframe = record if packet.is_keyframe or self._starts_at_keyframe else None
            return not self._first_keyframe
        start = self._first_keyframe.seconds
        if self.next_number or start is None or record.seconds is None:
            return False
        return record.seconds < start  # a leading frame of an open GOP

    def _number_frame(self, record: _PacketRecord, frame: Any) -> NumberedFrame:
        skipped = self._pop_skipped(record, frame) if self._pending else []
        if lost_count := self._count_lost_before(record, frame, len(skipped)):
            self._add_lost(lost_count)
            self._lost_indices.extend(skipped)
        self._previous = record
        if frame.key_frame and self._error_index is not None and record.index > self._error_index:
            self._error_index = None
        if record.is_damaged:
            _append_range(self._damaged, self.next_number, 1)
        self.next_number += 1
        return self.next_number - 1, frame

    def _count_lost_before(self, record: _PacketRecord, frame: Any, skipped_count: int) -> int:
        """Count the frames that are missing between the previous frame and `frame`."""
        start, end = self._previous.seconds, record.seconds
        has_error = self._error_index is not None
        # FFmpeg silently skips an HLS segment that it cannot fetch.
        is_near_hole = self._format_name == "hls" or self._is_near_hole(self._previous.index, record.index)
        if not (skipped_count or is_near_hole or has_error):
            return 0
        max_gap_seconds = self._video.declared_seconds or _MAX_GAP_SECONDS
        if start is None or end is None or not 0 < end - start <= max_gap_seconds:
            return skipped_count if has_error else 0
        gap_count = max(0, round((end - start) * self._rate) - 1)
        if frame.interlaced_frame:  # it may take one packet or two
            return gap_count if has_error or is_near_hole else 0
        if is_near_hole and (self._format_name != "hls" or gap_count > self._rate / 2):
            return max(gap_count, skipped_count * has_error)
        if has_error:
            reveals_holes = self._format_name in _INDEXED_FORMATS
            return skipped_count if reveals_holes or not skipped_count else max(gap_count, skipped_count)
        return min(skipped_count, gap_count) if self._decoder.name in _ONE_FRAME_PER_PACKET_CODECS else 0

    def _pop_skipped(self, current: _PacketRecord, frame: Any) -> list[int]:
        """Remove the pending packets whose frames should have preceded `frame`, and return their indices."""
        start, end = self._previous.seconds, current.seconds
        is_b_frame = frame.pict_type == av.video.frame.PictureType.B and self._decoder.has_b_frames

        def is_skipped(index: int, seconds: float | None) -> bool:
            is_recent = index > current.index - _MAX_DECODER_DELAY
            if start is not None and end is not None and seconds is not None and start < min(end, seconds):
                return seconds < end or not is_recent
            return index < current.index and not (is_b_frame and is_recent)

        skipped = [index for index, record in self._pending.items() if is_skipped(index, record.seconds)]
        return [index for index in skipped if not self._pending.pop(index).is_optional]

    def _is_near_hole(self, first_index: int, second_index: int) -> bool:
        if not self._holes:
            return False
        margin = _REORDER_DISTANCE if self._decoder.has_b_frames else 0
        low, high = sorted((first_index, second_index))
        return any(low - margin < hole <= high + margin for hole in self._holes)


def _append_range(ranges: list[range], start: int, count: int) -> None:
    stop = start + count
    if ranges and ranges[-1].stop == start:
        start = ranges.pop().start
    ranges.append(range(start, stop))


def _format_ranges(ranges: list[range]) -> str:
    """Return text such as "frames 9, 20-31 are"."""
    listed, omitted = ranges[:_MAX_LISTED_RANGES], ranges[_MAX_LISTED_RANGES:]
    text = ", ".join(f"{x.start}-{x[-1]}" if len(x) > 1 else str(x.start) for x in listed)
    if omitted:
        text += f" and {sum(map(len, omitted))} more"
    return f"frame {text} is" if sum(map(len, ranges)) == 1 else f"frames {text} are"
