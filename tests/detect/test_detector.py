"""The public interface of `Detector`."""

import gc
import io
import json
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image

import besra
from besra import formats
from besra.devices.cpu.compiler import compile_kernel
from tests.support.detectors import REFERENCE_DETECTIONS, assert_same_detections, to_rows


@pytest.fixture(scope="module")
def yolox(shared):
    return REFERENCE_DETECTIONS["yolox"].open_detector(shared)


@pytest.fixture(scope="module")
def dog(shared):
    return cv2.imread(str(shared / "images/photos/dog.jpg"))


@pytest.mark.parametrize("name", REFERENCE_DETECTIONS)
def test_detections_match_the_reference(shared, name):
    reference = REFERENCE_DETECTIONS[name]
    detector = reference.open_detector(shared)
    detections = detector(shared / "images/photos" / reference.image_name)
    nearest = detections[abs(detections.xyxy - reference.box).max(1).argmin()]
    assert detector.recipe.family == reference.family
    assert nearest.label == [reference.label]
    assert abs(nearest.xyxy - reference.box).max() < reference.tolerances[0]
    assert nearest.confidence == pytest.approx(reference.score, abs=reference.tolerances[1])
    assert (
        not reference.count_above
        or (detections.confidence > reference.count_above[0]).sum() == reference.count_above[1]
    )
    assert not any(
        layer.operator in ("Softmax", "Sigmoid")
        for layer, _ in detector.profile(np.zeros((9, 9), np.uint8), 1)
    )


def test_results_are_typed_ordered_and_inside_the_image(yolox, dog):
    detections = yolox(dog)
    assert detections.label[:3] == ["dog", "bicycle", "car"]
    assert (detections.xyxy.dtype, detections.confidence.dtype, detections.class_id.dtype.kind) == (
        np.float32,
        np.float32,
        "i",
    )
    assert (np.diff(detections.confidence) <= 0).all()
    assert detections.image_size == (768, 576)
    assert (detections.xyxy >= 0).all() and (detections.xyxy <= [768, 576] * 2).all()
    assert detections[1].label == ["bicycle"] and len(list(detections)) == len(detections)


def test_no_detections_gives_empty_arrays(yolox):
    detections = yolox(np.zeros((300, 400, 3), np.uint8))
    assert (
        detections.xyxy.shape,
        detections.confidence.shape,
        detections.class_id.shape,
        detections.label,
    ) == (
        (0, 4),
        (0,),
        (0,),
        [],
    )


def encode_png(bgr, **options):
    Image.fromarray(bgr[..., ::-1]).save(buffer := io.BytesIO(), "PNG", **options)
    return buffer.getvalue()


def encode_rotated_with_exif(bgr):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_png(np.rot90(bgr), exif=exif)


IMAGE_CONVERTERS = {
    "bytes": encode_png,
    "pil": lambda bgr: Image.fromarray(bgr[..., ::-1]),
    "pil with alpha": lambda bgr: Image.fromarray(bgr[..., ::-1]).convert("RGBA"),
    "exif": encode_rotated_with_exif,
    "bgra": lambda bgr: cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA),
    "reversed view": lambda bgr: bgr[..., ::-1].copy()[..., ::-1],
    "upside-down view": lambda bgr: bgr[::-1].copy()[::-1],
    "mirrored view": lambda bgr: bgr[:, ::-1].copy()[:, ::-1],
    "crop": lambda bgr: np.pad(bgr, [(3, 5), (7, 2), (0, 0)])[3:-5, 7:-2],
    "fortran": np.asfortranarray,
}


@pytest.mark.parametrize("image_format", IMAGE_CONVERTERS)
def test_every_image_format_gives_the_same_boxes(yolox, dog, image_format):
    np.testing.assert_array_equal(to_rows(yolox(IMAGE_CONVERTERS[image_format](dog))), to_rows(yolox(dog)))


def test_rgb_arrays_and_grayscale_images(yolox, dog):
    assert_same_detections(yolox(dog[..., ::-1].copy(), color="rgb"), yolox(dog))
    gray = cv2.cvtColor(dog, cv2.COLOR_BGR2GRAY)
    for image_format in (
        gray,
        gray[..., None],
        Image.fromarray(gray),
        Image.fromarray(gray.astype(np.uint16) * 257),
    ):
        assert_same_detections(yolox(image_format), yolox(np.dstack([gray] * 3)))


def test_a_pgm_of_16_bits_is_scaled(yolox, dog):
    gray = cv2.cvtColor(dog, cv2.COLOR_BGR2GRAY)
    assert_same_detections(
        yolox(cv2.imencode(".pgm", gray.astype(np.uint16) * 257)[1].tobytes()), yolox(gray)
    )


