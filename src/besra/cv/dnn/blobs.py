"""The blobFromImage functions."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from besra.cv.binding import (
    ArrayResult,
    Size,
    apply_defaults,
    as_mat,
    as_scalar,
    as_size,
    store_result,
    store_results,
    to_result,
)
from besra.cv.dnn import constants
from besra.cv.dnn.resizing import get_channel_order, resize_image
from besra.errors import Error, require
from besra.graph import FLOAT, Array
from besra.graph.graph import MAX_ELEMENTS
from besra.graph.sampling import ResizeAxis
from besra.media.frames import check_image_shape
from besra.ops.arrays import allocate_result, as_boxes, as_float32, as_number

CV_8U = 0
CV_32F = 5

_MODES = (constants.DNN_PMODE_NULL, constants.DNN_PMODE_CROP_CENTER, constants.DNN_PMODE_LETTERBOX)
_LAYOUTS = (constants.DNN_LAYOUT_NCHW, constants.DNN_LAYOUT_NHWC)


@dataclass
class Image2BlobParams:
    """As in OpenCV, a single number applies only to channel 0, even for `scalefactor`."""

    scalefactor: Any = (1.0, 1.0, 1.0, 1.0)
    size: Any = (0, 0)
    mean: Any = 0
    swapRB: bool = False
    ddepth: int = CV_32F
    datalayout: int = constants.DNN_LAYOUT_NCHW
    mode: int = constants.DNN_PMODE_NULL
    borderValue: Any = 0

    def __setattr__(self, name: str, value: Any) -> None:
        # The constructor's keyword and the attribute have different names.
        name = "mode" if name == "paddingmode" else name
        value = getattr(type(self), name, None) if value is None else value  # None selects the default
        if name in ("scalefactor", "mean", "borderValue"):
            value = as_scalar(value, name)
        super().__setattr__(name, as_size(value) if name == "size" else value)

    @property
    def paddingmode(self) -> int:
        return self.mode

    def blobRectToImageRect(self, rBlob: Any, size: Any) -> tuple[int, ...]:
        (rect,) = np.asarray(self.blobRectsToImageRects([rBlob], size))
        return tuple(rect.tolist())

    def blobRectsToImageRects(self, rBlob: Any, size: Any) -> ArrayResult:
        """Map (x, y, width, height) rectangles from the blob back to an image of `size`."""
        rects = as_float32(as_boxes(rBlob, "rBlob", 4), "rBlob").copy()
        image = np.array(as_size(size), FLOAT)
        require(image.all(), "size must be the image's (width, height)")
        blob = np.array(self.size, FLOAT) if any(self.size) else image
        scale = blob / image
        with np.errstate(over="ignore"):
            if self.mode == constants.DNN_PMODE_CROP_CENTER:
                rects[:, :2] += (image * scale.max() - blob) / 2
                rects /= scale.max()
            elif self.mode == constants.DNN_PMODE_LETTERBOX:
                rects[:, :2] -= (blob - np.trunc(image * scale.min())) // 2
                rects /= scale.min()
            else:
                rects = rects * np.tile(image, 2) / np.tile(blob, 2)
        require((abs(rects) < 2**31).all(), "rBlob must be finite, and under 2**31 pixels in the image")
        return to_result(rects, np.int32)


def blobFromImage(
    image: Any,
    scalefactor: float = 1.0,
    size: Any = None,
    mean: Any = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = CV_32F,
) -> Array:
    """Return (pixel - mean) * scalefactor as [1, C, H, W]. `mean` is in the result's channel order."""
    return blobFromImages([image], scalefactor, size, mean, swapRB, crop, ddepth)


@apply_defaults
def blobFromImages(
    images: Any,
    scalefactor: float = 1.0,
    size: Any = None,
    mean: Any = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = CV_32F,
) -> Array:
    scale = as_number(scalefactor, "scalefactor")
    mode = constants.DNN_PMODE_CROP_CENTER if crop else constants.DNN_PMODE_NULL
    param = Image2BlobParams([scale] * 4, size, mean, swapRB, ddepth, mode=mode)
    return _create_blob(images, param)


def blobFromImageWithParams(image: Any, blob: Any = None, param: Image2BlobParams | None = None) -> Array:
    return blobFromImagesWithParams([image], blob, param)


def blobFromImagesWithParams(images: Any, blob: Any = None, param: Image2BlobParams | None = None) -> Array:
    """Accept (images, param), or (images, blob, param) with an array to fill."""
    if param is None and not (blob is None or isinstance(blob, np.ndarray)):
        blob, param = None, blob
    return store_result(_create_blob(images, Image2BlobParams() if param is None else param), blob)


