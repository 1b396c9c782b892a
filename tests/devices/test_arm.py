"""Arm-specific instructions, and a real detector on Arm. `scripts/on_arm.sh` runs these tests in QEMU."""

import platform
from pathlib import Path

import numpy as np
import pytest

import besra
from besra.devices import cpu
from besra.jit.target import select_target
from tests.support.detectors import REFERENCE_DETECTIONS
from tests.support.engine import GraphBuilder

pytestmark = pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="needs an Arm CPU")


@pytest.fixture(params=[False, True], ids=["baseline", "extensions"])
def has_extensions(request, monkeypatch):
    """Use the detected target with or without its optional extensions, and return whether it has them."""
    target = select_target()
    if not request.param:
        target = target._replace(features="", int8_dot="", native_16bit_type="")
    elif not (target.int8_dot and target.native_16bit_type):
        pytest.skip("this CPU lacks dot products or float16")
    monkeypatch.setattr(cpu, "select_target", lambda: target)
    return request.param


@pytest.mark.linux
def test_the_detected_features_are_those_of_the_auxiliary_vector():
    hwcap = dict(np.frombuffer(Path("/proc/self/auxv").read_bytes(), np.uint64).reshape(-1, 2).tolist())[16]
    target = select_target()
    assert (bool(target.int8_dot), bool(target.native_16bit_type)) == (
        bool(hwcap >> 20 & 1),
        bool(hwcap >> 10 & 1),
    )


def test_int8_convolution(has_extensions):
    net = GraphBuilder()
    net.add_quantized_conv(
        net.add_fake_quantize(net.add_blocked_input(1, 21, 9, 11), 0.03125, np.uint8(117)), 42, 3
    )
    net.check_outputs(threads=[2])


def test_winograd_in_both_precisions(has_extensions):
    net = GraphBuilder()
    net.add_conv(net.add_blocked_input(1, 40, 16, 20), 24, 3, name="y")
    net.check_outputs(threads=[2])
    if has_extensions:
        expected, actual = (besra.load(net, precision=x).run(net.data)["y"] for x in ("fp32", "half"))
        assert 0 < abs(actual - expected).max() < 0.02 * abs(expected).max()


def test_a_real_detector(shared, has_extensions):
    reference = REFERENCE_DETECTIONS["ultraface"]
    detector = reference.open_detector(
        shared, confidence=reference.count_above[0], precision="half" if has_extensions else "fp32"
    )
    actual = detector(shared / "images/photos" / reference.image_name)
    assert (
        len(actual) == reference.count_above[1]
        and abs(actual.xyxy - reference.box).max(1).min() < reference.tolerances[0]
    )
