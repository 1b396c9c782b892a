"""Loads a model into each library. This code runs in that library's worker process."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from besra.detect.detector import Detector
from besra.devices import parse_device_name
from besra.graph import Array, Shape
from besra.network.network import load

Tensors: TypeAlias = Mapping[str, Array]


class EngineRequest(NamedTuple):
    """The model to load. `keywords` are those of `besra.load`, or of `Detector` for `load_detector`."""

    path: Path
    keywords: Mapping[str, Any]
    input_shapes: Mapping[str, Shape]
    device: str
    precision: str
    threads: int


class LoadedEngine(NamedTuple):
    run: Callable[[Any], Tensors]
    device: str
    """Where it runs, which is the CPU if a peer does not support the requested device."""


EngineLoader: TypeAlias = Callable[[EngineRequest], LoadedEngine | None]
"""Returns None if the library has no such precision on the device."""


def load_network(request: EngineRequest) -> LoadedEngine:
    network = load(request.path, **request.keywords, **_get_settings(request))
    return LoadedEngine(network.run, request.device)


def load_detector(request: EngineRequest) -> LoadedEngine:
    detector = Detector(request.path, **request.keywords, **_get_settings(request))
    return LoadedEngine(lambda frame: {"xyxy": detector(frame).xyxy}, request.device)


def _get_settings(request: EngineRequest) -> dict[str, Any]:
    return {"device": request.device, "precision": request.precision, "threads": request.threads}


def load_onnxruntime(request: EngineRequest) -> LoadedEngine | None:
    if request.precision == "half":  # it would need a converted file
        return None
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # which it reads when it is imported
    import onnx
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = request.threads, 4
    # Like besra, it may specialize for the input shapes.
    for value in onnx.load(request.path, "protobuf", load_external_data=False).graph.input:
        for dim, length in zip(
            value.type.tensor_type.shape.dim, request.input_shapes.get(value.name, ()), strict=False
        ):
            if dim.dim_param:
                options.add_free_dimension_override_by_name(dim.dim_param, length)
    (kind, index), cuda = parse_device_name(request.device), "CUDAExecutionProvider"
    has_cuda = kind == "cuda" and cuda in onnxruntime.get_available_providers()
    providers = [(cuda, {"device_id": index, "use_tf32": 0})] * has_cuda + [("CPUExecutionProvider", {})]
    session = onnxruntime.InferenceSession(request.path, options, providers)
    names = [output.name for output in session.get_outputs()]
    return LoadedEngine(
        lambda inputs: dict(zip(names, session.run(None, inputs), strict=True)),
        request.device if cuda in session.get_providers() else "cpu",
    )


def load_openvino(request: EngineRequest) -> LoadedEngine | None:
    # Importing its model converter sends a usage event. With these entries, both imports fail harmlessly.
    sys.modules.update(dict.fromkeys(["openvino.tools.ovc", "openvino_telemetry"]))  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    is_gpu = request.device != "cpu" and any(name.startswith("GPU") for name in core.available_devices)
    device, hint = "GPU" if is_gpu else "CPU", "f32"
    if request.precision == "half":
        capabilities = core.get_property(device, "OPTIMIZATION_CAPABILITIES")
        if not (
            hints := [hint for name, hint in (("BF16", "bf16"), ("FP16", "f16")) if name in capabilities]
        ):
            return None
        hint = hints[0]
    model = core.read_model(request.path)
    if model.is_dynamic():
        model.reshape({name: list(shape) for name, shape in request.input_shapes.items()})
    threading = {} if is_gpu else {"INFERENCE_NUM_THREADS": request.threads, "ENABLE_CPU_PINNING": False}
    compiled = core.compile_model(model, device, {"INFERENCE_PRECISION_HINT": hint, **threading})
    infer = compiled.create_infer_request().infer
    names = [(name, index) for index, output in enumerate(compiled.outputs) for name in output.get_names()]

    def run(inputs: Tensors) -> Tensors:
        outputs = infer(inputs, share_inputs=True, share_outputs=True)
        return {name: outputs[index] for name, index in names}

    return LoadedEngine(run, device.lower())


PEERS: dict[str, EngineLoader] = {"onnxruntime": load_onnxruntime, "openvino": load_openvino}
"""By the name of the module, which must be installed."""
