"""No model file may crash the process, hang it or exhaust its memory."""

import struct
import zipfile
import zlib

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

import besra
from besra.devices import cpu
from besra.devices.cpu import compiler
from besra.graph import Graph, graph
from besra.graph import operators as ops
from besra.graph.graph import MAX_LAYERS
from besra.media.images import read_image
from tests.fuzz import run_models as fuzz
from tests.fuzz.processes import run_python
from tests.support import darknet_models as darknet
from tests.support import tensorflow_models as tensorflow
from tests.support.caffe_models import INPUT_HEADER, format_layer, write_model
from tests.support.onnx_cases import (
    make_case,
    make_input,
    make_ints,
    make_node,
    make_op_case,
    make_weights,
    save_model,
)
from tests.support.tflite_models import TfliteModelBuilder

LIMITED_SCRIPT = f"""
import resource, sys, besra
resource.setrlimit(resource.RLIMIT_AS, ({fuzz.MEMORY_BYTES},) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for paths in sys.argv[1:]:
    try:
        net = besra.load(*paths.split("|"), threads=1)
        net.run(net.example_inputs())
        print("success", flush=True)
    except Exception as error:
        print(repr(error), flush=True)
"""


@pytest.mark.linux
@pytest.mark.parametrize(
    "arguments", [*(f"{kind} 0 60" for kind in fuzz.KINDS), "detector 60 120 --threads 2"]
)
def test_damaged_files_run_or_are_refused(arguments):
    result = run_python("-m", fuzz.__name__, *arguments.split())
    assert result.returncode == 0, result.stdout + result.stderr
    assert "'ran'" in result.stdout and "'refused'" in result.stdout


def define_onnx_case(*arguments, **attributes):
    return lambda directory: [save_model(make_op_case(*arguments, **attributes).model, directory)]


def define_tensorflow_case(text, **constants):
    return lambda directory: [tensorflow.write_frozen_graph(directory, tensorflow.INPUT + text, **constants)]


def define_chain_case(length):
    """The layers are in reverse order, so a quadratic topological sort would time out."""

    def write(directory):
        nodes = [make_node("Identity", f"{i + 1}", f"{i}") for i in range(length)]
        return [save_model(make_case("chain", nodes, {str(length): make_input(1)}, ["0"]).model, directory)]

    return write


def define_nested_if_case(depth):
    def write(directory):
        model = make_case("top", [], {"c": np.True_, "x": make_input(1)}).model
        inner, leaf = model.graph, make_case("leaf", [make_node("Neg", "x", "y")], {}).model.graph
        for _ in range(depth):
            inner.node.append(make_node("If", "c", "y", else_branch=leaf))
            inner = inner.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
            inner.output.add(name="y")
        inner.CopyFrom(leaf)
        return [save_model(model, directory)]

    return write


def write_nested_pbtxt(directory):
    (path := directory / "model.pbtxt").write_text(tensorflow.INPUT + "a { " * 5000 + "}" * 5000)
    return [tensorflow.write_frozen_graph(directory, tensorflow.INPUT), path]


def define_external_data_case(location):
    def write(directory):
        model = make_op_case("Add", make_input(1), make_weights(1)).model
        model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
        model.graph.initializer[0].external_data.add(key="location", value=location)
        return [save_model(model, directory)]

    return write


def define_tflite_case(modify):
    def write(directory):
        model = TfliteModelBuilder()
        model.add_operator("RELU", [model.add_input((1, 2, 2, 3))])
        modify(model)
        return [model.save(directory)]

    return write


def add_aliased_buffers(model):
    """All buffers refer to the same megabyte of the file."""
    model.add_constant(np.zeros(2**20, np.uint8))
    model.root.buffers += [schema.BufferT(None, 8, 2**20)] * 4000


def add_sparse_constant(model):
    levels = [schema.DimensionMetadataT(0, 2**14)] * 2
    sparsity = schema.SparsityParametersT([0, 1], [], levels)
    model.add_operator("DENSIFY", [model.add_constant(make_weights(1), (2**14, 2**14), sparsity=sparsity)])


def add_exponential_options(model):
    """Forty vectors, each of which holds the one before it twice."""
    model.add_operator("TFLite_Detection_PostProcess", [0], custom={"a": 1})
    vector = 10 << 2
    model.graph.operators[-1].customOptions = [0, 0, 0, 0, 0, *[2, 5, 6, vector, vector] * 40, 4, vector, 1]


def write_long_labels(directory):
    (path,) = define_tflite_case(lambda model: model.add_metadata([0], [1]))(directory)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", bytes(2**24 + 1))
    return [path]


def write_wide_darknet(directory):
    cfg = darknet.write_cfg(directory, "[net] width=99999 height=99999 [maxpool] size=2 stride=2")
    return [cfg, darknet.write_weights(directory)]


