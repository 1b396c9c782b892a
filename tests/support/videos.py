"""Small videos with the frame number drawn in each frame."""

import av
import numpy as np

_BIT_COUNT, _CELL_SIZE = 8, 16


def draw_number(number):
    """Return an RGB frame with `number` in binary above noise, which makes every packet large."""
    pixels = np.random.default_rng(number).integers(0, 255, (48, _BIT_COUNT * _CELL_SIZE, 3), np.uint8)
    bits = (number >> np.arange(_BIT_COUNT)) & 1
    pixels[:_CELL_SIZE] = np.repeat(bits * 255, _CELL_SIZE)[:, None]
    return pixels


def read_number(pixels):
    bits = pixels[_CELL_SIZE // 2, _CELL_SIZE // 2 :: _CELL_SIZE, 1][:_BIT_COUNT] > 127
    return int(bits @ (1 << np.arange(_BIT_COUNT)))


def write_numbered_video(file, timestamps=range(60), codec="h264", audio_seconds=0, **keywords):
    """Write one frame for each of `timestamps`, which are in units of 1/25 s. A GOP has 10 frames."""
    with av.open(file if hasattr(file, "write") else str(file), "w", **keywords) as container:
        options = {"g": "10", "threads": "1"}
        options |= {"preset": "veryfast", "b_strategy": "0", "sc_threshold": "0"} if codec == "h264" else {}
        stream = container.add_stream(codec, 25, options=options)
        stream.cctx.height, stream.cctx.width = draw_number(0).shape[:2]
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio = container.add_stream("mp2", 48000, layout="mono") if audio_seconds else None
        for number, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(draw_number(number), "rgb24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, 48000 * audio_seconds), np.int16), layout="mono"
            )
            silence.sample_rate, silence.pts = 48000, 0
            container.mux(audio.encode(silence) + audio.encode())
    return file


def get_packet_spans(path):
    """Return the slice of the file that each video packet occupies, in decoding order."""
    with av.open(str(path)) as container:
        return [slice(x.pos, x.pos + x.size) for x in container.demux(video=0) if x.size]


def overwrite_bytes(path, start, stop, value=0):
    content = bytearray(path.read_bytes())
    content[start:stop] = bytes([value]) * (stop - start)
    path.write_bytes(content)
