"""The interface through which identification and the graph builder use every kind of head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from besra.detect.heads.functions import HeadFunction
from besra.detect.image_input import ImageInputSpec
from besra.detect.recipe import Recipe, Size
from besra.errors import Error
from besra.graph import FLOAT, Array, Graph, Pin
from besra.graph.operators.detections import KeypointCoder
from besra.graph.operators.heads import BoxCoder, DecodeBoxes, HeadLevel, ScoreTransform, flatten_anchors
from besra.graph.operators.nms import MAX_CANDIDATES
from besra.graph.reference.iou import BoxConvention


class DecodedRows(NamedTuple):
    """A head's results for each of its anchors or rows, in input pixels."""

    boxes: Array
    """[N, 4] corners, or [N, 5] rotated boxes."""
    scores: Array
    class_indices: Array
    keypoints: Array | None = None
    keypoint_confidence: Array | None = None
    coefficients: Array | None = None
    prototypes: Array | None = None


class Predictions(NamedTuple):
    """A dense head's tensors. A head without a grid, such as an SSD's, has one level of one column."""

    levels: list[HeadLevel[Pin]]
    box_coder: BoxCoder
    score_transform: ScoreTransform
    anchors: Array
    keypoint_coder: KeypointCoder | None = None
    """Set if the levels' attributes are keypoints."""
    prototypes: Pin | None = None
    """[1, coefficients, rows, columns]. Set if the levels' attributes are mask coefficients."""

    @property
    def box_tensors(self) -> list[Pin]:
        """The operands of `DecodeBoxes`."""
        return [pin for level in self.levels for pin in level._replace(attributes=None).present]

    @property
    def attributes(self) -> list[Pin]:
        return [level.attributes for level in self.levels if level.attributes]

    @property
    def attribute_width(self) -> int:
        if self.prototypes:
            return self.prototypes.shape[1]
        return self.keypoint_coder.width if self.keypoint_coder else 0

    @property
    def tensors(self) -> list[Pin]:
        return [*self.box_tensors, *self.attributes, *filter(None, [self.prototypes])]

    @property
    def is_consistent(self) -> bool:
        """Whether the tensors' shapes agree with each other, the coders and the anchors."""
        try:
            if self.count_classes_and_anchors()[1] != len(self.anchors):
                return False
        except Error:
            return False
        box_shapes, width = [level.boxes.shape for level in self.levels], self.attribute_width
        expected = [(1, x[1] // self.box_coder.width * width, *x[2:]) for x in box_shapes if width]
        return [pin.shape for pin in self.attributes] == expected

    def map_pins(self, function: Callable[[Pin], Pin]) -> "Predictions":
        levels = [level.map_items(function) for level in self.levels]
        return self._replace(levels=levels, prototypes=self.prototypes and function(self.prototypes))

    def drop_attributes(self) -> "Predictions":
        levels = [level._replace(attributes=None) for level in self.levels]
        return self._replace(levels=levels, keypoint_coder=None, prototypes=None)

    def create_decoder(self, input_size: Size) -> DecodeBoxes:
        return DecodeBoxes(self.box_coder, self.score_transform, input_size)

    def count_classes_and_anchors(self) -> tuple[int, int]:
        """Return the class count and the anchor count that the tensors' shapes imply."""
        return self.create_decoder((1, 1)).count_classes_and_anchors([x.tensor for x in self.box_tensors])

    def decode_all(self, values: Mapping[Pin, Array], input_size: Size) -> DecodedRows:
        """Decode every anchor, from the `values` of `tensors`. The exporter traces this.

        `values` may omit the prototypes.
        """
        class_count, heads = self.count_classes_and_anchors()[0], [values[x] for x in self.box_tensors]
        rows = DecodedRows(*self.create_decoder(input_size).decode_all(class_count, self.anchors, heads))
        if not self.attributes:
            return rows
        attributes = np.vstack([flatten_anchors(values[x], self.attribute_width) for x in self.attributes])
        if self.keypoint_coder:
            return DecodedRows(*rows[:3], *self.keypoint_coder.decode(attributes, self.anchors))
        return rows._replace(
            coefficients=attributes, prototypes=self.prototypes and values.get(self.prototypes)
        )


class BoxList(NamedTuple):
    """Boxes that ordinary layers decode. A row whose score is NaN is unused."""

    boxes: Pin
    """[N, 4]: corners in input pixels."""
    scores: Pin
    class_ids: Pin
    """[N], of any numeric type, in the model's own numbering."""
    keypoints: Pin | None = None
    """[N, K, 2], in input pixels."""
    coefficients: Pin | None = None
    """[N / R, C]: R consecutive boxes share a row. A mask is where that combination of prototypes is > 0."""
    prototypes: Pin | None = None
    """[1, C, rows, columns], which span the input."""

    @property
    def tensors(self) -> list[Pin]:
        return [pin for pin in self if pin]

    def map_pins(self, function: Callable[[Pin], Pin]) -> "BoxList":
        return BoxList._make(pin and function(pin) for pin in self)

    def drop_attributes(self) -> "BoxList":
        return BoxList(self.boxes, self.scores, self.class_ids)

    def decode_all(self, values: Mapping[Pin, Array], input_size: Size) -> DecodedRows:
        """Return the `values` of `tensors`, which are already decoded. The class indices are class ids."""
        extras = {name: values[pin] for name in self._fields[3:] if (pin := getattr(self, name))}
        return DecodedRows(values[self.boxes], values[self.scores], values[self.class_ids], **extras)


class CallerLimits(NamedTuple):
    """The caller's options, as tensors of one element, for a model that selects boxes itself."""

    confidence: Pin
    box_limit: Pin

    @classmethod
    def add_constants(cls, graph: Graph, confidence: float, box_limit: int) -> "CallerLimits":
        limit = np.array([min(box_limit, MAX_CANDIDATES)], np.int64)
        return cls(graph.add_constant(np.array([confidence], FLOAT)), graph.add_constant(limit))


class Head(Protocol):
    name: str
    """The value of a recipe's `head`."""
    is_self_describing: ClassVar[bool] = False
    """Whether one of the graph's operators identifies the head, so that it matches without a family."""

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> "HeadMatch | None":
        """Return how to decode `graph`, which is specialized for `size`, or None if it has another head.

        If the recipe or the metadata names this head (`is_named`), compatible outputs suffice. Otherwise
        the match must be verified. The method may add layers to `graph`.
        """


@dataclass(frozen=True)
class HeadMatch:
    """A head as one model has it. It sets `predictions`, `box_list` or `function`, or overrides a method."""

    head: Head
    predictions: Predictions | None = None
    box_list: BoxList | None = None
    """Like `predictions`, it holds tensors of the graph that was matched."""
    function: HeadFunction | None = None
    """Decodes the model's outputs on the host."""
    class_ids: Sequence[int] = ()
    """The id of each foreground class. `predictions` need them only if their numbering has a background."""
    iou_convention: BoxConvention = "continuous"
    recipe: Recipe = field(default_factory=Recipe)
    """The values that the graph determines, such as its NMS parameters."""
    fixed_limits: Sequence[int] = ()
    """The box counts, for an image or a class, at which the model drops further boxes before the head."""
    is_boxes_only: bool = False
    """Whether to omit the model's masks or keypoints."""

    @property
    def task(self) -> str:
        """The task of the graph. A face detector's is "detect", even if it has landmarks."""
        return "segment" if self.box_list and self.box_list.prototypes else self.recipe.task or "detect"

    @property
    def class_count(self) -> int:
        """Without the background. It is 0 if the graph does not show the classes."""
        return self.predictions.count_classes_and_anchors()[0] if self.predictions else len(self.class_ids)

    @property
    def level_count(self) -> int:
        return len(self.predictions.levels) if self.predictions else 0

    @property
    def has_background(self) -> bool:
        if self.predictions:
            return self.predictions.score_transform.has_background
        return 0 not in self.class_ids and bool(self.class_ids)

    def add_predictions(self, graph: Graph, image: Pin, input_spec: ImageInputSpec) -> Predictions | None:
        """Add the model to `graph`, from `image` to its predictions, if it has any."""
        if not self.predictions:
            return None
        source, match = self.match_again(image, input_spec)
        assert match.predictions
        predictions = match.predictions.drop_attributes() if self.is_boxes_only else match.predictions
        copies = input_spec.copy_layers(graph, image, source, predictions.tensors)
        return predictions.map_pins(copies.__getitem__)

    def add_box_list(
        self, graph: Graph, image: Pin, input_spec: ImageInputSpec, limits: CallerLimits
    ) -> BoxList | None:
        """Add the model to `graph`, from `image` to its box list, if it has one."""
        if not self.box_list:
            return None
        source, match = self.match_again(image, input_spec)
        assert match.box_list
        box_list = match.box_list.drop_attributes() if self.is_boxes_only else match.box_list
        copies = input_spec.copy_layers(graph, image, source, box_list.tensors)
        return box_list.map_pins(copies.__getitem__)

    def match_again(self, image: Pin, input_spec: ImageInputSpec) -> tuple[Graph, "HeadMatch"]:
        """Return the model and its match at the size of `image`, which may differ from the matched size."""
        input_spec.require_matching_size(image)
        source = input_spec.specialize_graph(size := (image.shape[3], image.shape[2]))
        if not (match := self.head.match(source, size, is_named=True)):
            raise create_mismatch_error(source, self.head)
        return source, match


def has_static_outputs(graph: Graph) -> bool:
    return all(pin.layer.tensors for pin in graph.outputs.values())


def format_outputs(graph: Graph) -> str:
    outputs = graph.outputs.items()
    return ", ".join(
        f"{name!r} {list(pin.shape)}" if pin.layer.tensors else repr(name) for name, pin in outputs
    )


def create_mismatch_error(graph: Graph, head: Head) -> Error:
    return Error(f"the outputs {format_outputs(graph)} are not those of a {head.name} head; check the recipe")
