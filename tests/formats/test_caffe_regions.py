"""Faster R-CNN's and R-FCN's layers, and custom layers written in Python."""

import cv2
import numpy as np
import pytest

import besra
from besra.errors import Error
from besra.formats import read_model
from besra.graph.operators.regions import Proposal
from tests.support.caffe_cases import FASTER_RCNN_POSTPROCESSING, FASTER_RCNN_PROTOTXT, write_narrow_model
from tests.support.caffe_models import INPUT_HEADER, format_layer, format_param_layer, run_opencv, write_model
from tests.support.reference import assert_close, compute_reference_outputs, sample_normal

pytestmark = pytest.mark.any_device

PYTHON_PROPOSAL_PROTOTXT = "architectures/caffe/py_faster_rcnn_vgg16_test.prototxt"

ROIS = INPUT_HEADER + 'input: "rois" input_shape { dim: 0 dim: 5 }\n'
POOLS = {
    "max": format_param_layer(
        "ROIPooling", "roi_pooling", "pooled_h: 3 pooled_w: 7 spatial_scale: 0.25", bottoms="x rois"
    ),
    "position-sensitive": format_param_layer(
        "PSROIPooling", "psroi_pooling", "output_dim: 19 group_size: 3 spatial_scale: 0.25", bottoms="x rois"
    ),
}
RPN = 'input: "scores" input: "offsets" input: "info"\n'
RPN_BLOBS = {"bottoms": "scores offsets info", "tops": "rois best"}


@pytest.mark.slow_on_gpu
def test_faster_rcnn_equals_opencv(shared, tmp_path, device):
    paths = write_narrow_model(shared / FASTER_RCNN_PROTOTXT, tmp_path, FASTER_RCNN_POSTPROCESSING)
    inputs = {"data": sample_normal(1, 3, 96, 128), "im_info": np.float32([[96, 128, 1]])}
    names = ["rpn_bbox_pred", "rois", "bbox_pred", "cls_prob", "detection_out"]
    net = besra.load(*paths, device=device, threads=1)
    actual = net.run(inputs, names)
    assert np.count_nonzero(actual["rois"].any(1)) > 20
    expected = run_opencv(*paths, inputs, names)
    for name in names[:-1]:
        assert_close(actual[name], expected[name])
    # Regions that pool the same cells have equal scores, so their order is unspecified.
    assert_close(*(np.sort(blobs["detection_out"], axis=2) for blobs in (actual, expected)))
    assert not net._last_executor.plan.host_calls


@pytest.mark.slow
def test_python_proposal_layer_applies_min_size(shared, tmp_path, device):
    inputs = {"data": sample_normal(1, 3, 96, 128), "im_info": np.float32([[96, 128, 1.5]])}
    unfiltered, large = (
        besra.load(*write_narrow_model(shared / name, tmp_path), device=device, threads=1).run(
            inputs, ["rois"]
        )["rois"]
        for name in (FASTER_RCNN_PROTOTXT, PYTHON_PROPOSAL_PROTOTXT)
    )

    def get_min_sizes(rois):
        return (rois[:, 3:] - rois[:, 1:3] + 1).min(1)

    assert get_min_sizes(unfiltered[unfiltered.any(1)]).min() < 24 <= get_min_sizes(large[large.any(1)]).min()
    np.testing.assert_array_equal(large[:5], unfiltered[get_min_sizes(unfiltered) >= 24][:5])


def test_python_proposal_layer_parses_param_str(tmp_path):
    def read_proposal(param_str):
        text = format_param_layer(
            "Python", "python", f'layer: "ProposalLayer" param_str: "{param_str}"', **RPN_BLOBS
        )
        return read_model(*write_model(tmp_path, RPN + text)).get_pin("rois").op

    expected = Proposal(feat_stride=8, scales=(4, 8), min_size=16)
    assert read_proposal(r"'feat_stride': 8 \n'scales': !!python/tuple [4, 8]") == expected
    with pytest.raises(Error, match=r"'it': param_str may set .* not \['angles'\]"):
        read_proposal("{'angles': [0, 30]}")


def make_rpn_inputs(anchors, *images):
    scores = np.random.default_rng(0).random((len(images), 2 * anchors, 9, 12), np.float32)
    offsets = sample_normal(len(images), 4 * anchors, 9, 12) / 2
    return {"scores": scores, "offsets": offsets, "info": np.float32(images)}


@pytest.mark.parametrize("limits", ["post_nms_topn: 20", "pre_nms_topn: 200 nms_thresh: 0.4"])
def test_proposals_equal_opencv(tmp_path, run_model, limits):
    fields = f"feat_stride: 8 base_size: 6 ratio: [0.4, 1.5] scale: [2, 3, 5] {limits}"
    paths = write_model(tmp_path, RPN + format_param_layer("Proposal", "proposal", fields, **RPN_BLOBS))
    inputs, net = make_rpn_inputs(6, (70, 90, 1)), cv2.dnn.readNetFromCaffe(str(paths[0]))
    for name, x in inputs.items():
        net.setInput(x, name)
    ((rois, scores),), actual = net.forwardAndRetrieve(["it"]), run_model(paths, inputs)
    # OpenCV leaves the unfilled rows uninitialized.
    row_count = np.count_nonzero(actual["best"])
    assert row_count >= 20
    assert (actual["rois"].shape, actual["best"].shape) == (rois.shape, scores.shape)
    assert_close(actual["rois"][:row_count], rois[:row_count])
    assert_close(actual["best"][:row_count], scores[:row_count])


