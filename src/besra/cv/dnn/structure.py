"""The layers of a `Net`: those of its files, with the blobs and layers that a program has added."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from besra.cv.binding import fit_blobs
from besra.cv.dnn.model_source import OpenCvModelSource
from besra.errors import Error, error_context, require
from besra.graph import Array, custom
from besra.network.model_source import ModelSource
from besra.support.files import LoadedFile

if TYPE_CHECKING:
    from besra.cv.dnn.view import OpenCvView

INPUT_LAYER = "_input"


@dataclass(frozen=True)
class AddedLayer:
    type: str
    params: Mapping[str, Any]
    sources: dict[int, tuple[str, int]] = field(default_factory=dict)
    """For each input, the name of a layer and the index of its output."""


class NetStructure:
    def __init__(self, files: Sequence[LoadedFile]) -> None:
        self.files = tuple(files)
        self.has_run = False
        """Until the first `forward`, a new layer registration reparses the files."""
        self.registered_outputs: set[str] = set()
        self._input_count = 1
        self._added_layers: dict[str, AddedLayer] = {}
        self._blobs: dict[str, list[Array]] = {}
        self._registry = custom.get_registry()
        self._file_model: OpenCvModelSource | None = None
        self._edited: tuple[OpenCvView, ModelSource] | None = None

    @property
    def is_edited(self) -> bool:
        return bool(self._added_layers or self._blobs)

    @property
    def layer_types(self) -> dict[str, str]:
        return self.get_metadata("types") | {name: x.type for name, x in self._added_layers.items()}

    @property
    def output_names(self) -> list[str]:
        """The registered outputs, sorted. If there are none, the layers without a consumer."""
        if registered := {*self.get_metadata("registered"), *self.registered_outputs}:
            return sorted(registered)
        consumed = {name for layer in self._added_layers.values() for name, _ in layer.sources.values()}
        return [name for name in (*self.get_metadata("outputs"), *self._added_layers) if name not in consumed]

    def get_metadata(self, key: str) -> Any:
        """Return an entry of the files' `OpenCvView.layer_metadata`, which the cache holds."""
        return self._get_file_model().layer_metadata[key] if self.files else {}

    def get_tensor_names(self, layer_name: str) -> list[str]:
        """Return a name for each of the layer's outputs."""
        return self.get_metadata("tops").get(layer_name, [layer_name])

    def get_model(self) -> ModelSource:
        return self._apply_edits()[1] if self.is_edited else self._get_file_model()

    def get_view(self) -> "OpenCvView":
        return self._apply_edits()[0] if self.is_edited else self._get_file_model().view

    def require_weights(self) -> None:
        missing = (
            self.get_view().layer_metadata.get("missing", {})
            if self.is_edited
            else self.get_metadata("missing")
        )
        for name, message in missing.items():
            raise Error(f"{message}, or set getLayer({name!r}).blobs")

    def get_blobs(self, name: str) -> Sequence[Array]:
        if name in self._blobs or name not in self.get_metadata("types"):
            return self._blobs.get(name, ())
        return self._get_file_model().view.layers[name].blobs

    def set_blobs(self, name: str, blobs: list[Array]) -> None:
        """Replace the layer's blobs. If the files have none, they are checked when the layer is built."""
        with error_context(f"layer {name!r}"):
            if name not in self._added_layers and name not in self.get_metadata("missing"):
                stored = self._get_file_model().view.layers[name].blobs if name != INPUT_LAYER else ()
                blobs = fit_blobs(blobs, [blob.shape for blob in stored])
        self._blobs[name], self._edited = blobs, None

    def set_input_count(self, count: int) -> None:
        """Set the number of inputs of a `Net` without files."""
        if not self.files:
            self._input_count, self._edited = max(1, count), None

    def add_layer(self, name: str, layer: AddedLayer) -> None:
        require(name != INPUT_LAYER and name not in self.layer_types, f"there is already a layer {name!r}")
        self._added_layers[name], self._edited = layer, None

    def connect(self, source: str, output_index: int, target: str, input_index: int) -> None:
        require(
            target in self._added_layers, f"the inputs of {target!r} are fixed; connect to an added layer"
        )
        names = [INPUT_LAYER, *self.layer_types]
        require(names.index(source) < names.index(target), f"{source!r} must be added before {target!r}")
        require(source not in self.get_metadata("regions"), f"no layer can follow the Region {source!r}")
        self._added_layers[target].sources[input_index], self._edited = (source, output_index), None

    def _refresh_registry(self) -> None:
        if not self.has_run and self._registry != custom.get_registry():
            self._registry, self._file_model, self._edited = custom.get_registry(), None, None

    def _get_file_model(self) -> OpenCvModelSource:
        require(self.files, "the Net is empty; create it with readNet, or call addLayerToPrev")
        self._refresh_registry()
        if not self._file_model:
            self._file_model = OpenCvModelSource(self.files)
        return self._file_model

    def _apply_edits(self) -> tuple["OpenCvView", ModelSource]:
        """Return the edited view and its model, whose plans are not cached on disk."""
        from besra.cv.dnn import added_layers, view  # not imported on a warm start

        self._refresh_registry()
        if not self._edited:
            with custom.use_registry(self._registry):
                if self.files:
                    edited = view.read_view(self.files, self._get_file_overrides())
                else:
                    edited = view.make_empty_view(self._input_count)
                for name, layer in self._added_layers.items():
                    blobs = self._blobs.get(name, [])
                    with error_context(f"layer {name!r}"):
                        op = added_layers.make_layer_operator(layer.type, layer.params, blobs)
                        inputs = self._resolve_sources(edited, layer)
                    edited.append_layer(name, view.LayerDescription(layer.type, op, inputs, [name], blobs))
            self._edited = edited, ModelSource(edited.graph)
        return self._edited

    def _get_file_overrides(self) -> dict[str, list[Array]]:
        """Return the replaced blobs by the names of the layers in the files' graph."""
        sources = zip(self.get_metadata("types"), self.get_metadata("sources"), strict=True)
        return {source: self._blobs[name] for name, source in sources if self._blobs.get(name)}

    def _resolve_sources(self, view: "OpenCvView", layer: AddedLayer) -> list[str]:
        names = []
        for index in range(max(1, len(layer.sources))):
            require(index in layer.sources, f"input {index} is not connected; call connect")
            source, output_index = layer.sources[index]
            outputs = list(view.graph.inputs) if source == INPUT_LAYER else self.get_tensor_names(source)
            require(0 <= output_index < len(outputs), f"layer {source!r} has no output {output_index}")
            names.append(outputs[output_index])
        return names
