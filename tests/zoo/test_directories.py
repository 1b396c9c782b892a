"""Models in the directory layout of transformers and Optimum."""

import json
import pickle
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

import besra
from besra.detect.identification.model_info import identify_model
from besra.network.model_source import ModelSource
from tests.support.engine import run_python
from tests.support.hub_models import (
    LABELS,
    MODEL_CONFIG,
    PREPROCESSOR_CONFIG,
    build_repository,
    move_weights_to_file,
    write_directory,
)
from tests.support.onnx_cases import run_onnx_runtime
from tests.support.small_detectors import build_yolox
from tests.support.small_queries import build_detr, build_masked_detr, build_sigmoid_detr

FRAME = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@pytest.fixture
def directory(tmp_path):
    return write_directory(tmp_path / "detr.v2", build_repository())


def identify_path(path, **overrides):
    return identify_model(ModelSource(path).graph, besra.Recipe(**overrides))


def test_detections_equal_the_image_processor_on_onnx_runtime(directory):
    pixels = (FRAME[None, ..., ::-1].transpose(0, 3, 1, 2) / np.float32(255) - 0.5) * 4
    outputs = run_onnx_runtime(onnx.load(directory / "onnx/model.onnx"), {"image": pixels})
    exponentials = np.exp(outputs["logits"][0])
    scores = (exponentials / exponentials.sum(1, keepdims=True))[:, :-1]
    order = np.argsort(-scores.max(1))
    boxes = besra.ops.box_convert(outputs["pred_boxes"][0][order] * 64, "cxcywh", "xyxy").clip(0, 64)
    detector = besra.Detector(directory, confidence=0, threads=1)
    detections = detector(FRAME)
    np.testing.assert_allclose(detections.confidence, scores.max(1)[order], atol=1e-4)
    np.testing.assert_allclose(detections.xyxy, boxes, atol=0.01)
    assert detections.label == [LABELS[x] for x in scores.argmax(1)[order]]
    assert [detector.origins[x] for x in ("family", "labels", "mean", "size")] == ["config"] * 3 + ["graph"]


@pytest.mark.parametrize(
    ("model_name", "argument"),
    [
        ("model.onnx", "."),
        ("model.onnx", "model.onnx"),
        ("best.ONNX", "."),
        ("onnx/model.onnx", "onnx"),
        ("onnx/model_fp16.onnx", "onnx/model_fp16.onnx"),
    ],
)
def test_the_configuration_is_found_in_each_layout(tmp_path, monkeypatch, model_name, argument):
    files = build_repository()
    files |= {model_name: files.pop("onnx/model.onnx"), "._model.onnx": b"macOS's resource fork"}
    monkeypatch.chdir(write_directory(tmp_path, files))
    assert identify_path(argument).recipe.labels == LABELS


def test_external_data_is_read_through_the_links_of_a_blob_store(tmp_path):
    files = move_weights_to_file(build_repository(), "model.onnx_data", tmp_path)
    write_directory(tmp_path / "blobs", {f"{i}/blob": x for i, x in enumerate(files.values())})
    (directory := tmp_path / "models--a--b/snapshots/c").joinpath("onnx").mkdir(parents=True)
    for index, name in enumerate(files):
        (directory / name).symlink_to(tmp_path / f"blobs/{index}/blob")
    with pytest.raises(besra.Error, match="outside the model's directory"):
        besra.load(directory)
    (tmp_path / "blobs/.huggingface-shared-blobs").touch()
    assert identify_path(directory).recipe.labels == LABELS


@pytest.mark.parametrize("content", [b'{"model_type": "detr", "port": 80}', b"\xff not JSON"])
def test_another_programs_config_is_ignored(tmp_path, content):
    write_directory(tmp_path, build_yolox() | {"config.json": content})
    assert "config" not in identify_path(tmp_path / "model.onnx").origins.values()


