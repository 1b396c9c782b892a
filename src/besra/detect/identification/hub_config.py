"""Translate transformers' config.json and preprocessor_config.json into a recipe."""

import json
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from besra.detect.heads.protocol import HeadMatch
from besra.detect.identification.families import FAMILIES
from besra.detect.identification.families.queries import QUERY_FAMILIES
from besra.detect.identification.normalization import adapt_normalization, get_raw_recipe
from besra.detect.image_input import ImageInputSpec
from besra.detect.recipe import Recipe, Size, merge_recipes
from besra.errors import Error, error_context, require
from besra.formats.class_names import fill_label_gaps
from besra.zoo.directories import MODEL_CONFIG, PREPROCESSOR_CONFIG

_RT_DETR_DEFAULTS = {
    "size": {"height": 640, "width": 640},
    "do_normalize": False,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
    "do_pad": False,
}
_DETR_DEFAULTS = _RT_DETR_DEFAULTS | {
    "size": {"shortest_edge": 800, "longest_edge": 1333},
    "max_size": 1333,
    "do_normalize": True,
    "do_pad": True,
}
_PROCESSOR_DEFAULTS = {"RTDetr": _RT_DETR_DEFAULTS} | dict.fromkeys(
    ("Detr", "ConditionalDetr", "DeformableDetr", "RfDetr", "Yolos"), _DETR_DEFAULTS
)
"""The values of absent keys, by the prefix of the image processor's class name."""
_PROCESSOR_SUFFIX = re.compile(r"(ImageProcessor|FeatureExtractor)\w*")


class _ModelType(NamedTuple):
    families: tuple[str, ...]
    """The first applies, unless the graph shows another of them."""
    processor: str | None
    """The image processor that transformers selects if the file names none."""
    size_multiple: int = 1


_MODEL_TYPES = {
    "detr": _ModelType(("detr",), "Detr"),
    "table_transformer": _ModelType(("detr",), "Detr"),
    "yolos": _ModelType(("yolos",), "Yolos", 16),
    "conditional_detr": _ModelType(("deformable-detr",), "ConditionalDetr"),
    "dab_detr": _ModelType(("deformable-detr",), "ConditionalDetr"),
    "deformable_detr": _ModelType(("deformable-detr",), "DeformableDetr"),
    "rt_detr": _ModelType(("rt-detr",), "RTDetr", 32),
    "rt_detr_v2": _ModelType(("rt-detr",), "RTDetr", 32),
    "d_fine": _ModelType(("d-fine",), "RTDetr", 32),
    "deimv2": _ModelType(("deim", "deim-vit"), "RTDetr", 32),
    "lw_detr": _ModelType(("rf-detr",), "DeformableDetr", 64),
    "rf_detr": _ModelType(("rf-detr",), "RfDetr", 32),
}
_OTHER_MODEL_TYPE = _ModelType((), None, 32)
"""Such as "yolov10", whose graph shows the family."""
_ARCHITECTURE_SUFFIXES = ("ForObjectDetection", "RfDetrForInstanceSegmentation")
_ZERO_SHOT_MODEL_TYPES = ("grounding_dino", "mm_grounding_dino", "omdet_turbo", "owlv2", "owlvit")

_SIZE_KEYS = (
    {"height", "width"},
    {"max_height", "max_width"},
    {"shortest_edge", "longest_edge"},
    {"shortest_edge"},
    {"longest_edge"},
)
_ASPECT_RATIO = 4 / 3
"""Of the input, where the processor would keep each image's: a plan has one size."""
_MISMATCH_REMEDY = "if the file describes another model, move this one out of its directory"
_NEAREST = 0  # as `resample`
_PLACEHOLDER_LABEL = re.compile(r"N/A|LABEL_\d+|", re.IGNORECASE)
_YOLO_VERSION = re.compile(r"yolov?\d+")


def may_describe_model(metadata: Mapping[str, str], detected: Recipe) -> bool:
    """Return whether the files in `metadata` may be those of a graph with the `detected` family and head.

    Transformers' detectors have query heads. For another head, `model_type` must name the model.
    """
    if any(detected.head == family.recipe.head for family in QUERY_FAMILIES.values()):
        return True
    with suppress(Error):
        name = _read_model_type(_parse_object(metadata.get(MODEL_CONFIG, "{}"))).replace("_", "-")
        return name == detected.family or all(_YOLO_VERSION.match(str(x)) for x in (name, detected.head))
    return False


