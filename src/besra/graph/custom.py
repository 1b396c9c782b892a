"""Layers written in Python. They run on the host, between native calls.

A format reader calls `is_registered` for each layer type, and `make_custom_operator` for the registered ones.
A graph that is built in code accepts a plain function:

>>> from besra.graph import Graph
>>> graph = Graph()
>>> graph.output("y", graph.add(python_function(np.sort), graph.input("x")))
>>> graph.specialise({"x": (2, 3)}).outputs["y"].shape
(2, 3)
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Protocol, TypeAlias

import numpy as np

from besra.errors import require
from besra.graph.operator import FLOAT, Array, Operator, Shape, TensorInfo


class CustomLayer(Protocol):
    """Instantiated once per layer as `cls(params, blobs)`, with the layer's attributes and weights."""

    def output_shapes(self, shapes: list[Shape], /) -> Sequence[Sequence[int]]:
        """Called before `forward` whenever the inputs' shapes have changed."""

    def forward(self, inputs: list[Array], /) -> Sequence[Array]:
        """Compute the outputs, which are converted to float32. `inputs` may be modified or retained."""


LayerClass: TypeAlias = Callable[[dict[str, Any], list[Array]], CustomLayer]
Registry: TypeAlias = Mapping[str, LayerClass]

_registrations: dict[str, list[LayerClass]] = {}
_active_registry: ContextVar[Registry | None] = ContextVar("registry", default=None)


def register_layer(type_name: str, cls: LayerClass) -> None:
    """Use `cls` for layers of this type in models loaded from now on, overriding any built-in layer."""
    require(isinstance(type_name, str), f"type_name must be a string, not {type_name!r}")
    require_methods(cls, "output_shapes", "forward")
    _registrations.setdefault(type_name, []).append(cls)


def unregister_layer(type_name: str) -> None:
    """Undo the latest registration of this type, if there is one."""
    del _registrations.get(type_name, [])[-1:]


def require_methods(cls: object, *names: str) -> None:
    is_valid = callable(cls) and all(hasattr(cls, name) for name in names)
    require(is_valid, f"{cls!r} is not a layer class; pass a class with the methods {' and '.join(names)}")


def get_registry() -> Registry:
    """Return a snapshot of the active registry, which later registrations do not affect."""
    if (snapshot := _active_registry.get()) is not None:
        return snapshot
    return {name: classes[-1] for name, classes in _registrations.items() if classes}


@contextmanager
def use_registry(snapshot: Registry) -> Iterator[None]:
    """Activate `snapshot`, so that a lazily parsed model uses the layers registered when it was loaded."""
    token = _active_registry.set(snapshot)
    try:
        yield
    finally:
        _active_registry.reset(token)


def is_registered(type_name: str) -> bool:
    return type_name in get_registry()


def make_custom_operator(
    type_name: str, params: dict[str, Any], blobs: Sequence[Array], output_count: int
) -> "PythonLayer":
    return PythonLayer(type_name, partial(get_registry()[type_name], params, list(blobs)), output_count)


def python_function(
    function: Callable[..., Any], shapes: Callable[..., Any] | None = None, outputs: int = 1
) -> "PythonLayer":
    """Return an operator that calls `function` with one array per input, for one array or a tuple.

    `shapes` maps the input shapes to the output shapes likewise. By default, every output has the
    shape of the first input.
    """
    name = getattr(function, "__name__", "function")
    return PythonLayer(name, partial(_FunctionLayer, function, shapes, outputs), outputs)


@dataclass
class _FunctionLayer:
    function: Callable[..., Any]
    shapes: Callable[..., Any] | None
    outputs: int

    def output_shapes(self, shapes: list[Shape]) -> Sequence[Shape]:
        return self._to_list(self.shapes(*shapes)) if self.shapes else shapes[:1] * self.outputs

    def forward(self, inputs: list[Array]) -> Sequence[Array]:
        return self._to_list(self.function(*inputs))

    def _to_list(self, result: Any) -> Any:
        return [result] if self.outputs == 1 else result


@dataclass(frozen=True, eq=False)
class PythonLayer(Operator):
    """All plans share one instance under a lock, so the instance may store state derived from the shapes."""

    type_name: str
    factory: Callable[[], CustomLayer] = field(repr=False)
    outputs: int = 1
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)
    _shape_cache: dict[tuple[Shape, ...], list[Shape]] = field(default_factory=dict, init=False, repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def output_count(self) -> int:
        return self.outputs

    def infer_shapes(self, *inputs: TensorInfo) -> tuple[TensorInfo, ...]:
        with self._lock:
            return tuple(map(TensorInfo, self._get_output_shapes(tuple(x.shape for x in inputs))))

    def run_reference(self, *inputs: Array) -> tuple[Array, ...]:
        with self._lock:
            expected = self._get_output_shapes(tuple(x.shape for x in inputs))
            # Copy, since other layers read the same buffers and later layers reuse them.
            results = self._layer.forward([x.copy() for x in inputs])
            require(isinstance(results, list | tuple), "forward must return a list of arrays")
            arrays = tuple(np.array(x, FLOAT) for x in results)
        actual = [x.shape for x in arrays]
        require(actual == expected, f"output_shapes returned {expected}, but forward returned {actual}")
        return arrays

    @cached_property
    def _layer(self) -> CustomLayer:
        return self.factory()

    def _get_output_shapes(self, input_shapes: tuple[Shape, ...]) -> list[Shape]:
        if input_shapes not in self._shape_cache:
            self._shape_cache.clear()
            shapes: Any = self._layer.output_shapes(list(input_shapes))
            is_valid = isinstance(shapes, list | tuple) and len(shapes) == self.outputs
            require(
                is_valid and all(map(_is_shape, shapes)),
                f"output_shapes must return a list of {self.outputs} shapes, one per output, not {shapes!r}",
            )
            self._shape_cache[input_shapes] = [tuple(map(int, shape)) for shape in shapes]
        return self._shape_cache[input_shapes]


def _is_shape(shape: Any) -> bool:
    is_sequence = isinstance(shape, list | tuple | np.ndarray)
    return is_sequence and all(isinstance(length, Integral) and int(length) >= 0 for length in shape)
