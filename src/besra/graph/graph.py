"""The graph IR: named layers, connected by pins.

A graph is append-only, and a layer can use only earlier layers, so `layers` is a topological order.
It has no shapes until `specialise` binds the input shapes. In the resulting static graph, shape inference
and constant folding run on each layer as it is added.

>>> from besra.graph.operators import Add, Relu
>>> graph = Graph()
>>> x = graph.input("x", shape=(1, 2))
>>> graph.output("y", graph.add(Relu(), graph.add(Add(), x, np.float32([1, -3]))))
>>> graph.specialise({"x": (5, 2)}).outputs["y"].shape
(5, 2)
"""

import difflib
import inspect
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from besra.errors import Error, error_context, require
from besra.graph.operator import FLOAT, MAX_RANK, Array, Composite, Constant, Operator, Shape, TensorInfo

MAX_ELEMENTS = 2**31 - 1
"""Per tensor: 8 GiB of float32, and the range of a 32-bit index."""

MAX_GENERATED_ELEMENTS = 2**28
"""Per constant that is larger than its source, since a few bytes in a model file can request one."""

MAX_CONSTANT_BYTES = 2**33
"""The total for one graph's constants, including folded ones."""

MAX_LAYERS = 2**16
"""Includes constants, and every layer into which a model file's layer is translated."""

MAX_PINS = 2**12
"""The maximum number of network inputs, and of outputs per layer."""


class Input(Operator):
    """The operator of layer 0, with one output per network input."""


class Pin(NamedTuple):
    """One output of one layer. Pins sort in execution order."""

    layer: "Layer"
    output: int

    @property
    def op(self) -> Operator:
        return self.layer.op

    @property
    def tensor(self) -> TensorInfo:
        return self.layer.tensors[self.output]

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def value(self) -> Array | None:
        """The tensor's value if it is a constant, or else None."""
        return self.tensor.value if self.layer.tensors else None


Operand: TypeAlias = Pin | Array | np.generic | None
Adder: TypeAlias = Callable[..., Pin]
"""`Graph.add` with the layer name bound."""


@dataclass(eq=False, repr=False)
class Layer:
    id: int
    name: str
    op: Operator
    slots: tuple[Pin | None, ...] = ()
    """One per operator input; None for an omitted optional input."""
    tensors: tuple[TensorInfo, ...] = ()
    """One per output. Empty while the input shapes are unknown, or if the shapes are data-dependent.

    Before compilation, `besra.graph.padding` replaces a layer of the second kind with static ones.
    """

    @property
    def inputs(self) -> list[Pin]:
        return [pin for pin in self.slots if pin]

    @property
    def outputs(self) -> list[Pin]:
        return [Pin(self, index) for index in range(len(self.tensors) or self.op.output_count)]

    def __lt__(self, other: "Layer") -> bool:
        return self.id < other.id

    def __repr__(self) -> str:
        return f"{type(self.op).__name__} {self.name!r}"


@dataclass(frozen=True)
class InputSpec:
    """A network input. Layers receive `(data - mean) * scale`, with a scalar or per-channel mean."""

    shape: tuple[int | None, ...] | None = None
    """The declared shape, with None for an unspecified axis. Other shapes run too if the layers permit."""
    dtype: np.dtype[Any] = FLOAT
    mean: tuple[float, ...] = (0.0,)
    scale: float = 1.0