def _create_blob(images: Any, param: Image2BlobParams) -> Array:
    """If `param` has no size, all images are resized to the size of the first."""
    require(isinstance(param, Image2BlobParams), "param must be an Image2BlobParams")
    require(np.iterable(images), "images must be a list of images")
    arrays = list(map(_as_image, images))
    _check_arguments(param, arrays)
    channels = arrays[0].shape[2]
    width, height = param.size if any(param.size) else arrays[0].shape[1::-1]
    if channels * height * width > MAX_ELEMENTS:
        raise Error(f"size {(width, height)} needs over {MAX_ELEMENTS} values; use a smaller size")
    blob = allocate_result((len(arrays), channels, height, width), FLOAT)
    is_planar = param.datalayout == constants.DNN_LAYOUT_NCHW
    scales = param.scalefactor[:channels]
    normalization = np.array([param.mean[:channels], scales if is_planar else [1] * channels], FLOAT)
    for index, array in enumerate(arrays):
        _write_planes(blob[index], array, normalization, param)
    dtype = FLOAT if param.ddepth == CV_32F else np.dtype(np.uint8)
    if is_planar:
        return blob.astype(dtype, copy=False)
    interleaved = allocate_result((len(arrays), height, width, channels), dtype)
    for channel, scale in enumerate(scales):  # OpenCV scales NHWC blobs in double precision
        np.multiply(blob[:, channel], scale, interleaved[..., channel], dtype=float, casting="unsafe")
    return interleaved


def imagesFromBlob(blob_: Any, images_: Any = None) -> tuple[Array, ...]:
    blob = as_mat(blob_, "blob")
    require(blob.ndim == 4, f"blob must be [images, channels, height, width], not {list(blob.shape)}")
    images = [planes[0].copy() if len(planes) == 1 else np.stack(planes, axis=2) for planes in blob]
    return store_results(images, images_)


def _as_image(image: Any) -> Array:
    """Return `image` as [height, width, channels]."""
    array = as_mat(image, "image")
    check_image_shape(array)
    return array.reshape(*array.shape[:2], -1)


def _check_arguments(param: Image2BlobParams, arrays: list[Array]) -> None:
    require(arrays, "images is empty")
    require(param.mode in _MODES, f"the padding mode must be a DNN_PMODE constant, not {param.mode!r}")
    require(len({x.shape[2] for x in arrays}) == 1, "images must all have the same number of channels")
    require(param.datalayout in _LAYOUTS, f"datalayout must be NCHW or NHWC, not {param.datalayout!r}")
    require(param.ddepth in (CV_8U, CV_32F), f"ddepth must be CV_32F or CV_8U, not {param.ddepth!r}")
    if param.ddepth == CV_8U:
        require(all(x.dtype == np.uint8 for x in arrays), "a CV_8U blob needs uint8 images")
        require(set(param.scalefactor) == {1} and not any(param.mean), "a CV_8U blob takes no scale or mean")


def _write_planes(planes: Array, array: Array, normalization: Array, param: Image2BlobParams) -> None:
    channels, height, width = planes.shape
    x_axis, y_axis = _compute_axes(array.shape[1::-1], (width, height), param.paddingmode)
    if (x_axis.length, y_axis.length) == (width, height):
        resize_image(array, x_axis, y_axis, param.swapRB, normalization, planes)
        return
    resized = np.empty((channels, y_axis.length, x_axis.length), FLOAT)
    resize_image(array, x_axis, y_axis, param.swapRB, normalization, resized)
    border = np.array(param.borderValue, FLOAT)[get_channel_order(channels, param.swapRB)]
    border = np.rint(border).clip(0, 255) if array.dtype == np.uint8 else border
    planes[...] = ((border - normalization[0]) * normalization[1])[:, None, None]
    top, left = (height - y_axis.length) // 2, (width - x_axis.length) // 2
    planes[:, top : top + y_axis.length, left : left + x_axis.length] = resized


@lru_cache
def _compute_axes(image: tuple[int, ...], blob: Size, mode: int) -> list[ResizeAxis]:
    """Return the x and y axis mappings. OpenCV computes a crop and a letterbox in float32."""
    sides = list(zip(image, blob, strict=True))
    scales = [np.float32(target) / np.float32(side) for side, target in sides]
    if mode == constants.DNN_PMODE_CROP_CENTER:
        scale = float(max(scales))
        return [ResizeAxis(scale, (round(side * scale) - target) // 2, target) for side, target in sides]
    if mode == constants.DNN_PMODE_LETTERBOX:
        sides = [(side, max(1, int(np.float32(side) * min(scales)))) for side in image]
    return [ResizeAxis(target / side, 0, target) for side, target in sides]
