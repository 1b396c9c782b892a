"""Write a video that stays playable if the process is killed."""

from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from besra.media.containers import av
from besra.media.signatures import MEDIA_SIGNATURE
from besra.support.files import convert_write_errors

_MIN_RATE = Fraction(1, 3600)  # a huge stride would overflow FFmpeg's timestamps
_MUXER_OPTIONS = {"movflags": "frag_every_frame+empty_moov+default_base_moof", "flush_packets": "1"}
_ENCODER_OPTIONS = {"preset": "veryfast", "tune": "zerolatency"}  # without lookahead, it buffers no frames


class VideoWriter:
    """H.264 in fragmented MP4. Each frame is flushed no later than when the next one is added."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        self._path = path
        self._rate = max(rate, _MIN_RATE)
        self._stream: Any = None
        with convert_write_errors(self._path, av.FFmpegError):
            self._container = av.open(f"file:{path}", "w", format="mp4", container_options=_MUXER_OPTIONS)
            self._container.metadata["comment"] = MEDIA_SIGNATURE

    def add_frame(self, image: Image.Image, number: int) -> None:
        """Encode `image` with the timestamp `number`. It is displayed until the next frame's."""
        with convert_write_errors(self._path, av.FFmpegError):
            self._stream = self._stream or self._add_stream(image.size)
            frame = av.VideoFrame.from_image(image)
            frame.pts = number
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with convert_write_errors(self._path, av.FFmpegError), self._container:
            if self._stream:
                self._container.mux(self._stream.encode())

    def _add_stream(self, size: tuple[int, int]) -> Any:
        stream = self._container.add_stream("h264", self._rate, options=_ENCODER_OPTIONS)
        stream.cctx.pix_fmt = "yuv420p"  # which requires even dimensions
        stream.cctx.width, stream.cctx.height = (length + length % 2 for length in size)
        return stream
