"""A model's files, with the metadata and plans that are cached under their digests.

On a cache hit nothing is parsed, so a warm start imports neither the parsers nor the compiler.
"""

import hashlib
from functools import cached_property
from typing import Any

from besra import formats
from besra.devices import Device
from besra.errors import error_context, require
from besra.graph import Graph, custom
from besra.runtime import plan_cache
from besra.runtime.plan import Plan
from besra.support.files import LoadedFile, PathName
from besra.zoo import read_model_file


class ModelSource:
    def __init__(
        self, model: PathName | LoadedFile | Graph, config: PathName | LoadedFile | None = None
    ) -> None:
        self.files: list[LoadedFile] = []
        if isinstance(model, Graph):
            self.graph, self.name = model, model.source
        else:
            require(model is not None, "model is None; pass a model's name or file")
            paths = [path for path in (model, config) if path is not None]
            self.files = list(map(read_model_file, paths))
            self.name = " and ".join(map(str, self.files))
        self._configs = {name: text for file in self.files for name, text in file.configs.items()}
        self._registry = custom.get_registry()

    @cached_property
    def graph(self) -> Graph:
        with custom.use_registry(self._registry):
            graph = formats.read_model(*self.files)
        graph.metadata.update(self._configs)
        return graph

    def load_metadata(self, request: object) -> Any:
        """Return the JSON value that was stored for this model and `request`, or None."""
        return plan_cache.read_metadata(self._build_metadata_key(request)) if self.files else None

    def store_metadata(self, request: object, metadata: Any) -> None:
        if self._is_cacheable:
            plan_cache.write_metadata(self._build_metadata_key(request), metadata)

    def load_plan(self, request: object, device: Device) -> Plan | None:
        """Return the cached plan for this model and `request`, or None."""
        key = self._build_key("plan", request, device.target, device.threads)
        return plan_cache.read_plan(key) if self.files else None

    def store_plan(self, request: object, device: Device, plan: Plan) -> None:
        if self._is_cacheable:
            plan_cache.write_plan(self._build_key("plan", request, device.target, device.threads), plan)

    @property
    def _is_cacheable(self) -> bool:
        """Whether the files determine the graph. A Python layer's code can change under the same name."""
        return bool(self.files) and not any(isinstance(x.op, custom.PythonLayer) for x in self.graph.layers)

    @cached_property
    def _digests(self) -> list[str]:
        """Digests of the model's files, the registered layers and the external data files."""
        digests = [*sorted(map(_hash_file, self.files)), *(f"layer {x}" for x in sorted(self._registry))]
        if (names := plan_cache.read_metadata(key := plan_cache.build_key("external data", digests))) is None:
            # Only ONNX, which is a single file, has external data. Parsing the graph records the names.
            names = list(self.files[0].companions) if self.graph and self.files else []
            if self._is_cacheable:
                plan_cache.write_metadata(key, names)
        with error_context(self.name):
            return digests + [_hash_file(self.files[0].read_companion(name)) for name in names]

    def _build_metadata_key(self, request: object) -> str:
        """A plan's key needs no `_configs`, since its request holds the recipe that results from them."""
        return self._build_key("metadata", request, self._configs)

    def _build_key(self, *parts: object) -> str:
        return plan_cache.build_key(type(self).__name__, self._digests, *parts)


def _hash_file(file: LoadedFile) -> str:
    return file.sha256 or hashlib.sha256(file.content).hexdigest()
