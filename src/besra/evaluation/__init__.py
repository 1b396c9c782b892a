"""Measure a detector's accuracy on labeled images, with COCO's metrics."""

from besra.evaluation.job import MAP_CONFIDENCE, evaluate
from besra.evaluation.metrics import ClassScore, Evaluation

__all__ = ["MAP_CONFIDENCE", "ClassScore", "Evaluation", "evaluate"]
