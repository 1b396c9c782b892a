"""The ONNX reader, the references and the engine against ONNX Runtime, and the errors for invalid files."""

import gzip
import os
import shlex
import subprocess
import sys
import zipfile

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import besra
from besra import formats
from tests.support.onnx_cases import (
    CASES,
    GraphInput,
    assert_matches,
    make_case,
    make_floats,
    make_input,
    make_ints,
    make_node,
    make_op_case,
    make_weights,
    run_onnx_runtime,
    save_model,
)


def run_reference(path, inputs):
    """Return the references' outputs, after checking them against the inferred shapes and types."""
    graph = formats.read_model(path).specialise({name: value.shape for name, value in inputs.items()})
    pins = list(graph.outputs.values())
    values = graph.evaluate({graph.get_pin(name): value for name, value in inputs.items()}, pins)
    assert [(pin.shape, pin.tensor.dtype) for pin in pins] == [(v.shape, v.dtype) for v in values]
    return dict(zip(graph.outputs, values, strict=True))


def get_read_error(*paths):
    """Return the error message for unreadable files, which must start with one of their paths."""
    with pytest.raises(besra.Error) as caught:
        formats.read_model(*paths)
    assert str(caught.value).startswith(tuple(map(str, paths)))
    return str(caught.value)


@pytest.fixture
def conv():
    return make_op_case("Conv", make_input(1, 2, 5, 5), make_weights(3, 2, 3, 3))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_operator_matches_onnx_runtime(case, tmp_path, poisoned_memory):
    path, expected = save_model(case.model, tmp_path), run_onnx_runtime(case.model, case.inputs)
    assert_matches(run_reference(path, case.inputs), expected)
    if all(x.size for x in case.inputs.values()):  # A network rejects an empty input.
        assert_matches(besra.load(path).run(case.inputs), expected)
    assert all(isinstance(hash(layer.op), int) for layer in formats.read_model(path).layers)


@pytest.mark.parametrize(
    ("file", "divisor", "shape"),
    [
        ("onnx-fastestdet/FastestDet.onnx", 255, None),
        ("onnx-nanodet/nanodet_m_320.onnx", 255, None),
        ("onnx-ultraface/version-RFB-320.onnx", 255, None),
        ("onnx-ultralytics/yolo11n.untrained.onnx", 255, None),
        ("onnx-ultralytics/yolov8n.onnx", 255, None),
        ("onnx-ultralytics/yolov5n.fp16.onnx", 255, None),
        ("onnx-yolox/yolox_nano.onnx", 1, None),
        ("onnx-yunet/face_detection_yunet_2023mar.onnx", 1, None),
        ("onnx-yunet/yunet_n_dynamic.onnx", 1, (1, 3, 480, 736)),
        ("onnx-yunet/yunet_n_dynamic.onnx", 1, (3, 3, 416, 640)),
    ],
)
@pytest.mark.slow("yolov5n.fp16")
def test_real_model_matches_onnx_runtime(shared, poisoned_memory, file, divisor, shape):
    path = shared / "models" / file
    ((name, spec),) = formats.read_model(path).inputs.items()
    # ONNX Runtime's sigmoid is off by up to 1e-7, so an image without objects cannot be compared.
    batch, _, height, width = shape or spec.shape
    image = cv2.imread(str(shared / "images/photos/faces_1.jpg"))
    views = [image, image[:, ::-1], image[::-1]][:batch]
    inputs = {name: cv2.dnn.blobFromImages(views, 1 / divisor, (width, height)).astype(spec.dtype)}
    expected = run_onnx_runtime(path, inputs)
    assert_matches(run_reference(path, inputs), expected, tolerance=1e-4)
    assert_matches(besra.load(path).run(inputs), expected, tolerance=1e-4)


def test_caffemodel_without_prototxt_is_rejected(shared):
    assert "the Caffe prototxt is missing" in get_read_error(
        shared / "models/caffe-ultraface/RFB-320.caffemodel"
    )


def test_names_inputs_and_metadata_are_preserved(tmp_path):
    nodes = [make_node("Add", "x bias", "sum", name="add"), make_node("Relu", "sum", "y")]
    model = make_case("net", nodes, {"x": make_input(1, 2, 3), "bias": make_weights(3)}).model
    model.graph.input.append(onnx.helper.make_tensor_value_info("bias", TensorProto.FLOAT, [3]))
    axes = model.graph.input[0].type.tensor_type.shape.dim
    axes[0].dim_param, axes[1].dim_value = "batch", -1
    onnx.helper.set_model_props(model, {"task": "detect"})
    path = save_model(model, tmp_path)
    graph = formats.read_model(str(path))
    assert (graph.source, graph.metadata) == (str(path), {"task": "detect"})
    assert {name: spec.shape for name, spec in graph.inputs.items()} == {"x": (None, None, 3)}
    assert set(graph.names) == {"x", "bias", "sum", "y"}
    assert [layer.name for layer in graph.get_required_layers()] == ["add", "y"]
    assert graph.get_pin("add") == graph.get_pin("sum")