class HubConfig(NamedTuple):
    recipe: Recipe
    model_type: str = ""

    @classmethod
    def read(cls, metadata: Mapping[str, str], overrides: Recipe) -> "HubConfig":
        """Parse the configuration files in a graph's `metadata`, which may have none.

        Keys that `overrides` replaces are not read, so a recipe can stand in for an invalid one.
        """
        with error_context(MODEL_CONFIG):
            config = _parse_object(metadata.get(MODEL_CONFIG, "{}"))
            name = _read_model_type(config)
            if not (has_head := overrides.family or overrides.head):
                _require_detection_task(config, name)
            recipes = [Recipe(labels=None if overrides.labels else _read_labels(config))]
        if PREPROCESSOR_CONFIG in metadata:
            model_type = _MODEL_TYPES.get(name, _OTHER_MODEL_TYPE)
            with error_context(PREPROCESSOR_CONFIG):
                processor = _apply_defaults(_parse_object(metadata[PREPROCESSOR_CONFIG]), model_type)
                if not (overrides.mean and overrides.scale):
                    recipes.append(_read_normalization(processor))
                if not (overrides.size and overrides.fit):
                    geometry = _read_geometry(processor, model_type)
                    recipes.append(replace(geometry, fit=None) if overrides.fit else geometry)
        return cls(merge_recipes(*recipes), "" if has_head else name)

    def match_graph(self, spec: ImageInputSpec, size: Size, match: HeadMatch, detected: Recipe) -> Recipe:
        """Return the recipe with its family, and without what the graph fixes or does itself.

        `detected` has the family and the head that the graph shows. Raise `Error` on a contradiction.
        """
        recipe, count = self.recipe, match.class_count
        if recipe.labels and count and len(recipe.labels) not in (count, count + match.has_background):
            cause = f"id2label numbers {len(recipe.labels)} classes, but the model has {count}"
            raise Error(f"{MODEL_CONFIG}: {cause}; {_MISMATCH_REMEDY}, or give labels")
        if families := _MODEL_TYPES.get(self.model_type, _OTHER_MODEL_TYPE).families:
            if (head := FAMILIES[families[0]].recipe.head) != detected.head:
                cause = (
                    f"model_type {self.model_type!r} has the head {head}, but the model has {detected.head}"
                )
                raise Error(f"{MODEL_CONFIG}: {cause}; {_MISMATCH_REMEDY}, or give a recipe with its family")
            recipe = replace(recipe, family=detected.family if detected.family in families else families[0])
        require(
            recipe.fit != "corner" or "pixel_mask" not in spec.graph.names,
            f"{PREPROCESSOR_CONFIG}: pad_size is unsupported with a pixel_mask input; give a recipe with "
            'fit "stretch" if the boxes are relative to the image, or "corner" if to the padded input',
        )
        if recipe.scale:
            changes = adapt_normalization(spec, size, recipe) or get_raw_recipe(spec)
            # The files describe the graph's input, so a swap of channels inside the graph changes nothing.
            recipe = recipe if changes.color else merge_recipes(recipe, changes)
        color = recipe.color if spec.channel_count == 3 else None
        return replace(recipe, size=None if spec.declared_size else recipe.size, color=color)


def _parse_object(text: str) -> dict[str, Any]:
    require("\ufffd" not in text, "the file is not UTF-8 text; save it as UTF-8")
    try:
        value = json.loads(text, object_hook=_remove_nulls, parse_float=_parse_number)
    except (ValueError, RecursionError) as error:
        raise Error(f"the file is not valid JSON: {error}; fix it or download it again") from None
    require(isinstance(value, dict), f"the file must hold a JSON object, not {reprlib.repr(value)}")
    return value


def _parse_number(text: str) -> float:
    """JSON has one number type, so 640.0 is a valid size."""
    return int(number) if (number := float(text)).is_integer() else number