@pytest.mark.parametrize(
    "config",
    [None, MODEL_CONFIG, {"architectures": ["ViTForImageClassification"]}, {"model_type": "yolov10"}],
)
def test_another_models_config_does_not_change_the_recipe(tmp_path, config):
    expected = identify_path(write_directory(tmp_path / "alone", build_yolox())).recipe
    assert (
        identify_path(write_directory(tmp_path, build_repository(build_yolox(), config))).recipe == expected
    )


def test_a_config_that_names_a_dense_family_applies(tmp_path):
    write_directory(tmp_path, build_repository(build_yolox(), {"model_type": "yolox"}))
    assert identify_path(tmp_path).origins["mean"] == "config"


def test_padding_with_a_pixel_mask_requires_an_explicit_fit(tmp_path):
    write_directory(tmp_path, build_repository(build_masked_detr(), preprocessor={"pad_size": [64, 64]}))
    with pytest.raises(besra.Error, match="pad_size is unsupported with a pixel_mask"):
        identify_path(tmp_path)
    assert identify_path(tmp_path, fit="corner").recipe.fill == 114


def test_a_pickled_detector_needs_no_directory(tmp_path):
    files = move_weights_to_file(build_repository(), "model.onnx_data", tmp_path)
    detector = besra.Detector(directory := write_directory(tmp_path / "model", files), threads=1)
    shutil.rmtree(directory)
    copy = pickle.loads(pickle.dumps(detector))
    assert (copy.recipe, copy.origins) == (detector.recipe, detector.origins)


def test_a_warm_start_parses_nothing_but_notices_an_edit(directory):
    script = """
        import besra, sys
        print(*besra.Detector(sys.argv[1], threads=1).recipe.labels, *sys.modules)
    """
    besra.Detector(directory, threads=1)
    words = run_python(script, directory).split()
    assert tuple(words[:3]) == LABELS
    assert not {"onnx", "besra.detect.identification", "huggingface_hub"} & set(words)
    write_directory(directory, build_repository(config={"id2label": dict(enumerate("xyz"))}, preprocessor={}))
    recipe = besra.Detector(directory, threads=1).recipe
    assert (recipe.labels, recipe.mean) == (tuple("xyz"), pytest.approx(255 * IMAGENET_MEAN))


