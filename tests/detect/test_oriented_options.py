"""The caller's NMS options on oriented boxes, against the reference NMS of the unsuppressed detections."""

import numpy as np
import pytest

import besra
from besra.graph.reference.nms import NmsParameters, run_nms
from tests.support.small_detectors import INPUT_SIZE, write_files
from tests.support.small_tasks import build_task_model

FRAME = np.random.default_rng(0).integers(0, 256, (INPUT_SIZE, INPUT_SIZE, 3), np.uint8)
CONFIDENCE = 0.1


def save_model(directory, head="yolov8"):
    (path,), _ = write_files(directory, build_task_model("obb", head))
    return path


@pytest.mark.any_device
@pytest.mark.parametrize(
    "options",
    [
        {"iou": 0.3},
        {"iou": 0.6, "classes": [0, 2], "max_detections": 7},
        {"iou": 0.3, "agnostic": True},
        {"iou": 0.3, "nms": "linear"},
        {"iou": 0.3, "nms": "gaussian"},
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
@pytest.mark.slow_on_gpu("0.6", "True", "linear", "gaussian")
@pytest.mark.filterwarnings("ignore::besra.TruncationWarning")
def test_options_apply_to_prob_iou(tmp_path, device, options):
    def detect(**keywords):
        keywords = {"confidence": CONFIDENCE, "max_detections": 10**4} | keywords
        return besra.Detector(save_model(tmp_path), device=device, threads=1, **keywords)(FRAME)

    candidates = detect(iou=1)
    candidates = candidates[np.isin(candidates.class_id, options.get("classes", candidates.class_id))]
    groups = candidates.class_id * (not options.get("agnostic"))
    parameters = NmsParameters(options["iou"], options.get("max_detections", np.inf), min_score=CONFIDENCE)
    arguments = candidates.xywhr, candidates.confidence, groups, parameters
    kept, scores = run_nms(*arguments, options.get("nms", "fast"), box_type="gaussian")
    assert 1 < len(kept) < len(candidates)
    detections = detect(**options)
    np.testing.assert_allclose(detections.xywhr, candidates.xywhr[kept], atol=1e-4)
    np.testing.assert_allclose(detections.confidence, scores, rtol=1e-4)
    np.testing.assert_array_equal(detections.class_id, candidates.class_id[kept])


def test_yolo26_suppresses_only_on_request(tmp_path):
    path, options = save_model(tmp_path, "yolo26"), {"confidence": CONFIDENCE, "threads": 1}
    detector = besra.Detector(path, **options)
    assert detector.recipe.iou == 1
    assert len(besra.Detector(path, iou=0.3, **options)(FRAME)) < len(detector(FRAME))


def test_distance_iou_is_rejected(tmp_path):
    with pytest.raises(besra.Error, match="nms_metric='diou' needs axis-aligned boxes"):
        besra.Detector(save_model(tmp_path), recipe=besra.Recipe(nms_metric="diou"))