@dataclass(eq=False)
class Graph:
    source: str = ""
    """The name of the model file, for error messages."""
    metadata: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.layers = [Layer(0, "", Input())]
        self.inputs: dict[str, InputSpec] = {}
        self.names: dict[str, Pin] = {}
        """Pins by their tensor names in the model file."""
        self._layers_by_name: dict[str, Layer] = {}
        self._declared_outputs: dict[str, Pin] = {}
        self._constant_ids: set[int] = set()
        self._constant_bytes = 0

    def input(
        self,
        name: str,
        shape: Sequence[int | None] | None = None,
        *,
        dtype: Any = FLOAT,
        mean: float | Sequence[float] = 0.0,
        scale: float = 1.0,
    ) -> Pin:
        """Declare the next network input."""
        require(name not in self.inputs, f"input {name!r} is declared twice")
        require(len(self.inputs) < MAX_PINS, f"the network has over {MAX_PINS} inputs")
        self.names[name] = Pin(self.layers[0], len(self.inputs))
        declared = None if shape is None else tuple(shape)
        self.inputs[name] = InputSpec(declared, np.dtype(dtype), tuple(np.ravel(mean).tolist()), scale)
        return self.names[name]

    def add_static_input(self, name: str, tensor: TensorInfo) -> Pin:
        """Declare an input with a static shape, which enables shape inference for its consumers."""
        with error_context(self.source), error_context(f"input {name!r}"):
            _check_size(tensor)
        self.layers[0].tensors += (tensor,)
        return self.input(name, tensor.shape, dtype=tensor.dtype)

    def add_constant(self, value: Array | np.generic, name: str | None = None) -> Pin:
        return self.add(Constant(np.asarray(value)), name=name)

    def add(self, op: Operator, *inputs: Operand, name: str | None = None) -> Pin:
        """Add a layer, and return its first output. Arrays in `inputs` become constants.

        A duplicate `name` gets a numeric suffix.
        """
        slots = tuple(self.add_constant(x) if isinstance(x, np.ndarray | np.generic) else x for x in inputs)
        name = self._make_layer_name(name or type(op).__name__.lower())
        layer = Layer(len(self.layers), name, op, slots)
        with error_context(self.source), error_context(layer):
            require(all(map(self._contains_pin, layer.inputs)), "an input is not a pin of this graph")
            require(0 < op.output_count <= MAX_PINS, f"a layer must have 1 to {MAX_PINS} outputs")
            _check_slots(op, slots)
            if all(pin.layer.tensors for pin in layer.inputs):
                layer.tensors = _infer_and_fold(op, [pin and pin.tensor for pin in slots])
            else:
                layer.tensors = op.declared_outputs
            return self._append_layer(layer)

    def make_adder(self, name: str) -> Adder:
        """Return `add` with `name` bound, for translating one layer into several."""
        return partial(self.add, name=name)

    def output(self, name: str, pin: Pin) -> None:
        """Declare a network output."""
        require(self._contains_pin(pin), f"output {name!r} is not a pin of this graph")
        self._declared_outputs[name] = self.names[name] = pin

    @property
    def outputs(self) -> dict[str, Pin]:
        """The declared outputs or, if there are none, the outputs of the layers that have no consumer."""
        if self._declared_outputs:
            return self._declared_outputs
        consumed = {pin.layer for layer in self.layers for pin in layer.inputs}
        names = {pin: name for name, pin in self.names.items()}
        return {
            names.get(pin, f"{layer.name}:{pin.output}" if pin.output else layer.name): pin
            for layer in self.layers[1:]
            if layer not in consumed and layer.slots
            for pin in layer.outputs
            if pin.output == 0 or layer.op.exposes_all_outputs
        }

    def get_input_pin(self, name: str) -> Pin:
        require(name in self.inputs, f"there is no input {name!r}; the inputs are {list(self.inputs)}")
        return Pin(self.layers[0], list(self.inputs).index(name))

    def layer(self, name: str) -> Layer:
        return self._layers_by_name[name]

    def get_pin(self, name: str) -> Pin:
        """Return the tensor called `name`, or else the first output of the layer called `name`."""
        if pin := self.names.get(name) or self.outputs.get(name):
            return pin
        if layer := self._layers_by_name.get(name):
            return Pin(layer, 0)
        similar = difflib.get_close_matches(str(name), [*self.names, *self._layers_by_name])
        with error_context(self.source):
            hint = f"did you mean one of {similar}?" if similar else f"the outputs are {list(self.outputs)}"
            raise Error(f"no tensor or layer is named {name!r}; {hint}")

    def get_required_layers(
        self, pins: Iterable[Pin] | None = None, boundary: Collection[Pin] = ()
    ) -> list[Layer]:
        """Return the layers that must run to compute `pins` (by default the outputs), in execution order.

        The search stops at constants, network inputs and the pins in `boundary`.
        """
        pending = list(self.outputs.values() if pins is None else pins)
        required = set()
        while pending:
            pin = pending.pop()
            if pin.layer.id and pin.value is None and pin not in boundary and pin.layer not in required:
                required.add(pin.layer)
                pending += pin.layer.inputs
        return sorted(required)

    def count_uses(self) -> Counter[Pin]:
        """Count the uses of each pin by required layers and as a network output."""
        uses = [pin for layer in self.get_required_layers() for pin in layer.inputs]
        return Counter([*uses, *self.outputs.values()])

    def copy_subgraph(self, other: "Graph", pins: Sequence[Pin], bindings: Mapping[Pin, Pin]) -> list[Pin]:
        """Copy the layers of `other` that compute `pins`, and return the copies of `pins`.

        `bindings` maps the subgraph's inputs, which are pins of `other`, to pins of this graph.
        """
        copies = dict(bindings)

        def copy_pin(pin: Pin) -> Pin:
            if pin not in copies:
                assert pin.value is not None, f"{pin} is neither bound nor computed"
                copies[pin] = self.add_constant(pin.value, pin.layer.name)
            return copies[pin]

        for layer in other.get_required_layers(pins, bindings):
            added = self.add(layer.op, *(pin and copy_pin(pin) for pin in layer.slots), name=layer.name)
            for old, new in zip(layer.outputs, added.layer.outputs, strict=True):
                copies.setdefault(old, new)
        self.names |= {name: copies[pin] for name, pin in other.names.items() if pin in copies}
        return [copy_pin(pin) for pin in pins]

    def specialise(self, shapes: Mapping[str, Shape], outputs: Iterable[str] | None = None) -> "Graph":
        """Return a static copy for the input `shapes`, with only the layers that `outputs` require.

        The copy's inputs are the values after any mean and scale have been applied.
        """
        static = Graph(self.source, self.metadata)
        bindings = {}
        for name, shape in shapes.items():
            pin = self.get_input_pin(name)
            bindings[pin] = static.add_static_input(name, TensorInfo(tuple(shape), self.inputs[name].dtype))
        requested = self.outputs if outputs is None else {name: self.get_pin(name) for name in outputs}
        missing = [name for name in self.get_required_inputs(requested.values()) if name not in shapes]
        with error_context(self.source):
            require(not missing, f"no data was given for the inputs {missing}")
        copies = static.copy_subgraph(self, list(requested.values()), bindings)
        for name, pin in zip(requested, copies, strict=True):
            static.output(name, pin)
        return static

    def get_required_inputs(self, pins: Collection[Pin]) -> list[str]:
        """Return the names of the network inputs that `pins` depend on."""
        used = {*pins, *(pin for layer in self.get_required_layers(pins) for pin in layer.inputs)}
        return [name for name in self.inputs if self.get_input_pin(name) in used]

    def evaluate(self, feeds: Mapping[Pin, Array], pins: Sequence[Pin]) -> list[Array]:
        """Compute `pins` from `feeds` with the operators' NumPy references."""
        values: dict[Pin | None, Array] = dict(feeds.items())
        for layer in self.get_required_layers(pins, feeds):
            with error_context(self.source), error_context(layer):
                results = _evaluate_op(layer.op, [pin and values.get(pin, pin.value) for pin in layer.slots])
            for pin, result in zip(layer.outputs, results, strict=True):
                values.setdefault(pin, result)
        return [np.asarray(values.get(pin, pin.value)) for pin in pins]

    def __str__(self) -> str:
        """List the required layers, one per line."""
        return "\n".join(
            f"{layer.id}: {layer.name!r} = {layer.op} of {[pin.layer.id for pin in layer.inputs]}"
            + "".join(f" -> {list(tensor.shape)}" for tensor in layer.tensors)
            for layer in self.get_required_layers()
        )

    def _append_layer(self, layer: Layer) -> Pin:
        require(layer.id <= MAX_LAYERS, f"the network has over {MAX_LAYERS} layers and constants")
        for tensor in layer.tensors:
            if tensor.value is not None and id(tensor.value) not in self._constant_ids:
                self._constant_ids.add(id(tensor.value))
                self._constant_bytes += tensor.value.nbytes
                require(self._constant_bytes <= MAX_CONSTANT_BYTES, "the network has over 8 GiB of constants")
        self.layers.append(layer)
        self._layers_by_name[layer.name] = layer
        return Pin(layer, 0)

    def _make_layer_name(self, name: str) -> str:
        while name in self._layers_by_name:
            name = f"{name}~{len(self.layers)}"
        return name

    def _contains_pin(self, pin: Pin) -> bool:
        if not isinstance(pin, Pin) or self.layers[pin.layer.id : pin.layer.id + 1] != [pin.layer]:
            return False
        return 0 <= pin.output < (pin.layer.op.output_count if pin.layer.id else len(self.inputs))


