"""Small models in each format, and mutated copies of them."""

import copy
import re
import struct
from collections import defaultdict

import numpy as np

import besra
from tests.fuzz.mutations import mutate_message, mutate_table, mutate_text, mutate_value, sample_rounds
from tests.support.small_detectors import write_files


def build_onnx_fuzzer(_):
    import onnx

    from besra.formats.onnx import OPERATORS
    from tests.support.onnx_cases import (
        CASES,
        GraphInput,
        make_case,
        make_floats,
        make_input,
        make_ints,
        make_node,
        make_op_case,
        make_weights,
    )

    scale, zero, image = np.float32(0.1), np.uint8(3), GraphInput(np.zeros((1, 2, 4, 4), np.uint8))
    branch = make_case("branch", [make_node("Relu", "x", "z")], {}, ["z"]).model.graph
    extra_cases = [
        make_op_case("TopK", make_input(2, 9), make_ints(3), outputs=2),
        make_op_case("ArgMax", make_input(2, 9), axis=1),
        make_op_case("NonZero", make_input(2, 9)),
        make_op_case(
            "NonMaxSuppression",
            make_input(1, 9, 4),
            make_input(1, 2, 9),
            make_ints(3),
            make_floats(0.5),
            make_floats(-1),
        ),
        make_op_case("GatherElements", make_input(2, 3), make_ints(0, 1).reshape(2, 1), axis=1),
        make_op_case("GatherND", make_input(2, 3), make_ints(0, 1).reshape(1, 2)),
        make_op_case("ScatterND", make_input(2, 3), make_ints(1).reshape(1, 1), make_input(1, 3)),
        make_op_case("GridSample", make_input(1, 2, 4, 4), make_input(1, 3, 3, 2)),
        make_op_case(
            "RoiAlign", make_input(1, 2, 6, 6), make_floats(0, 0, 3, 3)[None], make_ints(0), sampling_ratio=2
        ),
        make_op_case("LayerNormalization", make_input(2, 6), make_weights(6), make_weights(6), axis=-1),
        make_op_case("InstanceNormalization", make_input(1, 2, 3, 3), make_weights(2), make_weights(2)),
        make_op_case("Einsum", make_input(2, 3), make_input(3, 4), equation="ij,jk->ik"),
        make_op_case("CumSum", make_input(2, 3), np.int64(1)),
        make_op_case("QuantizeLinear", make_input(1, 2, 4, 4), scale, zero, axis=1),
        make_op_case("DequantizeLinear", image, make_floats(1, 2), np.uint8([1, 2]), axis=1),
        make_op_case(
            "QLinearConv", image, scale, zero, np.ones((2, 2, 3, 3), np.uint8), scale, zero, scale, zero
        ),
        make_case(
            "If",
            [make_node("If", "c", "y", then_branch=branch, else_branch=branch)],
            {"c": np.True_, "x": make_input(3)},
        ),
        make_case(
            "Block",
            [
                make_node("Pad", "x pads", "p"),
                make_node("Conv", "p w b", "c", strides=[1, 1], group=1),
                make_node("BatchNormalization", "c b b b v", "n"),
                make_node("Sigmoid", "n", "s"),
                make_node("Mul", "n s", "m"),
                make_node("Add", "m x", "a"),
                make_node("Concat", "a x", "y", axis=1),
            ],
            {
                "x": make_input(1, 2, 5, 5),
                "pads": make_ints(0, 0, 1, 1, 0, 0, 1, 1),
                "w": make_weights(2, 2, 3, 3),
            }
            | {"b": make_weights(2), "v": make_floats(1, 2)},
        ),
        make_op_case("Add", make_input(1, 2, 5, 5), make_weights(2), opset=6, broadcast=1, axis=1),
        make_op_case("Upsample", make_input(1, 2, 5, 5), opset=6, height_scale=2.0, width_scale=3.0),
        make_op_case("Tile", make_input(2, 3), make_ints(2), make_ints(1), opset=1),
        make_op_case("ImageScaler", make_input(1, 2, 5, 5), opset=8, scale=0.5, bias=[1.0, 2.0]),
        make_op_case("ConvTranspose", make_input(1, 2, 5, 5), make_weights(2, 2, 3, 3), output_shape=[6, 5]),
    ]
    by_operator = defaultdict(list)
    for case in [*CASES, *extra_cases]:
        by_operator[case.name.partition("-")[0]].append(case.model)
    seeds, words = [*by_operator.values(), *[[case.model] for case in CASES[::4]]], sorted(OPERATORS)

    declared = {x.name: sorted(x.attributes.items()) for x in onnx.defs.get_all_schemas()}

    def add_attribute(node, random):
        for name, attribute in random.sample(
            attributes := declared.get(node.op_type, []), min(1, len(attributes))
        ):
            numbers = [mutate_value(1, random) for _ in range(random.choice([1, 2, 2, 4]))]
            value = {"INT": numbers[0], "INTS": numbers, "FLOAT": mutate_value(0.0, random)}.get(
                attribute.type.name
            )
            node.attribute.append(onnx.helper.make_attribute(name, "NONE" if value is None else value))

    def generate(random):
        model = onnx.ModelProto.FromString(random.choice(random.choice(seeds)).SerializeToString())
        for _ in sample_rounds(random):
            graph = model.graph
            if graph.node and random.random() < 0.2:
                add_attribute(random.choice(graph.node), random)
                continue
            parts = [model, *graph.node, *graph.node, *graph.initializer, *graph.input]
            mutate_message(random.choice(parts), random, words)
        return {"model.onnx": model.SerializeToString()}

    return generate


