"""RoiAlign and GridSample against their NumPy references, which ONNX's node tests check."""

import numpy as np
import pytest

import besra
from besra.graph import operators as ops
from besra.graph.operators.padding import HintLength
from tests.support.engine import GraphBuilder

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("poisoned_memory")]


def add_roi_align(net, op, x, rois=None, images=None):
    """By default, regions may be empty, inverted, or partly or entirely outside the map."""
    rois = net.random.uniform(-6, 28, (11, 4)) if rois is None else rois
    images = net.random.integers(x.shape[0], size=len(rois)) if images is None else images
    operands = map(net.add_array_input, (np.array(rois, np.float32), np.array(images)))
    return net.add(op, x, *operands, name="pool")


@pytest.mark.parametrize(("coordinate_mode", "mode"), [("half_pixel", "avg"), ("output_half_pixel", "max")])
@pytest.mark.slow_on_gpu("max")
def test_roi_align(coordinate_mode, mode):
    net = GraphBuilder()
    x = net.add_blocked_input(2, 150, 9, 11)
    for sampling_ratio, features in [(0, x), (2, net.add_shuffle(x)), (1, net.add_random_input(1, 3, 1, 7))]:
        add_roi_align(net, ops.RoiAlign(coordinate_mode, mode, 2, 3, sampling_ratio, 0.5), features)
    assert not net.build_plan().host_calls
    net.check_outputs(threads=(1, 3))


@pytest.mark.slow_on_gpu
def test_roi_align_ignores_the_regions_after_the_length_hint():
    net, op = GraphBuilder(), ops.RoiAlign(output_height=2)
    x, rois = net.add_random_input(1, 3, 4, 5), np.float32([[0, 1, 3, 3], [1, 0, 4, 2], [np.nan] * 4])
    hinted = net.add(HintLength(), net.add_array_input(rois), net.add_array_input(np.array(2)))
    net.add(op, x, hinted, np.array([0, 0, 9]), name="y")
    expected = op.run_reference(net.data["x0"], rois[:2], np.zeros(2, int))
    np.testing.assert_allclose(net.run(threads=3)["y"][:2], expected, atol=1e-6)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.slow_on_gpu
def test_grid_sample(padding_mode):
    net = GraphBuilder()
    grid = net.add_array_input(2 * net.sample_normal(2, 7, 5, 2))
    for x in (net.add_blocked_input(2, 19, 4, 6), net.add_random_input(2, 3, 1, 2)):
        for mode, align_corners in [("linear", False), ("nearest", True)]:
            net.add(ops.GridSample(mode, padding_mode, align_corners), x, grid)
    assert not net.build_plan().host_calls
    net.check_outputs(threads=(1, 3))


@pytest.mark.parametrize(
    ("roi", "image", "message"),
    [
        ([0, 0, 2, 2], 2, r"indices \[2\] are out of bounds for axis 0"),
        ([0, 0, 1e30, 2], 0, "a region is NaN, or needs over 16384 samples"),
        ([0, np.nan, 2, 2], 0, "a region is NaN"),
    ],
)
def test_roi_align_rejects_invalid_regions(roi, image, message):
    net = GraphBuilder()
    add_roi_align(net, ops.RoiAlign(), net.add_random_input(2, 3, 4, 5), [roi], [image])
    with pytest.raises(besra.Error, match=f"RoiAlign 'pool': {message}"):
        net.run()