def test_export_and_quantize_keep_the_configuration(directory, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(FRAME).save("frame.png")
    assert run_command("export", directory, "exported.onnx")[0] == 0
    assert run_command("quantize", directory, "--images", ".", "--threads", 1)[0] == 0
    for name in ("exported.onnx", "detr.int8.onnx"):
        assert identify_path(name).recipe == identify_path(directory).recipe


@pytest.mark.parametrize(
    ("model_type", "model", "family"),
    [
        ("table-transformer", build_detr(), "detr"),
        ("yolos", build_detr(stem="vit"), "yolos"),
        ("detr", build_detr(stem="swin"), "detr"),  # a backbone that does not show the preprocessing
        ("conditional_detr", build_sigmoid_detr("swin"), "deformable-detr"),
        ("rt_detr_v2", build_sigmoid_detr(), "rt-detr"),
        ("d_fine", build_sigmoid_detr(regression="bins"), "d-fine"),
        ("deimv2", build_sigmoid_detr(regression="bins"), "deim"),
        ("deimv2", build_sigmoid_detr("vit", "bins"), "deim-vit"),
        ("lw_detr", build_sigmoid_detr("vit", "exp"), "rf-detr"),
        ("custom", build_yolox(), "yolox"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_model_type_gives_the_family(tmp_path, model_type, model, family):
    config = {"model_type": model_type, "transformers_version": "5.0.0"}
    assert (
        identify_path(write_directory(tmp_path, build_repository(model, config, None))).recipe.family
        == family
    )


@pytest.mark.parametrize(
    ("id2label", "expected"),
    [
        ({"2": "b", "1": " a"}, ("0", "a", "b")),
        ({"0": "N/A", "1": "a", "2": "N/A"}, ("0", "a", "2")),
        ({"0": 7, "1": "stra\u00dfe", "2": "LABEL_2"}, ("7", "stra\u00dfe", "2")),
        ({"0": "LABEL_0", "1": "LABEL_1", "2": "LABEL_2"}, None),
    ],
)
def test_a_class_without_a_name_keeps_its_id(tmp_path, id2label, expected):
    write_directory(tmp_path, build_repository(config={"id2label": id2label}))
    assert identify_path(tmp_path).recipe.labels == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_is_read(tmp_path, encoding):
    content = json.dumps(MODEL_CONFIG, indent=2).replace("\n", "\r\n").encode(encoding)
    write_directory(tmp_path, build_detr() | {"config.json": content})
    assert identify_path(tmp_path).recipe.labels == LABELS


@pytest.mark.parametrize(
    ("config", "preprocessor", "message"),
    [
        ({"id2label": {"0": "a"}}, {}, "config.json: id2label numbers 1 classes, but the model has 3"),
        ({"id2label": {"cat": 0}}, {}, "id2label must map class ids to names, but has {'cat': 0}"),
        ({"id2label": {"99999999": "a"}}, {}, "class ids in labels must be at most"),
        ({"id2label": ["a"]}, {}, "id2label must be an object"),
        ({"model_type": "rt_detr"}, {}, "'rt_detr' has the head rt-detr, but the model has detr"),
        ({"model_type": "owlv2"}, {}, "'owlv2' needs text prompts"),
        ({"architectures": ["DetrForSegmentation"]}, {}, "'DetrForSegmentation' is no object detector"),
        ({}, {"image_std": [1, 0, 1]}, "preprocessor_config.json: image_std must be"),
        ({}, {"image_mean": [0.5, float("nan"), 0.5]}, "image_mean must be"),
        ({}, {"do_rescale": "false"}, "do_rescale must be true or false, not 'false'"),
        ({}, {"size": {"height": 64}}, "size must have positive integers"),
        ({}, {"size": "64"}, "size must have positive integers"),
        ({}, {"size": [10**6, 64]}, "preprocessor_config.json: size must be"),
        ({}, {"size": [32, 32], "pad_size": [64, 64]}, "pad_size other than the exact size"),
        ({}, {"do_center_crop": True}, "do_center_crop is unsupported"),
    ],
)
def test_an_invalid_value_is_named_and_a_recipe_replaces_it(tmp_path, config, preprocessor, message):
    files = build_repository(None, MODEL_CONFIG | config, PREPROCESSOR_CONFIG | preprocessor)
    with pytest.raises(besra.Error, match=message):
        besra.Detector(write_directory(tmp_path, files))
    assert besra.load(tmp_path).outputs
    overrides = {"family": "detr", "labels": ("x", "y", "z"), "size": (64, 64), "fit": "corner", "mean": (1,)}
    assert overrides.items() <= identify_path(tmp_path, scale=1, **overrides).recipe.to_dict().items()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"id2label": {"0": "a",}}', "not valid JSON: .* line 1"),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must hold a JSON object"),
        ('{"id2label": {"0": "stra\u00dfe"}}'.encode("cp1252"), "not UTF-8"),
    ],
    ids=["trailing comma", "empty", "nested", "list", "cp1252"],
)
def test_a_malformed_file_is_named(directory, content, message):
    (directory / "config.json").write_bytes(content)
    with pytest.raises(besra.Error, match=f"config.json: the file .*{message}"):
        besra.Detector(directory)


def test_a_path_that_is_no_single_model_gets_a_remedy(directory):
    with pytest.raises(besra.Error, match="pass only the model's directory"):
        besra.Detector(directory / "onnx/model.onnx", directory / "config.json")
    (directory / "onnx/model.onnx").rename(directory / "model.safetensors")
    with pytest.raises(besra.Error, match="optimum-cli export onnx"):
        besra.Detector(directory)
    (directory / "model.safetensors").unlink()
    with pytest.raises(besra.Error, match="directory with no ONNX file"):
        besra.load(directory)
