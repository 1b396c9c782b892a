"""A model's preprocessing, head, labels and NMS parameters, which its file rarely states."""

import os.path
import re
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from os import PathLike
from typing import Any, TypeAlias

import numpy as np

from besra.errors import Error, error_context, require
from besra.formats.class_names import fill_label_gaps, read_class_names
from besra.graph.reference.iou import DistanceIou
from besra.graph.sampling import INTERPOLATIONS
from besra.support.files import LoadedFile, PathName

FORMAT_VERSION = 1
TASKS = ("detect", "segment", "pose", "obb")
FITS = ("stretch", "letterbox", "corner")
COLORS = ("bgr", "rgb", "gray")
_MAX_SIZE = 16384
_MAX_MEAN_AND_SCALE = 1e9  # far above any real value, and low enough for their product to fit a float32
_UNENCODABLE = re.compile(r"[\0\ud800-\udfff]")  # JSON can hold these, but file names and UTF-8 cannot

Size: TypeAlias = tuple[int, int]  # (width, height)
Labels: TypeAlias = PathName | Sequence[str] | Mapping[int, str]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A field that is None is filled in from the model's file, or else from its family.

    >>> Recipe(size=320, mean=127.5, labels={0: "cat", 1: "dog"}).to_dict()
    {'size': (320, 320), 'mean': (127.5,), 'labels': ('cat', 'dog')}
    """

    family: str | None = None
    """A known family, which implies its head and its published preprocessing."""
    head: Any = None
    """The name of a built-in head, or a `HeadFunction`."""
    task: str | None = None
    """One of `TASKS`, as the graph shows. "detect" also omits a model's masks or pose."""
    size: Any = None
    """The network's input size: (width, height), or one number for a square."""
    fit: str | None = None
    """"stretch", or keep the aspect ratio and pad: evenly ("letterbox") or right and below ("corner")."""
    fill: int | None = None
    """The gray level of the padding."""
    interpolation: str | None = None
    """The resize mode: a key of `INTERPOLATIONS`. The default is OpenCV's "linear"."""
    color: str | None = None
    """The network's channel order: "bgr", "rgb" or "gray"."""
    mean: Any = None
    """The network's input is (pixel - mean) * scale. Each is one number, or one per channel."""
    scale: Any = None
    labels: Any = None
    """The class names: a list, a dict by class id, or a file with one per line."""
    iou: float | None = None
    """The NMS threshold: a box is suppressed by a higher-scoring one that overlaps it by more than this."""
    agnostic: bool | None = None
    """Whether boxes of different classes suppress each other too."""
    nms_metric: str | None = None
    """The overlap that NMS compares with `iou`: "iou", which is the default, or Darknet's "diou"."""
    diou_exponent: float | None = None
    """Darknet's beta_nms, which is 0.6 by default."""

    def __post_init__(self) -> None:
        for name, value in self.to_dict().items():
            object.__setattr__(self, name, _PARSERS[name](name, value))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def get_distance_iou(self) -> DistanceIou | None:
        if self.nms_metric != "diou":
            return None
        return DistanceIou() if self.diou_exponent is None else DistanceIou(self.diou_exponent)

    @classmethod
    def load(cls, path: PathName) -> "Recipe":
        """Read a TOML file with these fields. A `labels` path is relative to the file's directory."""
        import tomllib

        file = LoadedFile.read(path)
        with error_context(file):
            try:
                values = tomllib.loads(file.text)
            except (ValueError, RecursionError) as error:
                raise Error(f"the file is not TOML in UTF-8: {error}") from None
            if isinstance(labels := values.get("labels"), str):
                require("\0" not in labels, f"labels must be a valid path, not {_format_value(labels)}")
                # Unlike Path.expanduser, this does not raise for an unknown user.
                values["labels"] = file.path.parent / os.path.expanduser(labels)  # noqa: PTH111
            return cls.from_dict(values)

    @classmethod
    def from_dict(cls, serialized: Mapping[str, Any]) -> "Recipe":
        values, keys = dict(serialized), [field.name for field in fields(cls)]
        if (version := values.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise Error(f"the recipe has version {_format_value(version)}; upgrade besra to read it")
        unknown_keys = [key for key in values if key not in keys]
        require(not unknown_keys, f"a recipe has no {unknown_keys}; its keys are {', '.join(keys)}")
        return cls(**values)


def merge_recipes(*recipes: Recipe) -> Recipe:
    """Return the union of `recipes`, in which later values override earlier ones."""
    return Recipe(**{key: value for recipe in recipes for key, value in recipe.to_dict().items()})


def resolve_recipe(recipes_by_origin: Mapping[str, Recipe]) -> tuple[Recipe, dict[str, str]]:
    """Return the merged recipe, and the origin of each of its values."""
    origins = {key: origin for origin, recipe in recipes_by_origin.items() for key in recipe.to_dict()}
    return merge_recipes(*recipes_by_origin.values()), origins


class _BoundedRepr(reprlib.Repr):
    """A file can hold a value that is too long or too deeply nested for `repr`."""

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 64 else "a huge number"


_format_value = _BoundedRepr().repr


def _require_valid(is_valid: object, name: str, expected: str, value: Any) -> None:
    if not is_valid:
        raise Error(f"{name} must be {expected}, not {_format_value(value)}")


def _is_in_range(value: Any, number_type: Any, low: float, high: float) -> bool:
    return isinstance(value, number_type) and low <= value <= high


def _to_list(value: Any) -> list[Any]:
    """A set is unordered, so it becomes a single item, which every parser rejects."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    is_ordered = isinstance(value, Collection) and not isinstance(value, set | frozenset)
    return list(value) if is_ordered else [value]


def parse_fraction(name: str, value: Any, maximum: int = 1) -> float:
    _require_valid(_is_in_range(value, Real, 0, maximum), name, f"from 0 to {maximum}", value)
    return float(value)


def _parse_size(name: str, value: Any) -> Size:
    lengths = _to_list(value)
    is_valid = len(lengths) in (1, 2) and all(_is_in_range(x, Integral, 1, _MAX_SIZE) for x in lengths)
    _require_valid(is_valid, name, f"one or two integers (width, height) up to {_MAX_SIZE}", value)
    return int(lengths[0]), int(lengths[-1])


def _parse_channel_values(name: str, value: Any) -> tuple[float, ...]:
    numbers, limit = _to_list(value), _MAX_MEAN_AND_SCALE
    is_valid = len(numbers) in (1, 3) and all(_is_in_range(x, Real, -limit, limit) for x in numbers)
    _require_valid(is_valid, name, f"one number, or one for each of three channels, up to {limit:g}", value)
    return tuple(map(float, numbers))


def _parse_gray_level(name: str, value: Any) -> int:
    _require_valid(_is_in_range(value, Integral, 0, 255), name, "from 0 to 255", value)
    return int(value)


def _parse_name(name: str, value: Any, choices: Collection[str] = ()) -> str:
    _require_valid(isinstance(value, str), name, "a name", value)
    normalized = value.strip().lower()
    _require_valid(not choices or normalized in choices, name, f"one of {', '.join(choices)}", value)
    return normalized


def _parse_bool(name: str, value: Any) -> bool:
    _require_valid(isinstance(value, bool | np.bool_), name, "true or false", value)
    return bool(value)


def _parse_labels(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str | PathLike):
        value = read_class_names(LoadedFile.read(value))
    elif isinstance(value, Mapping):
        require(all(_is_in_range(x, Integral, 0, np.inf) for x in value), "labels must be numbered from 0")
        value = fill_label_gaps(value)
    labels = _to_list(value)
    is_valid = all(isinstance(label, str) and not _UNENCODABLE.search(label) for label in labels)
    _require_valid(is_valid, name, "names, in the order of the classes", value)
    return tuple(map(str, labels))


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "family": _parse_name,
    "head": lambda name, value: value if callable(value) else _parse_name(name, value),
    "task": partial(_parse_name, choices=TASKS),
    "size": _parse_size,
    "fit": partial(_parse_name, choices=FITS),
    "fill": _parse_gray_level,
    "interpolation": partial(_parse_name, choices=INTERPOLATIONS),
    "color": partial(_parse_name, choices=COLORS),
    "mean": _parse_channel_values,
    "scale": _parse_channel_values,
    "labels": _parse_labels,
    "iou": parse_fraction,
    "agnostic": _parse_bool,
    "nms_metric": partial(_parse_name, choices=("iou", "diou")),
    "diou_exponent": partial(parse_fraction, maximum=100),
}
