"""besra quantize, for segmentation, pose and oriented-box models."""

import cv2
import numpy as np
import pytest

import besra
from besra.detect.graph_builder import DetectorGraphBuilder
from besra.media.frames import as_frame
from besra.network.model_source import ModelSource
from besra.quantization.calibration import Calibrator
from tests.support.small_detectors import write_files
from tests.support.small_query_masks import build_mask_detr
from tests.support.small_tasks import build_task_model

pytestmark = pytest.mark.filterwarnings("ignore::besra.TruncationWarning")

FRAME = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


@pytest.mark.parametrize("name", ["segment", "pose", "obb", "rf-detr"])
@pytest.mark.slow("pose", "obb", "rf-detr")
def test_the_convolutions_of_every_branch_contribute_to_the_error(tmp_path, name):
    (path,), _ = write_files(
        tmp_path, build_mask_detr("einsum") if name == "rf-detr" else build_task_model(name)
    )
    builder = DetectorGraphBuilder(ModelSource(path, None).graph, besra.Recipe())
    calibrator = Calibrator(builder, [as_frame(FRAME, "bgr", "rgb")], threads=1)
    errors = [calibrator.measure_error(dict([item])) for item in calibrator.measure_ranges().items()]
    assert len(errors) > 1 and all(0 < error < 0.01 for error in errors)


@pytest.mark.parametrize(("task", "row"), [("segment", "masks"), ("pose", "keypoints"), ("obb", "matches")])
@pytest.mark.slow("pose", "obb")
def test_the_file_and_the_report_follow_the_task(run_command, tmp_path, task, row):
    (path,), _ = write_files(tmp_path, build_task_model(task))
    cv2.imwrite(tmp_path / "frame.png", FRAME)
    output = tmp_path / "int8.onnx"
    code, out, error = run_command("quantize", path, "--images", tmp_path, "--output", output, "--threads", 1)
    assert (code, error) == (0, "") and out.splitlines()[-1].startswith(row)
    assert besra.Detector(output, threads=1).recipe == besra.Detector(path, threads=1).recipe


@pytest.mark.slow
def test_a_trained_model_keeps_its_masks(shared, tmp_path):
    path, images = shared / "models/trained/yolo11n-seg/yolo11n-seg.onnx", [shared / "images/photos/dog.jpg"]
    report = besra.quantize(path, images=images, output=tmp_path / "int8.onnx", size=320)
    assert len(report.in_int8) > len(report.in_float) and report.found_again >= 3 and report.mask_iou > 0.9
