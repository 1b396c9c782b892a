"""The YOLO families."""

from dataclasses import replace

from besra.datasets.labels import COCO
from besra.detect.heads.dense_outputs import find_dense_outputs
from besra.detect.heads.protocol import HeadMatch
from besra.detect.heads.tracing import is_convolution
from besra.detect.identification.families.family import Family
from besra.detect.identification.metadata import is_ultralytics
from besra.detect.recipe import Recipe
from besra.graph import Graph
from besra.graph import operators as ops

_LETTERBOX = Recipe(size=640, fit="letterbox", color="rgb", mean=0, scale=1 / 255)
_REPVGG = ((None, 3, 3), *[(None, None, 3)] * 4)
_ELAN_BRANCH_COUNT = 4
_ULTRALYTICS_BINS_SHAPE = (1, 16, 1, 1)
_COCO_KEYPOINT_COUNT = 17
_DOTA = (
    *("plane", "ship", "storage tank", "baseball diamond", "tennis court", "basketball court"),
    *("ground track field", "harbor", "bridge", "large vehicle", "small vehicle", "helicopter"),
    *("roundabout", "soccer ball field", "swimming pool"),
)
"""In Ultralytics' order, which is not that of DOTA's own tools."""


def _is_yolov7(graph: Graph) -> bool:
    """Its ELAN blocks concatenate four or more branches. YOLOv5 does so only for pooling and for its stem."""
    concatenations = [layer for layer in graph.layers if isinstance(layer.op, ops.Concat)]
    wide = [x for x in concatenations if len(x.inputs) >= _ELAN_BRANCH_COUNT and x.tensors]
    return sum(len(x.tensors[0].shape) == 4 and x.op == ops.Concat(1) for x in wide) > 2


def _is_yolov8(graph: Graph) -> bool:
    """PP-YOLOE, YOLO-NAS and PicoDet decode alike, but have other bins and never this order of axes."""
    weights = [layer.inputs[1].value for layer in graph.layers if is_convolution(layer)]
    shapes = [x.shape for x in find_dense_outputs(graph).tensors if len(x.shape) != 4]
    return (
        is_ultralytics(graph.metadata)
        or any(x is not None and x.shape == _ULTRALYTICS_BINS_SHAPE for x in weights)
        or (len(shapes) == 1 and len(shapes[0]) == 3 and shapes[0][1] < shapes[0][2])
    )


def _is_yolov9(graph: Graph) -> bool:
    """It smooths a feature map before each downsampling. Ultralytics' port has YOLOv8's NMS threshold."""
    pools = [layer.op for layer in graph.layers if isinstance(layer.op, ops.AveragePool)]
    is_smoothed = any(op.kernel_shape == (2, 2) and set(op.strides) <= {1} for op in pools)
    return is_smoothed and _is_yolov8(graph) and not is_ultralytics(graph.metadata)


def _get_task_defaults(match: HeadMatch) -> Recipe:
    """Ultralytics publishes pose models for COCO's people, and oriented boxes for DOTA."""
    if match.task == "obb" and match.class_count == len(_DOTA):
        return Recipe(labels=_DOTA, size=1024)
    coder = match.predictions and match.predictions.keypoint_coder
    is_person = coder and coder.count == _COCO_KEYPOINT_COUNT and match.class_count == 1
    return Recipe(labels=COCO[:1] if is_person else None)


_ULTRALYTICS = Family(_LETTERBOX, COCO, get_task_defaults=_get_task_defaults)

YOLO_FAMILIES = {
    "darknet": Family(Recipe(head="darknet", color="rgb", mean=0, scale=1 / 255), COCO),
    "yolov7": Family(replace(_LETTERBOX, head="yolov7"), COCO, predicate=_is_yolov7),
    "yolov5": Family(replace(_LETTERBOX, head="yolov5"), COCO),  # and v3 from PyTorch
    "yolo26": _ULTRALYTICS._replace(recipe=replace(_LETTERBOX, head="yolo26", iou=1)),  # and v10: no NMS
    "yolov9": Family(replace(_LETTERBOX, head="yolov9"), COCO, predicate=_is_yolov9),
    # YOLO11 and YOLO12 too.
    "yolov8": _ULTRALYTICS._replace(recipe=replace(_LETTERBOX, head="yolov8", iou=0.7), predicate=_is_yolov8),
    "yolov6": Family(replace(_LETTERBOX, head="yolov6"), COCO),
    "yolov6-v1": Family(replace(_LETTERBOX, head="yolox"), COCO, _REPVGG),
    "yolox": Family(Recipe(head="yolox", size=640, fit="corner", mean=0, scale=1), COCO),
}
