"""Mutated copies of small detectors, and of their recipes and labels."""

import json
import re
import struct
from contextlib import suppress

import onnx
from ai_edge_litert import schema_py_generated as schema

from besra.detect.heads import registry
from besra.detect.identification.families import FAMILIES
from besra.detect.recipe import COLORS, FITS, TASKS
from besra.formats.caffe.caffemodel import NET_PARAMETER
from besra.formats.onnx import OPERATORS
from besra.formats.protobuf_schema import create_message
from besra.formats.tensorflow.nodes import GRAPH_DEF
from tests.fuzz.mutations import mutate_bytes, mutate_message, mutate_table, mutate_text, sample_rounds
from tests.support.small_dense import build_small_dense_detectors
from tests.support.small_detectors import build_small_detectors, build_tensorflow_ssd
from tests.support.small_queries import build_small_detrs
from tests.support.small_query_masks import build_small_mask_detrs
from tests.support.small_rcnn import build_small_rcnn_detectors
from tests.support.small_tasks import build_small_tasks, build_tflite_tasks
from tests.support.small_yolo import build_small_yolos
from tests.support.tflite_models import TfliteModelBuilder

HEADS = [*registry.HEADS, "function"]
UNARY = ["Identity", "Sigmoid", "Softmax", "Log", "Transpose", "Flatten", "ReduceMax", "Shape", "NonZero"]
RECIPE_WORDS = [*FAMILIES, *HEADS, *TASKS, *FITS, *COLORS]
VALUES = ["true", "null", "[]", "{}", "[[1]]", '[1, "a"]', '["a", "b"]', '{"0": "a"}', "{0 = 1}", "{[]: 1}"]
VALUES += ['""', '"~nobody-has-this-name/a"', '"."', r'"\u0000"', r'["\ud800", "b"]', "1979-05-27", "1e300"]
VALUES += ["9" * 400, "9" * 5000, "0x" + "f" * 5000, "[" * 5000 + "]" * 5000, "-" * 5000 + "1", "b''", "1j"]
"""In TOML, JSON or Python."""

RECIPE = """version = 1
family = "{family}"
head = "{head}"
task = "{task}"
size = [64, 64]
fit = "letterbox"
fill = 114
color = "rgb"
mean = [104, 117.5, 123]
scale = 0.02
labels = "labels.txt"
iou = 0.45
"""


def mutate_settings(text, random):
    """Mutate a word or a number, or replace a value with one of another type."""
    values = list(re.finditer(r'(?:\A|(?<=[=:] ))(?:\[.*?\]|"[^"]*"|[\w.]+)', text))
    is_already_mutated = len(text) > 1000
    if is_already_mutated:
        return text
    if not values or random.random() < 0.6:
        return mutate_text(text, random, RECIPE_WORDS)
    old = random.choice(values)
    return text[: old.start()] + random.choice(VALUES) + text[old.end() :]


def rewire_graph(graph, random):
    """The graph often stays valid, so this exercises model identification."""
    names = [graph.input[0].name, *(name for node in graph.node for name in node.output)]
    names += [tensor.name for tensor in random.sample(list(graph.initializer), 2)]
    node = random.choice(graph.node)
    match random.randrange(5):
        case 0:
            random.choice(graph.output).name = random.choice(names)
        case 1:
            graph.output.add(name=random.choice(names))
        case 2:
            node.CopyFrom(onnx.helper.make_node(random.choice(UNARY), node.input[:1], node.output))
        case _:
            node.input[random.randrange(len(node.input))] = random.choice(names)


def mutate_onnx(content, random):
    model = onnx.ModelProto.FromString(content)
    graph = model.graph
    if random.random() < 0.3:  # a head that the metadata names is not verified
        head = graph.name if random.random() < 0.8 else random.choice(HEADS)
        recipe = {"family": random.choice(list(FAMILIES)), "head": head}
        model.metadata_props.add(key="recipe", value=json.dumps(recipe))
    if model.metadata_props and random.random() < 0.2:
        entry = random.choice(model.metadata_props)
        entry.value = mutate_settings(entry.value, random)
    elif random.random() < 0.5:
        with suppress(IndexError, ValueError):  # an earlier mutation has left nothing to choose from
            rewire_graph(graph, random)
    else:
        parts = [model, *graph.node, *graph.initializer, *graph.input, *graph.output]
        mutate_message(random.choice(parts), random, sorted(OPERATORS))
    return model.SerializeToString()


def mutate_serialized(fields, content, random):
    message = create_message(fields).FromString(content)
    mutate_message(random.choice([message, *getattr(message, "node", ())]), random, ["Const", "Identity"])
    return message.SerializeToString()


def mutate_tflite(directory, content, random):
    while True:
        model = TfliteModelBuilder()
        model.root = schema.ModelT.InitFromPackedBuf(content)
        mutate_table(model.root, random)
        try:
            return model.save(directory, "cat\ndog").read_bytes()
        except (TypeError, OverflowError, struct.error):  # the field cannot hold it
            continue


def mutate_file(directory, name, content, random):
    match name.rpartition(".")[2]:
        case "onnx":
            return mutate_onnx(content, random)
        case "pb":
            return mutate_serialized(GRAPH_DEF, content, random)
        case "caffemodel":
            return mutate_serialized(NET_PARAMETER, content, random)
        case "tflite":
            return mutate_tflite(directory, content, random)
        case "toml":
            return mutate_settings(content.decode(), random).encode()
        case "cfg" | "prototxt":
            return mutate_text(content.decode(), random, ()).encode()
    return mutate_bytes(content, random)


def _build_fuzzer(directory, seeds):
    def generate(random):
        files = dict(random.choice(seeds))
        names = list(files)
        # A damaged FlatBuffer cannot be unpacked again.
        for _ in range(1) if names == ["model.tflite"] else sample_rounds(random):
            name = random.choice(names)
            files[name] = mutate_file(directory, name, files[name], random)
        return files

    return generate


def build_seed_detectors(directory):
    """Return the name and the files of each small detector. A name starts with that of the head."""
    builders = build_small_detectors, build_small_yolos, build_small_rcnn_detectors, build_tflite_tasks
    groups = [*(build(directory) for build in builders), build_small_dense_detectors(), build_small_detrs()]
    groups += [build_small_tasks(), build_small_mask_detrs()]
    return [item for group in groups for item in group.items()]


def build_detector_fuzzer(directory):
    return _build_fuzzer(directory, [files for _, files in build_seed_detectors(directory)])


def build_object_detection_fuzzer(directory):
    return _build_fuzzer(directory, [build_tensorflow_ssd(directory)])


def build_recipe_fuzzer(directory):
    """A quarter of the recipes name the wrong head."""
    detectors = build_seed_detectors(directory)

    def generate(random):
        name, files = random.choice(detectors)
        head = name.split()[0] if random.random() < 0.75 else random.choice(HEADS)
        task = next((task for task in TASKS if task in name.split()), "detect")
        text = RECIPE.format(head=head, task=task, family=head if head in FAMILIES else "res10")
        labels = (
            b"# one\nface\n" if name in ("rows", "yunet", "ultraface", "blazeface") else b"cat\r\n\r\ndog"
        )
        labels += b"\nbird" * (task != "detect")
        if random.random() < 0.2:
            labels = mutate_bytes(labels, random)
        elif random.random() < 0.8:
            text = mutate_settings(text, random)
        return files | {"recipe.toml": text.encode(), "labels.txt": labels}

    return generate
