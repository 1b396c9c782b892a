"""The work and memory for masks are bounded by pages of tiles, and by `max_detections`."""

from functools import partial

import numpy as np
import pytest

import besra
from besra.detect import graph_outputs, mask_tiles
from besra.runtime import plan_cache
from tests.support.small_detectors import INPUT_SIZE, write_files
from tests.support.small_tasks import TaskBuilder, build_task_model, create_metadata
from tests.support.small_yolo import CLASS_COUNT

FRAME = np.random.default_rng(0).integers(0, 256, (INPUT_SIZE, 2 * INPUT_SIZE, 3), np.uint8)

pytestmark = pytest.mark.filterwarnings("ignore::besra.TruncationWarning")


def open_detector(directory, files, **keywords):
    return besra.Detector(*write_files(directory, files)[0], confidence=0, iou=1, threads=1, **keywords)


def test_masks_of_several_pages_equal_those_of_one(tmp_path, monkeypatch):
    files = build_task_model("segment")
    expected = open_detector(tmp_path, files, max_detections=20)(FRAME)
    monkeypatch.setattr(plan_cache, "read_plan", lambda *_: None)
    monkeypatch.setattr(plan_cache, "write_plan", lambda *_: None)
    monkeypatch.setattr(graph_outputs, "DecodeMasks", partial(graph_outputs.DecodeMasks, page_size=3))
    for actual in open_detector(tmp_path, files, max_detections=20)([FRAME, FRAME]):
        assert expected.mask[3:].any()
        np.testing.assert_array_equal(actual.mask, expected.mask)


def test_nan_boxes_do_not_cause_a_mask_for_every_candidate(tmp_path, monkeypatch):
    net, mask_counts, read_masks = TaskBuilder(), [], mask_tiles.read_masks
    outputs = net.add_yolov8_outputs("segment")
    biases = [net.operands[node.input[2]] for node in net.nodes if node.op_type == "Conv" and node.input[2:]]
    last_biases = {len(x): x for x in biases}
    last_biases[64][:], last_biases[CLASS_COUNT][:] = np.nan, 10  # the last level's boxes and scores

    def record_mask_count(boxes, *arguments):
        mask_counts.append(len(boxes))
        return read_masks(boxes, *arguments)

    monkeypatch.setattr(mask_tiles, "read_masks", record_mask_count)
    files = net.to_files(*outputs, **create_metadata("segment"))
    detections = open_detector(tmp_path, files, max_detections=2)(FRAME)
    assert len(detections.mask) == 2 and np.isfinite(detections.xyxy).all()
    assert len(mask_counts) > 1 and max(mask_counts) < len(net.cells) // 2
