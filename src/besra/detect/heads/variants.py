"""A head that has several variants under one name, such as with and without keypoints."""

from dataclasses import replace

from besra.detect.heads.protocol import Head, HeadMatch
from besra.detect.recipe import Size
from besra.graph import Graph


class HeadVariants(Head):
    """Matches as the first of `variants` that does."""

    def __init__(self, *variants: Head) -> None:
        self.name, self._variants = variants[0].name, variants

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        matches = (variant.match(graph, size, is_named) for variant in self._variants)
        return next((replace(match, head=self) for match in matches if match), None)
