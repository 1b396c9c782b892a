"""Scans a prototxt without a schema, to find the undeclared fields that protobuf skips.

>>> net, layer = scan_fields('name: "net" layer { odd_param { size: [1, 2.5] mode: UP } }', "layer")
>>> get_custom_params(layer)
{'size': [1, 2.5], 'mode': 'UP'}
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from google.protobuf import text_format


class RawField(NamedTuple):
    path: tuple[str, ...]
    tokens: list[list[str]]
    """The tokens of each value. A nested message has none, and a string may have several."""


def scan_fields(text: str, list_name: str) -> list[list[RawField]]:
    """Return the fields that well-formed `text` sets at the top level, followed by those of each layer."""
    groups: list[list[RawField]] = [[]]
    parents: list[str] = []
    values: list[list[str]] = []
    name = previous = ""
    for token, next_token in pairwise([*_tokenize(text), ""]):
        if token in ("{", "<"):
            parents.append(name)
            if parents == [list_name]:
                groups.append([])
        elif token in ("}", ">"):
            name = parents.pop()
        elif next_token in (":", "{", "<") and token not in (":", "[", ","):
            name, values = token, []
            if parents[:1] == [list_name]:
                groups[-1].append(RawField((*parents[1:], name), values))
            elif parents or name != list_name:
                groups[0].append(RawField((*parents, name), values))
        elif token not in (":", "[", "]", ",", ";"):
            if previous.endswith(("'", '"')):  # adjacent string literals are concatenated
                values[-1].append(token)
            else:
                values.append([token])
        previous = token
    return groups


def get_custom_params(layer: list[RawField]) -> dict[str, Any]:
    """Return the fields of all `*_param` messages as OpenCV passes them: repeated ones as lists."""
    params: dict[str, list[Any]] = defaultdict(list)
    for path, tokens in layer:
        if path[0].endswith("_param") and tokens:
            params[path[-1]] += [_parse_value(" ".join(value)) for value in tokens]
    return {name: values if len(values) > 1 else values[0] for name, values in params.items()}


def _parse_value(text: str) -> Any:
    tokenizer = text_format.Tokenizer([text])
    for consume in (tokenizer.ConsumeInteger, tokenizer.ConsumeFloat, tokenizer.ConsumeString):
        with suppress(text_format.ParseError):
            return consume()
    return {"true": True, "false": False}.get(text.lower(), text)


def _tokenize(text: str) -> Iterator[str]:
    tokenizer = text_format.Tokenizer(text.split("\n"))
    while not tokenizer.AtEnd():
        yield tokenizer.token
        tokenizer.NextToken()
