"""Draw detections on an image, and crop them from it."""

import colorsys
import math
from functools import lru_cache
from itertools import compress, pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from besra.detections import Detections, has_coco_keypoints
from besra.errors import Error
from besra.graph import Array
from besra.media.frames import ImageLike, as_frame, make_contiguous
from besra.media.raster import tint_masks, warp_upright

_Color = tuple[int, ...]

_GOLDEN_ANGLE = 0.381966  # as a fraction of the hue circle, so consecutive class ids get distant hues
_MASK_OPACITY = 0.45
_COCO_SKELETON: dict[_Color, list[list[int]]] = {
    (255, 255, 255): [[5, 6], [11, 12], [1, 2]],
    (255, 150, 40): [[0, 1, 3, 5, 7, 9], [5, 11, 13, 15]],
    (60, 190, 255): [[0, 2, 4, 6, 8, 10], [6, 12, 14, 16]],
}
"""Paths of keypoint indices, by color: those across the body, on the person's left, and on the right."""

_load_font = lru_cache(8)(ImageFont.load_default)


def crop_detections(image: ImageLike, detections: Detections) -> list[Image.Image]:
    """Return the region of each box, at least one pixel in size.

    An oriented box is rotated upright, and is black where it exceeds the image.
    """
    frame, image_size = as_frame(image, "bgr", "bgr"), detections.image_size
    if detections.xywhr is not None:
        return [warp_upright(frame, x) for x in _limit_coordinates(detections.corners, image_size)]
    pixels, boxes = frame.as_bgr(), _limit_coordinates(detections.xyxy, image_size)
    starts = boxes[:, :2].astype(int).clip(0, np.subtract(image_size, 1))
    ends = np.maximum(np.ceil(boxes[:, 2:]).astype(int), starts + 1)
    return [_convert_to_pil(pixels[y1:y2, x1:x2]) for (x1, y1), (x2, y2) in zip(starts, ends, strict=True)]


def _limit_coordinates(coordinates: Array, image_size: tuple[int, int]) -> Array:
    """Clip values far outside the image, which would cost Pillow unbounded time and memory."""
    return np.nan_to_num(coordinates).clip(-max(image_size), 2 * max(image_size))


def _convert_to_pil(pixels: Array) -> Image.Image:
    if pixels.shape[2] == 1:
        return Image.fromarray(pixels[..., 0]).convert("RGB")
    # NumPy is slow to reverse the channels, and Pillow can read either order.
    is_reversed = pixels.strides[2] < 0
    content = make_contiguous(pixels[..., ::-1] if is_reversed else pixels)
    return Image.frombytes("RGB", pixels.shape[1::-1], content.data, "raw", "RGB" if is_reversed else "BGR")


def annotate(image: ImageLike, found: Detections, *, color: str = "bgr") -> Image.Image:
    """Return a copy of `image` with the masks, boxes, keypoints and labels of `found`.

    `image` is of any type that a detector accepts. `color` is an array's channel order.
    """
    if not isinstance(found, Detections):
        raise Error(f"found must be one image's besra.Detections, not {type(found).__name__}")
    pixels = as_frame(image, color, "bgr").as_bgr()
    ascending = found[::-1]  # the highest score is drawn last, on top
    if ascending.cropped_masks:
        pixels = tint_masks(pixels, ascending.cropped_masks, _get_colors(ascending), _MASK_OPACITY)
    canvas = _convert_to_pil(pixels)
    line_width = max(1, round(max(canvas.size) / 400))
    _draw_boxes(canvas, ascending, line_width)
    _draw_keypoints(canvas, ascending, line_width)
    _draw_labels(canvas, found, line_width)
    return canvas