def test_unsorted_nodes_with_float16_input_and_output(tmp_path):
    nodes = [
        make_node("Mul", "wide_x wide_gain", "product"),
        make_node("Cast", "product", "y", to=TensorProto.FLOAT16),
        make_node("Cast", "x", "wide_x", to=TensorProto.FLOAT),
        make_node("Cast", "gain", "wide_gain", to=TensorProto.FLOAT),
    ]
    case = make_case("net", nodes, {"x": GraphInput(np.float16([1, 2])), "gain": np.float16(3)})
    assert_matches(run_reference(save_model(case.model, tmp_path), case.inputs), {"y": np.float16([3, 6])})


def test_float64_einsum_and_cubic_resize_of_constants_fold(tmp_path):
    """Exports of transformers compute their position embeddings in this way."""
    nodes = [
        make_node("Einsum", "positions frequencies", "angles", equation="abcd,de->abce"),
        make_node("Cast", "angles", "table", to=TensorProto.FLOAT),
        onnx.helper.make_node("Resize", ["table", "", "", "sizes"], ["embedding"], mode="cubic"),
        make_node("Add", "x embedding", "y"),
    ]
    operands = {
        "positions": np.float64(make_weights(1, 2, 3, 4)),
        "frequencies": np.float64(make_weights(4, 5)),
    }
    case = make_case("net", nodes, operands | {"sizes": make_ints(1, 2, 7, 4), "x": make_input(1, 2, 7, 4)})
    network = besra.load(save_model(case.model, tmp_path))
    assert_matches(network.run(case.inputs), run_onnx_runtime(case.model, case.inputs))
    assert [layer.operator for layer, _ in network.profile(case.inputs, runs=1)] == ["Add"]


def test_one_error_lists_all_unsupported_nodes(tmp_path):
    nodes = [
        make_node("Det", "x", "a", name="first"),
        make_node("Det", "a", "b"),
        make_node("Relu", "b", "c", name="theirs", domain="com.example"),
        onnx.helper.make_node("Resize", ["c", "", "scales"], ["y"], "up3", mode="lanczos"),
    ]
    model = make_case("net", nodes, {"x": make_input(1, 1, 2, 2), "scales": make_floats(1, 1, 2, 2)}).model
    _, operators, mode = get_read_error(save_model(model, tmp_path)).splitlines()
    assert operators.startswith("  Det 'first' (and 1 more), com.example.Relu 'theirs': unsupported operator")
    assert mode == "  Resize 'up3': mode 'lanczos' is unsupported; use nearest or linear or cubic"


