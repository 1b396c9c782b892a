"""besra train-hog"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from besra.cli.options import parse_size
from besra.detections import DEFAULT_CONFIDENCE
from besra.support.console import print_table


@Parameter(name="*")
@dataclass(kw_only=True)
class TrainingOptions:
    label: str | None = None
    """The class, by name or id, if there are several."""
    images: Path | None = None
    """The directory of a COCO file's images, if they are not in a conventional location."""
    window: str | None = None
    """As WIDTHxHEIGHT in multiples of 8, including the margin. By default it fits the median box."""
    margin: str = "8"
    """The pixels of context on each side of an object, as 8 or WIDTHxHEIGHT."""
    flavour: Literal["opencv", "acl"] = "opencv"
    """OpenCV's HOG, or Arm Compute Library's."""
    mirror: Annotated[bool, Parameter(negative="--no-mirror")] = True
    """Augment with horizontal flips. Disable it for objects such as letters and arrows."""
    rounds: int = 3
    """The number of hard-negative mining rounds."""
    cost: float = 0.01
    """The SVM's C. A higher one fits the training images more closely."""
    held_out: float = 0.2
    """The fraction of the images that is used only for validation."""
    seed: int = 0
    """The random seed for the split and the sampled windows."""
    threads: int | None = None
    """By default one for each CPU that this process may use."""

    def to_keywords(self) -> dict[str, Any]:
        window = None if self.window is None else parse_size("--window", self.window)
        return vars(self) | {"window": window, "margin": parse_size("--margin", self.margin)}


def train_hog(data: Path, /, *, output: Path, options: TrainingOptions | None = None) -> None:
    """Train a HOG detector for one class of labeled images.

    Parameters
    ----------
    data
        A COCO JSON file, or a YOLO directory or its YAML file.
    output
        The model file to write, such as signs.json.
    """
    from besra.hog.training.trainer import train

    keywords = (options or TrainingOptions()).to_keywords()
    model, image_count, positives, negatives, score = train(data, output, **keywords)
    rows = [
        ("model", output),
        ("label", model.label),
        ("window", "{}x{}, with a margin of {}x{}".format(*model.window, *model.margin)),
        ("trained on", f"{image_count} images: {positives} positive and {negatives} negative windows"),
    ]
    if score:
        correct_count = score.correct_count
        rows += [
            ("held out", f"{score.image_count} images, at confidence {DEFAULT_CONFIDENCE} and IoU 0.5"),
            ("precision", f"{score.precision:.3f} ({correct_count} of {score.detection_count} detections)"),
            ("recall", f"{score.recall:.3f} ({correct_count} of {score.object_count} objects)"),
        ]
    print_table(rows, "<<")
