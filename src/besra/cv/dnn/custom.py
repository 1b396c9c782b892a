"""Custom Python layers that implement OpenCV's layer protocol."""

from collections.abc import Sequence
from typing import Any

from besra.errors import require
from besra.graph import Array, Shape, custom


def registerLayer(type: str, cls: Any = None, **kwargs: Any) -> None:
    """Register `cls`, which has `__init__(params, blobs)`, `getMemoryShapes(shapes)` and `forward(inputs)`.

    The registration applies to every `Net` that has not run yet. OpenCV's keyword for `cls` is `class`.
    """
    cls = kwargs.pop("class", cls)
    require(not kwargs, f"registerLayer takes type and class, not {list(kwargs)}")
    custom.require_methods(cls, "getMemoryShapes", "forward")

    class OpenCvLayerAdapter:
        def __init__(self, params: dict[str, Any], blobs: list[Array]) -> None:
            self._layer = cls(params, blobs)

        def output_shapes(self, shapes: list[Shape]) -> Sequence[Shape]:
            return self._layer.getMemoryShapes(list(map(list, shapes)))

        def forward(self, inputs: list[Array]) -> Sequence[Array]:
            return self._layer.forward(inputs)

    custom.register_layer(type, OpenCvLayerAdapter)


def unregisterLayer(type: str) -> None:
    custom.unregister_layer(type)