IMAGE = make_input(1, 2, 4, 4)
RESIZE_INPUTS = (IMAGE, None, make_floats(1, 1, 2, 2))
BATCH_NORM_INPUTS = (IMAGE, *[make_floats(1, 1)] * 4)
UNSUPPORTED_CASES = [
    (make_op_case("Resize", *RESIZE_INPUTS, opset=18, mode="linear", antialias=1), "antialias=1"),
    (
        make_op_case("Resize", *RESIZE_INPUTS, coordinate_transformation_mode="tf_crop_and_resize"),
        "tf_crop_and_resize",
    ),
    (make_op_case("Resize", *RESIZE_INPUTS, opset=18, keep_aspect_ratio_policy="not_larger"), "not_larger"),
    (make_op_case("Resize", IMAGE, None, make_floats(2, 3), opset=18, axes=[3, 2]), "axes (3, 2)"),
    (make_op_case("MaxPool", IMAGE, outputs=2, kernel_shape=[2, 2]), "only the first output"),
    (make_op_case("MaxPool", make_input(1, 2, 4), kernel_shape=[2]), "only 2-D"),
    (make_op_case("MaxPool", IMAGE), "kernel_shape"),
    (make_op_case("Conv", make_input(1, 2, 4, 4, 4), make_weights(1, 2, 1, 1, 1)), "only 2-D"),
    (make_op_case("Conv", IMAGE, make_weights(1, 2, 1, 1), kernel_shape=[3, 3]), "kernel_shape"),
    (make_op_case("Conv", IMAGE, make_weights(1, 2, 1, 1), auto_pad="SAME"), "auto_pad 'SAME'"),
    (make_op_case("Conv", IMAGE, make_weights(1, 2, 1, 1), strides="2"), "not valid ONNX"),
    (make_op_case("ConvTranspose", IMAGE, make_weights(2, 2, 1, 1), output_shape=[4]), "output_shape"),
    (make_op_case("BatchNormalization", *BATCH_NORM_INPUTS, training_mode=1), "training_mode=1"),
    (make_op_case("BatchNormalization", *BATCH_NORM_INPUTS, opset=7, spatial=0), "spatial=0"),
    (make_op_case("BatchNormalization", *BATCH_NORM_INPUTS, opset=9, outputs=5), "only the first output"),
    (make_op_case("Dropout", IMAGE, np.float32(0.5), np.True_), "eval mode"),
    (make_op_case("Swish", IMAGE, opset=24, alpha=2.0), "alpha=2.0"),
    (make_op_case("Relu", IMAGE, slope=0.1), "slope"),
    (make_op_case("Clip", IMAGE, make_floats(0, 1)), "one number"),
    (make_op_case("Pad", IMAGE, make_ints(*[0] * 8), mode="mirror"), "mode 'mirror'"),
    (make_op_case("Cast", IMAGE, to=TensorProto.BFLOAT16), "BFLOAT16"),
    (make_op_case("Constant", value_string="text"), "numeric constants"),
    (make_op_case("Add", make_ints(1, 2), make_ints(1, 2, 3)), "cannot be broadcast"),
]


@pytest.mark.parametrize(
    ("case", "fragment"), UNSUPPORTED_CASES, ids=[str(case) for case, _ in UNSUPPORTED_CASES]
)
def test_node_is_rejected_at_load(case, fragment, tmp_path):
    message = get_read_error(save_model(case.model, tmp_path))
    assert message.count(f"{case.model.graph.node[0].op_type} 'layer': ") == 1
    assert fragment in message


def test_shape_error_names_file_and_layer(conv, tmp_path):
    path = save_model(conv.model, tmp_path)
    with pytest.raises(besra.Error) as caught:
        formats.read_model(path).specialise({"x0": (1, 4, 5, 5)})
    assert str(caught.value).startswith(f"{path}: Conv 'layer': weights [3, 2, 3, 3] take 2 channels")


@pytest.mark.parametrize(
    ("corrupt", "fragment"),
    [
        (lambda model: model.graph.initializer[0].dims.append(2), "tensor 'x1': the data is not float32"),
        (lambda model: model.graph.initializer.pop(), "Conv 'layer': input 'x1' has no producer"),
        (lambda model: model.graph.node.pop(), "no node produces output 'y'"),
        (lambda model: model.graph.input[0].ClearField("type"), "input 'x0': data type UNDEFINED"),
        (lambda model: setattr(model.opset_import[0], "version", 0), "declares no version"),
    ],
)
def test_inconsistent_model(conv, tmp_path, corrupt, fragment):
    corrupt(conv.model)
    assert fragment in get_read_error(save_model(conv.model, tmp_path))


def save_with_external_data(model, path):
    """Save the model with its weights as external data in weights.bin."""
    path.with_name("weights.bin").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)


def test_only_changed_external_data_invalidates_plan_cache(conv, tmp_path, monkeypatch):
    save_with_external_data(conv.model, path := tmp_path / "split.onnx")
    first, weights_file = besra.load(path).run(conv.inputs), tmp_path / "weights.bin"
    assert_matches(first, run_onnx_runtime(path, conv.inputs))
    (2 * np.fromfile(weights_file, np.float32)).tofile(weights_file)
    assert_matches(besra.load(path).run(conv.inputs), doubled := {"y": 2 * first["y"]})
    monkeypatch.delattr(formats, "read_model")
    assert_matches(besra.load(path).run(conv.inputs), doubled)


def test_external_data_must_be_complete_and_in_model_directory(conv, tmp_path):
    (directory := tmp_path / "model").mkdir()
    save_with_external_data(conv.model, path := directory / "split.onnx")
    inside, outside = directory / "weights.bin", tmp_path / "weights.bin"
    outside.write_bytes(inside.read_bytes())
    inside.write_bytes(inside.read_bytes()[:-1])
    assert "is truncated" in get_read_error(path)
    inside.unlink()
    assert "weights.bin, which is missing" in get_read_error(path)
    if os.name != "nt":  # on Windows, a symlink requires a privilege
        inside.symlink_to(outside)
        assert "outside the model's directory" in get_read_error(path)
    for location in ("../weights.bin", str(outside)):
        conv.model.graph.initializer[0].external_data[0].value = location
        assert "outside the model's directory" in get_read_error(save_model(conv.model, directory))


