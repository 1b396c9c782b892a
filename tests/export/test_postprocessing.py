"""The exported forms of Fast NMS and of mask decoding, in ONNX Runtime, on constant operands."""

import cv2
import numpy as np
import pytest
from onnx import helper

from besra.export.fast_nms import write_fast_nms
from besra.export.masks import write_masks
from besra.export.writer import OPSET, OnnxWriter
from besra.graph.operators.masks import DecodeMasks
from besra.graph.reference.nms import NmsParameters, run_nms
from tests.support.onnx_cases import run_onnx_runtime


def trace_constants(writer, *arrays):
    return [writer.trace(writer.get_operand_name(np.float32(x)), np.shape(x)) for x in arrays]


def run_writer(writer, names):
    outputs = list(map(helper.make_empty_tensor_value_info, names))
    graph = helper.make_graph(writer.nodes, "test", [], outputs, writer.initializers)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", OPSET)])
    return list(run_onnx_runtime(model, {}).values())


@pytest.mark.parametrize(
    ("threshold", "limit"), [(0.1, 10**12), (0.1, 70), (0.1, 1), (0.95, 300), (1.0, 300)]
)
def test_fast_nms_equals_the_reference_across_chunks(threshold, limit):
    random, writer, count = np.random.default_rng(0), OnnxWriter([]), 400
    boxes = np.float32(random.uniform([0, 0, 5, 5, -1], [90, 90, 30, 30, 2], (count, 5)))
    boxes[:4, 2] = 0, -1, np.nan, np.inf
    scores, class_ids = np.float32(random.permutation(count) / count), random.integers(0, 3, count)
    by_class, parameters = np.where(class_ids == np.c_[:3], scores, -1), NmsParameters(0.4, limit)
    names = write_fast_nms(writer, *trace_constants(writer, boxes, by_class), threshold, parameters)

    candidates = np.where(scores > np.float32(threshold), scores, np.float32(np.nan))
    with np.errstate(all="ignore"):
        rows, _ = run_nms(boxes, candidates, class_ids, parameters, "fast", box_type="gaussian")
    for actual, expected in zip(
        run_writer(writer, names), [class_ids[rows], rows, scores[rows]], strict=True
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_masks_equal_opencvs_resize_inside_their_boxes():
    random, writer = np.random.default_rng(0), OnnxWriter([])
    boxes = [[0, 0, 150, 70], [10.4, 20.6, 99.6, 41.2], [30, 30, 20, 50], [9, 9, 9, 9], [np.nan] * 4]
    coefficients, prototypes = random.normal(size=(len(boxes), 3)), random.normal(size=(1, 3, 8, 12))
    operands = trace_constants(writer, boxes, coefficients, prototypes, [0, 0, 150 / 48, 70 / 32, 150, 70])
    fields = write_masks(writer, DecodeMasks((48, 32)), *operands)
    bounds, pixels = run_writer(writer, [x.tensor for x in fields.values()])

    assert bounds.tolist() == [[0, 0, 150, 70], [10, 21, 100, 41], [30, 30, 30, 50], [9] * 4, [0] * 4]
    masks = [cv2.resize(x, (150, 70)) > 0 for x in np.tensordot(coefficients, prototypes[0], 1)]
    crops = [mask[y1:y2, x1:x2].ravel() for mask, (x1, y1, x2, y2) in zip(masks, bounds, strict=True)]
    np.testing.assert_array_equal(pixels, np.concatenate(crops), strict=True)
