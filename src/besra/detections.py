"""The detections of one image."""

import operator
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from besra.corners import compute_xywhr_corners
from besra.errors import Error, require
from besra.masks import CroppedMasks

DEFAULT_CONFIDENCE = 0.25
DEFAULT_MAX_DETECTIONS = 300
MIN_KEYPOINT_CONFIDENCE = 0.5


class _Column(NamedTuple):
    """Declares a field that is an array with one row per box."""

    row_shape: tuple[int | None, ...]
    """None is any length."""
    dtype: np.dtype[Any] = np.dtype(np.float32)
    axes: str = ""
    """For each value along the last axis: "x" or "y" for a coordinate in the image, and otherwise "-"."""

    def convert(self, name: str, value: Any, row_count: int) -> NDArray[Any]:
        """Return `value` as an array of the declared type, or raise `Error`."""
        if not isinstance(value, np.ndarray) or value.dtype != self.dtype:
            value = _cast_array(name, value, self.dtype)
        expected = (row_count, *self.row_shape)
        if value.shape == expected or _matches_shape(value.shape, expected):
            return value
        if value.shape == (row_count,) == (0,):  # an empty list
            return value.reshape([length or 0 for length in expected])
        shape = ", ".join("K" if length is None else str(length) for length in expected)
        raise Error(f"{name} must have shape [{shape}] for {row_count} scores, not {list(value.shape)}")


_COLUMNS = {
    "xyxy": _Column((4,), axes="xyxy"),
    "confidence": _Column(()),
    "class_id": _Column((), np.dtype(np.int64)),
    "keypoints": _Column((None, 2), axes="xy"),
    "keypoint_confidence": _Column((None,)),
    "xywhr": _Column((5,), axes="xy---"),
}
_REQUIRED_COLUMNS = ("xyxy", "confidence", "class_id")
_ROW_FIELDS = (*_COLUMNS, "cropped_masks")


