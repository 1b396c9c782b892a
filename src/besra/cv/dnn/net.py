"""cv2.dnn.Net"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from besra.cv import binding, settings
from besra.cv.binding import (
    ArrayResult,
    Overload,
    Size,
    apply_defaults,
    as_mat,
    as_names,
    as_scalar,
    to_result,
)
from besra.cv.dnn.backends import select_device
from besra.cv.dnn.blobs import CV_32F
from besra.cv.dnn.constants import DNN_BACKEND_DEFAULT, DNN_TARGET_CPU
from besra.cv.dnn.regions import zero_scores
from besra.cv.dnn.structure import INPUT_LAYER, AddedLayer, NetStructure
from besra.devices import open_device
from besra.errors import require
from besra.formats import detect_format
from besra.formats.diagnostics import UnsupportedError
from besra.graph import FLOAT, Array
from besra.network.network import Network
from besra.ops.arrays import as_array, as_integer, as_number
from besra.support.files import LoadedFile
from besra.support.validation import is_nonstring_iterable

if TYPE_CHECKING:
    from besra.cv.dnn.costs import LayerCost


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral)


def _is_name(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _is_name_list(value: Any) -> bool:
    return is_nonstring_iterable(value) and all(isinstance(x, str) for x in value)


def _is_array_list(value: Any) -> bool:
    return value is None or (is_nonstring_iterable(value) and not any(isinstance(x, str) for x in value))


_FORWARD_OVERLOADS: list[Overload] = [
    {"outputName": _is_name},
    {"outputBlobs": _is_array_list, "outputName": _is_name},
    {"outBlobNames": _is_name_list, "outputBlobs": _is_array_list},
]
_SHAPE_OVERLOADS: list[Overload] = [{"netInputShapes": np.iterable}, {"netInputShape": np.iterable}]
_COST_OVERLOADS: list[Overload] = [
    *_SHAPE_OVERLOADS,
    *({"layerId": _is_integer, **x} for x in _SHAPE_OVERLOADS),
]


@dataclass
class Layer:
    name: str
    type: str
    _structure: NetStructure = field(repr=False, compare=False)
    _outputs: tuple[str, ...] = ()

    @property
    def blobs(self) -> tuple[Array, ...]:
        """Copies of the learned parameters. Assign a list to replace them."""
        return tuple(blob.copy() for blob in self._structure.get_blobs(self.name))

    @blobs.setter
    def blobs(self, blobs: Sequence[Any]) -> None:
        require(
            isinstance(blobs, list | tuple), f"blobs must be a list of arrays, not {type(blobs).__name__}"
        )
        with np.errstate(over="ignore"):
            arrays = [binding.to_mat(as_mat(blob, "blob").astype(FLOAT, order="C")) for blob in blobs]
        self._structure.set_blobs(self.name, arrays)

    def outputNameToIndex(self, outputName: str) -> int:
        if self.name != INPUT_LAYER:
            return 0
        return self._outputs.index(outputName) if outputName in self._outputs else -1


@dataclass(frozen=True)
class _ForwardRecord:
    """The arguments and the duration of a call to `Network.run`."""

    arguments: tuple[Any, ...]
    signature: object
    """The output names, the number of layers and the input shapes."""
    nanoseconds: int


class Net:
    """As in OpenCV, layer 0 is the input, and `getLayerNames` omits it."""

    def __init__(self, files: Sequence[LoadedFile] = ()) -> None:
        self.structure = NetStructure(files)
        self.applies_region_nms = True
        """Whether Region layers run NMS themselves. A DetectionModel disables it."""
        self._backend, self._target = DNN_BACKEND_DEFAULT, DNN_TARGET_CPU
        self._device = select_device(self._backend, self._target)
        self._cached_network: tuple[object, Network] | None = None
        self._aliases: tuple[str, ...] = ()
        self._shapes: dict[str, Sequence[int | None]] = {}
        self._blobs: dict[str, Array] = {}
        self._means: dict[str, Any] = {}
        self._scales: dict[str, float] = {}
        self._last_run: _ForwardRecord | None = None
        self._time_fractions: dict[object, Array] = {}
        try:
            if files:
                self.structure.get_model()
        except UnsupportedError:  # an unknown Caffe or TensorFlow layer may still be registered
            if detect_format(files) not in ("caffe", "tensorflow"):
                raise

    def empty(self) -> bool:
        return not (self.structure.files or self.structure.is_edited)

    def setPreferableBackend(self, backendId: int) -> None:
        self._backend = backendId

    def setPreferableTarget(self, targetId: int) -> None:
        self._target = targetId

    def enableFusion(self, fusion: bool) -> None:
        """Do nothing: besra decides what to fuse, and every layer's output remains available."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Do nothing: besra selects the convolution algorithm."""

    def setInputsNames(self, inputBlobNames: Sequence[str]) -> None:
        """Rename the inputs, in declaration order."""
        self._aliases = as_names(inputBlobNames, "inputBlobNames")
        self.structure.set_input_count(len(self._aliases))

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """Set the default input size of a `Model`. Inputs of other shapes still run."""
        lengths = as_array(shape, "shape")
        require(lengths.ndim == 1 and lengths.dtype.kind in "iu", f"shape must be integers, not {shape}")
        self._shapes[self._resolve_input_name(inputName)] = lengths.tolist()

    def get_declared_size(self) -> Size:
        """Return the (width, height) of the first input, or (0, 0) if it is unknown."""
        name = self._resolve_input_name("")
        shape = self._shapes.get(name) or self.structure.get_metadata("inputs").get(name) or ()
        return (shape[3], shape[2]) if len(shape) == 4 and shape[2] and shape[3] else (0, 0)

    @apply_defaults
    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1.0, mean: Any = None) -> None:
        """Copy `blob` as an input. The layers receive (blob - mean) * scalefactor."""
        name = self._resolve_input_name(name)
        array = as_mat(blob, "blob")
        means = as_scalar(mean, "mean")
        scale, *_ = as_scalar(as_number(scalefactor, "scalefactor"), "scalefactor")
        channels = array.shape[1] if array.ndim > 1 else 1
        with np.errstate(over="ignore"):
            self._blobs[name] = array.astype(np.uint8 if array.dtype == np.uint8 else FLOAT, order="C")
        self._means[name] = means[:channels] if any(means) else 0.0
        self._scales[name] = scale

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the network. Without a name, the layer is the last.

        - `forward([outputName])` returns the layer's first output.
        - `forward(outputBlobs[, outputName])` returns a tuple of all its outputs.
        - `forward(outBlobNames[, outputBlobs])` returns a tuple of each named layer's first output.
        """
        arguments = binding.bind_overload("forward", args, kwargs, *_FORWARD_OVERLOADS)
        self._device = select_device(self._backend, self._target)
        if "outBlobNames" in arguments:
            results = self._run_network(as_names(arguments["outBlobNames"], "outBlobNames"))
            return binding.store_results(results, arguments.get("outputBlobs"))
        name = arguments.get("outputName") or next(reversed(self._layer_types), "")
        if "outputBlobs" in arguments:
            return self._run_network(tuple(self.structure.get_tensor_names(name)))
        return self._run_network((name,))[0]

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """Return all the outputs of each named layer."""
        groups = list(map(self.structure.get_tensor_names, as_names(outBlobNames, "outBlobNames")))
        self._device = select_device(self._backend, self._target)
        results = iter(self._run_network(tuple(name for group in groups for name in group)))
        return tuple(tuple(next(results) for _ in group) for group in groups)

    def getPerfProfile(self) -> tuple[int, Array]:
        """Return the nanoseconds of the last `forward`, in total and per layer. Fused layers report 0.

        The per-layer fractions come from one extra run for each combination of outputs and input shapes.
        """
        if not (run := self._last_run):
            return 0, np.zeros(len(self.getLayerNames()))
        if run.signature not in self._time_fractions:
            self._time_fractions[run.signature] = self._measure_time_fractions(run)
        return run.nanoseconds, self._time_fractions[run.signature] * run.nanoseconds

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(self._layer_types)

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({*self._layer_types.values(), self.getLayer(0).type}))

    def getLayersCount(self, layerType: str) -> int:
        return list(self._layer_types.values()).count(layerType)

    def getLayerId(self, layer: str) -> int:
        names = [INPUT_LAYER, *self._layer_types]
        return names.index(layer) if layer in names else -1

    def getLayer(self, layerId: int | str | None = None, *, layerName: str | None = None) -> Layer:
        key = layerId if layerName is None else layerName
        index = self.getLayerId(key) if isinstance(key, str) else as_integer(key, "layerId")
        require(0 <= index <= len(self._layer_types), f"there is no layer {key!r}; see getLayerNames()")
        if index == 0:
            inputs = self._aliases or (self._get_network().inputs if self.structure.files else ())
            return Layer(INPUT_LAYER, "__NetInputLayer__", self.structure, tuple(inputs))
        return Layer(*list(self._layer_types.items())[index - 1], self.structure)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self.structure.output_names)

    def getUnconnectedOutLayers(self) -> ArrayResult:
        return to_result(list(map(self.getLayerId, self.getUnconnectedOutLayersNames())), np.int32)

    @apply_defaults
    def getParam(
        self, layer: int | str | None = None, numParam: int = 0, *, layerName: str | None = None
    ) -> Array:
        blobs = self.getLayer(layer, layerName=layerName).blobs
        return blobs[_as_blob_index(numParam, blobs)]

    def setParam(
        self,
        layer: int | str | None = None,
        numParam: Any = None,
        blob: Any = None,
        *,
        layerName: str | None = None,
    ) -> None:
        target = self.getLayer(layer, layerName=layerName)
        blobs = list(target.blobs)
        blobs[_as_blob_index(numParam, blobs)] = blob
        target.blobs = blobs

    def addLayer(self, name: str, type: str, dtype: int, params: Mapping[str, Any]) -> int:
        """Add a layer without inputs, and return its id. `type` and `params` are checked at `forward`."""
        require(isinstance(name, str) and isinstance(type, str), "name and type must be strings")
        require(as_integer(dtype, "dtype") == CV_32F, f"dtype must be CV_32F, not {dtype!r}")
        require(isinstance(params, Mapping), f"params must be a dict, not {params!r}")
        self.structure.add_layer(name, AddedLayer(type, dict(params)))
        return len(self._layer_types)

    def addLayerToPrev(self, name: str, type: str, dtype: int, params: Mapping[str, Any]) -> int:
        """Add a layer that reads the first output of the last one, and return its id."""
        previous = next(reversed(self._layer_types), INPUT_LAYER)
        layer_id = self.addLayer(name, type, dtype, params)
        self.structure.connect(previous, 0, name, 0)
        return layer_id

    def connect(self, outPin: str, inpPin: str) -> None:
        """Connect a layer's output to an added layer's input. A pin is "layer" or "layer.index"."""
        self.structure.connect(*self._parse_pin(outPin), *self._parse_pin(inpPin))

    def registerOutput(self, outputName: str, layerId: int, outputPort: int) -> int:
        """Make an output of a layer an output of the network, and return the id under its new name."""
        source, port = self.getLayer(layerId).name, as_integer(outputPort, "outputPort")
        if (source, port) != (outputName, 0):
            self.addLayer(outputName, "Identity", CV_32F, {})
            self.structure.connect(source, port, outputName, 0)
        self.structure.registered_outputs.add(outputName)
        return self.getLayerId(outputName)

    def getLayersShapes(self, *args: Any, **kwargs: Any) -> tuple[Array, tuple[Any, ...], tuple[Any, ...]]:
        """For the inputs' shapes, return the layer ids, and each layer's input shapes and output shapes."""
        costs = self._compute_costs(binding.bind_overload("getLayersShapes", args, kwargs, *_SHAPE_OVERLOADS))
        return (
            np.arange(len(costs), dtype=np.int32),
            tuple(tuple(np.array(shape, np.int32) for shape in cost.input_shapes) for cost in costs),
            tuple(tuple(np.array(shape, np.int32) for shape in cost.output_shapes) for cost in costs),
        )

    def getFLOPS(self, *args: Any, **kwargs: Any) -> int:
        """Take ([layerId,] netInputShapes), and return OpenCV's estimate of the operations."""
        arguments = binding.bind_overload("getFLOPS", args, kwargs, *_COST_OVERLOADS)
        return sum(cost.flops for cost in self._compute_costs(arguments))

    def getMemoryConsumption(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Take ([layerId,] netInputShapes), and return the bytes of the weights and of the outputs."""
        costs = self._compute_costs(
            binding.bind_overload("getMemoryConsumption", args, kwargs, *_COST_OVERLOADS)
        )
        return sum(cost.weight_bytes for cost in costs), sum(cost.output_bytes for cost in costs)

    @property
    def _layer_types(self) -> dict[str, str]:
        return self.structure.layer_types

    def _compute_costs(self, arguments: Mapping[str, Any]) -> list["LayerCost"]:
        """Return the cost of the layer that `arguments` select, or else of every layer."""
        from besra.cv.dnn.costs import compute_costs  # not imported on a warm start

        self.structure.require_weights()
        shapes = arguments.get("netInputShapes", arguments.get("netInputShape"))
        costs = compute_costs(self.structure.get_view(), binding.as_shapes(shapes, "netInputShapes"))
        if "layerId" not in arguments:
            return costs
        return [costs[self.getLayerId(self.getLayer(arguments["layerId"]).name)]]

    def _parse_pin(self, pin: str) -> tuple[str, int]:
        """Return a layer's name and an index. The empty name and the inputs' names mean the input layer."""
        require(isinstance(pin, str), f"a pin must be a layer's name, not {pin!r}")
        if pin in self._aliases:
            return INPUT_LAYER, self._aliases.index(pin)
        name, separator, index = pin.rpartition(".")
        if self.getLayerId(pin) >= 0 or not (separator and index.isdecimal()):
            name, index = pin, "0"
        return self.getLayer(name or INPUT_LAYER).name, int(index)

    def _get_network(self) -> Network:
        model = self.structure.get_model()
        key = model, self._device, settings.threads
        if not self._cached_network or self._cached_network[0] != key:
            self._cached_network = key, Network(model, open_device(*self._device, settings.threads))
        return self._cached_network[1]

    def _resolve_input_name(self, name: str) -> str:
        inputs = list(self._get_network().inputs)
        names = dict(zip(self._aliases or inputs, inputs, strict=False))
        require(not name or name in names, f"there is no input {name!r}; the inputs are {list(names)}")
        return names[name] if name else inputs[0]

    def _run_network(self, names: tuple[str, ...]) -> tuple[Array, ...]:
        require(self._blobs, "the Net has no input; call setInput before forward")
        self.structure.require_weights()
        start = time.perf_counter_ns()
        arguments = dict(self._blobs), names, dict(self._means), dict(self._scales)
        results = self._get_network().run(*arguments)
        for name, (threshold, iou) in self.structure.get_metadata("regions").items():
            if name in results:
                zero_scores(results[name], threshold, iou if self.applies_region_nms else 0)
        signature = names, len(self._layer_types), *(blob.shape for blob in self._blobs.values())
        self.structure.has_run = True
        self._last_run = _ForwardRecord(arguments, signature, time.perf_counter_ns() - start)
        return tuple(binding.to_mat(results[name].astype(FLOAT, copy=False)) for name in names)

    def _measure_time_fractions(self, run: _ForwardRecord) -> Array:
        blobs, *options = run.arguments
        sources = self.structure.get_metadata("sources")
        indices = {
            name: index for index, name in enumerate([*sources, *self.getLayerNames()[len(sources) :]])
        }
        seconds = np.zeros(len(self._layer_types))
        for layer, duration in self._get_network().profile(blobs, 1, *options):
            # The time of a layer that OpenCV would not list is attributed to the last layer.
            seconds[indices.get(layer.name, -1)] += duration
        return seconds / (seconds.sum() or 1)


def _as_blob_index(value: Any, blobs: Sequence[Array]) -> int:
    index = as_integer(value, "numParam")
    require(0 <= index < len(blobs), f"numParam is {index}, but the layer has {len(blobs)} blobs")
    return index
