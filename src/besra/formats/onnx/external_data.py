"""External data: tensors that are stored in files next to the model."""

from collections.abc import Iterator

from besra.errors import error_context, require
from besra.formats.onnx.messages import Proto
from besra.support.files import LoadedFile

_EXTERNAL = 1  # of TensorProto.DataLocation
_MAX_ALIASED_BYTES = 2**30
"""How far the tensors' total size may exceed the files'. A plan packs each alias of a range again."""


def load_external_data(graph: Proto, file: LoadedFile, views: dict[int, memoryview]) -> None:
    """Add the data of the graph's initializers to `views`, by index, and inline that of any other tensors."""
    total_bytes = 0
    for index, tensor in enumerate(_iterate_tensors(graph)):
        if tensor.data_location == _EXTERNAL:
            with error_context(f"tensor {tensor.name!r}"):
                content = _read_range({entry.key: entry.value for entry in tensor.external_data}, file)
                total_bytes += len(content)
                if total_bytes > _MAX_ALIASED_BYTES:
                    limit = _MAX_ALIASED_BYTES + sum(len(x.content) for x in file.companions.values())
                    require(total_bytes <= limit, "too many tensors alias one range; export the model again")
            if index < len(graph.initializer):
                views[index] = content
            else:
                tensor.raw_data = bytes(content)


def _read_range(entries: dict[str, str], file: LoadedFile) -> memoryview:
    name = entries.get("location")
    offset = entries.get("offset", "0")
    length = entries.get("length")
    is_valid = name and all(isinstance(text, str) for text in entries.values())
    require(
        is_valid and all(text.isdecimal() and len(text) < 20 for text in (offset, length or "0")),
        "external_data has an invalid location, offset or length; export the model again",
    )
    data = file.read_companion(str(name))
    end = int(offset) + int(length) if length else len(data.content)
    require(end <= len(data.content), f"{data} is truncated, or belongs to another model; download it again")
    return memoryview(data.content)[int(offset) : end]


def _iterate_tensors(graph: Proto) -> Iterator[Proto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        if attribute.HasField("g"):
            yield from _iterate_tensors(attribute.g)
