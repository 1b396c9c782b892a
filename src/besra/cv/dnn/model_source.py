"""A model source that presents its graph as OpenCV does."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from besra.graph import Graph, custom
from besra.network.model_source import ModelSource
from besra.support.files import LoadedFile

if TYPE_CHECKING:
    from besra.cv.dnn.view import OpenCvView


class OpenCvModelSource(ModelSource):
    def __init__(self, files: Sequence[LoadedFile]) -> None:
        super().__init__(*files)
        if (metadata := self.load_metadata("layers")) is None:
            self.store_metadata("layers", metadata := self.view.layer_metadata)
        self.layer_metadata: dict[str, Any] = metadata

    @cached_property
    def graph(self) -> Graph:
        return self.view.graph

    @cached_property
    def view(self) -> "OpenCvView":
        from besra.cv.dnn.view import read_view  # not imported on a warm start

        with custom.use_registry(self._registry):
            return read_view(self.files, {})
