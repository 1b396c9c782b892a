"""besra quantize"""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import besra
from tests.support.detectors import REFERENCE_DETECTIONS


@pytest.fixture
def image_directory(shared, tmp_path):
    (directory := tmp_path / "images").mkdir()
    for name in ("dog.jpg", "faces_1.jpg", "faces_2.jpg", "person.jpg"):
        shutil.copy(shared / "images/photos" / name, directory / name.upper())
    (directory / "._DOG.JPG").write_bytes(b"\0\5\26\7")
    (directory / "notes.txt").touch()
    return directory


@pytest.fixture
def model(shared):
    return shared / REFERENCE_DETECTIONS["ultraface"].files[0]


@pytest.mark.parametrize("name", ["ultraface", "libfacedetection", "yolov3-tiny", "blazeface"])
@pytest.mark.slow("yolov3", "ultraface")
def test_the_file_keeps_its_recipe_and_its_boxes_and_runs_in_onnx_runtime(
    shared, image_directory, tmp_path, name
):
    reference, output = REFERENCE_DETECTIONS[name], tmp_path / "int8.onnx"
    report = besra.quantize(*(shared / x for x in reference.files), images=image_directory, output=output)
    assert report.images == 4 and len(report.in_int8) > len(report.in_float)
    assert (
        report.found_again > 0.85 * report.boxes > 0 and report.overlap > 0.9 and report.score_change < 0.05
    )
    original, quantized = reference.open_detector(shared), besra.Detector(output)
    assert (quantized.recipe.mean, quantized.recipe.labels) == (original.recipe.mean, original.recipe.labels)

    exported = onnx.load(output)
    assert {x.domain for x in exported.graph.node} == {""}
    assert sum(
        x.data_type == onnx.TensorProto.INT8 and len(x.dims) == 4 for x in exported.graph.initializer
    ) == len(report.in_int8)
    network = besra.load(output)
    inputs = {
        key: np.random.default_rng(0).random(x.shape, np.float32)
        for key, x in network.example_inputs().items()
    }
    actual, expected = network.run(inputs), onnxruntime.InferenceSession(output).run(None, inputs)
    float_outputs = besra.load(*(shared / x for x in reference.files)).run(inputs)
    # One rounding that differs changes many later ones, so runtimes differ slightly.
    for besra_output, onnxruntime_output, exact in zip(
        actual.values(), expected, float_outputs.values(), strict=True
    ):
        assert besra_output.shape == onnxruntime_output.shape
        if name != "libfacedetection":  # whose rows are reordered
            assert np.linalg.norm(besra_output - onnxruntime_output) < np.linalg.norm(
                exact - onnxruntime_output
            )


def test_a_lower_tolerance_keeps_more_layers_in_float(
    run_command, model, image_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    code, out, error = run_command("quantize", model, "--images", image_directory, "--tolerance", 0.01)
    in_int8, sensitive = (int(x) for x in out.splitlines()[2].split() if x.isdigit())
    assert (code, error) == (0, "") and in_int8 and sensitive > 5 and "matched" in out
    assert 0.1 < float(out.splitlines()[3].split()[1].removesuffix("x")) < 10  # the speed-up
    assert (tmp_path / "version-RFB-320.int8.onnx").exists()


def test_invalid_directories_and_outputs_are_refused_and_write_nothing(
    shared, model, image_directory, tmp_path
):
    (empty := tmp_path / "empty").mkdir()
    (output := tmp_path / "kept.onnx").write_bytes(b"as it was")
    before = sorted(tmp_path.iterdir())

    def get_error(source=model, **overrides):
        with pytest.raises(besra.Error) as caught:
            besra.quantize(source, **{"images": image_directory, "output": output} | overrides)
        assert output.read_bytes() == b"as it was" and sorted(tmp_path.iterdir()) == before
        return str(caught.value)

    assert "no images" in get_error(images=empty) and "no such directory" in get_error(
        images=tmp_path / "absent"
    )
    assert "is an input" in get_error(output) and "no directory" in get_error(output=tmp_path / "a/b.onnx")
    assert "already quantized" in get_error(shared / "models/onnx-fastestdet/FastestDet.qdq.onnx")
    (image_directory / "broken.png").write_bytes(b"not an image")
    assert "broken.png" in get_error()