@cache
def _get_parameters(method: Callable[..., object]) -> list[inspect.Parameter]:
    return list(inspect.signature(method).parameters.values())[1:]


def _check_slots(op: Operator, slots: Sequence[Pin | None]) -> None:
    parameters = _get_parameters(type(op).run_reference)
    if isinstance(op, Composite):
        _add, *parameters = _get_parameters(type(op).expand)
    named = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    for index, parameter in enumerate(named):
        is_connected = index < len(slots) and slots[index]
        require(is_connected or parameter.default is None, f"input {parameter.name!r} is missing")
    variadic = slots[len(named) :]
    require(not variadic or len(named) < len(parameters), f"expected {len(named)} inputs, not {len(slots)}")
    require(all(variadic), "one of the variadic inputs is missing")


def _check_size(tensor: TensorInfo) -> None:
    shape = tensor.shape
    require(len(shape) <= MAX_RANK, f"a tensor has {len(shape)} axes; the maximum is {MAX_RANK}")
    # The other axes of an empty tensor still determine table sizes and loop counts.
    size = tensor.size or math.prod(filter(None, shape))
    require(size <= MAX_ELEMENTS, f"shape {list(shape)} has over {MAX_ELEMENTS} elements")


def check_constant_size(shape: Sequence[int], source_size: int) -> None:
    """Check the size limits before allocating a constant of `shape` from `source_size` elements."""
    require(min(shape, default=0) >= 0, f"a constant cannot have shape {list(shape)}")
    tensor = TensorInfo(tuple(shape))
    _check_size(tensor)
    require(
        tensor.size <= max(source_size, MAX_GENERATED_ELEMENTS),
        f"a generated constant of shape {list(shape)} would have over {MAX_GENERATED_ELEMENTS} elements",
    )


