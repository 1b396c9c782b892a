"""Shortens PoCL's compilation of each kernel, which is most of the time of the tests on OpenCL."""

import re
from functools import cache
from pathlib import Path

import pyopencl as cl

HEADER_PATH = Path("/usr/share/pocl/include/opencl-c.h")
INCLUDE_GUARD = "_OPENCL_H_"
PLATFORM_NAME = "Portable Computing Language"
_PUSH_MINSIZE = "#pragma clang attribute push(__attribute__((minsize)), apply_to = function)"
_POP_MINSIZE = "#pragma clang attribute pop"
_DECLARATION = re.compile(r"\w[\w ]* __ovld [\w ]*?(\w+) ?\([^()]*\);")


@cache
def parse_header():
    """Return each line but comments and includes, with the name of the function that it declares, or None."""
    text = re.sub(r"/\*.*?\*/|(//|#include)[^\n]*", "", HEADER_PATH.read_text(), flags=re.DOTALL)
    matches = ((line, _DECLARATION.fullmatch(line)) for line in text.splitlines() if line)
    return [(line, match and match[1]) for line, match in matches]


def wrap_source(source):
    """Prepend the header without the functions that `source` does not name, and optimize for size."""
    names = {None, *re.findall(r"\w+", source)}
    lines = [line for line, name in parse_header() if name in names]
    return "\n".join([f"#undef {INCLUDE_GUARD}", *lines, _PUSH_MINSIZE, "#line 1", source, _POP_MINSIZE])


def install(patch):
    """PoCL otherwise parses all of the header's declarations twice for each kernel."""

    class Program(cl.Program):
        def __init__(self, context, source):
            self.is_trimmed = context.devices[0].platform.name == PLATFORM_NAME and HEADER_PATH.exists()
            super().__init__(context, wrap_source(source) if self.is_trimmed else source)

        def build(self, options):
            return super().build([*options, f"-D{INCLUDE_GUARD}"] if self.is_trimmed else options)

    patch.setattr(cl, "Program", Program)