EXTREMES = {
    "tensor": (
        define_onnx_case("Expand", make_input(1), make_ints(2**16, 2**16)),
        "over 2147483647 elements",
    ),
    "empty tensor": (
        define_onnx_case("ConstantOfShape", make_ints(0, 2**30, 2**30)),
        "over 2147483647 elements",
    ),
    "filled constant": (define_onnx_case("ConstantOfShape", make_ints(2**30)), "over 268435456 elements"),
    "range": (define_onnx_case("Range", *make_ints(0, 2**30, 1)), "over 268435456 elements"),
    "axes": (define_onnx_case("Neg", make_weights(*[1] * 33)), "the maximum is 32"),
    "declared input": (write_wide_darknet, "too large for an example"),
    "memory": (define_onnx_case("Expand", make_input(1), make_ints(2**15, 2**15)), "not enough memory"),
    "padding": (
        define_onnx_case("MaxPool", make_input(1, 1, 2, 2), kernel_shape=[30000] * 2, pads=[15000] * 4),
        "are too large for an input",
    ),
    "strides": (
        define_onnx_case("MaxPool", make_weights(1, 9, 2, 2), kernel_shape=[1, 1], strides=[30000] * 2),
        "success",
    ),
    "transposed strides": (
        define_onnx_case(
            "ConvTranspose", make_input(1, 2, 1, 1), make_weights(2, 2, 1, 1), strides=[30000] * 2
        ),
        "success",
    ),
    "transposed dilations": (
        define_onnx_case(
            "ConvTranspose", make_input(1, 1, 2, 2), make_weights(1, 1, 3, 3), dilations=[30000, 33]
        ),
        "success",
    ),
    "long outer loop": (
        define_onnx_case("Tile", make_input(1, 2, 3, 2), make_ints(30000, 1, 2, 3)),
        "success",
    ),
    "many loops": (define_onnx_case("Transpose", make_input(*[2] * 20)), "too many axes"),
    "channels": (define_onnx_case("LRN", make_input(1, 30000, 1, 1), size=3), "success"),
    "batch": (
        define_onnx_case("MaxPool", make_input(2**17 + 1, 1, 1, 1), kernel_shape=[1, 1]),
        "the maximum for each axis",
    ),
    "filters": (
        define_onnx_case("Conv", make_input(1, 1, 1, 1), make_weights(2**20 + 1, 1, 1, 1)),
        "the maximum for each axis",
    ),
    "layers": (define_chain_case(MAX_LAYERS + 1), "over 65536 layers"),
    "unsorted layers": (define_chain_case(4000), "success"),
    "outputs": (
        define_tensorflow_case(tensorflow.format_node("y", "Unpack", "x", num=2**31)),
        "1 to 4096 outputs",
    ),
    "attribute's type": (
        define_tensorflow_case(tensorflow.format_node("y", "Unpack", "x", num="two")),
        "wrong type",
    ),
    "branches": (define_nested_if_case(25), "success"),
    "deeper branches": (define_nested_if_case(40), "damaged"),
    "prototxt": (
        lambda x: write_model(x, INPUT_HEADER + format_layer("TanH", "a { " * 5000 + "}" * 5000))[:1],
        "nested",
    ),
    "pbtxt": (write_nested_pbtxt, "nested too deeply"),
    "long file name": (define_external_data_case("a" * 5000), "is missing"),
    "shared buffers": (define_tflite_case(add_aliased_buffers), "success"),
    "sparse": (define_tflite_case(add_sparse_constant), "larger than its data"),
    "options": (define_tflite_case(add_exponential_options), "options are damaged"),
    "labels": (write_long_labels, "over 16777216 bytes"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """All cases run in one process with memory and time limits."""
    files = ["|".join(map(str, write(tmp_path_factory.mktemp("bad")))) for write, _ in EXTREMES.values()]
    return dict(zip(EXTREMES, run_python("-c", LIMITED_SCRIPT, *files).stdout.splitlines(), strict=False))


@pytest.mark.linux
@pytest.mark.parametrize("case", EXTREMES)
def test_extreme_models_run_or_reach_a_limit(outcomes, case):
    assert outcomes[case].startswith(("Error(", "success")) and EXTREMES[case][1] in outcomes[case]


def test_reordered_loops_give_the_same_result(tmp_path):
    case = make_op_case("Tile", make_input(1, 2, 3, 2), make_ints(300, 1, 2, 3))
    (y,) = besra.load(save_model(case.model, tmp_path)).run(case.inputs).values()
    np.testing.assert_array_equal(y, np.tile(case.inputs["x0"], (300, 1, 2, 3)))


def test_constants_are_limited_together(monkeypatch):
    monkeypatch.setattr(graph, "MAX_CONSTANT_BYTES", 1000)
    x = (net := Graph()).add_constant(np.zeros(100, np.float32))
    x = net.add(ops.Neg(), net.add_constant(x.value))
    with pytest.raises(besra.Error, match="GiB of constants"):
        net.add(ops.Neg(), x)


def test_an_image_is_refused_by_its_header():
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 20000, 20000, 8, 2, 0, 0, 0))
    with pytest.raises(besra.Error, match="too large"):
        read_image(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))


def test_names_do_not_reach_generated_code(tmp_path, monkeypatch):
    sources, compile_kernel = [], compiler.compile_kernel

    def record_source(variant, target):
        sources.append(compiler.generate_source(variant, target))
        return compile_kernel(variant, target)

    monkeypatch.setattr(cpu, "compile_kernel", record_source)
    x, w, inner, y = (f'marker{index}"}}\n*/;' for index in range(4))
    nodes = [
        onnx.helper.make_node("Conv", [x, w], [inner], inner),
        onnx.helper.make_node("Softmax", [inner], [y], y),
    ]
    case = make_case("marker", nodes, {x: make_input(1, 3, 5, 5), w: make_weights(4, 3, 3, 3)}, [y])
    assert list(besra.load(save_model(case.model, tmp_path)).run(case.inputs)) == [y]
    assert len(sources) > 1 and not any("marker" in text for text in sources)
