"""The kernels of `DecodeBoxes`: score thresholding and box decoding for a dense head.

Nearly every anchor is background. So a prefilter compares the raw logits with a bound derived from the
score threshold, and only the anchors that pass it have their activations computed and their boxes decoded.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from besra.graph.operators.heads import ANCHOR_WIDTH, Activation, BoxCoder, ScoreTransform
from besra.jit import F32Ptr, Float, I32Ptr, Int, Pointer, U8Ptr, Value, Variable, kernel, literal
from besra.jit.control import loop, when
from besra.jit.gpu_intrinsics import grid_stride_range
from besra.jit.intrinsics import any_lane, iota, maximum, minimum, prefix_mask, reduce_lanes, sqrt, where
from besra.jit.ir import f32, i32, i64
from besra.kernels.arithmetic import cos, exp, log, power, sigmoid, sin, tanh
from besra.kernels.boxes.geometry import Box, decode_center_size, shift_point
from besra.kernels.feature_map import get_float_pointer
from besra.support.integers import next_power_of_two

_SAFETY_FACTOR = 0.999  # keeps the bound conservative despite rounding


@dataclass(frozen=True)
class HeadOperand:
    """One of a head's outputs, with `width` values for each anchor of each cell."""

    base: F32Ptr
    cell_stride: Int
    offsets: I32Ptr
    """[anchor, width]: the offsets from the cell's address."""
    width: Int
    is_half: bool = False

    def get_cell(self, cell: Value) -> Pointer:
        return get_float_pointer(self.base, self.is_half) + cell * self.cell_stride

    def get_values(self, cell: Value, anchor: Value) -> "_AnchorValues":
        return _AnchorValues(self.get_cell(cell), self.offsets + anchor * self.width)


@dataclass(frozen=True)
class PrefilterRuns:
    """The logits that the prefilter tests for each anchor, as contiguous runs of at most one vector."""

    starts: I32Ptr
    """[anchor, count]: the offsets from the cell's address."""
    lengths: I32Ptr
    count: Int


@dataclass(frozen=True)
class CandidateBuffers:
    boxes: F32Ptr
    scores: F32Ptr
    class_ids: I32Ptr
    anchor_indices: I32Ptr
    count: I32Ptr


