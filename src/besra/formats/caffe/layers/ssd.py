"""The PriorBox and DetectionOutput layers of the SSD fork."""

from dataclasses import replace

import numpy as np

from besra.errors import Error
from besra.formats.caffe.layers.conv_pool import get_height_width
from besra.formats.caffe.layers.movement import flatten_axes
from besra.formats.caffe.layers.translation import Blob, CaffeLayer, translates
from besra.formats.protobuf_schema import EnumField, FieldValues, RestrictedField, Schema
from besra.graph import operators as ops
from besra.graph.operators.boxes import DetectionOutput, PriorBox

PRIOR_BOX: Schema = {
    "min_size": [float],
    "max_size": [float],
    "aspect_ratio": [float],
    "flip": True,
    "clip": False,
    "variance": [float],
    "offset": 0.5,
    "step": [float],
    "step_h": float,
    "step_w": float,
    "img_size": [int],
    "img_h": int,
    "img_w": int,
    # OpenCV's additions.
    "width": [float],
    "height": [float],
    "offset_h": [float],
    "offset_w": [float],
    "normalized_bbox": True,
}
CODE_TYPE = EnumField("CORNER CENTER_SIZE CORNER_SIZE", "CORNER", first_number=1)
DETECTION_OUTPUT: Schema = {
    "num_classes": 0,
    "share_location": True,
    "background_label_id": 0,
    "code_type": RestrictedField(CODE_TYPE, allowed=("CORNER", "CENTER_SIZE")),
    "nms_param": {"nms_threshold": 0.3, "top_k": -1, "eta": RestrictedField(1.0, allowed=(1,))},
    "keep_top_k": -1,
    "confidence_threshold": 0.0,
    "variance_encoded_in_target": False,
    # OpenCV's additions.
    "normalized_bbox": True,
    "loc_pred_transposed": False,
    "clip": False,
    "group_by_classes": False,
}


@translates("PriorBox", prior_box_param=PRIOR_BOX)
def translate_prior_box(layer: CaffeLayer, feature: Blob, image: Blob) -> Blob:
    return feature.apply(_make_prior_box(layer.param), image, dims=(1, 2, None))


@translates("FaceBoxesPriorBox", prior_box_param=PRIOR_BOX)
def translate_faceboxes(layer: CaffeLayer, feature: Blob, image: Blob) -> Blob:
    """The FaceBoxes fork shrinks priors by a pixel, and tiles the small ones on a grid in each cell."""
    base = _make_prior_box(layer.param)
    if not (base.min_size and base.step_w and base.step_h) or len(base.sizes) > len(base.min_size):
        raise Error("a FaceBoxes PriorBox must set step, and take its sizes from min_size only")
    groups = []
    for size in base.min_size:
        density = {32.0: 4, 64.0: 2}.get(size, 1)
        shifts = [(index - density // 2) * size / 4 for index in range(density)]
        op = replace(
            base,
            min_size=(size - 1,),
            offset_w=tuple(base.offset + x / base.step_w for _ in shifts for x in shifts),
            offset_h=tuple(base.offset + y / base.step_h for y in shifts for _ in shifts),
        )
        groups.append(feature.apply(op, image).apply(ops.Reshape(), np.array([2, -1, 4 * density**2])))
    per_cell = groups[0].apply(ops.Concat(2), *groups[1:])
    return per_cell.apply(ops.Reshape(), np.array([1, 2, -1]), dims=(1, 2, None))


def _make_prior_box(param: FieldValues) -> PriorBox:
    options = dict(vars(param))
    options["variance"] = param.variance or (0.1,)
    options["step_h"], options["step_w"] = get_height_width(param, "step", default=None)
    options["img_h"], options["img_w"] = get_height_width(param, "img_size", default=None)
    del options["step"], options["img_size"]
    return PriorBox(**options)


@translates("DetectionOutput", detection_output_param=DETECTION_OUTPUT)
def translate_detection(
    layer: CaffeLayer, loc: Blob, conf: Blob, priors: Blob, image: Blob | None = None
) -> Blob:
    options = dict(vars(layer.param))
    nms = options.pop("nms_param")
    op = DetectionOutput(nms_threshold=nms.nms_threshold, top_k=nms.top_k, **options)
    if priors.rank == 4:  # proposals, in OpenCV's files for Faster R-CNN
        priors = flatten_axes(priors, 2, 4)
    return loc.apply(op, conf, priors, *filter(None, [image]), dims=(1, 1, None, 7))
