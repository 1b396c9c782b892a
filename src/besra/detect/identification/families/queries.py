"""The DETR families, which differ in their backbone, their encoder and their box regression."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, TypeAlias

from besra.datasets.labels import COCO, COCO_WITH_GAPS
from besra.detect.heads.queries import is_bin_expectation
from besra.detect.heads.tracing import get_product, is_convolution
from besra.detect.identification.families.family import Family
from besra.detect.recipe import Recipe
from besra.graph import Graph
from besra.graph import operators as ops

Trait: TypeAlias = Literal[
    "resnet", "vit", "other_patches", "deformable", "pyramid", "bins", "exp", "rms_norm"
]


def _find_traits(graph: Graph) -> set[Trait]:
    layers = graph.get_required_layers()
    operators = {type(layer.op) for layer in layers}
    convolutions = [(x.inputs[1].shape[2], get_product(x)) for x in layers if x.tensors and is_convolution(x)]
    patch_sizes = [n for n, op in convolutions if isinstance(op, ops.Conv) and n == op.strides[0] > 3]
    query_counts = {x.tensors[0].shape[2] for x in layers if x.tensors and isinstance(x.op, ops.GridSample)}
    squared = [x.inputs[0] for x in layers if isinstance(x.op, ops.Pow)]
    is_vit = max(patch_sizes, default=0) > 8
    traits: dict[Trait, bool] = {
        "resnet": [n for n, _ in convolutions[:1]] == [7],
        "vit": is_vit,
        "other_patches": 0 < max(patch_sizes, default=0) <= 8,  # Swin and ConvNeXt
        # For TFLite, RF-DETR's exporter gathers the cells at the floors of the sampling positions.
        "deformable": ops.GridSample in operators or (is_vit and ops.Floor in operators),
        # RT-DETR's encoder. A deformable encoder has more queries than the decoder.
        "pyramid": ops.Resize in operators and len(query_counts) <= 1,
        "bins": any(map(is_bin_expectation, layers)),  # D-FINE's distributions
        "exp": ops.Exp in operators,  # LW-DETR's box sizes
        "rms_norm": any(not isinstance(pin.op, ops.Sub) for pin in squared),
    }
    return {trait for trait, is_present in traits.items() if is_present}


def _require_traits(*present: Trait, without: tuple[Trait, ...] = ()) -> Callable[[Graph], bool]:
    def has_traits(graph: Graph) -> bool:
        traits = _find_traits(graph)
        return traits.issuperset(present) and traits.isdisjoint(without)

    return has_traits


_UNIT_RANGE = Recipe(head="rt-detr", size=640, color="rgb", mean=0, scale=1 / 255)
_IMAGENET = replace(_UNIT_RANGE, mean=(123.675, 116.28, 103.53), scale=(1 / 58.395, 1 / 57.12, 1 / 57.375))
_COCO_BY_ID = ("unused", *COCO_WITH_GAPS)
_PATCHES: tuple[Trait, ...] = ("vit", "other_patches")

QUERY_FAMILIES = {
    name: Family(recipe, labels, predicate=predicate)
    for name, recipe, labels, predicate in [
        ("detr", replace(_IMAGENET, head="detr", size=800), _COCO_BY_ID, _require_traits("resnet")),
        ("yolos", replace(_IMAGENET, head="detr"), _COCO_BY_ID, _require_traits("vit")),
        # Also Conditional DETR, DAB-DETR and DINO.
        (
            "deformable-detr",
            replace(_IMAGENET, size=800),
            _COCO_BY_ID,
            _require_traits("resnet", without=("pyramid",)),
        ),
        ("deim-vit", _IMAGENET, COCO, _require_traits("vit", "deformable", "bins")),
        ("rf-detr", _IMAGENET, _COCO_BY_ID, _require_traits("vit", "deformable", "exp")),  # and LW-DETR
        ("deim", _UNIT_RANGE, COCO, _require_traits("deformable", "bins", "rms_norm", without=_PATCHES)),
        ("d-fine", _UNIT_RANGE, COCO, _require_traits("deformable", "bins", without=_PATCHES)),  # and DEIMv1
        ("rt-detr", _UNIT_RANGE, COCO, _require_traits("deformable", "pyramid", without=_PATCHES)),
    ]
}