@dataclass(frozen=True)
class AnchorLevel:
    """The grid of anchors of one pyramid level."""

    anchors: F32Ptr
    height: Int
    width: Int
    anchors_per_cell: Int
    first_anchor: Int
    """The total anchor count of the previous levels."""
    first_slot: Int
    slot_count: Int
    """The level's rows in the output, where that is not compacted."""
    input_width: Float
    input_height: Float
    active_row_prefix_sum: I32Ptr | None
    """[1 + height]: the running count of the rows in which an anchor passes the prefilter."""
    active_cell_prefix_sums: I32Ptr | None
    """[1 + height, width]: the same for the cells of each column."""

    @property
    def is_compacted(self) -> bool:
        """A GPU has no prefix sum, and reserves rows of the output for each anchor or tile."""
        return self.active_row_prefix_sum is not None

    def iterate_cells(self, start: Value, stop: Value) -> Iterator[Value]:
        """Yield the cells in [start, stop), except the inactive ones."""
        row_counts, cell_counts = self.active_row_prefix_sum, self.active_cell_prefix_sums
        if row_counts is None or cell_counts is None:
            yield from loop(start, stop)
            return
        for y in loop(start // self.width, (stop + self.width - 1) // self.width):
            with when(row_counts[y + 1] != row_counts[y]):
                for cell in loop(maximum(y * self.width, start), minimum((y + 1) * self.width, stop)):
                    with when(cell_counts[cell + self.width] != cell_counts[cell]):
                        yield cell

    def load_anchor(self, cell: Value, index: Value) -> list[Value]:
        fields = range(ANCHOR_WIDTH)
        return [self.anchors[(cell * self.anchors_per_cell + index) * ANCHOR_WIDTH + i] for i in fields]


@dataclass(frozen=True)
class _AnchorValues:
    base: Pointer
    offsets: Pointer

    def __getitem__(self, index: Value | int) -> Value:
        return self.base[self.offsets[index]]

    def iterate_vectors(self, start: Value | int, stop: Value, lanes: int) -> Iterator[tuple[Value, Value]]:
        """Yield vectors of indices, relative to `start`, and of values. Lanes past `stop` are -inf."""
        for first in loop(start, stop, lanes):
            mask = prefix_mask(stop - first, lanes)
            values = self.base.gather(self.offsets.load(first, lanes, mask), mask)
            yield iota(lanes) + (first - start).to(i32), where(mask, values, -math.inf)

    def find_max(self, start: Value | int, stop: Value, lanes: int) -> tuple[Value, Value]:
        """Return the maximum, and its first index relative to `start`."""
        maxima = Variable(literal(-math.inf, f32.vector(lanes)))
        argmax = Variable(literal(0, i32.vector(lanes)))
        for indices, values in self.iterate_vectors(start, stop, lanes):
            argmax.set(where(values > maxima, indices, argmax))
            maxima.set(maximum(values, maxima))
        max_value = reduce_lanes(maximum, maxima.get())
        return max_value, reduce_lanes(minimum, where(maxima == max_value, argmax, 2**31 - 1))

    def sum_exp(self, stop: Value, shift: Value, lanes: int) -> Value:
        """Return the sum of exp(value - shift)."""
        total = Variable(literal(0, f32.vector(lanes)))
        for _, values in self.iterate_vectors(0, stop, lanes):
            total += exp(values - shift)
        return reduce_lanes(Value.__add__, total.get())


@kernel
def count_active_cells(
    logits: HeadOperand,
    runs: PrefilterRuns,
    level: AnchorLevel,
    threshold: F32Ptr,
    transform: ScoreTransform,
    lanes: int,
) -> None:
    """Write the prefix sums of `level`. Most rows have no active cell, so each is first tested as a whole."""
    row_counts, cell_counts = level.active_row_prefix_sum, level.active_cell_prefix_sums
    assert row_counts is not None and cell_counts is not None
    bound, width = _compute_logit_bound(threshold[0], transform), level.width

    def test_row(y: Value) -> Iterator[tuple[Value, Value]]:
        for anchor in loop(level.anchors_per_cell):
            yield from _apply_prefilter(logits, runs, y * width, width, anchor, bound, transform, lanes)

    row_counts[0] = 0
    for x in loop(width):
        cell_counts[x] = 0
    for y in loop(level.height):
        is_row_active = _has_passing_lane(test_row(y), lanes)
        row_counts[y + 1] = row_counts[y] + is_row_active.to(i32)
        for cell in loop(y * width, (y + 1) * width, lanes):
            mask = prefix_mask((y + 1) * width - cell, lanes)
            cell_counts.store(cell + width, cell_counts.load(cell, lanes, mask), mask)
        with when(is_row_active):
            for cell, passes in test_row(y):
                with when(any_lane(passes)):
                    cell_counts[cell + width] = cell_counts[cell] + 1


@dataclass(frozen=True)
class LevelDecoder:
    """The operands of one level, and the steps that single-label and multi-label decoding share."""

    boxes: HeadOperand
    classes: HeadOperand
    objectness: HeadOperand | None
    angles: HeadOperand | None
    runs: PrefilterRuns
    level: AnchorLevel
    threshold: F32Ptr
    class_mask: U8Ptr
    result: CandidateBuffers
    coder: BoxCoder
    transform: ScoreTransform
    lanes: int

    def iterate_anchors(self, cells: Iterable[Value], min_score: Value) -> Iterator[tuple[Value, Value]]:
        """Yield the cell, and the index within it, of each anchor that may score `min_score` or more."""
        logits, bound = self.objectness or self.classes, _compute_logit_bound(min_score, self.transform)
        for cell in cells:
            for i in loop(self.level.anchors_per_cell):
                tests = _apply_prefilter(logits, self.runs, cell, 1, i, bound, self.transform, self.lanes)
                with when(_has_passing_lane(tests, self.lanes)):
                    yield cell, i

    def create_scorer(self, cell: Value, index: Value) -> Callable[[Value], Value]:
        """Return the function from an anchor's class logits to their scores."""
        transform, weight = self.transform, literal(1, f32)
        objectness_exponent, class_exponent = transform.exponents
        if self.objectness and transform.objectness:
            objectness = apply_activation(transform.objectness, self.objectness.get_values(cell, index)[0])
            weight = _raise_to(objectness, objectness_exponent)
        if transform.classes != "softmax":
            return lambda x: _raise_to(apply_activation(transform.classes, x), class_exponent) * weight
        logits = self.classes.get_values(cell, index)
        shift, _ = logits.find_max(0, self.classes.width, self.lanes)
        total = logits.sum_exp(self.classes.width, shift, self.lanes)
        return lambda x: _raise_to(exp(x - shift) / total, class_exponent) * weight

    def load_first_slot(self) -> Variable:
        """Return the number of candidates that the previous levels appended to a compacted output."""
        slot = Variable(0)
        with when((self.level.first_anchor > 0) & self.level.is_compacted):
            slot.set(self.result.count[0].to(i64))
        return slot

    def clear_slot(self, slot: Value) -> None:
        self.result.scores[slot], self.result.class_ids[slot] = math.nan, 0

    def store_candidate(self, slot: Value, cell: Value, index: Value, class_id: Value, score: Value) -> None:
        coder, level, result = self.coder, self.level, self.result
        deltas, anchor = self.boxes.get_values(cell, index), level.load_anchor(cell, index)
        if coder.box_sets > 1:
            deltas = _AnchorValues(deltas.base, deltas.offsets + class_id * (4 * len(coder.bins)))
        box = _decode_box(deltas, anchor, (level.input_width, level.input_height), coder)
        if self.angles:
            row = _rotate_box(box, self.angles.get_values(cell, index)[0], anchor, coder)
        else:
            row = list(box.clip(*coder.clip_size) if coder.clip_size else box)
        for column, value in enumerate(row):
            result.boxes[slot * len(row) + column] = value
        result.scores[slot], result.class_ids[slot] = score, class_id
        result.anchor_indices[slot] = (level.first_anchor + cell * level.anchors_per_cell + index).to(i32)

    def store_count(self, next_slot: Value) -> None:
        level = self.level
        for _ in grid_stride_range(1):
            count = next_slot if level.is_compacted else level.first_slot + level.slot_count
            self.result.count[0] = count.to(i32)


@kernel
def decode_top_classes(decoder: LevelDecoder) -> None:
    """Append each anchor of a level whose top class scores above the threshold."""
    level, min_score, slot = decoder.level, decoder.threshold[0], decoder.load_first_slot()
    cell_count = level.height * level.width

    def get_reserved_slot(cell: Value, index: Value) -> Value:
        return level.first_slot + cell * level.anchors_per_cell + index

    def iterate_cleared_cells() -> Iterator[Value]:
        for cell in grid_stride_range(cell_count):
            for index in loop(level.anchors_per_cell):
                decoder.clear_slot(get_reserved_slot(cell, index))
            yield cell

    cells = (
        level.iterate_cells(literal(0, i64), cell_count) if level.is_compacted else iterate_cleared_cells()
    )
    for cell, index in decoder.iterate_anchors(cells, min_score):
        logits, first_class = decoder.classes.get_values(cell, index), int(decoder.transform.has_background)
        max_logit, class_id = logits.find_max(first_class, decoder.classes.width, decoder.lanes)
        score = decoder.create_scorer(cell, index)(max_logit)
        with when((score > min_score) & (decoder.class_mask[class_id] != 0)):
            target = slot if level.is_compacted else get_reserved_slot(cell, index)
            decoder.store_candidate(target, cell, index, class_id, score)
            slot += 1
    decoder.store_count(slot)


def _compute_logit_bound(threshold: Value, transform: ScoreTransform) -> Value:
    """Return the value that a prefilter logit must exceed if the score is to exceed `threshold`."""
    activation = transform.objectness or transform.classes
    exponent = transform.exponents[not transform.objectness]
    probability = _raise_to(threshold, 1 / exponent) * _SAFETY_FACTOR
    if activation == "softmax" and not transform.has_background:
        return literal(-math.inf, f32)
    return probability if activation == "none" else log(probability / (1 - probability))


def _apply_prefilter(
    logits: HeadOperand,
    runs: PrefilterRuns,
    first_cell: Value,
    cell_count: Value | int,
    anchor: Value,
    bound: Value,
    transform: ScoreTransform,
    lanes: int,
) -> Iterator[tuple[Value, Value]]:
    """Yield each of `cell_count` cells once for each of the anchor's runs, with the lanes that pass."""
    has_background = transform.classes == "softmax" and transform.has_background and not transform.objectness
    for run in loop(anchor * runs.count, (anchor + 1) * runs.count):
        start, mask = runs.starts[run], prefix_mask(runs.lengths[run], lanes)
        for index in loop(cell_count):
            # A class's softmax probability is at most sigmoid(logit - background logit).
            cell = first_cell + index
            limit = bound + logits.get_values(cell, anchor)[0] if has_background else bound
            yield cell, mask & (logits.get_cell(cell).load(start, lanes, mask) > limit)


def _has_passing_lane(tests: Iterable[tuple[Value, Value]], lanes: int) -> Value:
    union = Variable(prefix_mask(0, lanes))
    for _, passes in tests:
        union.set(union | passes)
    return any_lane(union)


def apply_activation(activation: Activation, x: Value) -> Value:
    return sigmoid(x) if activation == "sigmoid" else x


def _raise_to(x: Value, exponent: float) -> Value:
    return x if exponent == 1 else sqrt(x) if exponent == 0.5 else power(x, literal(exponent, f32))


def _decode_box(
    deltas: _AnchorValues, anchor: list[Value], input_size: tuple[Value, Value], coder: BoxCoder
) -> Box:
    center, step, size = (anchor[i : i + 2] for i in (0, 2, 4))
    bins = coder.bins
    t = [_decode_dfl(deltas, i * len(bins), bins) if len(bins) > 1 else deltas[i] for i in range(4)]
    shift, scale = t[:2], t[2:]
    match coder.kind:
        case "corners":
            return Box(*shift_point(center, shift, step), *shift_point(center, scale, step))
        case "distances":
            return Box(*shift_point(center, [-x for x in shift], step), *shift_point(center, scale, step))
        case "offsets":
            shift = [x * coder.variances[0] for x in shift]
            scale = [exp(x * coder.variances[1]) for x in scale]
        case "darknet":
            shift = [sigmoid(x) - 0.5 for x in shift]
            scale = list(map(exp, scale))
        case "yolov5":
            shift = [sigmoid(x) - 0.5 for x in shift]
            scale = [4 * x * x for x in map(sigmoid, scale)]
        case "tanh_sigmoid":
            shift = list(map(tanh, shift))
            scale = list(map(sigmoid, scale))
            size = list(input_size)
    return decode_center_size(center, shift, step, scale, size)


def _rotate_box(box: Box, angle: Value, anchor: list[Value], coder: BoxCoder) -> list[Value]:
    if coder.angle == "sigmoid":
        angle = (sigmoid(angle) - 0.25) * math.pi
    x, y = (box.x1 + box.x2) * 0.5, (box.y1 + box.y2) * 0.5
    if coder.kind == "distances":
        dx, dy, cosine, sine = x - anchor[0], y - anchor[1], cos(angle), sin(angle)
        x, y = dx * cosine - dy * sine + anchor[0], dx * sine + dy * cosine + anchor[1]
    return [x, y, box.x2 - box.x1, box.y2 - box.y1, angle]


def _decode_dfl(logits: _AnchorValues, start: int, bins: tuple[float, ...]) -> Value:
    """Return the softmax expectation of `bins` (distribution focal loss), in one vector of any width."""
    lanes = max(2, next_power_of_two(len(bins)))
    mask = prefix_mask(len(bins), lanes)
    values = where(mask, logits.base.gather(logits.offsets.load(start, lanes, mask), mask), -math.inf)
    exponentials = exp(values - reduce_lanes(maximum, values))
    weighted = exponentials * literal(bins + (0,) * (lanes - len(bins)), f32)
    return reduce_lanes(Value.__add__, weighted) / reduce_lanes(Value.__add__, exponentials)
