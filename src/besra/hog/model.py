"""A HOG model: its geometry and its SVM weights."""

import json
import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from besra.errors import Error, error_context, require
from besra.graph import FLOAT, Array
from besra.ops.arrays import as_array, as_integer, as_number
from besra.support.files import LoadedFile, PathName, write_atomically

FORMAT = "besra-hog"
FORMAT_VERSION = 1

MAX_SIDE = 4096
MAX_BLOCK_SIDE = 256
MAX_BLOCKS = 256
MAX_CELLS = 16
MAX_BINS = 360
_MAX_VALUE = 1e20  # bounds every value in a model, so that no sum overflows float32


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """A HOG model. Sizes are (width, height) in pixels, or one number for both.

    >>> Model(window=(64, 128)).length
    3780
    """

    cell: Any = (8, 8)
    block: Any = (16, 16)
    block_stride: Any = (8, 8)
    window: Any = (64, 128)
    window_stride: Any = None
    """Defaults to `block_stride`."""
    bins: int = 9
    signed: bool = False
    norm: str = "l2hys"
    """The block normalization: "l2hys", "l2" or "l1"."""
    l2hys_threshold: float = 0.2
    weights: Any = field(default=None, repr=False)
    """One weight per element of a window's descriptor, followed by the bias."""
    flavour: str = "acl"
    """The variant: "acl" (Arm Compute Library) or "opencv". Their weights are not interchangeable."""
    gamma: bool = False
    """OpenCV only: whether to take the square root of each pixel."""
    sigma: float | None = None
    """OpenCV only: the standard deviation of a block's Gaussian. Defaults to (width + height) / 8."""
    label: str | None = None
    """The class name. Only `Detector` needs it and the fields below."""
    margin: Any = (0, 0)
    """The context around the object on each side of a window."""
    calibration: tuple[float, float] = (4.0, -1.1)
    """(a, b) in confidence = sigmoid(a * score + b). The default maps a score of 0 to 0.25."""

    def __post_init__(self) -> None:
        if self.window_stride is None:
            self._set_field("window_stride", self.block_stride)
        for name in ("cell", "block", "block_stride", "window", "window_stride"):
            self._set_field(name, as_size_pair(name, getattr(self, name)))
        self._set_field("margin", as_size_pair("margin", self.margin, low=0))
        self._check_options()
        self._check_geometry()
        if self.weights is not None:
            weights = _as_finite_array("weights", self.weights).astype(FLOAT)
            weights.flags.writeable = False
            self._set_field("weights", weights)
            require(
                len(weights) == self.length + 1,
                f"there are {len(weights)} weights, but {self.blocks[0]}x{self.blocks[1]} blocks of "
                f"{self.block_length} values and a bias need {self.length + 1}",
            )

    @property
    def cells(self) -> tuple[int, int]:
        """The number of cells in a block, as (x, y)."""
        return self.block[0] // self.cell[0], self.block[1] // self.cell[1]

    @property
    def blocks(self) -> tuple[int, int]:
        """The number of blocks in a window, as (x, y)."""
        x, y = ((w - b) // s + 1 for w, b, s in zip(self.window, self.block, self.block_stride, strict=True))
        return x, y

    @property
    def block_length(self) -> int:
        return math.prod(self.cells) * self.bins

    @property
    def length(self) -> int:
        """The length of a window's descriptor."""
        return math.prod(self.blocks) * self.block_length

    @property
    def block_sigma(self) -> float:
        """`sigma`, or its default."""
        return self.sigma or sum(self.block) / 8

    def save(self, path: PathName) -> None:
        """Write the model to `path` as JSON."""
        values = {"format": FORMAT, "version": FORMAT_VERSION} | vars(self)
        write_atomically(path, f"{json.dumps(values, default=np.ndarray.tolist)}\n".encode())

    @classmethod
    def load(cls, path: PathName | LoadedFile) -> "Model":
        """Read a model from a file that `save` wrote, or from OpenCV's XML or YAML."""
        file = LoadedFile.read(path)
        with error_context(file):
            if not file.text.lstrip().startswith("{"):
                return parse_opencv_model(file.text)[0]
            try:
                values = json.loads(file.text)
            except (ValueError, RecursionError) as error:
                raise Error(f"the file is truncated, or not JSON: {error}") from None
            is_hog = values.pop("format", None) == FORMAT
            require(is_hog, f"the file's format is not {FORMAT!r}; create a HOG model with `besra train-hog`")
            version = values.pop("version", None)
            require(version == FORMAT_VERSION, f"unsupported version {version!r}; upgrade besra to read it")
            unknown = sorted(values.keys() - {x.name for x in fields(cls)})
            require(not unknown, f"a HOG model has no fields named {unknown}")
            return cls(**values)

    def _set_field(self, name: str, value: Any) -> None:
        """Replace a field with its normalized value, although the dataclass is frozen."""
        object.__setattr__(self, name, value)

    def _check_options(self) -> None:
        require(self.flavour in ("acl", "opencv"), f"flavour must be acl or opencv, not {self.flavour!r}")
        require(self.norm in ("l2hys", "l2", "l1"), f"norm must be l2hys, l2 or l1, not {self.norm!r}")
        self._set_field("bins", as_integer(self.bins, "bins"))
        require(2 <= self.bins <= MAX_BINS, f"bins must be from 2 to {MAX_BINS}, not {self.bins}")
        self._set_field("l2hys_threshold", _as_positive("l2hys_threshold", self.l2hys_threshold))
        self._set_field("sigma", None if self.sigma is None else _as_positive("sigma", self.sigma))
        for name in ("signed", "gamma"):
            require((flag := getattr(self, name)) in (0, 1), f"{name} must be true or false, not {flag!r}")
            self._set_field(name, bool(flag))
        has_opencv_options = self.gamma or self.sigma
        require(self.flavour == "opencv" or not has_opencv_options, "gamma and sigma need flavour='opencv'")
        require(isinstance(self.label, str | None), f"label must be a string, not {self.label!r}")
        calibration = tuple(_as_finite_array("calibration", self.calibration).tolist())
        is_valid = len(calibration) == 2 and calibration[0] > 0
        require(is_valid, f"calibration must be (a, b) with a > 0, not {calibration}")
        self._set_field("calibration", calibration)

    def _check_geometry(self) -> None:
        slack = tuple(w - b for w, b in zip(self.window, self.block, strict=True))
        require(min(slack) >= 0, f"a block of {self.block} does not fit in a window of {self.window}")
        rules = [
            ("block", self.block, "cell"),
            (f"window {self.window} - block {self.block} =", slack, "block_stride"),
        ]
        if self.flavour == "acl":
            rules.append(("block_stride", self.block_stride, "cell"))
            rules.append(("window_stride", self.window_stride, "block_stride"))
        for name, size, divisor_name in rules:
            divisor = getattr(self, divisor_name)
            is_multiple = not np.remainder(size, divisor).any()
            require(is_multiple, f"{name} {size} must be a multiple of {divisor_name} {divisor}")
        if max(self.block_stride) > MAX_BLOCK_SIDE:
            raise Error(f"block_stride must be at most {MAX_BLOCK_SIDE}, not {self.block_stride}")
        limits = (self.block, MAX_BLOCK_SIDE), (self.cells, MAX_CELLS), (self.blocks, MAX_BLOCKS)
        require(
            all(max(size) <= limit for size, limit in limits),
            f"a window of {self.blocks} blocks of {self.cells} cells and {self.block} pixels is too large; "
            f"the limits per axis are {MAX_BLOCKS}, {MAX_CELLS} and {MAX_BLOCK_SIDE}",
        )
        object_size = np.subtract(self.window, np.multiply(self.margin, 2))
        require(min(object_size) > 0, f"margin {self.margin} leaves no area in a window of {self.window}")


def parse_opencv_model(text: str, name: str = "") -> tuple[Model, int]:
    """Return the model and `nlevels` of the descriptor `name` in OpenCV's XML or YAML `text`."""
    from besra.hog import opencv_files  # defers the import of the XML and YAML parsers

    values, levels = opencv_files.parse_descriptor(text, name)
    weights = values.pop("weights")
    return replace_opencv_weights(Model(**values), weights), levels


def replace_opencv_weights(model: Model, weights: Any) -> Model:
    """Return `model` with `weights`, which as in OpenCV may lack the bias or be empty."""
    weights = as_array(weights, "weights").ravel()
    weights = np.pad(weights, (0, 1)) if len(weights) == model.length else weights
    return replace(model, weights=weights if len(weights) else None)


def as_size_pair(name: str, value: Any, low: int = 1) -> tuple[int, int]:
    sides = list(value) if isinstance(value, tuple | list) or np.ndim(value) else [value] * 2
    if len(sides) != 2 or not all(
        isinstance(n, int | np.integer) and low <= int(n) <= MAX_SIDE for n in sides
    ):
        raise Error(f"{name} must be (width, height) in integers from {low} to {MAX_SIDE}, not {value!r}")
    return int(sides[0]), int(sides[1])


def _as_positive(name: str, value: Any) -> float:
    number = as_number(value, name)
    is_valid = 1 / _MAX_VALUE <= number <= _MAX_VALUE or number == math.inf
    require(is_valid, f"{name} must be positive, from {1 / _MAX_VALUE} to {_MAX_VALUE}, not {number}")
    return number


def _as_finite_array(name: str, value: Any) -> Array:
    numbers = as_array(value, name).astype(float).ravel()
    require((abs(numbers) <= _MAX_VALUE).all(), f"{name} must be finite, and at most {_MAX_VALUE}")
    return numbers
