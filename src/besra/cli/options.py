"""The flags that correspond to `Detector`'s keywords."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from besra import Detector
from besra.detections import DEFAULT_MAX_DETECTIONS
from besra.errors import require
from besra.support.files import LoadedFile


@Parameter(name="*", group="Detector")
@dataclass(kw_only=True)
class ModelOptions:
    """The options that describe a model, and so are written into a converted file."""

    config: Path | None = None
    """The model's second file, such as a Caffe prototxt or a Darknet cfg."""
    recipe: Path | None = None
    """A TOML file with the model's head and preprocessing, if its family is unknown."""
    labels: Path | None = None
    """A text file with one class name on each line."""
    size: str | None = None
    """The network's input size, as 640 or WIDTHxHEIGHT."""
    iou: float | None = None
    """The NMS threshold: a higher IoU suppresses the box with the lower score. By default the recipe's."""

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.config, self.recipe, self.labels) if path]

    def to_keywords(self) -> dict[str, Any]:
        return vars(self) | {"size": None if self.size is None else parse_size("--size", self.size)}

    def get_overrides(self) -> dict[str, Any]:
        """Return the keywords that differ from their defaults."""
        return {key: value for key, value in self.to_keywords().items() if value != getattr(type(self), key)}


@dataclass(kw_only=True)
class ExportOptions(ModelOptions):
    """Adds the post-processing options that an exported detector can contain."""

    confidence: float | None = None
    """A box must score above this threshold. By default 0.25, or a named model's in `besra models`."""
    classes: Annotated[list[str] | None, Parameter(json_list=False)] = None
    """Only these classes, as comma-separated names or ids."""
    max_detections: int = DEFAULT_MAX_DETECTIONS
    """The maximum number of boxes per image."""
    agnostic: Annotated[bool | None, Parameter(negative="--no-agnostic")] = None
    """Let boxes of different classes suppress each other. By default the recipe's."""

    def to_keywords(self) -> dict[str, Any]:
        names = [name for argument in self.classes or () for name in argument.split(",") if name.strip()]
        return super().to_keywords() | {"classes": self.classes and names}


@dataclass(kw_only=True)
class DetectorOptions(ExportOptions):
    nms: Literal["hard", "linear", "gaussian"] = "hard"
    """Whether an overlap drops a box, or lowers its score (Soft-NMS)."""
    tile: int | None = None
    """For huge images: also detect in overlapping tiles of this size in pixels."""
    tile_overlap: float = 0.2
    """The minimum overlap of adjacent tiles, as a fraction of the tile size."""
    device: str = "cpu"
    """The device to run on, such as cpu, cuda or opencl."""
    precision: str = "fp32"
    """The arithmetic precision: fp32 or half."""
    threads: int | None = None
    """By default one for each CPU that this process may use."""

    def create_detector(self, model: Path | list[Path] | LoadedFile | None) -> Detector:
        return Detector(model, **self.to_keywords())


def parse_size(flag: str, text: str) -> tuple[int, int]:
    is_valid = re.fullmatch(r"\s*\d+\s*([xX\u00d7,]\s*\d+\s*)?", text)
    require(is_valid, f"{flag} must be a number or WIDTHxHEIGHT, not {text!r}")
    numbers = re.findall(r"\d+", text)
    return int(numbers[0]), int(numbers[-1])