def test_a_list_or_a_batch_gives_a_list(yolox, dog):
    images = [dog, dog[:, ::-1], dog[::-1]]
    for batch in (images, np.stack(images)):
        assert [to_rows(x).tolist() for x in yolox(batch)] == [to_rows(yolox(x)).tolist() for x in images]
    assert yolox([]) == []


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 1000, 3), (1000, 1, 3), (2, 3), (5000, 7000)])
def test_extreme_sizes_run(yolox, shape):
    assert yolox(np.full(shape, 114, np.uint8)).image_size == shape[1::-1]


def test_a_new_image_size_compiles_no_kernel(yolox, dog):
    yolox(dog)
    before = compile_kernel.cache_info()
    assert "dog" in yolox(cv2.resize(dog, (999, 701))).label
    assert compile_kernel.cache_info() == before


def test_options_filter_the_boxes(shared, yolox, dog):
    def detect_with(**options):
        return REFERENCE_DETECTIONS["yolox"].open_detector(shared, **options)(dog)

    unfiltered = yolox(dog)
    assert_same_detections(detect_with(confidence=0.5), unfiltered[unfiltered.confidence > 0.5])
    assert_same_detections(detect_with(max_detections=2), unfiltered[:2])
    assert_same_detections(detect_with(classes=["Dog", 2]), unfiltered[np.isin(unfiltered.class_id, [16, 2])])
    assert_same_detections(detect_with(classes="bicycle", max_detections=1), unfiltered[1])
    assert len(detect_with(iou=0.95)) > len(unfiltered)
    assert len(detect_with(confidence=0, iou=1, max_detections=10**6)) == 3549
    assert len(detect_with(confidence=1)) == len(detect_with(classes=[])) == 0


def test_unknown_attribute_cannot_be_set(yolox):
    with pytest.raises(AttributeError):
        yolox.confidence = 0.9


@pytest.mark.parametrize(("name", "size"), [("yolov8n", (640, 384)), ("yolox", (512, 288))])
def test_model_runs_at_a_size_other_than_its_exported_one(shared, dog, name, size):
    detections = REFERENCE_DETECTIONS[name].open_detector(shared, size=size)(dog)
    assert abs(detections.xyxy[detections.class_id == 16] - [130, 215, 318, 542]).max(1).min() < 30


def test_threads_share_one_detector(yolox, dog):
    frames = [np.roll(dog, 40 * shift, 1)[shift:] for shift in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert [to_rows(x).tolist() for x in pool.map(yolox, frames)] == [
            to_rows(x).tolist() for x in yolox(frames)
        ]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((9, 9, 3)), "is float64, but must be uint8"),
        (np.zeros((3, 9, 9), np.uint8), r"shape \[3, 9, 9\].*channels last"),
        (np.zeros((0, 9, 3), np.uint8), r"shape \[0, 9, 3\]"),
        (Image.new("RGB", (0, 9)), "no pixels"),
        (Image.new("I", (9, 9), 200), "no known range"),
        (Image.new("F", (9, 9), 0.5), "no known range"),
        (None, "cv2.imread"),
        ("absent.jpg", "absent.jpg: there is no such file"),
        (".", r"use detector\.stream"),
        ("*.absent", r"use detector\.stream"),
        ("street.avi", r"use detector\.stream"),
        (b"plain text", "not an image"),
        (encode_png(np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8))[:9000], "damaged"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_invalid_image_is_rejected(yolox, image, message):
    with pytest.raises(besra.Error, match=message):
        yolox(image)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confidence": 25}, "confidence must be from 0 to 1"),
        ({"iou": float("nan")}, "iou must be from 0 to 1"),
        ({"max_detections": 0}, "positive integer"),
        ({"classes": ["dgo"]}, "no class 'dgo'; its classes are 0 person"),
        ({"classes": [80]}, "no class 80"),
        ({"labels": ["a", "b"]}, "80 classes, but there are 2 labels"),
        ({"labels": set(map(str, range(80)))}, "in the order of the classes"),
        ({"size": (0, 4)}, "size must be"),
        ({"size": 400}, "yolox_nano.onnx: Concat .*size is 400x400; most models take multiples of 32"),
        ({"device": "tpu"}, "device 'tpu'"),
    ],
)
def test_invalid_option_is_rejected(shared, options, message):
    with pytest.raises(besra.Error, match=message):
        REFERENCE_DETECTIONS["yolox"].open_detector(shared, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_bounded_and_a_warm_start_imports_no_parser(shared, tmp_path, monkeypatch):
    script = """if True:
        import besra, json, pathlib, re, sys
        labels = besra.Detector(sys.argv[1])(sys.argv[2]).label
        peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
        print(json.dumps([labels, int(peak) * 1024, "google.protobuf" in sys.modules]))
    """
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path))
    command = [
        sys.executable,
        "-c",
        script,
        shared / REFERENCE_DETECTIONS["yolox"].files[0],
        shared / "images/photos/dog.jpg",
    ]
    cold, warm = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert cold[0] == warm[0] != []
    assert max(cold[1], warm[1]) < 250e6
    assert (cold[2], warm[2]) == (True, False)