def _draw_boxes(canvas: Image.Image, detections: Detections, line_width: int) -> None:
    draw = ImageDraw.Draw(canvas)
    all_corners = _limit_coordinates(detections.corners, canvas.size).tolist()
    for corners, color in zip(all_corners, _get_colors(detections), strict=True):
        if detections.xywhr is None:
            (left, top), _, (right, bottom), _ = corners
            draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=color, width=line_width)
        else:  # `polygon` would allocate an image of the canvas's size for each wide outline
            draw.line(corners + corners[:2], color, line_width, joint="curve")


def _draw_keypoints(canvas: Image.Image, detections: Detections, line_width: int) -> None:
    if detections.keypoints is None or (is_visible := detections.is_keypoint_visible) is None:
        return
    draw = ImageDraw.Draw(canvas)
    skeleton = _COCO_SKELETON if has_coco_keypoints(detections) else {}
    limbs = [(*limb, color) for color, paths in skeleton.items() for path in paths for limb in pairwise(path)]
    all_points = _limit_coordinates(detections.keypoints, canvas.size).tolist()
    for points, visibility, color in zip(
        all_points, is_visible.tolist(), _get_colors(detections), strict=True
    ):
        for start, stop, limb_color in limbs:
            if visibility[start] and visibility[stop]:
                draw.line(points[start] + points[stop], limb_color, line_width)
        for point in compress(points, visibility):
            draw.circle(point, line_width, fill=color)


def _draw_labels(canvas: Image.Image, detections: Detections, line_width: int) -> None:
    """Draw each label above, inside or below its box, where it hides neither a small box nor another label.

    The highest score is placed first. A label with no such position is omitted.
    """
    draw = ImageDraw.Draw(canvas)
    font_size = max(11, max(canvas.size) // 55)
    height = _render_text("Ag", font_size).height + 2 * line_width
    all_corners = _limit_coordinates(detections.corners, canvas.size)
    is_small = np.linalg.norm(np.diff(all_corners[:, :3], axis=1), axis=2).min(1) < 1.5 * height
    cores = (all_corners + all_corners.mean(1, keepdims=True))[is_small] / 2  # at half their size
    obstacles = np.hstack([cores.min(1), cores.max(1)])
    rows = detections.label, detections.confidence, all_corners.tolist(), _get_colors(detections)
    for label, confidence, corners, color in zip(*rows, strict=True):
        name, score = (_render_text(x, font_size) for x in (" ".join(label.split()), f" {confidence:.2f}"))
        width = name.width + score.width + 2 * line_width
        top, *_, bottom = sorted(y for _, y in corners)
        left = min(x for x, y in corners if y < top + height)
        x = max(0, min(left, canvas.width - width))
        neighbors = obstacles[(obstacles[:, 0] < x + width) & (obstacles[:, 2] > x), 1::2].tolist()
        for y in (top - height, max(top, 0), min(bottom, canvas.height) - height, bottom):
            is_free = not any(start < y + height and y < stop for start, stop in neighbors)
            if is_free and 0 <= y <= canvas.height - height:
                label_box = (x, y, x + width, y + height)
                obstacles = np.vstack([obstacles, label_box])
                draw.rectangle(label_box, fill=color)
                draw.bitmap((x + line_width, y), name, "black")
                draw.bitmap((x + line_width + name.width, y), score, "black")
                break


@lru_cache(512)
def _render_text(text: str, font_size: int) -> Image.Image:
    """Return the coverage of `text`. Texts recur, and FreeType would dominate the drawing time."""
    font = _load_font(font_size)
    _, _, right, bottom = font.getbbox(text)
    image = Image.new("L", (math.ceil(right), math.ceil(bottom)))
    ImageDraw.Draw(image).text((0, 0), text, 255, font)
    return image


def _get_colors(detections: Detections) -> list[_Color]:
    return list(map(_get_class_color, detections.class_id.tolist()))


@lru_cache(1024)
def _get_class_color(class_id: int) -> _Color:
    """Return a color that is light enough for black text."""
    hue = (0.3 + class_id * _GOLDEN_ANGLE) % 1
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.65, 1))
