"""Instance masks, stored as one bit per pixel of each mask's bounding box."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from besra.errors import Error, require


@dataclass(frozen=True, eq=False)
class CroppedMasks:
    """The masks of one image. Iteration yields each as a boolean array of the size of its `bounds`.

    >>> masks = CroppedMasks.from_dense(np.eye(4, dtype=bool)[None, :2])
    >>> masks.bounds.tolist(), masks.area.tolist(), [crop.shape for crop in masks]
    ([[0, 0, 2, 2]], [2], [(2, 2)])
    """

    bounds: NDArray[np.int64]
    """[N, 4]: the left, top, right and bottom of each crop, in pixels. Right and bottom are exclusive."""
    bitmaps: Sequence[NDArray[np.unsignedinteger[Any]]]
    """Each is [rows, words], with a row's first pixel in the lowest bit of its first word."""

    def __post_init__(self) -> None:
        actual, count = list(np.shape(self.bounds)), len(self.bitmaps)
        require(actual == [count, 4], f"bounds must have shape [{count}, 4] for {count} masks, not {actual}")

    @classmethod
    def from_crops(cls, crops: Iterable[ArrayLike], origins: ArrayLike) -> "CroppedMasks":
        """`crops` are boolean [rows, columns], and `origins` has the (x, y) of each one's first pixel."""
        bitmaps, sizes = [], []
        for crop in map(_convert_to_boolean, crops):
            require(crop.ndim == 2, f"a mask must have shape [rows, columns], not {list(crop.shape)}")
            bitmaps.append(np.packbits(crop, axis=1, bitorder="little"))
            sizes.append(crop.shape[::-1])
        starts, lengths = (np.asarray(x, np.int64).reshape(-1, 2) for x in (origins, sizes))
        require(len(starts) == len(sizes), f"there are {len(starts)} origins for {len(sizes)} masks")
        return cls(np.hstack([starts, starts + lengths]), bitmaps)

    @classmethod
    def from_dense(cls, masks: ArrayLike) -> "CroppedMasks":
        """Crop each of the boolean [N, height, width] to its true pixels."""
        dense, crops, origins = _convert_to_boolean(masks), [], []
        require(dense.ndim == 3, f"masks must have shape [N, height, width], not {list(dense.shape)}")
        for mask in dense:
            rows, columns = (np.flatnonzero(mask.any(axis)).tolist() or [0, -1] for axis in (1, 0))
            crops.append(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
            origins.append((columns[0], rows[0]))
        return cls.from_crops(crops, origins)

    @classmethod
    def concatenate(cls, parts: Sequence["CroppedMasks"]) -> "CroppedMasks":
        return cls(np.concatenate([x.bounds for x in parts]), [x for part in parts for x in part.bitmaps])

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def area(self) -> NDArray[np.int64]:
        """The number of pixels in each mask."""
        return np.array([np.bitwise_count(x).sum() for x in self.bitmaps], np.int64)

    def __len__(self) -> int:
        return len(self.bitmaps)

    def __getitem__(self, index: Any) -> "CroppedMasks":
        rows = np.atleast_1d(np.arange(len(self))[index])
        return CroppedMasks(self.bounds[rows], [self.bitmaps[row] for row in rows.tolist()])

    def __iter__(self) -> Iterator[NDArray[np.bool_]]:
        for (left, _, right, _), bitmap in zip(self.bounds.tolist(), self.bitmaps, strict=True):
            packed = np.ascontiguousarray(bitmap).view(np.uint8)
            yield np.unpackbits(packed, axis=1, count=right - left, bitorder="little").view(bool)

    def translate(self, x: int, y: int) -> "CroppedMasks":
        return CroppedMasks(self.bounds + np.array([x, y, x, y], np.int64), self.bitmaps)

    def check_inside(self, image_size: tuple[int, int]) -> None:
        """Raise `Error` if a crop extends beyond an image of (width, height)."""
        if (is_outside := (self.bounds < 0) | (self.bounds > (*image_size, *image_size))).any():
            index = is_outside.any(1).argmax()
            raise Error(
                f"mask {index} has bounds {self.bounds[index].tolist()}, "
                f"which exceed the image's (width, height) of {tuple(image_size)}"
            )

    def to_dense(self, image_size: tuple[int, int]) -> NDArray[np.bool_]:
        """Return [N, height, width] for an image of (width, height)."""
        self.check_inside(image_size)
        masks = np.zeros((len(self), *image_size[::-1]), bool)
        for mask, (left, top, right, bottom), crop in zip(masks, self.bounds.tolist(), self, strict=True):
            mask[top:bottom, left:right] = crop
        return masks

    def to_rle(self, image_size: tuple[int, int]) -> list[dict[str, Any]]:
        """Return each mask as COCO RLE: its `size` as [height, width], and compressed `counts` as text."""
        from pycocotools.mask import frPyObjects

        self.check_inside(image_size)
        width, height = image_size
        require(width * height < 2**32, f"COCO's RLE has 32-bit counts, which {width}x{height} pixels exceed")
        encodings = []
        for origin, bitmap in zip(self.bounds[:, :2].tolist(), self.bitmaps, strict=True):
            runs = {"size": [height, width], "counts": _count_runs(bitmap, origin, image_size).tolist()}
            encodings.append(runs | {"counts": frPyObjects(runs, height, width)["counts"].decode()})
        return encodings


def _convert_to_boolean(mask: ArrayLike) -> NDArray[np.bool_]:
    array = np.asarray(mask)
    is_binary = array.dtype.kind in "biu" or np.isin(array, (0, 1)).all()
    require(is_binary, "a mask must be boolean; apply a threshold to probabilities, as in `mask > 0.5`")
    return array.astype(bool, copy=False)


def _count_runs(
    bitmap: NDArray[Any], origin: Sequence[int], image_size: tuple[int, int]
) -> NDArray[np.int64]:
    """Return the lengths of the alternating runs of 0 and 1 in the column-major pixels of the image.

    The XOR of adjacent rows marks where a run starts, so only the bytes on a contour are unpacked.
    """
    (left, top), (width, height) = origin, image_size
    padded = np.zeros((len(bitmap) + 2, bitmap.shape[1]), bitmap.dtype)
    padded[1:-1] = bitmap
    edges = (padded[1:] ^ padded[:-1]).view(np.uint8)
    byte_indices = np.flatnonzero(edges != 0)
    bits = np.flatnonzero(np.unpackbits(edges.ravel()[byte_indices], bitorder="little").view(bool))
    rows, columns = np.divmod(8 * byte_indices[bits >> 3] + (bits & 7), 8 * edges.shape[1])
    starts, multiplicity = np.unique((left + columns) * height + top + rows, return_counts=True)
    # A run that continues from the bottom of one column into the next would end and start at one index.
    starts = starts[(multiplicity == 1) & (starts < width * height)]
    return np.diff(np.concatenate([[0], starts, [width * height]]))