def build_caffe_fuzzer(directory):
    from besra.formats.caffe.caffemodel import NET_PARAMETER
    from besra.formats.caffe.layers import TRANSLATIONS
    from besra.formats.protobuf_schema import create_message
    from tests.support.caffe_cases import FORMULA_CASES, OPENCV_CASES, PRIORS
    from tests.support.caffe_models import INPUT_HEADER, format_param_layer, write_caffemodel
    from tests.support.reference import sample_normal

    def declare_inputs(**shapes):
        return "".join(f'input: "{name}" input_shape {{ dim: {x} }}\n' for name, x in shapes.items())

    rois, nms_parameters = (
        declare_inputs(r=[2, 5]),
        "num_classes: 2 nms_param { nms_threshold: 0.4 top_k: 9 } keep_top_k: 5",
    )
    cases = [(text, shapes) for text, *shapes in OPENCV_CASES.values()] + [
        x[:2] for x in FORMULA_CASES.values()
    ]
    cases += [
        (format_param_layer("BatchNorm", "batch_norm", "eps: 0.001"), [(6,), (6,), (1,)]),
        (format_param_layer("Slice", "slice", "axis: 1 slice_point: 2", tops="y z"), []),
        (
            rois
            + format_param_layer(
                "ROIPooling", "roi_pooling", "pooled_h: 2 pooled_w: 2 spatial_scale: 0.5", bottoms="x r"
            ),
            [],
        ),
        (
            rois
            + format_param_layer(
                "PSROIPooling",
                "psroi_pooling",
                "output_dim: 6 group_size: 1 spatial_scale: 0.5",
                bottoms="x r",
            ),
            [],
        ),
        (
            declare_inputs(s=[1, 2, 3, 3], d=[1, 4, 3, 3], i=[1, 3])
            + format_param_layer(
                "Proposal",
                "proposal",
                "feat_stride: 16 ratio: 1 scale: 8 pre_nms_topn: 9 post_nms_topn: 4",
                bottoms="s d i",
            ),
            [],
        ),
        (
            declare_inputs(l=[1, 1280], c=[1, 640])
            + format_param_layer("PriorBox", "prior_box", PRIORS, bottoms="x x", tops="p", name="priors")
            + format_param_layer(
                "DetectionOutput",
                "detection_output",
                f"{nms_parameters} background_label_id: 0",
                bottoms="l c p",
            ),
            [],
        ),
    ]
    seeds, words, message_type = [], [x.title() for x in TRANSLATIONS], create_message(NET_PARAMETER)
    fields = {name: list(inner) for x in TRANSLATIONS.values() for name, inner in x.param_schema.items()}
    for index, (text, shapes) in enumerate(cases):
        weights = {"it": [abs(sample_normal(*shape)) for shape in shapes]}
        content = write_caffemodel(directory / "seed", weights, legacy=index % 5 == 0).read_bytes()
        seeds += [(INPUT_HEADER + text, content if shapes else None)] * (1 + 2 * text.startswith("input"))

    def generate(random):
        text, weights = random.choice(seeds)
        for _ in sample_rounds(random):
            if weights and random.random() < 0.3:
                mutate_message(message := message_type.FromString(weights), random, words)
                weights = message.SerializeToString()
            elif random.random() < 0.25 and (match := re.search(r"(?s).* (\w+_param) \{", text)):
                field = random.choice(fields.get(match[1]) or ["axis"])
                text = f"{match[0]} {field}: {mutate_value(1, random)} {text[match.end() :]}"
            else:
                text = mutate_text(text, random, words)
        return {"net.prototxt": text.encode()} | ({"net.caffemodel": weights} if weights else {})

    return generate