def test_every_truncation_is_rejected(conv, tmp_path):
    content, path = conv.model.SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(content)):
        path.write_bytes(content[:length])
        assert "download or export it again" in get_read_error(path)


def test_bit_flips_raise_only_besra_error(tmp_path):
    nodes = [
        make_node("Conv", "x w", "a", name="conv", pads=[1, 1, 1, 1], auto_pad="NOTSET"),
        make_node("MaxPool", "a", "b", kernel_shape=[2, 2]),
        make_node("Reshape", "b shape", "y"),
    ]
    case = make_case(
        "net", nodes, {"x": make_input(1, 1, 3, 3), "w": make_weights(1, 1, 1, 1), "shape": make_ints(0, -1)}
    )
    content, path = case.model.SerializeToString(), tmp_path / "model.onnx"
    rejected_count = 0
    for index in range(len(content)):
        for flip in (0x01, 0x08, 0x80):
            path.write_bytes(content[:index] + bytes([content[index] ^ flip]) + content[index + 1 :])
            try:
                formats.read_model(path).specialise({"x": (1, 1, 3, 3)})
            except besra.Error as error:
                assert str(error).startswith(str(path))
                rejected_count += 1
    assert rejected_count > len(content)


@pytest.mark.parametrize(
    "name", ["MODEL.ONNX", "model.onnx.1", "model", "best.pt.onnx", "modèle 2.bin", "a.pb"]
)
def test_onnx_is_detected_under_any_file_name(conv, tmp_path, name):
    path = save_model(conv.model, tmp_path).rename(tmp_path / name)
    assert list(formats.read_model(path).outputs) == ["y"]


@pytest.mark.parametrize(
    ("config", "model"),
    [
        ("deploy.prototxt.txt", "NET.CAFFEMODEL"),
        ("deploy.txt", "weights.bin"),
        ("deploy.pt", "net.caffemodel"),
    ],
)
def test_caffe_files_are_detected_in_either_order(shared, tmp_path, config, model):
    config, model = tmp_path / config, tmp_path / model
    config.write_bytes((shared / "models/caffe-ultraface/RFB-320.prototxt").read_bytes())
    model.write_bytes((shared / "models/caffe-ultraface/RFB-320.caffemodel").read_bytes())
    assert (
        list(formats.read_model(config, model).outputs)
        == list(formats.read_model(model, config).outputs)
        != []
    )


@pytest.mark.parametrize(
    ("name", "content", "fragment"),
    [
        ("model.onnx", b"", "empty"),
        ("model.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        ("model.onnx", b"\n\n<!DOCTYPE html>\n<html>", "web page"),
        ("model.onnx", b"\xef\xbb\xbf<!-- a mirror --><html>", "web page"),
        ("model.onnx", b"404: Not Found", "web page"),
        ("model.onnx", b"Try again later", "not ONNX"),
        ("model.onnx.gz", gzip.compress(b"model", mtime=0), "unpack it"),
        ("dog.jpg", b"\xff\xd8\xff\xe0", "pass an ONNX or TFLite file"),
        ("model.PTH", b"\x80\x02", "torch.onnx.export"),
    ],
)
def test_file_that_is_not_a_model(tmp_path, name, content, fragment):
    (tmp_path / name).write_bytes(content)
    assert fragment in get_read_error(tmp_path / name)


def test_paths_that_are_not_one_model(conv, tmp_path):
    path, labels = save_model(conv.model, tmp_path), tmp_path / "labels.txt"
    labels.write_text("dog\n")
    assert "no such file" in get_read_error(tmp_path / "absent.onnx")
    assert "directory" in get_read_error(tmp_path)
    assert "omit config" in get_read_error(path, labels)
    assert "is a single file" in get_read_error(path, path)


@pytest.mark.parametrize("name", ["Ann's best.pt", "renamed.onnx"])
def test_pytorch_checkpoint_error_includes_export_command(tmp_path, name):
    path = tmp_path / name
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("best/data.pkl", b"\x80\x02")
    command = get_read_error(path).split("`")[1]
    assert shlex.split(command) == ["yolo", "export", f"model={path}", "format=onnx"]


def test_parsers_are_imported_lazily():
    script = "import sys, besra.formats; print(sorted({'onnx', 'google.protobuf'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
