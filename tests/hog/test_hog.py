"""`besra.hog`, compared with Arm Compute Library's golden vectors."""

import json
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import besra
from besra import hog
from besra.devices import Cpu
from besra.devices.cpu.compiler import compile_kernel
from besra.hog.scanner import Border, get_scanner
from besra.hog.stages import StageTreeBuilder, StageTreeSpec
from tests.support.device import get_test_device
from tests.support.engine import run_python

pytestmark = pytest.mark.any_device


@pytest.fixture
def each_target(target, poisoned_memory):
    get_scanner.cache_clear()
    yield
    get_scanner.cache_clear()


def load_golden_case(shared, kind, number):
    (path,) = (shared / "golden").glob(f"{kind}_{number:02}_*.npz")
    case = np.load(path)
    return case, json.loads(str(case["params"]))


def to_rows(detections):
    return np.column_stack(
        [
            detections.xyxy[:, :2],
            detections.xyxy[:, 2:] - detections.xyxy[:, :2],
            detections.class_id,
            detections.confidence,
        ]
    )


def assert_windows_equal(detections, expected):
    np.testing.assert_array_equal(to_rows(detections)[:, :5], expected[:, :5])
    np.testing.assert_allclose(detections.confidence, expected[:, 5], atol=1e-4)


def make_random_image(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def make_random_model(seed=0, **fields):
    model = hog.Model(**{"window": 32} | fields)
    return replace(model, weights=np.random.default_rng(seed).normal(0, 0.2, model.length + 1))


@pytest.mark.parametrize("number", range(1, 8))
def test_golden_descriptors(shared, device, each_target, number):
    case, options = load_golden_case(shared, "hogdesc", number)
    model = hog.Model(**options.pop("model"))
    gradients, cells, blocks = (
        hog.describe(case["image"], model, **options, stage=stage, device=device)
        for stage in ("gradients", "cells", "blocks")
    )
    np.testing.assert_array_equal(gradients, np.dstack([case["magnitude"], case["phase"]]))
    np.testing.assert_allclose(cells, case["cells"], rtol=1e-5, atol=1e-2, strict=True)
    np.testing.assert_allclose(blocks, case["descriptor"], rtol=1e-5, atol=2e-5, strict=True)


@pytest.mark.parametrize("number", range(1, 7))
def test_golden_detections(shared, device, each_target, number):
    case, options = load_golden_case(shared, "hogmulti", number)
    models = [hog.Model(**x, weights=case[f"weights_{i}"]) for i, x in enumerate(options.pop("models"))]
    assert_windows_equal(hog.detect(case["image"], models, **options, device=device), case["detections"])
    options |= {"threshold": -np.inf, "nms": False}
    assert_windows_equal(hog.detect(case["image"], models, **options, device=device), case["all_windows"])


@pytest.mark.parametrize("signed", [False, True])
def test_every_possible_gradient_has_its_exact_phase(device, signed):
    gy, gx = np.mgrid[-255:256, -255:256]
    image = np.zeros((511, 3, 511, 3), np.uint8)
    image[:, 1, :, 0], image[:, 1, :, 2], image[:, 0, :, 1], image[:, 2, :, 1] = (
        x.clip(0) for x in (-gx, gx, -gy, gy)
    )
    model = hog.Model(signed=signed)
    actual = hog.describe(image.reshape(1533, 1533), model, stage="gradients", device=device)[1::3, 1::3]
    degrees = np.degrees(np.arctan2(gy, gx))
    phase = (
        np.floor(degrees % 360 * 256 / 360 + 0.5) % 256
        if signed
        else np.floor(degrees + 180 * (degrees < 0) + 1e-9)
    )
    np.testing.assert_array_equal(actual, np.dstack([np.floor(np.hypot(gx, gy) + 0.5), phase]))


MODELS = [
    make_random_model(0),
    make_random_model(1, signed=True, bins=18),
    make_random_model(2, window=(48, 64), window_stride=(16, 24)),
    make_random_model(
        3, cell=(6, 5), block=(18, 10), block_stride=(12, 5), window=(42, 30), bins=4, norm="l1"
    ),
    make_random_model(4, norm="l2"),
    make_random_model(5, l2hys_threshold=0.1),
    make_random_model(6, bins=2),
    make_random_model(7, signed=True, bins=18, window=(16, 16)),
]


def test_shared_stages_appear_once_in_the_tree():
    gradients = StageTreeBuilder(StageTreeSpec(MODELS, "scores", False, 0), 64, 64, Cpu()).build_tree()
    assert gradients.orientations == ("degrees", "bytes")
    scorers = [
        [[scorer.output_index for scorer in blocks.consumers] for blocks in cells.consumers]
        for cells in gradients.consumers
    ]
    assert scorers == [[[0, 2], [4], [5]], [[1, 7]], [[3]], [[6]]]


def test_stage_sharing_and_threads_do_not_change_results(device, poisoned_memory):
    image = make_random_image(700, 230)
    models = [*MODELS, make_random_model(8, flavour="opencv", window_stride=4), MODELS[0]]
    combined = to_rows(hog.detect(image, models, -np.inf, scale=1.7, threads=3, device=device))
    for index, model in enumerate(models):
        separate = to_rows(hog.detect(image, model, -np.inf, scale=1.7, threads=1, device=device))
        np.testing.assert_array_equal(
            np.delete(combined[combined[:, 4] == index], 4, 1), np.delete(separate, 4, 1)
        )


@pytest.mark.cpu_only
def test_a_large_pyramid_is_split_into_several_launches(poisoned_memory, monkeypatch):
    image = make_random_image(300, 230)
    expected = to_rows(hog.detect(image, MODELS[0], -np.inf, scale=1.1, threads=1))
    monkeypatch.setattr("besra.hog.cpu._MAX_PIXELS_PER_LAUNCH", 40_000)
    np.testing.assert_array_equal(
        to_rows(hog.detect(image, MODELS[0], -np.inf, scale=1.1, threads=2)), expected
    )


@given(st.integers(16, 300), st.integers(16, 200), st.sampled_from(MODELS[1:4]))
def test_a_score_is_the_weights_times_the_window_descriptor(device, width, height, model):
    image = make_random_image(height, width)
    descriptors = hog.windows(image, model, device=device)
    detections = hog.detect(image, model, -np.inf, device=device)
    np.testing.assert_allclose(
        detections.confidence, (descriptors @ model.weights[:-1] + model.weights[-1]).ravel(), atol=1e-4
    )
    np.testing.assert_array_equal(
        hog.windows(image, model, corners=detections.xyxy[::7, :2].astype(int), device=device),
        descriptors.reshape(-1, model.length)[::7],
    )


def test_pyramid_levels_equal_opencv_exact_resize(device):
    detect, describe = partial(hog.detect, device=device), partial(hog.describe, device=device)
    image, model = make_random_image(150, 211, 3), MODELS[0]
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    np.testing.assert_array_equal(describe(image, model), describe(gray, model))
    np.testing.assert_array_equal(detect(image[..., ::-1], model, color="rgb").xyxy, detect(gray, model).xyxy)
    sizes = [np.rint(np.divide((211, 150), 1.3**level)).astype(int) for level in range(6)]
    levels = [
        detect(cv2.resize(gray, x, interpolation=cv2.INTER_LINEAR_EXACT), model, -np.inf) for x in sizes
    ]
    detections = detect(gray, model, -np.inf, scale=1.3)
    np.testing.assert_array_equal(
        detections.confidence, np.concatenate([level.confidence for level in levels])
    )
    np.testing.assert_allclose(
        detections.xyxy, np.vstack([x.xyxy * 1.3**n for n, x in enumerate(levels)]), atol=1
    )


def test_window_nms_keeps_a_zero_score_and_exactly_min_distance(device):
    model = replace(MODELS[0], weights=np.zeros(MODELS[0].length + 1))
    detect = partial(hog.detect, make_random_image(32, 64), device=device)
    assert len(detect(model)) == 0
    assert detect(model, -1, nms=True, min_distance=16).xyxy[:, 0].tolist() == [0, 16, 32]
    assert detect(model, -1, nms=True, min_distance=16.1).xyxy[:, 0].tolist() == [0, 24]
    assert len(detect([model, model], -1, nms=True, min_distance=np.inf)) == 2
    assert len(detect(model, -1, nms=True, min_distance=0)) == 5


@pytest.mark.parametrize("shape", [(1, 1), (31, 200), (200, 31), (5, 3, 3)])
def test_an_image_smaller_than_the_window_has_no_detections(device, shape):
    image = make_random_image(*shape)
    detections = hog.detect(image, [MODELS[0], hog.people()], -np.inf, nms=True, scale=1.1, device=device)
    assert detections.xyxy.shape == (0, 4)
    assert hog.windows(image, MODELS[0], device=device).size == 0
    expected_shape = max(0, shape[0] // 8 - 1), max(0, shape[1] // 8 - 1), 36
    assert hog.describe(image, MODELS[0], device=device).shape == expected_shape


@pytest.mark.cpu_only
def test_a_new_size_compiles_nothing_and_reuses_the_workspace():
    model = make_random_model(9)
    hog.detect(make_random_image(90, 400), model, threads=1)
    compile_count = compile_kernel.cache_info().misses
    pool = get_scanner((model,), "scores", Border("replicate"), "cpu", 1)._pools[False]
    pool.release(workspace := pool.acquire())
    hog.detect(make_random_image(333, 170), model, scale=1.2, threads=1)
    assert workspace and pool.acquire() is workspace and pool.acquire() is None
    pool.release(workspace)
    hog.detect(make_random_image(90, 900), model, threads=1)
    assert compile_kernel.cache_info().misses == compile_count


@pytest.mark.linux
def test_forty_megapixels_take_less_memory_than_the_image():
    script = """
        import resource, sys, numpy as np
        from besra import hog
        image = np.full((5200, 7700, 3), 9, np.uint8)
        hog.detect(image[:200, :200], hog.people(), scale=1.2, threads=2)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        hog.detect(image, hog.people(), scale=1.2, threads=2)
        growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        print(growth * (1 if sys.platform == "darwin" else 1024))
    """
    assert int(run_python(script)) < 5200 * 7700 * 3 / 2


def test_save_and_load_round_trip(tmp_path):
    model = replace(MODELS[3], label="\u732b", margin=(2, 3), calibration=(1.5, -0.25))
    model.save(tmp_path / "cat.json")
    (tmp_path / "windows.json").write_text(
        "\ufeff" + (tmp_path / "cat.json").read_text(), "utf-8", newline="\r\n"
    )
    np.testing.assert_equal(vars(hog.Model.load(tmp_path / "windows.json")), vars(model))
    (tmp_path / "cat.json").write_text(
        (tmp_path / "cat.json").read_text().replace('"version": 1', '"version": 2')
    )
    with pytest.raises(besra.Error, match=r"cat.json: unsupported version 2; upgrade"):
        hog.Model.load(tmp_path / "cat.json")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: hog.Model(block=20, window=(68, 132)),
            r"block \(20, 20\) must be a multiple of cell \(8, 8\)",
        ),
        (
            lambda: hog.Model(window=(60, 128)),
            r"window \(60, 128\) - block \(16, 16\) = \(44, 112\) .* \(8, 8\)",
        ),
        (lambda: hog.Model(block_stride=4), r"block_stride \(4, 4\) must be a multiple of cell"),
        (lambda: hog.Model(window_stride=12), r"window_stride \(12, 12\) must be a multiple of block_stride"),
        (lambda: hog.Model(window=8), r"block of \(16, 16\) does not fit in a window of \(8, 8\)"),
        (
            lambda: hog.Model(weights=np.zeros(3780)),
            "3780 weights, but 7x15 blocks of 36 values and a bias need 3781",
        ),
        (lambda: hog.Model(cell=(8, 0)), "cell must be"),
        (lambda: hog.Model(bins=0), "bins must be"),
        (lambda: hog.Model(gamma=True), "need flavour='opencv'"),
        (lambda: hog.detect(make_random_image(9, 9), hog.Model(), device=get_test_device()), "no weights"),
        (
            lambda: hog.detect(make_random_image(9, 9), [], device=get_test_device()),
            "one besra.hog.Model or more",
        ),
        (
            lambda: hog.detect(make_random_image(9, 9), MODELS[0], border="wrap", device=get_test_device()),
            "border must be one of",
        ),
        (
            lambda: hog.describe(make_random_image(9, 9) / 2, MODELS[0], device=get_test_device()),
            "must be uint8",
        ),
    ],
)
def test_errors_name_the_parameter_and_value(call, message):
    with pytest.raises(besra.Error, match=message):
        call()