@pytest.mark.parametrize("head", ["None", "lambda *_: ([[0, 0, 9, 9]], [1], [0])"], ids=["dense", "function"])
def test_warm_start_imports_neither_identification_nor_the_compiler(shared, tmp_path, monkeypatch, head):
    script = f"""if True:
        import besra, numpy, sys
        recipe = besra.Recipe(family="ultraface", head={head})
        besra.Detector(sys.argv[1], recipe=recipe)(numpy.zeros((9, 9), "uint8"))
        print(*sys.modules)
    """
    monkeypatch.setenv("BESRA_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-c", script, shared / REFERENCE_DETECTIONS["ultraface"].files[0]]
    cold, warm = (set(subprocess.check_output(command, text=True).split()) for _ in range(2))
    lazy_modules = ["compiler", "detect.graph_builder", "detect.identification", "detect.heads.protocol"]
    for name in [*lazy_modules, "datasets"]:
        assert f"besra.{name}" in cold - warm
    assert "pycocotools" not in cold


def test_detector_does_not_retain_the_parsed_graph(shared):
    graph = formats.read_model(shared / REFERENCE_DETECTIONS["ultraface"].files[0])
    predictor, reference = besra.Detector(graph)._predictor, weakref.ref(graph)
    del graph
    gc.collect()
    assert reference() is None and predictor.workspace_bytes


@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("nms", ["hard", "linear", "gaussian"])
def test_every_nms_method_matches_besra_ops(shared, nms, agnostic):
    image = np.pad(cv2.imread(str(shared / "images/photos/dog.jpg")), [(60, 60), (60, 60), (0, 0)])
    candidates = REFERENCE_DETECTIONS["yolox"].open_detector(shared, iou=1)(image)
    detections = REFERENCE_DETECTIONS["yolox"].open_detector(shared, nms=nms, agnostic=agnostic)(image)
    kept, scores = besra.ops.soft_nms(
        candidates.xyxy,
        candidates.confidence,
        0.45,
        method=nms.replace("hard", "original"),
        min_score=0.25,
        class_ids=None if agnostic else candidates.class_id,
    )
    np.testing.assert_array_equal(detections.xyxy, candidates.xyxy[kept])
    np.testing.assert_allclose(detections.confidence, scores, atol=2e-3)


def test_default_hog_model_agrees_with_a_network(shared):
    image = shared / "images/photos/street_pedestrians.png"
    detections, people = (
        besra.Detector()(image),
        REFERENCE_DETECTIONS["yolov8n"].open_detector(shared, classes="person")(image),
    )
    assert len(detections) >= 3 and set(detections.label) == {"person"}
    assert besra.ops.box_iou(detections.xyxy, people.xyxy).max(1).min() > 0.5
    assert (
        np.diff(detections.confidence) <= 0
    ).all() and 0.25 < detections.confidence.min() < detections.confidence.max() <= 1
    assert_same_detections(besra.Detector(max_detections=2)(image), detections[:2])
    assert len(besra.Detector(nms="linear", iou=0.6)(image)) > len(detections)


def test_hog_models_are_classes(shared):
    image = shared / "images/photos/street_pedestrians.png"
    models = [besra.hog.people("daimler"), besra.hog.people()]
    both = besra.Detector(models, labels=["a", "b"])(image)
    assert_same_detections(
        besra.Detector(models, labels=["a", "b"], classes="b")(image), both[both.class_id == 1]
    )
    assert 0 < len(besra.Detector(models, agnostic=True)(image)) < len(both)
    assert len(besra.Detector(models, classes=[])(image)) == 0
    with pytest.raises(besra.Error, match="one network, or any number of HOG models"):
        besra.Detector([models[0], shared / REFERENCE_DETECTIONS["yolox"].files[0]])
    with pytest.raises(besra.Error, match="a HOG model takes no mean"):
        besra.Detector(models, recipe=besra.Recipe(mean=3))


@pytest.mark.parametrize(
    ("failing_function", "message"),
    [
        ("parse_postprocess_options", "to compile the model"),
        ("NetworkPredictor._create_detections", "to run the detector"),
    ],
)
@pytest.mark.parametrize("is_list", [False, True])
def test_out_of_memory_raises_an_error_with_a_remedy(
    shared, dog, monkeypatch, failing_function, message, is_list
):
    def raise_memory_error(*_, **__):
        raise MemoryError

    monkeypatch.setattr(f"besra.detect.predictors.network.{failing_function}", raise_memory_error)
    with pytest.raises(besra.Error, match=f"not enough memory {message}; use a smaller size"):
        REFERENCE_DETECTIONS["yolox"].open_detector(shared)([dog] if is_list else dog)


@pytest.mark.parametrize("name", ["threads", "device", "confidence"])
def test_options_are_read_only(yolox, name):
    with pytest.raises(AttributeError):
        setattr(yolox, name, 1)
