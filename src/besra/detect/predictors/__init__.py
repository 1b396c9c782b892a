"""Predictors map a frame to detections, with a network, with HOG models, or tile by tile."""

import timeit
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from besra.detect.options import PostprocessOptions
from besra.detect.recipe import Recipe
from besra.detections import Detections
from besra.graph import Array
from besra.media.frames import Frame
from besra.runtime.plan import LayerInfo


class HostTiming(LayerInfo):
    """A row of a profile that is no layer of the model's plan, and is timed as it runs in a call."""

    @classmethod
    def measure(
        cls, name: str, operator: str, run: Callable[[], object], runs: int
    ) -> tuple[LayerInfo, float]:
        return cls(name, operator, (), 0), min(timeit.repeat(run, number=1, repeat=runs))


class Predictor(Protocol):
    recipe: Recipe
    origins: dict[str, str]
    class_ids: Array
    options: PostprocessOptions
    workspace_bytes: int
    has_batches: bool = False
    """Whether `predict_batch` is faster than a call of `predict` for each frame."""

    def predict(self, frame: Frame) -> Detections:
        """Return at most `options.box_limit` detections."""

    def predict_batch(self, frames: Iterable[Frame]) -> Iterator[Detections]:
        return map(self.predict, frames)

    def profile(self, frame: Frame, runs: int) -> list[tuple[LayerInfo, float]]: ...
