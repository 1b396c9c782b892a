"""The sections of a cfg file.

>>> net, layer = read_cfg("[net]\\n[route]\\nlayers = -1, 8  # two inputs")
>>> str(layer), layer.get_ints("layers"), layer.get_int("groups", 1)
('[route] at line 2', [-1, 8], 1)
"""

import math
from dataclasses import dataclass, field

from besra.errors import Error, require
from besra.formats.diagnostics import require_text

_ALIASES = {"network": "net", "conv": "convolutional", "conn": "connected", "max": "maxpool"}
_ALIASES |= {"avg": "avgpool", "soft": "softmax"}

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Section:
    type: str
    line: int
    options: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"[{self.type}] at line {self.line}"

    def get_floats(self, key: str, default: list[float] | None = None) -> list[float]:
        """Return a comma-separated list. Without a `default`, the option is required."""
        if key not in self.options:
            if default is None:
                raise Error(f"option {key} is missing; add a line `{key}=`")
            return default
        try:
            values = [float(item) for item in self.options[key].rstrip(", ").split(",")]
        except ValueError:
            values = [math.nan]
        require(all(abs(x) <= _INT32_MAX for x in values), self._format_error(key, "comma-separated numbers"))
        return values

    def get_ints(self, key: str) -> list[int]:
        values = self.get_floats(key)
        require(all(x == int(x) for x in values), self._format_error(key, "integers"))
        return list(map(int, values))

    def get_float(self, key: str, default: float) -> float:
        value, *rest = self.get_floats(key, [default])
        require(not rest, self._format_error(key, "one number"))
        return value

    def get_int(self, key: str, default: int, minimum: int = 1) -> int:
        value = self.get_float(key, default)
        require(value % 1 == 0 and value >= minimum, self._format_error(key, f"an integer >= {minimum}"))
        return int(value)

    def get_flag(self, key: str) -> bool:
        return self.get_float(key, 0) != 0

    def _format_error(self, key: str, expected: str) -> str:
        return f"{key} must be {expected}, got {self.options.get(key)!r}"


def read_cfg(text: str) -> list[Section]:
    """Return the [net] section, followed by one section for each layer."""
    require_text(text, "cfg")
    sections: list[Section] = []
    for line_number, raw_line in enumerate(text.split("\n"), start=1):
        line = raw_line.partition("#")[0].partition(";")[0].strip().lower()
        key, is_option, value = map(str.strip, line.partition("="))
        if line.startswith("[") and line.endswith("]"):
            name = line[1:-1].strip()
            sections.append(Section(_ALIASES.get(name, name), line_number))
        elif line:
            require(
                is_option and sections,
                f"line {line_number}: expected [section], then key=value, got {raw_line.strip()[:40]!r}; "
                "correct the line, or download the file again if it is truncated",
            )
            if value:
                sections[-1].options.setdefault(key, value)  # as in Darknet, the first duplicate wins
    require(sections and sections[0].type == "net", "the first section must be [net]")
    require(sections[1:], "the file has no layers; download it again if it is truncated")
    return sections
