"""The CPU's command buffer: a program's stages as an array of 64-bit words.

The buffer starts with the offset of each stage. A stage is its task count and the offset of each task.
A task is a flag that flushes denormals, its calls, and two zeros. A call is a kernel's address, the call's
length, the clock ticks of its last timed run, the two words of `Call.skip_if_equal`, and its arguments.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from besra.devices.interface import Program, Stage, Symbol
from besra.jit import Call, KernelSpecialization

# The offsets of a call's fields.
LENGTH, TICKS, SKIP_IF_EQUAL, ARGUMENTS = 1, 2, 3, 5


def encode_program(
    stages: Sequence[Stage],
    compile_kernel: Callable[[KernelSpecialization], tuple[str, bytes]],
    flush_denormals: bool,
) -> Program:
    """An array argument is encoded as its address, so it must outlive the program."""
    words, code = [0] * len(stages), dict[str, bytes]()
    relocations: dict[str, list[int]] = defaultdict(list)
    for stage_index, stage in enumerate(stages):
        words[stage_index] = len(words)
        words += [len(stage)] + [0] * len(stage)
        for task_index, task in enumerate(stage):
            words[words[stage_index] + 1 + task_index] = len(words)
            words.append(flush_denormals)
            for call in task:
                name, code[name] = compile_kernel(call.specialization)
                header: list[Any] = [Symbol(name), ARGUMENTS + len(call.arguments), 0, *call.skip_if_equal]
                for word in header + encode_arguments(call):
                    if isinstance(word, Symbol):
                        relocations[word.name].append(len(words))
                    words.append(word.offset if isinstance(word, Symbol) else word)
            words += [0, 0]
    return Program(
        {name: np.frombuffer(object_file, np.uint8) for name, object_file in code.items()},
        np.array(words, np.int64),
        {name: np.array(offsets, np.int64) for name, offsets in relocations.items()},
    )


def encode_arguments(call: Call) -> list[Any]:
    return [x.ctypes.data if isinstance(x, np.ndarray) else x for x in call.arguments]


def iterate_call_offsets(words: Sequence[int], first_stage: int, stop_stage: int) -> Iterator[int]:
    for stage in words[first_stage:stop_stage]:
        for task in words[stage + 1 : stage + 1 + words[stage]]:
            offset = task + 1
            while words[offset + LENGTH]:
                yield offset
                offset += words[offset + LENGTH]
