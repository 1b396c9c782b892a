"""`Network`: a model with a plan for each combination of input signatures and requested outputs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from besra.devices import Device, open_device
from besra.devices.dlpack import is_packed, move_to_common_device
from besra.errors import Error, error_context, require
from besra.graph import FLOAT, Array, Graph, InputSpec
from besra.graph.operator import MAX_RANK
from besra.network.inputs import InputSignature, compute_normalization, validate_input
from besra.network.model_source import ModelSource
from besra.runtime.executor import Executor
from besra.runtime.plan import LayerInfo
from besra.support.files import LoadedFile, PathName
from besra.support.validation import as_list, require_positive_int

if TYPE_CHECKING:
    from besra.compiler.options import CompileOptions

Mean: TypeAlias = float | Sequence[float]

_MAX_CACHED_PLANS = 8
_MAX_EXAMPLE_ELEMENTS = 2**30
_MAX_OUTPUT_BYTES = 2**33


class _RepeatableCall(NamedTuple):
    """A validated call with one array. Validation takes a twentieth of a small network's time."""

    layout: object
    executor: Executor
    input_name: str
    operands: dict[str, Array]
    """The plan's other inputs, which apply the model's own mean and scale."""


def load(
    model: PathName | LoadedFile | Graph,
    config: PathName | LoadedFile | None = None,
    device: str = "cpu",
    precision: str = "fp32",
    threads: int | None = None,
) -> "Network":
    """Load a model from one file, from two files in either order, or from a graph built in Python."""
    return Network(ModelSource(model, config), open_device(device, precision, threads))


class Network:
    """A thread-safe model. It compiles a plan for each new set of input shapes and outputs."""

    def __init__(self, model: ModelSource, device: Device, options: "CompileOptions | None" = None) -> None:
        self._model_name, self._device_name = model.name, device.name
        if (metadata := model.load_metadata("network")) is None:
            model.store_metadata("network", metadata := _extract_metadata(model.graph))
        self.inputs = {
            name: InputSpec(shape if shape is None else tuple(shape), np.dtype(dtype), tuple(mean), scale)
            for name, shape, dtype, mean, scale in metadata["inputs"]
        }
        self.outputs: list[str] = metadata["outputs"]
        self._splits_batches: bool = metadata["splits_batches"]
        self._get_executor = lru_cache(_MAX_CACHED_PLANS)(partial(_create_executor, model, device, options))
        self._last_executor: Executor | None = None
        self._repeatable_call: _RepeatableCall | None = None

    def run(
        self,
        inputs: ArrayLike | Mapping[str, ArrayLike],
        outputs: str | Iterable[str] | None = None,
        mean: Mean | Mapping[str, Mean] | None = None,
        scale: float | Mapping[str, float] | None = None,
    ) -> dict[str, Array]:
        """Return the network's outputs, or the tensors or layers named in `outputs`.

        Layers receive `(input - mean) * scale`, which dicts set per input. CUDA inputs yield CuPy outputs.
        """
        with error_context(self._model_name):
            try:
                layout = _get_layout(inputs) if outputs is None and mean is None and scale is None else None
                if layout and (call := self._repeatable_call) and call.layout == layout:
                    self._last_executor = call.executor
                    return call.executor.run(call.operands | {call.input_name: cast(Array, inputs)})
                return self._run_batch(inputs, outputs, mean, scale, layout)
            except MemoryError as error:
                raise Error("not enough memory to run the network; use a smaller input or batch") from error

    def _run_batch(
        self, inputs: Any, outputs: Any, mean: Any, scale: Any, layout: object
    ) -> dict[str, Array]:
        arrays, names = self._validate_inputs(inputs), _validate_output_names(outputs)

        def run_call(call: dict[str, Array]) -> dict[str, Array]:
            executor, plan_inputs = self._prepare_call(call, names, mean, scale)
            self._last_executor = executor
            if layout and plan_inputs[name := next(iter(call))] is inputs:  # it was neither split nor copied
                operands = {key: x for key, x in plan_inputs.items() if key != name}
                self._repeatable_call = _RepeatableCall(layout, executor, name, operands)
            return executor.run(plan_inputs)

        call_count, calls = self._split_batch(arrays)
        first = run_call(next(calls))
        if call_count == 1:
            return first
        require(
            call_count * sum(x.nbytes for x in first.values()) <= _MAX_OUTPUT_BYTES,
            f"the outputs of {call_count} images need over 8 GiB; use a smaller batch",
        )
        results = [first, *map(run_call, calls)]
        return {name: np.concatenate([np.atleast_1d(x[name]) for x in results]) for name in first}

    @property
    def workspace_bytes(self) -> int:
        """The memory for the last run's intermediate tensors; before any run, at the declared shapes."""
        if self._last_executor is None:
            self._last_executor, _ = self._prepare_call(self.example_inputs(), None, None, None)
        return self._last_executor.plan.arena_bytes

    def example_inputs(self) -> dict[str, Array]:
        """Return zeros of the declared shapes. A dynamic batch axis gets length 1."""
        arrays, element_count = {}, 0
        for name, spec in self.inputs.items():
            if spec.shape is None or None in spec.shape[1:]:
                raise Error(f"{self._model_name}: input {name!r} has no fixed size; run the network first")
            shape = [length or 1 for length in spec.shape]
            element_count += math.prod(shape)
            message = f"{self._model_name}: input {name!r} is declared as {shape}, too large for an example"
            require(len(shape) <= MAX_RANK and element_count <= _MAX_EXAMPLE_ELEMENTS, message)
            try:
                arrays[name] = np.zeros(shape, spec.dtype)
            except MemoryError as error:
                raise Error(message) from error
        return arrays

    def profile(
        self,
        inputs: ArrayLike | Mapping[str, ArrayLike],
        runs: int = 20,
        outputs: str | Iterable[str] | None = None,
        mean: Mean | Mapping[str, Mean] | None = None,
        scale: float | Mapping[str, float] | None = None,
    ) -> list[tuple[LayerInfo, float]]:
        """Return each executed layer with its minimum seconds over `runs`, summed over the threads."""
        require_positive_int("runs", runs)
        with error_context(self._model_name):
            call_count, calls = self._split_batch(self._validate_inputs(inputs))
            executor, arrays = self._prepare_call(next(calls), _validate_output_names(outputs), mean, scale)
            return [(layer, seconds * call_count) for layer, seconds in executor.profile(arrays, runs)]

    def _split_batch(self, arrays: dict[str, Array]) -> tuple[int, Iterator[dict[str, Array]]]:
        """Return the call count and each call's inputs. A model with batch size 1 gets a call per image."""
        batch_sizes = {len(array) for array in arrays.values() if array.ndim} - {1}
        if not self._splits_batches or len(batch_sizes) != 1:
            return 1, iter([arrays])
        count = batch_sizes.pop()
        return count, ({name: x[i % len(x)][None] for name, x in arrays.items()} for i in range(count))

    def _prepare_call(
        self, arrays: dict[str, Array], outputs: tuple[str, ...] | None, mean: Any, scale: Any
    ) -> tuple[Executor, dict[str, Array]]:
        """Return the executor for `arrays`, and the inputs of its plan."""
        signatures, inputs = [], dict(arrays)
        means, scales = self._map_to_inputs(mean, "mean"), self._map_to_inputs(scale, "scale")
        for name, x in arrays.items():
            spec = self.inputs[name]
            mean, scale = means.get(name, spec.mean), scales.get(name, spec.scale)
            with error_context(f"input {name!r}"):
                operands = compute_normalization(x.shape, mean, scale)
            if operands and spec.dtype != FLOAT:
                raise Error(f"input {name!r} is {spec.dtype}, so it takes no mean or scale")
            inputs |= {name + suffix: operand for suffix, operand in operands.items()}
            signatures.append(InputSignature(name, x.shape, x.dtype.str, bool(operands)))
        executor = self._get_executor(tuple(signatures), outputs)  # checks the size limits before any copy
        return executor, {name: x if is_packed(x) else x.copy() for name, x in inputs.items()}

    def _map_to_inputs(self, argument: Any, parameter: str) -> Mapping[str, Any]:
        if not isinstance(argument, Mapping):
            return {} if argument is None else dict.fromkeys(self.inputs, argument)
        with error_context(parameter):
            return {self._resolve_input_name(name): value for name, value in argument.items()}

    def _resolve_input_name(self, name: str) -> str:
        """The empty name means the first input."""
        name = name or next(iter(self.inputs), "")
        require(name in self.inputs, f"there is no input {name!r}; the inputs are {list(self.inputs)}")
        return name

    def _validate_inputs(self, inputs: ArrayLike | Mapping[str, ArrayLike]) -> dict[str, Array]:
        arrays = {}
        for key, data in inputs.items() if isinstance(inputs, Mapping) else [("", inputs)]:
            name = self._resolve_input_name(key)
            arrays[name] = validate_input(name, data, self.inputs[name])
        return dict(zip(arrays, move_to_common_device(self._device_name, *arrays.values()), strict=True))