def test_proposals_are_computed_per_image(tmp_path, run_model):
    paths = write_model(
        tmp_path, RPN + format_param_layer("Proposal", "proposal", "post_nms_topn: 4", **RPN_BLOBS)
    )
    inputs = make_rpn_inputs(9, (140, 190, 1), (100, 150, 1))
    second = run_model(paths, {name: x[1:] for name, x in inputs.items()})["rois"]
    assert_close(run_model(paths, inputs)["rois"][4:], second + np.float32([1, 0, 0, 0, 0]))


def write_pool_model(directory, pool):
    return write_model(directory, ROIS.replace("dim: 1 dim: 6", "dim: 2 dim: 171") + POOLS[pool])


@pytest.mark.parametrize("pool", POOLS)
def test_pooled_regions_equal_opencv(tmp_path, target, run_model, pool):
    rng = np.random.default_rng(0)
    corners = rng.integers(-20, 60, (40, 2)) / 2
    rois = np.column_stack([np.arange(40) % 2, corners, corners + rng.integers(-2, 60, (40, 2)) / 2])
    paths, inputs = (
        write_pool_model(tmp_path, pool),
        {"x": sample_normal(2, 171, 8, 10), "rois": np.float32(rois)},
    )
    pooled = run_model(paths, inputs)["y"]
    # One image at a time, since OpenCV's PSROIPooling always reads the first.
    for image in (0, 1):
        single_inputs = {"x": inputs["x"][[image]], "rois": np.float32(rois[image::2] * [0, 1, 1, 1, 1])}
        assert_close(pooled[image::2], run_opencv(*paths, single_inputs, ["y"])["y"])


@pytest.mark.parametrize("pool", POOLS)
def test_extreme_regions_cause_no_out_of_bounds_reads(tmp_path, device, poisoned_memory, pool):
    extremes = [np.nan, np.inf, -np.inf, 1e30, -1e30, -1, 2]
    rois = np.float32([np.where(np.arange(5) == i, x, [1, 4, 4, 20, 20]) for i in range(5) for x in extremes])
    paths, inputs = write_pool_model(tmp_path, pool), {"x": sample_normal(2, 171, 8, 10), "rois": rois}
    pooled = besra.load(*paths, device=device).run(inputs)["y"]
    assert not pooled[: len(extremes)].any(), "these regions have an invalid batch index"
    assert_close(pooled, compute_reference_outputs(read_model(*paths), inputs)["y"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_param_layer("Crop", "crop", "offset: 1", bottoms="x x"), r"cannot crop \[1, 6, 8, 10\] from"),
        (format_layer("Proposal", bottoms="x x x"), "9 anchors need scores of 18 channels"),
        (POOLS["max"].replace('"rois"', '"x"'), "rois must be rows of"),
    ],
    ids=["crop", "proposal", "pool"],
)
def test_mismatched_bottom_shapes_are_rejected(tmp_path, device, text, message):
    with pytest.raises(Error, match=f"net.prototxt: .*'it': .*{message}"):
        besra.load(*write_model(tmp_path, INPUT_HEADER + text), device=device).run(sample_normal(1, 6, 8, 10))


# Custom layers

CUSTOM = {
    "Odd": (
        format_param_layer(
            "Odd", "odd", "n: -3 by: [1, 2.5] by: 1e2 on: true mode: UP in { text: 'a' \"\\n\" }", tops="y z"
        ),
        {"n": -3, "by": [1, 2.5, 100.0], "on": True, "mode": "UP", "text": "a\n"},
    ),
    "Crop": (format_param_layer("Crop", "crop", "axis: 1 fork: 7", tops="y z"), {"axis": 1, "fork": 7}),
    "ProposalLayer": (
        format_param_layer(
            "Python", "python", "module: 'm' layer: 'ProposalLayer' param_str: \"'k': 1\"", tops="y z"
        ),
        {"module": "m", "layer": "ProposalLayer", "param_str": "'k': 1"},
    ),
}


@pytest.mark.parametrize("layer_type", CUSTOM)
def test_custom_layer_receives_its_parameters_and_blobs(tmp_path, device, request, layer_type):
    (text, expected), received_params = CUSTOM[layer_type], []

    class CustomLayer:
        def __init__(self, params, blobs):
            received_params.append(params)
            (self.factors,) = blobs

        def output_shapes(self, shapes):
            return shapes * 2

        def forward(self, inputs):
            return [inputs[0] * self.factors, -inputs[0]]

    besra.register_layer(layer_type, CustomLayer)
    request.addfinalizer(lambda: besra.unregister_layer(layer_type))
    x, factors = sample_normal(1, 6, 8, 10), sample_normal(6, 1, 1)
    text += format_layer("ReLU", bottoms="z", tops="z", name="after")
    results = besra.load(*write_model(tmp_path, INPUT_HEADER + text, factors), device=device).run(x)
    assert repr(received_params) == repr([expected])
    np.testing.assert_equal(results, {"y": x * factors, "z": np.maximum(-x, 0)})
