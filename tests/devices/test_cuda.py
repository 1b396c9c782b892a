"""The CUDA device, and device arrays. Needs `--device cuda`, with or without `--emulate`."""

import gc

import numpy as np
import pytest

import besra
from besra import devices, ops
from besra.graph import operators
from tests.support.device import get_test_device
from tests.support.engine import GraphBuilder

pytestmark = [
    pytest.mark.any_device,
    pytest.mark.skipif(not get_test_device().startswith("cuda"), reason="needs --device cuda"),
]

RANDOM = np.random.default_rng(0)
CORNERS = RANDOM.uniform(0, 60, (90, 2)).astype(np.float32)
BOXES, SCORES = np.hstack([CORNERS, CORNERS + 20]), RANDOM.random(90, np.float32)
ROTATED = np.column_stack([BOXES, 90 * SCORES])
PRIORS = np.stack([BOXES.ravel() / 80, np.full(360, 0.1, np.float32)])[None]


@pytest.fixture
def upload():
    return pytest.importorskip("cupy").asarray


CALLS = {
    "nms": (lambda *x, device: ops.nms(*x, 0.3, device=device), BOXES, SCORES),
    "wide types": (
        lambda *x, device: ops.batched_nms(*x, 0.3, device=device),
        *(BOXES.astype(float), SCORES.astype(float), np.arange(90) % 3 << 40),
    ),
    "soft": (ops.soft_nms, BOXES, SCORES),
    "rotated": (lambda *x, device: ops.nms_rotated(*x, 0.3, device=device), ROTATED, SCORES),
    "iou": (lambda *x, device: ops.box_iou(*x, "xywhr", device=device), ROTATED[:9], ROTATED),
    "ssd": (
        ops.detection_output,
        *(RANDOM.standard_normal((1, 360), np.float32), RANDOM.random((1, 180), np.float32), PRIORS),
    ),
    "limit": (
        ops.box_nms_limit,
        SCORES.reshape(45, 2),
        BOXES.reshape(45, 8).astype(float),
        np.array([40, 5]),
    ),
    "no rows": (ops.box_nms_limit, np.zeros((0, 2), np.float32), np.zeros((0, 8), np.float32)),
    "shuffle": (lambda x, device: ops.channel_shuffle(x, 2, device=device), BOXES.reshape(1, 6, 6, 10)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("upload_count", [1, 3])
def test_operators_leave_their_results_on_the_device(upload, name, upload_count):
    function, *arrays = CALLS[name]
    expected = function(*arrays, device="cpu")
    actual = function(*map(upload, arrays[:upload_count]), *arrays[upload_count:], device="cuda")
    for actual_array, expected_array in (
        zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]
    ):
        np.testing.assert_allclose(actual_array.get(), expected_array, atol=1e-5, strict=True)


def test_network_outputs_are_on_the_same_device_as_the_inputs(upload):
    net = GraphBuilder()
    net.add_conv(
        net.add(operators.MaxPool((40, 1)), net.add_conv(net.add_random_input(1, 3, 44, 5), 4)), 6
    )  # one runs in NumPy
    batch, network = net.sample_normal(2, 3, 5, 44), besra.load(net, device="cuda")
    (expected,) = besra.load(net).run(batch.mT, mean=1).values()
    (on_device,), (on_host,) = (
        network.run(x.transpose(0, 1, 3, 2), mean=1).values() for x in (upload(batch), batch)
    )
    np.testing.assert_allclose(on_device.get(), expected, atol=1e-5, strict=True)
    np.testing.assert_array_equal(on_host, on_device.get())


def test_a_device_array_does_not_select_the_device(upload):
    with pytest.raises(besra.Error, match="pass device='cuda:0'"):
        ops.nms(upload(BOXES), SCORES, 0.5)


def test_out_of_memory_raises_an_error_with_a_remedy():
    with pytest.raises(besra.Error, match="out of memory; use a smaller"):
        devices.open_device("cuda").create_queue().allocate(2**42)


def test_device_memory_is_freed_with_its_network(request):
    if not request.config.getoption("emulate"):
        pytest.skip("counts the emulator's allocations")
    from tests.support.cuda_emulator.driver import allocations

    gc.collect()
    expected, net = set(allocations), GraphBuilder()
    net.add_depthwise(net.add_random_input(1, 3, 5, 5))
    network = besra.load(net, device="cuda")
    network.run(net.data)
    assert set(allocations) > expected
    del network
    gc.collect()
    assert set(allocations) == expected