def _get_layout(inputs: object) -> object:
    """Return all that validation reads from `inputs` if that is one NumPy array, and otherwise None."""
    if type(inputs) is not np.ndarray:
        return None
    return inputs.shape, inputs.strides, inputs.dtype, inputs.flags.aligned


def _validate_output_names(outputs: Any) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    names = tuple(as_list(outputs))
    require(names, "outputs is empty; name at least one, or pass None for the declared outputs")
    require(all(isinstance(name, str) for name in names), f"outputs must be names, not {outputs!r}")
    return names


def _extract_metadata(graph: Graph) -> dict[str, Any]:
    from besra.graph.operators.boxes import DetectionOutput, PriorBox

    specs = graph.inputs.items()
    # Many exports hard-code batch size 1 in their reshapes. SSD's layers have no batch axis to concatenate.
    has_unit_batch = all(spec.shape and spec.shape[0] == 1 for _, spec in specs)
    has_ssd_layers = any(isinstance(layer.op, DetectionOutput | PriorBox) for layer in graph.layers)
    return {
        "inputs": [(name, spec.shape, spec.dtype.str, spec.mean, float(spec.scale)) for name, spec in specs],
        "outputs": list(graph.outputs),
        "splits_batches": has_unit_batch and not has_ssd_layers,
    }


def _create_executor(
    model: ModelSource,
    device: Device,
    options: "CompileOptions | None",
    signatures: tuple[InputSignature, ...],
    outputs: tuple[str, ...] | None,
) -> Executor:
    request = signatures, outputs, options
    if (plan := model.load_plan(request, device)) is None:
        from besra.network.planning import build_plan, prepare_graph  # not imported by a warm start

        plan = build_plan(prepare_graph(model.graph, signatures, outputs), device, options)
        model.store_plan(request, device, plan)
    return Executor(plan, device)
