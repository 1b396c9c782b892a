"""How to identify a family by its graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from besra.detect.heads.protocol import HeadMatch
from besra.detect.image_input import ImageInputSpec
from besra.detect.recipe import Recipe, Size, merge_recipes
from besra.graph import Graph
from besra.graph.operators import Conv, ReduceMean


class Family(NamedTuple):
    recipe: Recipe
    labels: tuple[str, ...]
    """The default labels, which apply if the model has as many classes.

    Custom models often have 20, so VOC is the default only for a family published for no other dataset.
    """
    stem: tuple[tuple[int | None, ...], ...] = ()
    """(out channels, in channels, kernel size) of the first convolutions, if families share a head."""
    has_input_layers: bool = False
    """Whether the published graph transforms its input further, before the first convolution."""
    placeholder_size: Size | None = None
    """An input size that the published files declare, but that their programs never use."""
    # In these constraints, as in `stem`, None matches any value.
    takes_raw_pixels: bool | None = None
    channels_last: bool | None = None
    has_squeeze_excitation: bool | None = None
    level_count: int | None = None
    predicate: Callable[[Graph], bool] | None = None
    """Any further test of the graph, for families that `stem` cannot distinguish."""
    get_task_defaults: Callable[[HeadMatch], Recipe] | None = None
    """Returns the values that differ for the family's published models of another task."""

    def get_defaults(self, match: HeadMatch) -> Recipe:
        recipe = replace(
            self.recipe, labels=self.labels if len(self.labels) == match.class_count > 0 else None
        )
        return merge_recipes(recipe, self.get_task_defaults(match)) if self.get_task_defaults else recipe

    def is_compatible(self, graph: Graph, input_spec: ImageInputSpec) -> bool:
        if self.predicate and not self.predicate(graph):
            return False
        if self.takes_raw_pixels is not None and self.takes_raw_pixels != input_spec.takes_raw_pixels:
            return False
        has_global_pooling = any(isinstance(layer.op, ReduceMean) for layer in graph.layers)
        if self.has_squeeze_excitation not in (None, has_global_pooling):
            return False
        if self.channels_last not in (None, input_spec.channels_last):
            return False
        weights = [layer.inputs[1].value for layer in graph.layers if isinstance(layer.op, Conv)]
        shapes = [() if x is None else x.shape for x in weights[: len(self.stem)]]
        return len(shapes) == len(self.stem) and all(
            len(shape) == 4 and all(n in (None, actual) for n, actual in zip(pattern, shape, strict=False))
            for pattern, shape in zip(self.stem, shapes, strict=True)
        )
