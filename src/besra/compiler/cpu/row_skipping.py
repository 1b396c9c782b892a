"""Skips the rows that a frame does not need.

A kernel computes a prefix sum over a mask of active rows, so two of its entries are equal exactly if no row
between them is active. A call that carries such a pair is skipped if they are equal. There are two uses:

- A head's branch runs after the prefix sum, and only near its active rows: those with a score that may exceed
  the threshold, with an anchor that NMS kept, or inside a mask's box.
- `blank_rows` skips the rows that depend only on letterbox padding.

A step with `pixel_runs` also skips pixels within a call, by a list of runs that is built for each frame.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from besra.compiler.memory_planner import Address, add_constant, allocate_buffer
from besra.compiler.steps import (
    ConsumerTable,
    HostStep,
    SkipCondition,
    Step,
    StepInput,
    TaskMemory,
    find_consumers,
)
from besra.jit import Call
from besra.kernels.row_skipping import ActiveColumns, PixelRuns, fill_blank_rows, find_pixel_runs


def defer_head_branches(steps: Sequence[Step | HostStep]) -> list[Step | HostStep]:
    """Return the steps with each head branch moved after its prefix sum, and set its `skip_condition`s."""
    order = list(steps)
    native_steps = [step for step in steps if isinstance(step, Step)]
    consumers = find_consumers(native_steps)
    for decoder in (step for step in native_steps if step.active_rows):
        branch = _mark_head_branch(native_steps, consumers, decoder)
        order = [step for step in order if step not in branch]
        order[order.index(decoder) : order.index(decoder)] = branch
    return order


def emit_tile(step: Step, memory: TaskMemory, rows: range) -> Iterator[Call]:
    """Yield the calls for `rows`, made skippable."""
    calls, condition = step.emit(memory, rows), step.skip_condition
    if not condition:
        yield from calls
        return
    entries = condition.get_entries(rows)
    yield from (call._replace(skip_if_equal=entries) for call in calls)
    if (blank := step.blank_rows) and step.output:
        operands = blank.values, condition.operand, blank.required.operand, memory.get_word_map(step.output)
        blocks = step.get_output_blocks(memory)
        call = fill_blank_rows(*operands, blocks.start, blocks.stop, rows.start, rows.stop)
        yield call._replace(skip_if_equal=blank.required.get_entries(rows))


def restrict_pixels(step: Step, prefix_sums: Address, columns: Sequence[range]) -> Iterator[Call]:
    """Replace the step's `pixel_runs`, if it has any, and yield the call that must fill them before it runs.

    `columns` has the columns of the output that each column of `prefix_sums` needs. See `ActiveColumns`.
    """
    if step.pixel_runs and (output := step.output) and step.skip_condition:
        # Runs must ascend, but an empty range, which reads only padding, may start anywhere.
        bounds = np.array([(x.start, x.stop) for x in columns], np.int32).clip(0, output.width)
        starts, stops = map(add_constant, (np.minimum.accumulate(bounds[::-1, 0])[::-1], bounds[:, 1]))
        max_run_count = output.height * len(columns)
        step.pixel_runs = PixelRuns(table := allocate_buffer(4 * (1 + 2 * max_run_count)))
        mask = step.skip_condition.operand, ActiveColumns(prefix_sums, len(columns), starts, stops)
        yield find_pixel_runs(*mask, output.height, output.width, table)


def _mark_head_branch(steps: Sequence[Step], consumers: ConsumerTable, decoder: Step) -> list[Step]:
    """Set the conditions of the steps that only `decoder` needs. Return them after one that finds runs."""
    assert decoder.active_rows
    prefix_sum, height = decoder.active_rows
    cell_prefix_sums, width = decoder.active_cells or (prefix_sum, 1)
    branch = _find_branch(steps, consumers, decoder)
    rows = _propagate_ranges(branch, consumers, decoder, height, StepInput.get_required_rows)
    columns = _propagate_ranges(branch, consumers, decoder, width, StepInput.get_required_columns)
    calls = list[Call]()
    for step in branch:
        is_required = np.array([[y in required for required in rows[step]] for y in range(step.row_count)])
        # An unused row gets the bounds [0, height).
        low, high = is_required.argmax(1), height - is_required[:, ::-1].argmax(1)
        step.skip_condition = SkipCondition(prefix_sum, height, low, high)
        calls += restrict_pixels(step, cell_prefix_sums, columns[step])
    return [Step(decoder.layer, 1, lambda *_: calls, cycles=0), *branch] if calls else branch


def _find_branch(steps: Sequence[Step], consumers: ConsumerTable, decoder: Step) -> list[Step]:
    members = [decoder]
    for step in reversed(steps):
        uses = consumers[step.output]
        if step.can_use_ring and uses and all(use.step in members for use in uses):
            members.insert(0, step)
    return members[:-1]


def _propagate_ranges(
    branch: Sequence[Step],
    consumers: ConsumerTable,
    decoder: Step,
    size: int,
    get_required: Callable[[StepInput, range], range],
) -> dict[Step, list[range]]:
    """Return the indices that each step must compute along an axis, for each mask index below `size`."""
    required = {decoder: [range(index, index + 1) for index in range(size)]}
    for step in reversed(branch):
        uses = consumers[step.output]
        ranges = [[x and get_required(use.input, x) for x in required[use.step]] for use in uses]
        intervals = np.array([[(x.start, x.stop) for x in row] for row in ranges])
        required[step] = list(map(range, intervals[..., 0].min(0), intervals[..., 1].max(0)))
    return required