def compute_detection_limit(object_count: int) -> int:
    """Return a `max_detections` for scoring an image, with the headroom that 300 has over COCO's 100."""
    return max(DEFAULT_MAX_DETECTIONS, 3 * object_count)


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays with one entry per box, by descending score. Indexing selects boxes, as in NumPy.

    >>> boxes = np.float32([[0, 0, 4, 4], [5, 5, 9, 9]])
    >>> detections = Detections(boxes, np.float32([0.9, 0.4]), np.array([1, 0]), (9, 9), ["cat", "dog"])
    >>> detections[detections.confidence > 0.5].label
    ['dog']
    """

    xyxy: NDArray[np.float32]
    """[N, 4]: left, top, right and bottom, in the image's pixels."""
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int64]
    """In the model's own numbering."""
    image_size: tuple[int, int]
    """(width, height)"""
    labels: Sequence[str] = field(default=(), repr=False)
    """The name of each class, if they are known."""
    keypoints: NDArray[np.float32] | None = field(default=None, repr=False)
    """[N, K, (x, y)] in the image's pixels, where the model has any."""
    is_truncated: bool = False
    """Whether `max_detections` dropped boxes that scored above the confidence threshold."""
    keypoint_confidence: NDArray[np.float32] | None = field(default=None, repr=False)
    """[N, K]: the probability that each keypoint is visible, where the model predicts it."""
    xywhr: NDArray[np.float32] | None = field(default=None, repr=False)
    """[N, 5]: an oriented box's center, width, height and clockwise angle in radians. `xyxy` encloses it."""
    cropped_masks: CroppedMasks | None = field(default=None, repr=False)
    """Where the model has masks. Unlike `mask`, they need memory only for the boxes."""

    def __post_init__(self) -> None:
        values = vars(self)  # writable, unlike the attributes
        if not isinstance(self.confidence, np.ndarray):
            values["confidence"] = _cast_array("confidence", self.confidence, np.dtype(np.float32))
        for name, column in _COLUMNS.items():
            if values[name] is not None or name in _REQUIRED_COLUMNS:
                values[name] = column.convert(name, values[name], self.confidence.size)
        values["image_size"] = _convert_image_size(self.image_size)
        if isinstance(self.labels, str):
            raise Error(f"labels must be a sequence with the name of each class, not {self.labels!r}")
        if (confidence := self.keypoint_confidence) is not None:
            has_points = self.keypoints is not None and self.keypoints.shape[:2] == confidence.shape
            require(has_points, "keypoint_confidence must have one value for each of the keypoints")
        if (masks := self.cropped_masks) is not None:
            if not isinstance(masks, CroppedMasks):
                remedy = "convert [N, height, width] with besra.CroppedMasks.from_dense"
                raise Error(f"cropped_masks must be CroppedMasks, not {type(masks).__name__}; {remedy}")
            require(len(masks) == len(self), f"cropped_masks has {len(masks)} masks for {len(self)} scores")
            masks.check_inside(self.image_size)

    def _get_arrays(self) -> dict[str, Any]:
        """Return the fields that have one row per box, except those that are None."""
        return {name: array for name in _ROW_FIELDS if (array := getattr(self, name)) is not None}

    def _get_schema(self) -> dict[str, Any]:
        """Return what the parts of a concatenation must share."""
        row_shapes = {name: array.shape[1:] for name, array in self._get_arrays().items()}
        metadata = {"image_size": self.image_size, "labels": list(self.labels)}
        return dict.fromkeys(_ROW_FIELDS) | row_shapes | metadata

    @staticmethod
    def concatenate(parts: Iterable["Detections"]) -> "Detections":
        """Return the boxes of `parts`, in that order. They must be of one image, with the same fields."""
        parts = list(parts)
        is_valid = parts and all(isinstance(x, Detections) for x in parts)
        require(is_valid, "parts must be a sequence of one or more Detections")
        first, expected = parts[0], parts[0]._get_schema()
        for schema in (x._get_schema() for x in parts[1:]):
            mismatches = [name for name in expected if schema[name] != expected[name]]
            require(not mismatches, f"cannot concatenate detections that differ in {', '.join(mismatches)}")
        arrays = first._get_arrays()
        for name, array in arrays.items():
            join = CroppedMasks.concatenate if isinstance(array, CroppedMasks) else np.concatenate
            arrays[name] = join([getattr(x, name) for x in parts])
        return replace(first, is_truncated=any(x.is_truncated for x in parts), **arrays)

    def translate(self, x: int, y: int, image_size: tuple[int, int]) -> "Detections":
        """Return these detections in an image of `image_size`, in which their own image starts at (x, y)."""
        require(x % 1 == y % 1 == 0, f"the offset must be a whole number of pixels, not ({x}, {y})")
        offsets = {"x": x, "y": y, "-": 0}
        arrays = self._get_arrays()
        for name, array in arrays.items():
            if isinstance(array, CroppedMasks):
                arrays[name] = array.translate(x, y)
            elif axes := _COLUMNS[name].axes:
                arrays[name] = array + np.array([offsets[axis] for axis in axes], array.dtype)
        # A `Result` would keep its image, which the new coordinates no longer refer to.
        return Detections(**arrays, image_size=image_size, labels=self.labels, is_truncated=self.is_truncated)

    @property
    def corners(self) -> NDArray[np.float32]:
        """[N, 4, (x, y)], of `xywhr` or else `xyxy`: clockwise from the unrotated top left corner."""
        if self.xywhr is None:
            return self.xyxy[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        return compute_xywhr_corners(self.xywhr).astype(np.float32)

    @property
    def is_keypoint_visible(self) -> NDArray[np.bool_] | None:
        """[N, K]: whether a keypoint is finite, and its confidence, if it has one, is at least 0.5."""
        if self.keypoints is None:
            return None
        is_visible = np.asarray(np.isfinite(self.keypoints).all(2))
        if self.keypoint_confidence is not None:
            is_visible &= self.keypoint_confidence >= MIN_KEYPOINT_CONFIDENCE
        return is_visible

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        """[N, height, width], where the model has masks. Each access builds it from `cropped_masks`."""
        return None if self.cropped_masks is None else self.cropped_masks.to_dense(self.image_size)

    @property
    def label(self) -> list[str]:
        """Each box's class name, or its class id if `labels` has none."""
        return [self.labels[i] if 0 <= i < len(self.labels) else str(i) for i in self.class_id.tolist()]

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, index: Any) -> "Detections":
        rows = np.atleast_1d(np.arange(len(self))[index])
        if rows.ndim > 1:  # `x.label == "dog"` is a scalar False, which NumPy treats as a new axis
            raise Error("the index must select boxes; to select by name, use np.isin(x.label, ['dog'])")
        arrays = {name: array[rows] for name, array in self._get_arrays().items()}
        return replace(self, **arrays)

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, with names, keypoints and oriented corners in its `data`."""
        try:
            import supervision
        except ImportError as error:
            raise Error(f"to_supervision needs supervision: pip install supervision ({error})") from None

        arrays = {
            "class_name": np.array(self.label, str),
            "keypoints": self.keypoints,
            # The other keys are supervision's, for `KeyPoints.from_detections` and `OrientedBoxAnnotator`.
            "keypoints_xy": self.keypoints,
            "keypoints_confidence": self.keypoint_confidence,
            "keypoints_visible": self.is_keypoint_visible,
            "xyxyxyxy": None if self.xywhr is None else self.corners,
        }
        data: dict[str, Any] = {key: array.copy() for key, array in arrays.items() if array is not None}
        xyxy, confidence, class_id = self.xyxy.copy(), self.confidence.copy(), self.class_id.copy()
        return supervision.Detections(xyxy, self.mask, confidence, class_id, data=data)

    def table(self) -> list[list[Any]]:
        """Return a header row, and a row of rounded values for each box."""
        columns = {"label": self.label, "confidence": [f"{x:.2f}" for x in self.confidence.tolist()]}
        numbers = dict(zip(("x1", "y1", "x2", "y2"), self.xyxy.T, strict=True))
        if self.xywhr is not None:
            _, _, width, height, angle = self.xywhr.T
            numbers |= {"width": width, "height": height, "degrees": np.degrees(angle)}
        if self.cropped_masks is not None:
            numbers["mask_area"] = self.cropped_masks.area
        if (is_visible := self.is_keypoint_visible) is not None:
            numbers["visible_keypoints"] = is_visible.sum(1)
        cells = [*columns.values(), *([round(x) for x in array.tolist()] for array in numbers.values())]
        return [[*columns, *numbers], *map(list, zip(*cells, strict=True))]

    def _repr_html_(self) -> str:
        import html

        lines = ("".join(f"<td>{html.escape(str(cell))}</td>" for cell in row) for row in self.table())
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"

    def records(self) -> list[dict[str, Any]]:
        """Return each box as JSON-serializable values. A mask is COCO RLE. NaN and infinity are None."""
        columns = {
            "xyxy": self.xyxy.astype(float).round(2).tolist(),
            "confidence": self.confidence.astype(float).round(5).tolist(),
            "class_id": self.class_id.tolist(),
            "label": self.label,
        }
        for name, decimals in (("keypoints", 2), ("keypoint_confidence", 5), ("xywhr", (2, 2, 2, 2, 5))):
            if (array := getattr(self, name)) is not None:
                scale = 10.0 ** np.array(decimals)
                rounded = np.rint(array.astype(float) * scale) / scale
                columns[name] = np.where(np.isfinite(rounded), rounded, np.array(None)).tolist()
        if self.cropped_masks is not None:
            columns["mask"] = self.cropped_masks.to_rle(self.image_size)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def has_coco_keypoints(detections: Detections) -> bool:
    """Return whether each box has 17 keypoints, which are then taken to be those of COCO's person."""
    return detections.keypoints is not None and detections.keypoints.shape[1] == 17


def _cast_array(name: str, value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:  # such as rows of different lengths
        raise Error(f"{name} must be an array of numbers ({error})") from None
    if array.dtype.kind not in "iuf":
        raise Error(f"{name} must be an array of numbers, not {reprlib.repr(value)}")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(dtype)
    if dtype.kind == "i" and (converted != array).any():
        raise Error(f"{name} must be an array of integers, not {reprlib.repr(value)}")
    return converted


def wrap_valid_fields(fields: dict[str, Any]) -> Detections:
    """Return `Detections(**fields)` without validation, for a plan's outputs, whose types are static."""
    detections = object.__new__(Detections)
    vars(detections).update(fields)
    return detections


def _convert_image_size(value: Any) -> tuple[int, int]:
    try:
        width, height = map(operator.index, value)
    except (TypeError, ValueError):
        width = height = -1
    if width < 0 or height < 0:
        raise Error(f"image_size must be (width, height) in whole pixels, not {reprlib.repr(value)}")
    return width, height


def _matches_shape(actual: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    return len(actual) == len(expected) and all(n in (None, m) for m, n in zip(actual, expected, strict=True))
