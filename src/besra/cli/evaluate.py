"""besra eval"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from besra.cli.options import DetectorOptions
from besra.cli.progress import show_progress
from besra.errors import require
from besra.support.console import print_table
from besra.support.outputs import check_output
from besra.zoo import get_default_confidence

if TYPE_CHECKING:
    from besra.evaluation import Evaluation


@dataclass(kw_only=True)
class EvaluationOptions(DetectorOptions):
    max_detections: int | None = None  # type: ignore[assignment]
    """The maximum per image. By default 300, or 3 times the largest object count of any image."""


def evaluate_model(
    data: Path,
    /,
    *,
    model: list[Path] | None = None,
    images: Path | None = None,
    plot: Path | None = None,
    options: EvaluationOptions | None = None,
) -> None:
    """Measure COCO's mAP, and each class's precision and recall, on labeled images.

    A model with masks, keypoints or oriented boxes is scored by those, and also by its boxes.
    Precision and recall count the boxes above --confidence. mAP counts all above 0.001.
    With --classes, only those classes are scored.

    Parameters
    ----------
    data
        A COCO JSON file, a YOLO directory or its YAML file, or a DOTA directory.
    model
        A model name, file, directory or hf:// address. By default the HOG people detector.
    images
        The images of COCO or DOTA labels, if they are not in a conventional location.
    plot
        A new PNG, SVG or PDF file for the precision-recall curves.
    """
    from besra import evaluation

    keywords = (options or EvaluationOptions()).to_keywords()
    threshold = keywords.pop("confidence")
    threshold = get_default_confidence(model) if threshold is None else threshold
    if plot:
        require(plot.suffix.lower() in (".png", ".svg", ".pdf"), f"{plot}: --plot writes .png, .svg or .pdf")
        require(not plot.exists(), f"{plot}: the file exists already; pass a new file to --plot")
        check_output(plot)
    keywords["confidence"] = min(threshold, evaluation.MAP_CONFIDENCE)
    keywords.update(images=images, threshold=threshold, progress=show_progress)
    scores = evaluation.evaluate(model, data, **keywords)
    _print_scores(scores)
    if plot:
        scores.plot(plot)


def _print_scores(scores: "Evaluation") -> None:
    """Print a row for each class, and the means. Box AP follows that of any other metric."""
    evaluations = {"": scores} if scores.box is scores else {f"{x.metric} ": x for x in (scores, scores.box)}
    box_scores = {x.category_id: x for x in scores.box.classes}
    header = ["class", "objects", "precision", "recall"]
    header += [prefix + name for prefix in evaluations for name in ("AP50", "AP")]
    rows = []
    for score in scores.classes:
        box = box_scores[score.category_id]
        values = [score.precision, score.recall, score.ap50, score.ap, box.ap50, box.ap][: len(header) - 2]
        rows.append([score.label, score.objects, *(f"{x:.3f}" for x in values)])
    print_table([header, *rows], "<".ljust(len(header), ">"))
    print()
    for prefix, x in evaluations.items():
        print(f"{prefix}mAP {x.map:.3f}, mAP50 {x.map50:.3f}, mAP75 {x.map75:.3f}, on {x.images} images")
