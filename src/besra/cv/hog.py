"""cv2.HOGDescriptor and cv2.groupRectangles"""

import re
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from besra import hog
from besra.cv import settings
from besra.cv.binding import apply_defaults, as_mat, as_pair, to_result
from besra.errors import error_context, require
from besra.graph import FLOAT, Array
from besra.hog import opencv_files
from besra.hog.detection import PyramidOptions, scan_image
from besra.hog.features import align_padding
from besra.hog.grouping import group_by_mean_shift
from besra.hog.model import parse_opencv_model, replace_opencv_weights
from besra.media.frames import as_frame
from besra.ops.arrays import as_integer, as_number, as_pixel_coordinates
from besra.support.files import LoadedFile, PathName, write_atomically


def _expose_field(name: str) -> property:
    return property(lambda self: getattr(self._model, name))


class HOGDescriptor:
    """Takes no arguments for the default people geometry, a file name, or OpenCV's size parameters."""

    winSize = _expose_field("window")
    blockSize = _expose_field("block")
    blockStride = _expose_field("block_stride")
    cellSize = _expose_field("cell")
    nbins = _expose_field("bins")
    L2HysThreshold = _expose_field("l2hys_threshold")
    gammaCorrection = _expose_field("gamma")
    signedGradient = _expose_field("signed")
    derivAperture = 1
    histogramNormType = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        first = kwargs.get("filename", args[0] if args else None)
        if isinstance(first, str | PathLike):
            self._set_model(*self._read_model(first))
        elif args or kwargs:
            self._set_model(*_create_model(*args, **kwargs))
        else:
            self._set_model(hog.Model(flavour="opencv", gamma=True), 64)

    def _set_model(self, model: hog.Model, levels: int) -> None:
        self._model, self.nlevels = model, levels
        self._models_by_stride: dict[Any, hog.Model] = {}

    @property
    def winSigma(self) -> float:
        return self._model.sigma or -1.0

    @property
    def svmDetector(self) -> Any:
        return () if self._model.weights is None else self._model.weights.copy()

    @staticmethod
    def getDefaultPeopleDetector() -> Array:
        return hog.people().weights.copy()

    @staticmethod
    def getDaimlerPeopleDetector() -> Array:
        return hog.people("daimler").weights.copy()

    def getDescriptorSize(self) -> int:
        return self._model.length

    def getWinSigma(self) -> float:
        return self._model.block_sigma

    def checkDetectorSize(self) -> bool:
        return True  # setSVMDetector rejects any other size

    def setSVMDetector(self, svmdetector: Any) -> None:
        self._set_model(replace_opencv_weights(self._model, svmdetector), self.nlevels)

    def load(self, filename: PathName, objname: str = "") -> bool:
        self._set_model(*self._read_model(filename, objname))
        return True

    def save(self, filename: PathName, objname: str = "") -> None:
        path = Path(filename)
        require(path.suffix.lower() not in (".json", ".gz"), f"{path}: only plain XML and YAML are supported")
        name = objname or re.sub(r"^(?![A-Za-z_])|[^\w-]", "_", path.stem, flags=re.ASCII)
        fields = vars(self._model) | {"sigma": self._model.block_sigma}
        is_xml = path.suffix.lower() == ".xml"
        write_atomically(path, opencv_files.format_descriptor(fields, self.nlevels, name, is_xml).encode())

    def compute(self, img: Array, winStride: Any = None, padding: Any = None, locations: Any = None) -> Any:
        image = as_mat(img, "img")
        model = self._get_model_for_stride(winStride, self._model.cell)
        corners = _as_corners(locations)
        if len(corners):
            descriptors, _ = self._describe_at(image, padding, model, corners)
        else:
            descriptors = hog.windows(image, model, padding=_as_padding(padding), threads=settings.threads)
        return to_result(descriptors.ravel(), FLOAT)

    @apply_defaults
    def detect(
        self,
        img: Array,
        hitThreshold: float = 0,
        winStride: Any = None,
        padding: Any = None,
        searchLocations: Any = None,
    ) -> tuple[Any, Any]:
        model = self._get_model_for_stride(winStride, self._model.cell)
        if model.weights is None:
            return (), ()
        image = as_mat(img, "img")
        corners = _as_corners(searchLocations)
        if not len(corners):
            pyramid = PyramidOptions(_as_padding(padding))
            (hits,) = scan_image(image, [model], [hitThreshold], pyramid, threads=settings.threads)
            return _format_results(hits.corners, hits.scores)
        descriptors, is_inside = self._describe_at(image, padding, model, corners)
        scores = descriptors @ model.weights[:-1].astype(float) + model.weights[-1]
        passes = is_inside & (scores >= as_number(hitThreshold, "hitThreshold"))
        return _format_results(corners[passes], scores[passes])

    @apply_defaults
    def detectMultiScale(
        self,
        img: Array,
        hitThreshold: float = 0,
        winStride: Any = None,
        padding: Any = None,
        scale: float = 1.05,
        groupThreshold: float = 2.0,
        useMeanshiftGrouping: bool = False,
        *,
        finalThreshold: float | None = None,
    ) -> tuple[Any, Any]:
        """`finalThreshold` is the name of `groupThreshold` before OpenCV 4.6."""
        threshold = as_number(groupThreshold if finalThreshold is None else finalThreshold, "groupThreshold")
        model = self._get_model_for_stride(winStride, self._model.block_stride)
        if model.weights is None:
            return (), ()
        image = as_mat(img, "img")
        pyramid = PyramidOptions(_as_padding(padding), scale, max(1, as_integer(self.nlevels, "nlevels")))
        (hits,) = scan_image(image, [model], [hitThreshold], pyramid, threads=settings.threads)
        windows = hits.to_rectangles(model.window)
        if useMeanshiftGrouping:
            scores = hits.scores.astype(float)
            rectangles, scores = group_by_mean_shift(windows, scores, hits.scales, model.window)
            rectangles, scores = rectangles[scores > threshold], scores[scores > threshold]
        else:
            count_threshold = int(min(max(threshold, 0), len(windows)))  # int() rejects infinity
            rectangles, _, scores = hog.group_rectangles(windows, count_threshold, scores=hits.scores)
        corners = rectangles[:, :2].clip(0)
        sizes = np.minimum(rectangles[:, :2] + rectangles[:, 2:], image.shape[1::-1]) - corners
        is_inside = (sizes > 0).all(1)
        return _format_results(np.hstack([corners, sizes])[is_inside], scores[is_inside])

    def _get_model_for_stride(self, win_stride: Any, default: tuple[int, int]) -> hog.Model:
        stride = as_pair(win_stride, "winStride")
        stride = stride if any(stride) else default
        if stride not in self._models_by_stride:
            self._models_by_stride[stride] = replace(self._model, window_stride=stride)
        return self._models_by_stride[stride]

    def _describe_at(self, image: Array, padding: Any, model: hog.Model, corners: Array) -> tuple[Array, ...]:
        """Return each window's descriptor, and whether it is inside the padded image. If not, it is zero."""
        margin = np.array(align_padding(model, _as_padding(padding)))
        size = as_frame(image, "bgr", "bgr").layout.size
        is_inside = ((corners >= -margin) & (corners + model.window <= size + margin)).all(1)
        descriptors = np.zeros((len(corners), model.length), FLOAT)
        model, corners = self._get_model_for_stride(None, model.block_stride), corners[is_inside]
        descriptors[is_inside] = hog.windows(image, model, corners=corners, threads=settings.threads)
        return descriptors, is_inside

    @staticmethod
    def _read_model(filename: PathName, name: str = "") -> tuple[hog.Model, int]:
        file = LoadedFile.read(filename)
        with error_context(file):
            return parse_opencv_model(file.text, name)