def _remove_nulls(items: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, a `do_` flag that is null is false. Any other such key counts as absent."""
    flags = {key: False for key in items if key.startswith("do_")}
    return flags | {key: value for key, value in items.items() if value is not None}


def _get_value(config: Mapping[str, Any], key: str, value_type: type, default: Any) -> Any:
    value = config.get(key, default)
    expected = {bool: "true or false", str: "a string", list: "a list", dict: "an object", int: "an integer"}
    require(isinstance(value, value_type), f"{key} must be {expected[value_type]}, not {reprlib.repr(value)}")
    return value


def _read_model_type(config: Mapping[str, Any]) -> str:
    return _get_value(config, "model_type", str, "").strip().lower().replace("-", "_")


def _require_detection_task(config: Mapping[str, Any], model_type: str) -> None:
    remedy = "use besra.load for its raw outputs"
    if model_type in _ZERO_SHOT_MODEL_TYPES:
        raise Error(f"model_type {model_type!r} needs text prompts, which are unsupported; {remedy}")
    for name in map(str, _get_value(config, "architectures", list, [])):
        is_other_task = re.search(r"For[A-Z]", name) and not name.endswith(_ARCHITECTURE_SUFFIXES)
        require(not is_other_task, f"the architecture {reprlib.repr(name)} is no object detector; {remedy}")


def _read_labels(config: Mapping[str, Any]) -> list[str] | None:
    """A class with no name, or a placeholder, is named by its id. Return None if all are such."""
    labels = {}
    for key, label in _get_value(config, "id2label", dict, {}).items():
        is_valid = re.fullmatch(r"[0-9]{1,9}", key) and isinstance(label, str | int)
        require(is_valid, f"id2label must map class ids to names, but has {reprlib.repr({key: label})}")
        labels[int(key)] = str(label).strip()
    names = {class_id: x for class_id, x in labels.items() if not _PLACEHOLDER_LABEL.fullmatch(x)}
    return fill_label_gaps({x: names.get(x, str(x)) for x in labels}) if names else None


def _apply_defaults(processor: dict[str, Any], model_type: _ModelType) -> dict[str, Any]:
    class_name = processor.get("image_processor_type", processor.get("feature_extractor_type", ""))
    prefix = _PROCESSOR_SUFFIX.sub("", str(class_name)) or model_type.processor or ""
    defaults = _PROCESSOR_DEFAULTS.get(prefix, {})
    if "pad_and_return_pixel_mask" in processor:  # the former name
        defaults = defaults | {"do_pad": processor["pad_and_return_pixel_mask"]}
    return defaults | processor


def _read_normalization(processor: Mapping[str, Any]) -> Recipe:
    """Return an empty recipe if `do_normalize` is absent, and its default is unknown."""
    if "do_normalize" not in processor:
        return Recipe()
    factor, mean, deviation = np.ones(1), np.zeros(1), np.ones(1)
    if _get_value(processor, "do_rescale", bool, True):
        factor = _read_numbers({"rescale_factor": 1 / 255, **processor}, "rescale_factor", 1e-9)
    if _get_value(processor, "do_normalize", bool, False):
        mean = _read_numbers(processor, "image_mean", -1e9)
        deviation = _read_numbers(processor, "image_std", 1e-9)
    # The channels are swapped after the normalization.
    step = -1 if _get_value(processor, "do_flip_channel_order", bool, False) else 1
    return Recipe(color="rgb"[::step], mean=(mean / factor)[::step], scale=(factor / deviation)[::step])


def _read_numbers(processor: Mapping[str, Any], key: str, minimum: float) -> Any:
    value: Any = processor.get(key)
    numbers = value if isinstance(value, list) else [value]
    is_valid = len(numbers) in (1, 3) and all(
        type(x) in (int, float) and minimum <= x <= 1e9 for x in numbers
    )
    require(is_valid, f"{key} must be 1 or 3 numbers from {minimum:g} to 1e9, not {reprlib.repr(value)}")
    return np.array(numbers, float)


def _read_geometry(processor: Mapping[str, Any], model_type: _ModelType) -> Recipe:
    remedy = "give a recipe with size and fit"
    is_cropped = _get_value(processor, "do_center_crop", bool, False)
    require(not is_cropped, f"do_center_crop is unsupported, since it would drop objects; {remedy}")
    interpolation = "nearest-half-pixel" if _get_value(processor, "resample", int, 2) == _NEAREST else None
    if not (_get_value(processor, "do_resize", bool, True) and "size" in processor):
        return Recipe()
    lengths, pad_size = _read_lengths(processor, "size"), None
    if _get_value(processor, "do_pad", bool, False) and "pad_size" in processor:
        pad_size = _get_exact_size(_read_lengths({"pad_size": processor["pad_size"]}, "pad_size"))
        require(pad_size, "pad_size must have a height and a width")
    if size := _get_exact_size(lengths):
        require(pad_size in (None, size), f"a pad_size other than the exact size is unsupported; {remedy}")
        return Recipe(size=size, fit="stretch", interpolation=interpolation)
    if pad_size:
        return Recipe(size=pad_size, fit="corner", fill=_compute_fill(processor), interpolation=interpolation)
    return Recipe(size=_select_size(lengths, model_type.size_multiple), interpolation=interpolation)


def _read_lengths(processor: Mapping[str, Any], key: str) -> dict[str, int]:
    """Return a size as a dict. One number is the shortest edge where `max_size` applies, or else a square."""
    lengths = value = processor[key]
    if isinstance(value, list) and len(value) == 2:
        lengths = {"height": value[0], "width": value[1]}
    elif not isinstance(value, dict):
        has_limit = "max_size" in processor
        lengths = {"shortest_edge": value, "longest_edge": processor["max_size"]} if has_limit else {}
        lengths = lengths or {"height": value, "width": value}
    is_valid = lengths.keys() in _SIZE_KEYS and all(
        type(x) is int and 0 < x < 2**31 for x in lengths.values()
    )
    forms = "height and width, max_height and max_width, or shortest_edge and longest_edge"
    require(is_valid, f"{key} must have positive integers as {forms}, not {reprlib.repr(value)}")
    return lengths


def _get_exact_size(lengths: Mapping[str, int]) -> Size | None:
    return (lengths["width"], lengths["height"]) if "width" in lengths else None


def _select_size(lengths: Mapping[str, int], multiple: int) -> Size:
    """Return the size to which the processor would resize a 4:3 image, rounded down to `multiple`."""
    max_width = lengths.get("max_width", lengths.get("longest_edge", np.inf))
    max_height = lengths.get("max_height", lengths.get("shortest_edge", np.inf))
    width, height = min(max_width, max_height * _ASPECT_RATIO), min(max_height, max_width / _ASPECT_RATIO)
    return max(1, int(width / multiple)) * multiple, max(1, int(height / multiple)) * multiple


def _compute_fill(processor: Mapping[str, Any]) -> int:
    """The processor pads with zeros after the normalization. Return the nearest gray level."""
    return int(np.clip(np.mean(_read_normalization(processor).mean or 0), 0, 255).round())
