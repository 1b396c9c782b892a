"""Readers that convert model files to graphs.

A file's type is detected from its magic bytes or, failing that, its suffix. Each parser is imported
lazily, since the import takes longer than an entire warm start.
"""

import importlib
import re
import shlex
from collections.abc import Iterable, Sequence
from enum import Enum

from besra.errors import Error, error_context, require
from besra.graph import Graph
from besra.support.files import LoadedFile, PathName

_REMEDY = "pass an ONNX or TFLite file, a frozen TensorFlow graph, or both files of a Caffe or Darknet model"


class _FileType(Enum):
    ONNX = "ONNX"
    PROTOTXT = "Caffe prototxt"
    CAFFEMODEL = "Caffe weights"
    CFG = "Darknet cfg"
    WEIGHTS = "Darknet weights"
    FROZEN = "frozen graph (.pb)"
    PBTXT = "TensorFlow pbtxt"
    TFLITE = "TFLite"
    PYTORCH = "PyTorch"
    UNKNOWN = "unknown"


_FORMATS = {
    "onnx": (_FileType.ONNX,),
    "caffe": (_FileType.PROTOTXT, _FileType.CAFFEMODEL),
    "darknet": (_FileType.CFG, _FileType.WEIGHTS),
    "tensorflow": (_FileType.FROZEN, _FileType.PBTXT),
    "tflite": (_FileType.TFLITE,),
}
"""Each reader's package, and the file types that its `read_graph` takes. Only the first is required."""

_TEXT = rb"\A(?:[^#\x00-\x08\x0e-\x1f]|#[^\r\n\x00-\x08\x0e-\x1f]*+)*?"
"""Matches any text, up to a position outside a comment."""

_SIGNATURES = {
    # Field 1 is the IR version; the producer's name, or a later field, follows.
    _FileType.ONNX: rb"\A\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]",
    # Text up to the first layer.
    _FileType.PROTOTXT: _TEXT + rb"\blayers?\s*:?\s*\{",
    _FileType.CFG: _TEXT + rb"\[\s*net(work)?\s*\]",
    _FileType.PBTXT: _TEXT + rb"\bnode\s*:?\s*\{",
    # The first node and its name.
    _FileType.FROZEN: rb"(?s)\A\n.{1,5}\n.{1,200}\x12.(Placeholder|Const)",
    # A zip archive whose first member is a pickle.
    _FileType.PYTORCH: rb"(?s)\APK\x03\x04.{,300}/data\.pkl",
    _FileType.TFLITE: rb"(?s)\A....TFL3",
}

_SUFFIXES = {
    ".onnx": _FileType.ONNX,
    ".prototxt": _FileType.PROTOTXT,
    ".caffemodel": _FileType.CAFFEMODEL,
    ".pt": _FileType.PYTORCH,
    ".pth": _FileType.PYTORCH,
    ".cfg": _FileType.CFG,
    ".weights": _FileType.WEIGHTS,
    ".pb": _FileType.FROZEN,
    ".pbtxt": _FileType.PBTXT,
    ".tflite": _FileType.TFLITE,
}

_FAILED_DOWNLOADS = {
    rb"\Z": "the file is empty; download or export it again",
    rb"version https://git-lfs": "the file is a Git LFS pointer; run `git lfs pull` to fetch the model",
    rb"(?is)(\xef\xbb\xbf)?(\s|<[!?].*?>)*+<(html|head|body|error)\b|\s*<!doctype html|40\d: ": (
        "the file is a web page, not the model; download the raw file"
    ),
}
"""What a failed download leaves under the model's file name, and the error message for each."""

_HEADER_BYTES = 1 << 16
"""Enough to skip any license text at the top of a prototxt."""


def read_model(model: PathName | LoadedFile, config: PathName | LoadedFile | None = None) -> Graph:
    """Read a model from one file, or from two in either order."""
    files = [LoadedFile.read(path) for path in (model, config) if path is not None]
    format_name, first, rest = arrange_files(files)
    try:
        return importlib.import_module(f"besra.formats.{format_name}").read_graph(first, *rest)
    except MemoryError as error:
        raise Error(f"{first}: there is not enough memory to read the model") from error


def arrange_files(files: Sequence[LoadedFile]) -> tuple[str, LoadedFile, list[LoadedFile | None]]:
    """Return the format's name, its required file, and its optional ones, as its reader takes them."""
    file_types = [_detect_file_type(file) for file in files]
    known = set(file_types) - {_FileType.UNKNOWN}
    with error_context(" and ".join(map(str, files))):
        require(known, f"the format is not recognized; {_REMEDY}")
        names = [name for name, parts in _FORMATS.items() if known <= set(parts)]
        parts = _FORMATS[names[0]] if names else ()
        require(len(parts) != 1 or len(files) == 1, "a model in this format is a single file; omit config")
        is_consistent = names and len(set(file_types)) == len(file_types)
        require(is_consistent, f"the files do not form one model; {_REMEDY}")
        # Weights have no signature, so an unknown file is assumed to complete the known one.
        by_type = dict(zip(file_types, files, strict=True))
        first, *rest = [by_type.get(file_type) or by_type.get(_FileType.UNKNOWN) for file_type in parts]
        if not first:
            raise Error(f"the {parts[0].value} is missing; pass both files, one of them as config")
    return names[0], first, rest


def detect_format(files: Iterable[LoadedFile]) -> str:
    """Return the format's name, such as "caffe", or "" if no file is recognized."""
    file_types = set(map(_detect_file_type, files))
    return next((name for name, parts in _FORMATS.items() if file_types & set(parts)), "")


def is_hog_model(file: LoadedFile) -> bool:
    """Return whether `file` is a HOG model, in besra's JSON format or in OpenCV's."""
    header = file.content[:_HEADER_BYTES]
    # A protobuf can start with the bytes of a line break and a brace.
    is_text = not re.search(rb"[\x00-\x08\x0e-\x1f]", header)
    return is_text and bool(re.match(rb"(?s)(\xef\xbb\xbf)?\s*(\{|[<%].*(opencv_storage|-hog))", header))


def _detect_file_type(file: LoadedFile) -> _FileType:
    """Return the file's type. Raise `Error` for a file that cannot be part of a network."""
    path, header = file.path, bytes(file.content[:_HEADER_BYTES])
    with error_context(path):
        for pattern, message in _FAILED_DOWNLOADS.items():
            require(not re.match(pattern, header), message)
        require(
            not is_hog_model(file), "the file is a HOG model or other JSON; only besra.Detector accepts those"
        )
        by_content = [file_type for file_type, pattern in _SIGNATURES.items() if re.match(pattern, header)]
        # Browsers and download tools append suffixes, as in deploy.prototxt.txt and model.onnx.1.
        by_name = [_SUFFIXES[suffix] for suffix in map(str.lower, path.suffixes[::-1]) if suffix in _SUFFIXES]
        file_type = [*by_content, *by_name, _FileType.UNKNOWN][0]
        require(
            file_type is not _FileType.PYTORCH,
            "the file is a PyTorch checkpoint; export it to ONNX first. For an Ultralytics model, run "
            f"`yolo export model={shlex.quote(str(path))} format=onnx`; for any other, use torch.onnx.export",
        )
        is_archive = header.startswith((b"PK\x03\x04", b"\x1f\x8b"))
        require(not is_archive, "the file is an archive; unpack it first")
        return file_type
