"""Constant folding of letterbox padding.

A row of a feature map is *blank* if its receptive field misses the frame. It then has the value that it has
for an input of only padding, which is computed at compile time, by the same kernels. At run time, a blank row
is filled with that value if a computed row reads it, and is otherwise left undefined.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from besra.compiler.cpu.row_skipping import restrict_pixels
from besra.compiler.cpu.scheduler import get_tile_size
from besra.compiler.linker import Linker
from besra.compiler.memory_planner import Address, add_constant, get_buffers
from besra.compiler.options import CompileOptions, CostModel
from besra.compiler.steps import (
    BlankRows,
    Consumer,
    HostStep,
    SkipCondition,
    Step,
    TaskMemory,
    find_consumers,
)
from besra.compiler.views import BlockedBuffer
from besra.devices import Device
from besra.devices.dlpack import is_packed
from besra.graph import Array
from besra.jit import Call
from besra.kernels.row_skipping import BlankMap
from besra.runtime.plan import ARENA, CONSTANTS

_MAX_RECEPTIVE_FRACTION = 0.42  # of the image height, for the last row; a 16:9 frame leaves 44% as padding
_MIN_ZERO_COPY_BYTES = 2**16
_MAX_TOTAL_BYTES = 2**30  # of the maps, which are computed whole, and before the plan's memory is checked


def fold_blank_rows(
    all_steps: list[Step | HostStep], device: Device, options: CompileOptions
) -> list[Step | HostStep]:
    """Set the conditions and `blank_rows` of the steps after a letterboxed image, and return all steps."""
    steps = [step for step in all_steps if isinstance(step, Step)]
    conditions, calls = _find_blank_steps(steps)
    if not conditions:
        return all_steps
    consumers, run_calls = find_consumers(steps), list[Call]()
    for step, values in zip(conditions, _compute_blank_maps(calls, device, options), strict=True):
        assert step.output
        condition = step.skip_condition = conditions[step]
        bounds = np.tile([condition.height, 0], (step.row_count, 1))
        for use in consumers[step.output]:
            _include_reads(bounds, use, conditions.get(use.step), condition.height, options.cost_model)
        if step.output.is_materialized:
            bounds[:] = 0, condition.height
        low, high = bounds.min(1), bounds[:, 1]  # an unread row gets empty bounds
        step.blank_rows = BlankRows(values, condition.with_bounds(low, high))
        run_calls += restrict_pixels(step, condition.active_row_prefix_sum, [range(step.output.width)])
    index = all_steps.index(image_step := next(iter(conditions)))
    return [*all_steps[:index], Step(image_step.layer, 1, lambda *_: run_calls, cycles=0), *all_steps[index:]]


def _find_blank_steps(steps: Sequence[Step]) -> tuple[dict[Step, SkipCondition], dict[Step, list[Call]]]:
    """Return the steps that may have blank rows, with the calls that compute them for an input of padding."""
    conditions, calls = dict[Step, SkipCondition](), dict[Step, list[Call]]()
    by_storage, writer_counts = dict[BlockedBuffer, SkipCondition](), Counter(x.output for x in steps)
    remaining_bytes = _MAX_TOTAL_BYTES
    for step in (x for x in steps if not x.skip_condition):  # a head's own condition saves more work
        output, memory = step.output, TaskMemory()
        if not output or writer_counts[output] > 1 or output.buffer.size > remaining_bytes:
            continue
        condition, emit = step.letterbox_padding or (_derive_condition(step, by_storage), step.emit)
        if not condition:
            continue
        step_calls = list(emit(memory, range(step.row_count)))
        if _reads_only_inputs(step, step_calls, memory):
            conditions[step], by_storage[output], calls[step] = condition, condition, step_calls
            remaining_bytes -= output.buffer.size
    return conditions, calls


def _derive_condition(step: Step, by_storage: Mapping[BlockedBuffer, SkipCondition]) -> SkipCondition | None:
    """Return the image rows that each output row depends on, unless they are too many to be all padding."""
    if not step.inputs or any(x.storage not in by_storage for x in step.inputs):
        return None
    sources = [by_storage[x.storage] for x in step.inputs]
    height = sources[0].height
    bounds = [
        [
            source.get_bounds(rows) if rows else (0, height)
            for rows in map(x.get_window, range(step.row_count))
        ]
        for x, source in zip(step.inputs, sources, strict=True)
    ]
    low, high = np.min(bounds, 0)[:, 0], np.max(bounds, 0)[:, 1]
    return sources[0].with_bounds(low, high) if height - low[-1] < _MAX_RECEPTIVE_FRACTION * height else None


def _reads_only_inputs(step: Step, calls: Sequence[Call], memory: TaskMemory) -> bool:
    """Any other operand, such as a pooled scale or a dynamic quantization range, may vary with the frame."""
    assert step.output
    known = {step.output.buffer, memory.allocate_scratch(0).buffer, *(x.storage.buffer for x in step.inputs)}
    buffers = {buffer for call in calls for argument in call.arguments for buffer in get_buffers(argument)}
    return all(buffer.constant is not None for buffer in buffers - known)


def _include_reads(
    bounds: Array, use: Consumer, condition: SkipCondition | None, height: int, costs: CostModel
) -> None:
    """Widen the `bounds` of each input row to the image rows for which `use` reads it."""
    if not condition:
        bounds[:] = 0, height
        return
    # Without pixel runs, a tile is computed whole. Its blank rows must be right, as threads share halo rows.
    reach = 0 if use.step.pixel_runs else get_tile_size(use.step, costs) - 1
    for y in range(use.step.row_count):
        low, high = condition.get_bounds(range(max(0, y - reach), y + reach + 1))
        rows = use.input.get_required_rows(range(y, y + 1))
        read = bounds[rows.start : max(rows.start, rows.stop)]
        read[:, 0], read[:, 1] = np.minimum(read[:, 0], low), np.maximum(read[:, 1], high)


class _ZeroCopyLinker(Linker):
    """Passes weights as arrays instead of copying them, for a program that runs only in this process."""

    def link_address(self, address: Address) -> Any:
        array = address.buffer.constant
        if array is None or array.nbytes < _MIN_ZERO_COPY_BYTES or not is_packed(array):
            return super().link_address(address)
        return array.reshape(-1).view(np.uint8)[address.offset :]


def _compute_blank_maps(
    calls: dict[Step, list[Call]], device: Device, options: CompileOptions
) -> Iterator[BlankMap]:
    """Run each step's `calls` in order, and yield its output."""
    stages = [[[(step, call) for call in step_calls]] for step, step_calls in calls.items()]
    linker = _ZeroCopyLinker(stages, range(1, len(stages) + 1))
    linked = [[list(map(linker.link_call, step_calls))] for step_calls in calls.values()]
    launcher = device.create_launcher(device.compile(linked, options.flush_denormals))
    launcher.reserve(ARENA, linker.arena_bytes)
    launcher.bind_constant(CONSTANTS, linker.pack_constants(device))
    for index, step in enumerate(calls):
        output = step.output
        assert output
        launcher.prepare_launch(index, index + 1)()
        words = launcher.read(linker.link_address(Address(output.buffer)), (output.buffer.size // 4,), "i4")
        shape = output.block_count, output.height, output.width, output.words_per_pixel
        yield _deduplicate(words.reshape(shape[0], -1)[:, : np.prod(shape[1:])].reshape(shape))


def _deduplicate(words: Array) -> BlankMap:
    """Keep the distinct rows and columns of [block, row, column, word]: a few more than the borders have."""
    indices = []
    for axis in (1, 2):
        first_indices: dict[bytes, int] = {}
        firsts = [first_indices.setdefault(x.tobytes(), i) for i, x in enumerate(np.moveaxis(words, axis, 0))]
        distinct, inverse = np.unique(firsts, return_inverse=True)
        words = words.take(distinct, axis)
        indices.append(inverse)
    offsets = [
        (x * words.strides[axis] // 4).astype(np.int32) for axis, x in zip((1, 2), indices, strict=True)
    ]
    return BlankMap(add_constant(words), words[0].size, *map(add_constant, offsets))