@apply_defaults
def groupRectangles(rectList: Any, groupThreshold: int, eps: float = 0.2) -> tuple[Any, Any]:
    rectangles, counts, _ = hog.group_rectangles(rectList, groupThreshold, eps)
    return to_result(rectangles, np.int32), to_result(counts, np.int32)


@apply_defaults
def _create_model(
    _winSize: Any,
    _blockSize: Any,
    _blockStride: Any,
    _cellSize: Any,
    _nbins: int,
    _derivAperture: int = 1,
    _winSigma: float = -1,
    _histogramNormType: int = 0,
    _L2HysThreshold: float = 0.2,
    _gammaCorrection: bool = False,
    _nlevels: int = 64,
    _signedGradient: bool = False,
) -> tuple[hog.Model, int]:
    """As in OpenCV, `_derivAperture` and `_histogramNormType` have no effect."""
    model = hog.Model(
        flavour="opencv",
        window=_winSize,
        block=_blockSize,
        block_stride=_blockStride,
        cell=_cellSize,
        bins=_nbins,
        sigma=_winSigma if as_number(_winSigma, "winSigma") > 0 else None,
        l2hys_threshold=_L2HysThreshold,
        gamma=bool(_gammaCorrection),
        signed=bool(_signedGradient),
    )
    return model, as_integer(_nlevels, "nlevels")


def _as_corners(locations: Any) -> Array:
    return np.empty((0, 2), int) if locations is None else as_pixel_coordinates(locations, "locations", 2)


def _as_padding(padding: Any) -> tuple[int, int]:
    x, y = as_pair(padding, "padding")
    return max(0, x), max(0, y)


def _format_results(locations: Array, scores: Array) -> tuple[Any, Any]:
    return to_result(locations, np.int32), to_result(scores, float)