def expand_composite(graph: Graph, op: Composite, inputs: Sequence[Pin | None], name: str) -> list[Pin]:
    """Add the expansion of `op` to `graph`, and return its outputs."""
    pins = op.expand(graph.make_adder(name), *inputs)
    return [pins] if isinstance(pins, Pin) else list(pins)


def add_operands(graph: Graph, tensors: Sequence[TensorInfo | None]) -> list[Pin | None]:
    """Add each tensor as a constant if it has a value, and otherwise as a static input."""

    def add_operand(name: str, x: TensorInfo) -> Pin:
        return graph.add_static_input(name, x) if x.value is None else graph.add_constant(x.value)

    return [add_operand(str(index), x) if x else None for index, x in enumerate(tensors)]


def _expand_in_new_graph(op: Composite, inputs: Sequence[TensorInfo | None]) -> list[Pin]:
    graph = Graph()
    return expand_composite(graph, op, add_operands(graph, inputs), "")


def _evaluate_op(op: Operator, values: Sequence[Array | None]) -> tuple[Array, ...]:
    if not isinstance(op, Composite):
        return op.evaluate(*values)
    pins = _expand_in_new_graph(op, [None if x is None else TensorInfo.from_array(x) for x in values])
    return tuple(np.asarray(pin.value) for pin in pins)  # constant inputs fold completely


def _infer_and_fold(op: Operator, inputs: Sequence[TensorInfo | None]) -> tuple[TensorInfo, ...]:
    """Infer the outputs of `op`, with their values if it can be constant-folded."""
    present = [tensor for tensor in inputs if tensor]
    is_static = all(x.dynamic_axis is None for x in present)
    if not (is_static or op.accepts_dynamic_axis):
        return ()
    if isinstance(op, Composite):
        pins = _expand_in_new_graph(op, inputs)
        return tuple(pin.tensor for pin in pins) if all(pin.layer.tensors for pin in pins) else ()
    inferred = op.infer_shapes(*inputs)
    tensors = inferred if isinstance(inferred, tuple) else (inferred,)
    for tensor in tensors:
        _check_size(tensor)
    if not op.reads_values:
        values = [np.broadcast_to(np.zeros((), x.dtype), x.shape) if x else None for x in inputs]
    elif all(x.value is not None for x in present):
        values = [x.value if x else None for x in inputs]
    else:
        return tensors
    for tensor in tensors if present else ():
        check_constant_size(tensor.shape, sum(x.size for x in present))
    return tuple(map(TensorInfo.from_array, op.evaluate(*values)))
