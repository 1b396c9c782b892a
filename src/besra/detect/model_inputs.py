"""Reduce a model's inputs to one image with a batch size of 1."""

from collections.abc import Callable, Sequence

import numpy as np

from besra.detect.fixed_batch import remove_fixed_batch
from besra.errors import require
from besra.graph import FLOAT, Graph, Pin
from besra.graph import operators as ops
from besra.graph.graph import Adder, InputSpec


def _add_ones(add: Adder, height_width: Pin, spec: InputSpec) -> Pin:
    """Optimum's exports declare a mask of 64x64 for any image, and resize it."""
    declared = (spec.shape or ())[1:]
    lengths = np.array(declared) if declared and all(declared) else height_width
    return add(ops.Expand(), np.ones((1, 1, 1), FLOAT), add(ops.Concat(0), np.array([1]), lengths))


def _add_row(*columns: int) -> Callable[[Adder, Pin, InputSpec], Pin]:
    """Return a function that adds a tensor of [1, len(columns)], selected from (height, width, 1)."""

    def add_row(add: Adder, height_width: Pin, spec: InputSpec) -> Pin:
        return add(ops.Gather(), add(ops.Concat(0), height_width, np.array([1])), np.array([columns]))

    return add_row


AUXILIARY_INPUTS = {
    "pixel_mask": _add_ones,  # transformers
    "orig_target_sizes": _add_row(1, 0),  # RT-DETR, D-FINE and DEIM
    "im_info": _add_row(0, 1, 2),  # Faster R-CNN
    "im_shape": _add_row(0, 1),  # PaddleDetection
    "scale_factor": _add_row(2, 2),
}
"""Each describes an original image that equals the network's input, so boxes stay in input pixels."""


def is_channels_last(graph: Graph, shape: Sequence[int | None]) -> bool:
    """Infer an image's layout from `shape`. The file format's default applies only if that is ambiguous."""
    is_first, is_last = (shape[axis] in (1, 3) for axis in (1, 3))
    return is_last if is_first != is_last else graph.metadata.get("layout") == "NHWC"


def reduce_to_image_input(graph: Graph) -> Graph:
    """Return `graph`, or an equivalent one, whose only required input has 4 axes and a batch size of 1."""
    names = graph.get_required_inputs(list(graph.outputs.values()))
    image_names = [name for name in names if name not in AUXILIARY_INPUTS]
    require(len(image_names) == 1, f"a detector takes one image, not {names}; use besra.load instead")
    (name,) = image_names
    shape = graph.inputs[name].shape or (None,) * 4
    require(
        len(shape) != 3 or not {"xyxy", "confidence", "class_id"} <= graph.outputs.keys(),
        "the model was exported with --detector, which is for other runtimes; "
        "give the original model, or export that without --detector",
    )
    is_unbatched = len(shape) == 3 and shape[0] == 3  # as torchvision's detectors take their images
    require(
        len(shape) == 4 or is_unbatched, f"input {name!r} has shape {list(shape)}, but an image has 4 axes"
    )
    if not is_unbatched and shape[0] not in (None, 1):
        graph = remove_fixed_batch(graph, names)
        shape = (1, *shape[1:])
    if len(names) == 1 and not is_unbatched:
        return graph
    return _bind_auxiliary_inputs(graph, name, (1, *shape) if is_unbatched else shape)


def _bind_auxiliary_inputs(source: Graph, image_name: str, shape: Sequence[int | None]) -> Graph:
    """Return a copy of `source` that computes its other inputs from the shape of the image."""
    graph, spec = Graph(source.source, source.metadata), source.inputs[image_name]
    image = graph.input(image_name, shape, dtype=spec.dtype, mean=spec.mean, scale=spec.scale)
    add = graph.make_adder(image_name)
    is_unbatched = len(spec.shape or shape) == 3
    bindings = {
        source.get_input_pin(image_name): add(ops.Squeeze(), image, np.array([0])) if is_unbatched else image
    }
    axes = np.array([1, 2] if is_channels_last(source, shape) else [2, 3])
    height_width = add(ops.Gather(), add(ops.ShapeOf(), image), axes)
    for name in sorted(source.inputs.keys() & AUXILIARY_INPUTS.keys()):
        value = AUXILIARY_INPUTS[name](graph.make_adder(name), height_width, source.inputs[name])
        bindings[source.get_input_pin(name)] = graph.add(
            ops.Cast(source.inputs[name].dtype), value, name=name
        )
    pins = graph.copy_subgraph(source, list(source.outputs.values()), bindings)
    graph.names[image_name] = image
    for name, pin in zip(source.outputs, pins, strict=True):
        graph.output(name, pin)
    return graph
