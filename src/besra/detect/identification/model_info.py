"""Determine a model's family, head and recipe."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from besra.datasets.labels import FACE
from besra.detect.heads import protocol
from besra.detect.heads.exported_layers import restore_layers
from besra.detect.heads.protocol import Head, HeadMatch
from besra.detect.heads.registry import FINAL_HEAD_NAMES, HEADS, get_head
from besra.detect.identification.families import FAMILIES
from besra.detect.identification.families.family import Family
from besra.detect.identification.hub_config import HubConfig, may_describe_model
from besra.detect.identification.metadata import is_ultralytics, read_metadata_recipe, validate_task
from besra.detect.identification.normalization import adapt_normalization, get_raw_recipe
from besra.detect.identification.rf_detr_metadata import read_rf_detr_recipe
from besra.detect.image_input import ImageInputSpec
from besra.detect.label_files import NamesFile, select_labels
from besra.detect.recipe import Recipe, Size, merge_recipes, resolve_recipe
from besra.errors import Error, error_context, require
from besra.graph import Graph
from besra.zoo.directories import CONFIG_NAMES

_DEFAULTS = Recipe(fit="stretch", fill=114, iou=0.45)
_PROBE_SIZE = (640, 640)  # for a graph that takes any size; a multiple of every head's strides


class ModelInfo(NamedTuple):
    input_spec: ImageInputSpec
    head_match: HeadMatch
    recipe: Recipe
    origins: dict[str, str]
    class_ids: list[int]
    """The id of each foreground class. It is empty if neither the head nor the labels show the classes."""


def identify_model(graph: Graph, overrides: Recipe, names_files: Sequence[NamesFile] = ()) -> ModelInfo:
    input_spec = ImageInputSpec.from_graph(restore_layers(graph))
    with error_context("metadata"):
        readers = read_rf_detr_recipe, read_metadata_recipe
        metadata = merge_recipes(*(read(input_spec.graph.metadata) for read in readers))
    if metadata.nms_metric and overrides.iou is not None and not overrides.nms_metric:
        # The caller's `iou` is a threshold on IoU, for any model.
        overrides = replace(overrides, nms_metric="iou")
    if callable(overrides.head):  # it returns boxes, whatever the model's task
        metadata = replace(metadata, task=None)
    explicit = merge_recipes(metadata, overrides)
    require(
        explicit.family in (None, *FAMILIES),
        f"the recipe's family must be one of {', '.join(FAMILIES)}, not {explicit.family!r}",
    )
    config = _read_config(input_spec, explicit)
    explicit = merge_recipes(config.recipe, explicit)
    size = input_spec.declared_size or metadata.size or explicit.size or _PROBE_SIZE
    match, detected = _match_head(input_spec, explicit, size)
    config_recipe = config.match_graph(input_spec, size, match, detected)
    if not (overrides.task or match.function):
        with error_context("metadata"):
            validate_task(input_spec.graph.metadata, match)
    match = _select_task(match, explicit.task or match.task)

    family = FAMILIES.get(config_recipe.family or detected.family or "", Family(Recipe(), ()))
    file_labels = None if explicit.labels else _read_labels(names_files, family, match)
    normalization = _infer_normalization(input_spec, size, family, explicit)
    input_color = "gray" if input_spec.channel_count == 1 else None
    declared_size = None if input_spec.declared_size == family.placeholder_size else input_spec.declared_size
    input_recipe = Recipe(task=match.task, size=declared_size, color=input_color)
    recipe, origins = resolve_recipe(
        {
            "default": replace(_DEFAULTS, color="rgb" if input_spec.channels_last else "bgr"),
            "family": family.get_defaults(match),
            "input type": get_raw_recipe(input_spec),
            "graph": merge_recipes(normalization, detected, match.recipe, input_recipe),
            "names file": Recipe(labels=file_labels),
            "config": config_recipe,
            "metadata": metadata,
            "caller": overrides,
        }
    )
    _validate_recipe(recipe, origins, input_spec.channel_count)
    require(
        match.task != "obb" or recipe.fit != "stretch",
        'fit="stretch" would shear the rectangles of an "obb" model; give fit="letterbox" or "corner"',
    )
    class_ids = list(match.class_ids or range(match.class_count or len(recipe.labels or ())))
    labels = recipe.labels and _index_labels(recipe.labels, class_ids, match)
    return ModelInfo(input_spec, match, replace(recipe, labels=labels), origins, class_ids)


def _read_config(input_spec: ImageInputSpec, explicit: Recipe) -> HubConfig:
    """Return an empty configuration if the files beside the model belong to another one."""
    metadata = input_spec.graph.metadata
    if metadata.keys() & CONFIG_NAMES:
        with suppress(Error):  # the head may match only at the configured size
            size = input_spec.declared_size or explicit.size or _PROBE_SIZE
            if not may_describe_model(metadata, _match_head(input_spec, explicit, size)[1]):
                return HubConfig(Recipe())
    return HubConfig.read(metadata, explicit)


def _match_head(input_spec: ImageInputSpec, explicit: Recipe, size: Size) -> tuple[HeadMatch, Recipe]:
    """Return the match, and a recipe with its family and head."""
    head_key = explicit.head or (explicit.family and FAMILIES[explicit.family].recipe.head)
    named_head = get_head(head_key) if head_key else None
    graph = input_spec.specialize_graph(size)
    for name, family in ({} if explicit.family else FAMILIES).items():
        head = HEADS[family.recipe.head]
        if named_head in (None, head) and family.is_compatible(graph, input_spec):
            match = head.match(graph, size, is_named=bool(named_head))
            if match and family.level_count in (None, match.level_count):
                return match, Recipe(family=name, head=head.name)
    for head in [named_head] if named_head else [x for x in HEADS.values() if x.is_self_describing]:
        if match := head.match(graph, size, is_named=bool(named_head)):
            return match, Recipe(family=explicit.family, head=head.name)

    # Ultralytics' metadata names no head, and a YOLO26 may be exported with YOLOv8's.
    is_yolo = head_key == "yolo26" if head_key else is_ultralytics(graph.metadata)
    for name in ("yolo26", "yolov8") if is_yolo else ():
        if match := HEADS[name].match(graph, size, is_named=True):
            return match, Recipe(family=name, head=name)
    raise _create_match_error(graph, named_head)


def _select_task(match: HeadMatch, task: str) -> HeadMatch:
    """A rotated box has no axis-aligned counterpart in the graph, so "obb" does not include "detect"."""
    tasks = [match.task, "detect"] if match.task in ("segment", "pose") else [match.task]
    require(
        task in tasks,
        f"the recipe's task is {task!r}, but the model supports only {' and '.join(map(repr, tasks))}",
    )
    return replace(match, is_boxes_only=task != match.task)


def _create_match_error(graph: Graph, named_head: Head | None) -> Error:
    remedy = "give a recipe with its head (a function, or {}), mean, scale, color and fit"
    if not protocol.has_static_outputs(graph):
        return Error(
            "the outputs have data-dependent shapes, as after NonMaxSuppression. "
            f"Export the model without that, or {remedy.format(', '.join(FINAL_HEAD_NAMES))}"
        )
    if named_head:
        return protocol.create_mismatch_error(graph, named_head)
    return Error(
        f"the outputs {protocol.format_outputs(graph)} are those of no known detector. If the model is one, "
        f"{remedy.format(', '.join(HEADS))}"
    )


def _infer_normalization(input_spec: ImageInputSpec, size: Size, family: Family, explicit: Recipe) -> Recipe:
    if not family.recipe.scale or family.has_input_layers or (explicit.mean and explicit.scale):
        return Recipe()
    changes = adapt_normalization(input_spec, size, family.recipe)
    require(
        changes or explicit.mean or explicit.scale or get_raw_recipe(input_spec).scale,
        "the graph transforms the input before the first convolution, and not as its family does; "
        "give a recipe with the mean and scale of its input",
    )
    return changes or Recipe()


def _read_labels(files: Sequence[NamesFile], family: Family, match: HeadMatch) -> tuple[str, ...] | None:
    # One label in a file of another stem more likely belongs to a custom model than to a face detector.
    files = [file for file in files if file.has_model_stem or family.labels != FACE]
    count = match.class_count
    return select_labels(files, [count, count + match.has_background]) if count else None


def _validate_recipe(recipe: Recipe, origins: dict[str, str], channel_count: int) -> None:
    missing_keys = " and ".join(key for key in ("size", "mean", "scale") if key not in recipe.to_dict())
    require(missing_keys != "size", "the input has no fixed size; give one, such as size=640 or --size 640")
    if missing_keys:
        head = "a function" if callable(recipe.head) else recipe.head
        default_keys = [key for key in ("color", "fit") if origins[key] == "default"]
        defaults = "".join(f", and {key} unless that is {getattr(recipe, key)}" for key in default_keys)
        families = [name for name, family in FAMILIES.items() if family.recipe.head == recipe.head]
        alternative = f", or with a family: {', '.join(families)}" if families else ""
        raise Error(
            f"the head is {head}, but the family is unknown, and so is the preprocessing. "
            f"Give a recipe with {missing_keys}{defaults}{alternative}"
        )
    require(
        (recipe.color == "gray") == (channel_count == 1)
        and max(len(recipe.mean), len(recipe.scale)) <= channel_count,
        f"the input has {channel_count} channels, which the recipe's color, mean and scale must match",
    )


def _index_labels(labels: tuple[str, ...], class_ids: list[int], match: HeadMatch) -> tuple[str, ...]:
    """Return the labels indexed by class id. `labels` may include or omit the background."""
    count = len(class_ids)
    if match.has_background and len(labels) == count + 1:
        return labels if match.class_ids else labels[1:]
    require(len(labels) == count, f"the model has {count} classes, but there are {len(labels)} labels")
    labels_by_id = dict(zip(class_ids, labels, strict=True))
    return tuple(labels_by_id.get(class_id, "background") for class_id in range(class_ids[-1] + 1))
