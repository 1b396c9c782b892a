"""The recipes of transformers' image processors.

The expected sizes are those of transformers 5.27's `pixel_values` for a 768x576 image.
"""

import json
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from besra import Error, Recipe
from besra.detect.identification.hub_config import HubConfig
from besra.detect.identification.model_info import identify_model
from besra.network.model_source import ModelSource
from tests.support.hub_models import build_repository, write_directory
from tests.support.small_queries import build_detr

IMAGENET = (123.675, 116.28, 103.53), (1 / 58.395, 1 / 57.12, 1 / 57.375)
UNIT_RANGE = (0,), (1 / 255,)
PADDED = {"do_pad": True, "pad_size": {"height": 480, "width": 512}}

GEOMETRY_CASES = [
    ("detr", {}, {"size": (1066, 800)}),
    ("detr", {"size": 600, "max_size": 700}, {"size": (700, 525)}),
    ("DETR", {"size": [300.0, 400]}, {"size": (400, 300), "fit": "stretch"}),
    ("detr", {"size": {"max_height": 600, "max_width": 600}}, {"size": (600, 450)}),
    ("detr", {"do_resize": False}, {}),
    ("yolos", {"size": {"shortest_edge": 512, "longest_edge": 1333}}, {"size": (672, 512)}),
    ("rt_detr", {"pad_size": PADDED["pad_size"]}, {"size": (640, 640), "fit": "stretch"}),
    (
        "d_fine",
        {"size": {"height": 320, "width": 480}, "resample": 0, "pad_size": None},
        {"size": (480, 320), "fit": "stretch", "interpolation": "nearest-half-pixel"},
    ),
    (
        "rt_detr",
        {"size": {"max_height": 480, "max_width": 512}} | PADDED,
        {"size": (512, 480), "fit": "corner", "fill": 0},
    ),
    (
        "detr",
        {"size": {"shortest_edge": 480, "longest_edge": 512}} | PADDED,
        {"size": (512, 480), "fit": "corner", "fill": 114},
    ),
]
NORMALIZATION_CASES = [
    ("detr", {}, IMAGENET),
    ("rt_detr", {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}, UNIT_RANGE),
    ("rt_detr", {"do_normalize": True}, IMAGENET),
    ("lw_detr", {}, IMAGENET),
    ("lw_detr", {"do_normalize": None}, UNIT_RANGE),
    ("detr", {"image_processor_type": "RTDetrImageProcessorFast"}, UNIT_RANGE),
    ("rt_detr", {"feature_extractor_type": "DetrFeatureExtractor"}, IMAGENET),
    ("detr", {"do_rescale": False, "image_mean": 128, "image_std": 64}, ((128,), (1 / 64,))),
    ("detr", {"rescale_factor": 0.5, "image_mean": 3, "image_std": 2}, ((6,), (0.25,))),
    ("rf_detr", {"do_rescale": False, "do_normalize": False}, ((0,), (1,))),
]


def read_recipe(model_type, preprocessor):
    configs = {"config.json": {"model_type": model_type}, "preprocessor_config.json": preprocessor}
    return HubConfig.read({name: json.dumps(x) for name, x in configs.items()}, Recipe()).recipe


@pytest.mark.parametrize(("model_type", "preprocessor", "expected"), GEOMETRY_CASES)
def test_each_form_of_size_gives_one_input_size(model_type, preprocessor, expected):
    values = read_recipe(model_type, preprocessor).to_dict()
    assert {key: x for key, x in values.items() if key not in ("color", "mean", "scale")} == expected


@pytest.mark.parametrize(("model_type", "preprocessor", "expected"), NORMALIZATION_CASES)
def test_an_absent_key_has_its_processors_default(model_type, preprocessor, expected):
    recipe = read_recipe(model_type, preprocessor)
    assert recipe.color == "rgb"
    np.testing.assert_allclose([recipe.mean, recipe.scale], expected)


def test_an_unknown_processor_has_no_defaults():
    preprocessor = {"feature_extractor_type": "ImageFeatureExtractor"}
    assert read_recipe("yolov10", preprocessor) == Recipe()
    preprocessor |= {"do_normalize": False, "size": {"longest_edge": 640}, "do_pad": True, "pad_size": 640}
    expected = Recipe(size=640, fit="corner", fill=0, color="rgb", mean=0, scale=1 / 255)
    assert read_recipe("yolov10", preprocessor) == expected


def test_scaling_that_the_graph_does_is_not_repeated(tmp_path):
    model = onnx.load_from_string(build_detr()["model.onnx"])
    model.graph.node[0].input[0] = "scaled"
    model.graph.node.insert(0, helper.make_node("Div", ["image", "divisor"], ["scaled"]))
    model.graph.initializer.append(numpy_helper.from_array(np.float32(255), "divisor"))
    files = build_repository({"model.onnx": model.SerializeToString()}, preprocessor={"do_normalize": False})
    recipe = identify_model(ModelSource(write_directory(tmp_path, files)).graph, Recipe()).recipe
    assert (recipe.mean, recipe.scale) == ((0,), (1,))


_KEY_NAMES = """model_type architectures id2label 0 1 image_processor_type do_resize size max_size height
    width shortest_edge longest_edge resample do_rescale rescale_factor do_normalize image_mean image_std
    do_pad pad_size"""
_KEYS = st.sampled_from(_KEY_NAMES.split())
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
_VALUES = st.recursive(_SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(_KEYS, x), max_leaves=4)


@settings(max_examples=150)
@given(st.sampled_from(GEOMETRY_CASES), _KEYS, _VALUES)
def test_any_value_gives_a_recipe_or_an_error(case, key, value):
    configs = {"config.json": {"model_type": case[0]}, "preprocessor_config.json": case[1]}
    with suppress(Error):
        texts = {name: json.dumps(config | {key: value}) for name, config in configs.items()}
        assert isinstance(HubConfig.read(texts, Recipe()).recipe, Recipe)
