"""The readNet functions. They share one reader, which detects the format from a file's content."""

from os import PathLike
from pathlib import Path
from typing import Any

from besra.cv.dnn.net import Net
from besra.errors import Error, require
from besra.support.files import LoadedFile

_SUFFIXES = {
    "caffe": (".prototxt", ".caffemodel"),
    "darknet": (".cfg", ".weights"),
    "tensorflow": (".pb", ".pbtxt"),
    "onnx": (".onnx", ""),
    "tflite": (".tflite", ""),
}
"""The file suffixes assigned to buffers, in the argument order of each framework's reader."""


def readNet(
    model: Any = None,
    config: Any = None,
    framework: Any = None,
    *,
    bufferModel: Any = None,
    bufferConfig: Any = None,
    engine: int | None = None,
) -> Net:
    """Accept (model, config) as paths in either order, or (framework, model, config) with buffers."""
    if _is_buffer(config) and isinstance(model, str) and model.lower() in _SUFFIXES:
        framework, bufferModel, bufferConfig = model, config, _coalesce(framework, bufferConfig)
    elif bufferModel is None:
        return _read_net("", model, config)
    framework = str(framework or model).lower()
    require(framework in _SUFFIXES, f"framework must be one of {', '.join(_SUFFIXES)}, not {framework!r}")
    if framework in ("caffe", "darknet"):
        return _read_net(framework, bufferConfig, bufferModel)
    return _read_net(framework, bufferModel, bufferConfig)


def readNetFromCaffe(
    prototxt: Any = None, caffeModel: Any = None, *, bufferProto: Any = None, bufferModel: Any = None
) -> Net:
    return _read_net("caffe", _coalesce(prototxt, bufferProto), _coalesce(caffeModel, bufferModel))


def readNetFromDarknet(
    cfgFile: Any = None, darknetModel: Any = None, *, bufferCfg: Any = None, bufferModel: Any = None
) -> Net:
    return _read_net("darknet", _coalesce(cfgFile, bufferCfg), _coalesce(darknetModel, bufferModel))


def readNetFromTensorflow(
    model: Any = None, config: Any = None, *, bufferModel: Any = None, bufferConfig: Any = None
) -> Net:
    return _read_net("tensorflow", _coalesce(model, bufferModel), _coalesce(config, bufferConfig))


def readNetFromONNX(onnxFile: Any = None, engine: int | None = None, *, buffer: Any = None) -> Net:
    """`engine` selects one of OpenCV 5's engines, and is ignored."""
    return _read_net("onnx", _coalesce(onnxFile, buffer), None)


def readNetFromTFLite(model: Any = None, engine: int | None = None, *, bufferModel: Any = None) -> Net:
    return _read_net("tflite", _coalesce(model, bufferModel), None)


def _coalesce(first: Any, second: Any) -> Any:
    return second if first is None else first


def _is_buffer(source: Any) -> bool:
    return source is not None and not isinstance(source, str | PathLike)


def _read_net(framework: str, first: Any, second: Any) -> Net:
    sources = zip((first, second), _SUFFIXES.get(framework, ("", "")), strict=True)
    files = [_as_file(source, suffix) for source, suffix in sources if not _is_absent(source)]
    require(files, "model is missing or empty; pass its path or its bytes")
    return Net(files)


def _is_absent(source: Any) -> bool:
    return source is None or (hasattr(source, "__len__") and not len(source))


def _as_file(source: Any, suffix: str) -> LoadedFile:
    if not _is_buffer(source):
        return LoadedFile.read(source)
    try:
        return LoadedFile(Path(f"buffer{suffix}"), memoryview(source).tobytes())
    except TypeError:
        raise Error(f"expected a file's path or its bytes, not {type(source).__name__}") from None
