"""The result of an evaluation: COCO's mAP, and each class's precision and recall."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from besra.errors import Error, import_optional
from besra.evaluation.similarity import MetricName
from besra.graph import Array
from besra.support.files import PathName, write_atomically

_MAX_PLOTTED_CLASSES = 10  # more would be unreadable
_LEGEND_TITLES = {
    "box": "AP at IoU 0.5",
    "mask": "Mask AP at IoU 0.5",
    "keypoint": "Keypoint AP at OKS 0.5",
    "rotated": "Rotated AP at IoU 0.5",
}


class ClassScore(NamedTuple):
    label: str
    objects: int
    ap: float
    ap50: float
    precision: float
    """This and `recall` are at IoU 0.5, for the boxes that score above `Evaluation.threshold`."""
    recall: float
    curve: Array
    """The precision at IoU 0.5, for recalls from 0 to 1 in steps of 0.01."""
    category_id: int
    """The class's id in the dataset."""


@dataclass(frozen=True)
class Evaluation:
    """The scores by one `metric`. For keypoints, OKS replaces IoU throughout."""

    images: int
    threshold: float
    map: float
    """From 0 to 1, averaged over IoUs from 0.5 to 0.95."""
    map50: float
    map75: float
    classes: list[ClassScore] = field(repr=False)
    """The classes that have ground-truth objects."""
    metric: MetricName = "box"
    _box: "Evaluation | None" = field(default=None, repr=False)

    @property
    def box(self) -> "Evaluation":
        """The scores of the same detections by their axis-aligned boxes."""
        return self._box or self

    def plot(self, path: PathName) -> None:
        """Write the precision-recall curves of the most frequent classes, and the mean of all classes."""
        figure = import_optional("matplotlib.figure", "eval").Figure((8, 5), layout="constrained")
        axes = figure.add_subplot(xlim=(0, 1), ylim=(0, 1.02), xlabel="Recall", ylabel="Precision")
        recalls = np.linspace(0, 1, 101)
        plotted = sorted(self.classes, key=lambda x: -x.objects)[:_MAX_PLOTTED_CLASSES]
        lines = [axes.plot(recalls, x.curve, linewidth=1)[0] for x in plotted]
        lines += axes.plot(recalls, np.mean([x.curve for x in self.classes], 0), "k", linewidth=3)
        names = [*(f"{x.label} {x.ap50:.3f}" for x in plotted), f"all classes {self.map50:.3f}"]
        labels = [name.replace("$", r"\$") for name in names]
        figure.legend(lines, labels, loc="outside right upper", title=_LEGEND_TITLES[self.metric])
        file = io.BytesIO()
        try:
            figure.savefig(file, format=Path(path).suffix[1:].lower() or "png", dpi=150)
        except ValueError as error:
            raise Error(f"{path}: {error}") from None
        write_atomically(path, file.getvalue())
