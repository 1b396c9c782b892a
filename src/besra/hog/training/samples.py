"""Training samples: the boxes in labeled images, and the descriptors of the windows around them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from besra.datasets import LabeledImage
from besra.graph import Array
from besra.hog.features import describe_windows_at, get_window_scanner, load_frame, resolve_border
from besra.hog.model import Model
from besra.hog.scan_plan import compute_level_sizes
from besra.media.frames import as_frame
from besra.ops.matching import MATCH_IOU, compute_iou_matrix, get_box_sizes, is_in_crowd

_MAX_NEGATIVE_IOU = 0.3  # a box with a lower IoU, such as one on a person's legs, is a negative
_MIN_SCALE = 0.45  # the detector upscales an image at most 2x


@dataclass(frozen=True, eq=False)
class TrainingImage:
    """An image's xyxy boxes of one class. The pixels are read on demand, and not cached."""

    path: Path
    size: tuple[int, int]
    objects: Array
    crowds: Array

    @classmethod
    def from_labeled(cls, image: LabeledImage, class_id: int) -> "TrainingImage":
        size = as_frame(image.path, "bgr", "bgr").layout.size
        boxes = image.compute_xyxy(size).clip(0, size * 2)
        is_selected = (image.class_id == class_id) & (get_box_sizes(boxes) > 0).all(1)
        objects, crowds = boxes[is_selected & ~image.is_crowd], boxes[is_selected & image.is_crowd]
        return cls(image.path, size, objects, crowds)

    def read_pixels(self) -> Array:
        return as_frame(self.path, "bgr", "bgr").as_bgr()

    def select_positives(self, model: Model) -> Array:
        """Return the objects that are large enough for `model`, and close enough to its aspect ratio."""
        scales = _compute_scales(self.objects, model)[:, None]
        intersections = np.minimum(get_box_sizes(self.objects), _get_object_size(model) * scales).prod(1)
        ious = intersections / (2 * get_box_sizes(self.objects).prod(1) - intersections)
        return self.objects[(ious >= MATCH_IOU) & (scales[:, 0] >= _MIN_SCALE)]

    def sample_negatives(self, model: Model, count: int, rng: np.random.Generator) -> Array:
        """Return up to `count` random boxes with the model's aspect ratio that overlap no object."""
        attempt_count = 4 * count
        max_scale = min(self.size / _get_object_size(model))
        if max_scale < _MIN_SCALE:
            return np.empty((0, 4))
        log_scales = rng.uniform(np.log(_MIN_SCALE), np.log(max_scale), (attempt_count, 1))
        sizes = _get_object_size(model) * np.exp(log_scales)
        corners = rng.random((attempt_count, 2)) * (self.size - sizes)
        boxes = np.hstack([corners, corners + sizes])
        return boxes[~compute_iou_matrix(boxes, np.vstack([self.objects, self.crowds])).any(1)][:count]

    def select_false_positives(self, boxes: Array) -> Array:
        is_background = (compute_iou_matrix(boxes, self.objects) < _MAX_NEGATIVE_IOU).all(1)
        return boxes[is_background & ~is_in_crowd(boxes, self.crowds)]


def compute_descriptors(pixels: Array, boxes: Array, model: Model, threads: int | None = None) -> Array:
    """Return [box, model.length]. The detector's kernel samples each window from the level where it fits."""
    scanner = get_window_scanner(model, resolve_border(model, None, 0), "cpu", threads)
    frame = load_frame(model, pixels, "bgr")
    scales = _compute_scales(boxes, model)
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2 / scales[:, None]
    corners = np.rint(centers - np.divide(model.window, 2)).astype(np.int64)
    level_sizes = compute_level_sizes(frame.layout.size, scales.tolist())
    return describe_windows_at(scanner, frame, corners, level_sizes)


def flip_horizontally(pixels: Array, boxes: Array) -> tuple[Array, Array]:
    width = pixels.shape[1]
    return pixels[:, ::-1], boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]


def _get_object_size(model: Model) -> Array:
    return np.subtract(model.window, np.multiply(model.margin, 2))


def _compute_scales(boxes: Array, model: Model) -> Array:
    """Return the scale at which the window without its margin has the area of each box."""
    return np.sqrt(get_box_sizes(boxes).prod(1) / _get_object_size(model).prod())
