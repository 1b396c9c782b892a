"""The heads that read a model's final boxes."""

import numpy as np
import pytest

import besra
from besra import Recipe
from besra.detect.heads.nms_tail import evaluate_tail
from besra.export import to_onnx
from besra.graph import TensorInfo
from besra.graph import operators as ops
from tests.support.detectors import assert_same_detections, to_rows
from tests.support.onnx_cases import run_onnx_runtime
from tests.support.small_detectors import INPUT_SIZE, build_embedded_nms, write_files

FRAME = np.random.default_rng(0).integers(0, 256, (INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
ROWS = np.float32([[1, 2, 30, 40, 0.9, 7], [20, 30, 60, 50, 0.5, 0], [0, 0, 9, 9, 0.1, -1]])


class DropLastRow(besra.graph.Operator):
    """Has no rule that bounds its output's shape."""

    def infer_shapes(self, x):
        return ()

    def run_reference(self, x):
        return x[:-1]


def open_rows(rows, *final_operators, **options):
    """Open a model whose output is `rows` for any image."""
    graph = besra.Graph()
    mean = graph.add(ops.ReduceMean(keepdims=False), graph.input("image", [1, 3, INPUT_SIZE, INPUT_SIZE]))
    x = graph.add(ops.Add(), mean, rows)
    for op in final_operators:
        x = graph.add(op, x)
    graph.output("rows", x)
    return besra.Detector(graph, recipe=Recipe(head="rows", mean=0, scale=0), threads=1, **options)


@pytest.mark.any_device
@pytest.mark.slow_on_gpu
def test_rows_after_nms_take_one_native_call_and_are_exported(tmp_path, device):
    paths, keywords = write_files(tmp_path, build_embedded_nms())
    detector = besra.Detector(*paths, **keywords, threads=1, device=device)
    assert not (detector._predictor._executor.plan.host_calls or detector._predictor._postprocessor)
    outputs = run_onnx_runtime(to_onnx(*paths, **keywords, detector=True), {"image": FRAME})
    assert_same_detections(detector(FRAME), np.column_stack(list(outputs.values())))


def test_rows_without_a_bound_are_decoded_on_the_host():
    assert_same_detections(open_rows(ROWS, DropLastRow())(FRAME), ROWS[:2])
    assert not len(open_rows(ROWS[:1], DropLastRow())(FRAME))


def test_classes_are_selected_by_id_without_labels():
    np.testing.assert_array_equal(to_rows(open_rows(ROWS, classes=7)(FRAME)), ROWS[:1])


@pytest.mark.parametrize("class_id", [-1, 0.5, 2, np.nan])
def test_an_invalid_class_id_is_an_error(class_id):
    with pytest.raises(besra.Error, match=r"class.id"):
        open_rows(np.float32([[1, 2, 30, 40, 0.9, class_id]]), labels=["a", "b"])(FRAME)


def test_probing_an_invalid_tail_gives_no_values():
    graph = besra.Graph()
    scores = graph.add(ops.Relu(), graph.add_static_input("logits", TensorInfo((4,))))
    total = graph.add(ops.Add(), graph.add(ops.NonZero(), scores), np.arange(3))
    assert evaluate_tail(graph, {scores: np.float32([0, 1, 1, 1])}, [total])[0].tolist() == [[1, 3, 5]]
    assert evaluate_tail(graph, {scores: np.float32([0, 1, 0, 1])}, [total]) is None
