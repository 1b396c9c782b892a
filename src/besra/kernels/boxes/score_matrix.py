"""Multi-class NMS of a [row, class] score matrix, for `DetectionOutput` and `BoxWithNMSLimit`.

With a limit on detections, only the highest scores matter. So each iteration selects the top k, decodes their
boxes, and runs NMS on them. If that reaches the limit with scores above all excluded ones, the result is
exact, and the later iterations, whose k is larger, do nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from besra.jit import F32Ptr, Float, I32Ptr, I64Ptr, Int, Value, Variable, f32, i32, i64, kernel, loop, when
from besra.jit.intrinsics import clamp
from besra.kernels.arithmetic import exp
from besra.kernels.boxes.geometry import Box, decode_center_size
from besra.kernels.boxes.ranking import EMPTY_KEY, KeySorter, decode_index, decode_score, encode_key, pack_key

PENDING = -1


@dataclass(frozen=True)
class PriorEncodedBoxes:
    """Boxes as offsets from SSD priors."""

    loc: F32Ptr
    prior_stride: Int
    class_stride: Int
    """0 if the classes share their locations."""
    priors: F32Ptr
    variances: F32Ptr | None
    """None if they are already encoded in the offsets."""
    max_x: Float | None
    """With `max_y`, the limit to which boxes are clipped, if any."""
    max_y: Float | None
    size_offset: Float
    center_size: bool
    transposed: bool

    def load_box(self, first_row: Value, row: Value, class_id: Value) -> Box:
        t = list(Box.load(self.loc + (first_row + row) * self.prior_stride + class_id * self.class_stride))
        if self.transposed:
            t = [t[1], t[0], t[3], t[2]]
        if self.variances is not None:
            t = [x * variance for x, variance in zip(t, Box.load(self.variances + row * 4), strict=True)]
        prior = Box.load(self.priors + row * 4)
        if self.center_size:
            size = [prior.x2 - prior.x1 + self.size_offset, prior.y2 - prior.y1 + self.size_offset]
            center = [prior.x1 + size[0] * 0.5, prior.y1 + size[1] * 0.5]
            box = decode_center_size(center, t[:2], size, list(map(exp, t[2:])), size)
        else:
            box = Box(*(corner + x for corner, x in zip(prior, t, strict=True)))
        return box if self.max_x is None or self.max_y is None else box.clip(self.max_x, self.max_y)


@dataclass(frozen=True)
class PerClassBoxes:
    """Decoded boxes: [row, class, 4]."""

    boxes: F32Ptr
    class_count: Int

    def load_box(self, first_row: Value, row: Value, class_id: Value) -> Box:
        return Box.load(self.boxes + ((first_row + row) * self.class_count + class_id) * 4)


@dataclass(frozen=True)
class SizeFilter:
    """Accepts a box whose sides are at least `min_size`, and whose center is in the image."""

    min_size: Float
    image_width: Float
    image_height: Float

    def accepts_box(self, box: Box) -> Value:
        width, height = box.x2 - box.x1 + 1, box.y2 - box.y1 + 1
        is_inside = (box.x1 + width * 0.5 < self.image_width) & (box.y1 + height * 0.5 < self.image_height)
        return (width >= self.min_size) & (height >= self.min_size) & is_inside


@dataclass(frozen=True)
class ScoreMatrix:
    scores: F32Ptr
    class_count: Int
    boxes: PriorEncodedBoxes | PerClassBoxes
    row_starts: I32Ptr
    """[image + 1]: each image's first row."""
    kept_keys: I64Ptr
    """Each image's kept keys, from its first score's offset. A key's index is class * row count + row."""
    kept_counts: I32Ptr
    """[image]: the number of kept keys, or `PENDING`."""

    def get_row_range(self, image: Value) -> tuple[Value, Value]:
        """Return the first row of `image`, and its row count."""
        return self.row_starts[image].to(i64), (self.row_starts[image + 1] - self.row_starts[image]).to(i64)

    def iterate_kept(
        self, image: Value, sorter: KeySorter | None
    ) -> Iterator[tuple[Value, Value, Value, Box]]:
        """Yield (class_id, row, score, box) by descending score. With a `sorter`, group them by class."""
        first_row, row_count = self.get_row_range(image)
        count = self.kept_counts[image].to(i64)
        keys = self.kept_keys + first_row * self.class_count
        if sorter:
            order = sorter.scratch + count
            for i in loop(count):
                order[i] = pack_key(decode_index(keys[i]) // row_count, i)
            sorter.sort(order, count, upper_only=True)
        for i in loop(count):
            key = keys[decode_index(order[i]) if sorter else i]
            class_id, row = decode_index(key) // row_count, decode_index(key) % row_count
            yield class_id, row, decode_score(key), self.boxes.load_box(first_row, row, class_id)


@dataclass(frozen=True)
class TopKCandidates:
    """One iteration's candidates, sorted by class and row."""

    keys: I64Ptr
    """The best excluded key, or `EMPTY_KEY`, and then each candidate's index."""
    boxes: F32Ptr
    scores: F32Ptr
    class_ids: I32Ptr
    count: I32Ptr


@kernel
def initialize_batch(
    splits: I32Ptr, batch_size: Int, row_count: Int, row_starts: I32Ptr, kept_counts: I32Ptr
) -> None:
    """Write the prefix sum of `splits`, truncated at `row_count`, and mark every image as pending."""
    row_starts[0] = 0
    for i in loop(batch_size):
        row_starts[i + 1] = row_starts[i] + clamp(splits[i], 0, row_count.to(i32) - row_starts[i])
        kept_counts[i] = PENDING


@kernel
def commit_if_exact(
    matrix: ScoreMatrix,
    image: Int,
    keys: I64Ptr,
    indices: I64Ptr,
    scores: F32Ptr,
    count: I32Ptr,
    max_count: Int,
) -> None:
    """Commit the NMS result for `TopKCandidates.keys`, unless an excluded candidate could have changed it."""
    with when(matrix.kept_counts[image] == PENDING):
        kept_keys = matrix.kept_keys + matrix.get_row_range(image)[0] * matrix.class_count
        kept_count = count[0].to(i64)
        last_key = Variable(EMPTY_KEY)
        for i in loop(kept_count):
            last_key.set(encode_key(scores[i], keys[1 + indices[i]]))
            kept_keys[i] = last_key
        with when((keys[0] == EMPTY_KEY) | (kept_count == max_count) & (last_key < keys[0])):
            matrix.kept_counts[image] = count[0]


@kernel
def write_detection_output(
    matrix: ScoreMatrix,
    batch_size: Int,
    sorter: KeySorter | None,
    rows: F32Ptr,
    padded_count: Int,
    count: I32Ptr,
) -> None:
    """Write the result of `DetectionOutput`, padded with zeros to `padded_count` rows."""
    index = Variable(0)
    for image in loop(batch_size):
        for class_id, _, score, box in matrix.iterate_kept(image, sorter):
            row = rows + index * 7
            row[0], row[1], row[2] = image.to(f32), class_id.to(f32), score
            box.store(row + 3)
            index += 1
    for i in loop(index * 7, padded_count * 7):
        rows[i] = 0
    count[0] = index.to(i32)


@kernel
def write_nms_limit_outputs(
    matrix: ScoreMatrix,
    batch_size: Int,
    sorter: KeySorter,
    scores: F32Ptr,
    boxes: F32Ptr,
    class_ids: I32Ptr,
    splits: I32Ptr,
    keeps: I32Ptr,
    keeps_size: I32Ptr,
    count: I32Ptr,
) -> None:
    """Write the results of `BoxWithNMSLimit`."""
    index = Variable(0)
    for i in loop(batch_size * matrix.class_count):
        keeps_size[i] = 0
    for image in loop(batch_size):
        splits[image] = matrix.kept_counts[image]
        for class_id, row, score, box in matrix.iterate_kept(image, sorter):
            scores[index] = score
            class_ids[index] = class_id.to(i32)
            keeps[index] = row.to(i32)
            box.store(boxes + index * 4)
            keeps_size[image * matrix.class_count + class_id] += 1
            index += 1
    count[0] = index.to(i32)