def build_darknet_fuzzer(directory):
    from besra.formats.darknet.layers import ACTIVATIONS, TRANSLATIONS
    from tests.support.darknet_models import CONV, HEADER, NET, OPENCV_CASES

    cases = [*OPENCV_CASES.values(), CONV + "batch_normalize=1 dilation=2 stride_x=2 stride_y=1"]
    cases += ["[upsample] stride=2 scale=0.5", "[maxpool] size=3 stride=1 padding=2", "[softmax] groups=2"]
    cases += ["[reorg3d] stride=2", "[local_avgpool] size=2 stride=2", OPENCV_CASES["yolo"] + " new_coords=1"]
    seeds, words = ["\n".join((NET + case).split()) + "\n" for case in cases], [*TRANSLATIONS, *ACTIVATIONS]
    keys = sorted({key for case in cases for key in re.findall(r"(\w+)=", case)})

    def generate(random):
        text = random.choice(seeds)
        for _ in sample_rounds(random):
            if random.random() < 0.25:
                text += f"{random.choice(keys)}={mutate_value(1, random)}\n"
            else:
                text = mutate_text(text, random, words)
        # Weights that fit the mutated cfg let it reach the compiler. The error states the required size.
        files, size = {"net.cfg": text.encode(), "net.weights": HEADER}, len(HEADER)
        try:
            besra.formats.read_model(*write_files(directory, files)[0])
        except besra.Error as error:
            size = (
                int(match[1].replace(",", "")) if (match := re.search(r"needs ([\d,]+)", str(error))) else 0
            )
        return files | {"net.weights": HEADER + b"\0\0\0\x3f" * min((size - len(HEADER)) // 4, 2**16)}

    return generate


def build_tensorflow_fuzzer(directory):
    from besra.formats.protobuf_schema import create_message
    from besra.formats.tensorflow.nodes import GRAPH_DEF
    from tests.support.reference import sample_normal
    from tests.support.tensorflow_models import STRIDED, format_node, write_frozen_graph

    dims = " ".join(f"dim {{ size: {n} }}" for n in (1, 8, 6, 4))
    head = format_node("x", "Placeholder", dtype="type: DT_FLOAT", shape=f"shape {{ {dims} }}")
    pads, ones, channel = [[0, 0], [1, 2], [2, 0], [0, 1]], [1] * 4, abs(sample_normal(4))

    def build_case(op, *operands, **attributes):
        constants = {f"c{i}": x for i, x in enumerate(operands) if not isinstance(x, str)}
        names = [x if isinstance(x, str) else f"c{i}" for i, x in enumerate(operands)]
        return format_node("y", op, *names, **attributes), constants

    priors = format_node(
        "p", "PriorBox", "x", "x", min_size=3, max_size=5, flip=True, clip=False, step=2.0, offset=0.5
    )
    cases = [
        *(
            build_case(op, "x")
            for op in ("Relu6", "Sigmoid", "Softmax", "Identity", "Rsqrt", "Shape", "Flatten")
        ),
        *(build_case(op, "x", channel) for op in ("BiasAdd", "AddV2", "Mul", "RealDiv", "Maximum")),
        *(
            build_case(op, "x", sample_normal(3, 2, 4, 2), dilations=ones, **STRIDED)
            for op in ("Conv2D", "DepthwiseConv2dNative")
        ),
        build_case(
            "Conv2D",
            "x",
            sample_normal(3, 3, 4, 2),
            strides=ones,
            padding="EXPLICIT",
            explicit_paddings=[0, 0, 1, 2, 0, 1, 0, 0],
        ),
        build_case(
            "Conv2DBackpropInput",
            [1, 16, 12, 2],
            sample_normal(3, 3, 2, 4),
            "x",
            strides=[1, 2, 2, 1],
            padding="SAME",
        ),
        *(
            build_case(op, "x", ksize=[1, 3, 3, 1], data_format="NHWC", **STRIDED)
            for op in ("AvgPool", "MaxPool")
        ),
        *(
            build_case(op, "x", [11, 9], align_corners=True)
            for op in ("ResizeBilinear", "ResizeNearestNeighbor")
        ),
        *(build_case(op, "x", [1, 2], keep_dims=True) for op in ("Mean", "Sum", "Max")),
        build_case("FusedBatchNorm", "x", *[channel] * 4, epsilon=0.001, is_training=False),
        build_case("FusedBatchNorm", "x", *[channel] * 4, is_training=True),
        build_case("MaxPool", "x", ksize=[1, 1, 3, 3], strides=ones, padding="SAME", data_format="NCHW"),
        build_case("MaxPoolGrad", "x", "x", "x", ksize=[1, 3, 3, 1], strides=ones, padding="SAME"),
        build_case(
            "FusedResizeAndPadConv2D", "x", [9, 7], pads, sample_normal(3, 2, 4, 2), mode="REFLECT", **STRIDED
        ),
        build_case(
            "Conv2D", "x", sample_normal(3, 2, 8, 2), strides=ones, padding="SAME", data_format="NCHW"
        ),
        (
            format_node("h", "Const", value="tensor { dtype: DT_HALF half_val: 15360 }")
            + format_node("c", "Cast", "x", DstT="type: DT_HALF")
            + format_node("y", "Mul", "c", "h"),
            {},
        ),
        build_case("ArgMax", "x", 3),
        build_case("ClipByValue", "x", 0.0, 1.0),
        (
            format_node("p", "Const", value="tensor { dtype: DT_BOOL bool_val: true }")
            + format_node("s", "Switch", "x", "p")
            + format_node("y", "Merge", "s", "s:1"),
            {},
        ),
        build_case("LeakyRelu", "x", alpha=0.1),
        build_case("ConcatV2", "x", "x", 3, N=2),
        build_case("Reshape", "x", [1, -1, 8]),
        build_case("Transpose", "x", [0, 3, 1, 2]),
        build_case("Pad", "x", pads),
        build_case("MirrorPad", "x", pads, mode="REFLECT"),
        build_case("Slice", "x", [0, 1, 2, 1], [-1, 3, -1, 2]),
        build_case(
            "StridedSlice",
            "x",
            [0, 1, 5],
            [1, 0, 0],
            [1, 2, -2],
            end_mask=6,
            shrink_axis_mask=1,
            new_axis_mask=0,
        ),
        build_case("Split", 3, "x", num_split=2),
        build_case("SplitV", "x", [2, -1], 1, num_split=2),
        build_case("Unpack", "x", num=4, axis=3),
        build_case("Pack", "x", "x", axis=1),
        build_case("Squeeze", "x", squeeze_dims=[0]),
        build_case("ExpandDims", "x", -1),
        build_case("GatherV2", "x", [3, 0], 2),
        build_case("Tile", "x", [1, 2, 1, 3]),
        build_case("Fill", [2, 3], 1.0),
        build_case("Cast", "x", DstT="type: DT_INT32"),
        build_case("SpaceToDepth", "x", block_size=2),
        build_case("DepthToSpace", "x", block_size=2),
        build_case("SpaceToBatchND", "x", [2, 2], [[2, 2], [1, 1]]),
        (
            format_node("f", "Reshape", "x", "s") + format_node("y", "MatMul", "f", "w", transpose_b=True),
            {"s": [-1, 4], "w": sample_normal(3, 4)},
        ),
        (priors, {}),
        (
            priors
            + format_node(
                "y",
                "DetectionOutput",
                "l",
                "c",
                "p",
                num_classes=2,
                top_k=9,
                keep_top_k=5,
                nms_threshold=0.5,
                background_label_id=0,
                share_location=True,
                code_type="CENTER_SIZE",
                confidence_threshold=0.1,
            ),
            {"l": sample_normal(1, 384), "c": sample_normal(1, 192)},
        ),
    ]
    seeds = [
        (head + text, write_frozen_graph(directory, head + text, **constants).read_bytes())
        for text, constants in cases
    ]
    words, message_type = (
        sorted({re.findall(r'op: "(\w+)', text)[-1] for text, _ in cases}),
        create_message(GRAPH_DEF),
    )

    def generate(random):
        (text, content), has_text = random.choice(seeds), random.random() < 0.25
        message = message_type.FromString(content)
        for _ in sample_rounds(random):
            if has_text:
                text = mutate_text(text, random, words)
            else:
                mutate_message(random.choice([message, *message.node, *message.node[-1:]]), random, words)
        return {"model.pb": message.SerializeToString()} | (
            {"model.pbtxt": text.encode()} if has_text else {}
        )

    return generate


def build_tflite_fuzzer(directory):
    from ai_edge_litert import schema_py_generated as schema

    from tests.support.reference import sample_normal
    from tests.support.tflite_cases import CASES, SAME, SHAPE, write_post_processor
    from tests.support.tflite_models import TfliteModelBuilder

    seeds = []

    def add_seed():
        seeds.append(model := TfliteModelBuilder())
        model.add_input(SHAPE)
        return model

    for name, inputs, options in CASES[12:]:
        model, count = add_seed(), getattr(options, "numSplits", getattr(options, "num", 1))
        model.add_operator(name, inputs, [model.add_tensor() for _ in range(count)], options)

    model, scales = add_seed(), np.float32([0.1, 0.2])
    x = model.add_operator("QUANTIZE", [0], [model.add_tensor(SHAPE, "int8", 0.03, -7)])
    weights = model.add_constant(np.ones((2, 1, 1, 4), np.int8), scale=scales)
    inputs = [x, weights, model.add_constant([1, 2], scale=scales)]
    y = model.add_operator(
        "CONV_2D", inputs, [model.add_tensor(SHAPE, "int8", 0.02)], schema.Conv2DOptionsT(SAME, 1, 1)
    )
    model.add_operator("DEQUANTIZE", [y])

    model = add_seed()
    levels = [
        schema.DimensionMetadataT(0, 2),
        schema.DimensionMetadataT(1, 0, 1, schema.Int32VectorT([0, 1, 2]), 1, schema.Int32VectorT([1, 0])),
    ]
    sparsity = schema.SparsityParametersT([0, 1, 2], [1], [*levels, schema.DimensionMetadataT(0, 2)])
    weights = model.add_operator("DENSIFY", [model.add_constant(sample_normal(4), (2, 4), sparsity=sparsity)])
    model.add_operator("FULLY_CONNECTED", [0, weights, -1], options=schema.FullyConnectedOptionsT())

    model = add_seed()
    x = model.add_operator(
        "SPACE_TO_BATCH_ND", [0, [2, 2], [[2, 3], [2, 2]]], [model.add_tensor((4, 6, 5, 4))]
    )
    x = model.add_operator(
        "CONV_2D", [x, sample_normal(2, 3, 3, 4), sample_normal(2)], options=schema.Conv2DOptionsT(1, 1, 1)
    )
    model.add_operator("BATCH_TO_SPACE_ND", [x, [2, 2], [[0, 1], [0, 0]]])

    model = add_seed()
    shape = model.add_operator("SHAPE", [0], [model.add_tensor([4], "int32")], schema.ShapeOptionsT(2))
    model.add_operator(
        "ADD", [model.add_operator("FILL", [shape, np.float32(2)]), 0], options=schema.AddOptionsT()
    )
    model.add_metadata([127.5], [127.5])

    for regular in (False, True):
        path = write_post_processor(directory, use_regular_nms=regular, nms_score_threshold=0.1)
        seeds.append(model := TfliteModelBuilder())
        model.root = copy.deepcopy(schema.ModelT.InitFromPackedBuf(path.read_bytes()))
        model.graph = model.root.subgraphs[0]
    seeds += seeds[-6:] * 4

    def generate(random):
        while True:
            model = copy.deepcopy(random.choice(seeds))
            for _ in sample_rounds(random):
                parts = [model.root, model.graph, *model.graph.operators * 2, *model.root.buffers[1:]]
                mutate_table(random.choice(parts), random)
            try:
                path = model.save(directory, "cat\ndog" if model.root.metadata else None)
            except (TypeError, OverflowError, struct.error):  # the field cannot hold it
                continue
            return {path.name: path.read_bytes()}

    return generate


FORMATS = {
    "onnx": build_onnx_fuzzer,
    "caffe": build_caffe_fuzzer,
    "darknet": build_darknet_fuzzer,
    "tensorflow": build_tensorflow_fuzzer,
    "tflite": build_tflite_fuzzer,
}
