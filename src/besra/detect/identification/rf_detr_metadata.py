"""Parse the metadata of RF-DETR's exporter."""

import json
from collections.abc import Mapping

from besra.detect.recipe import Recipe
from besra.errors import Error, require

_KEY = "rfdetr_inference"


def read_rf_detr_recipe(metadata: Mapping[str, str]) -> Recipe:
    if _KEY not in metadata:
        return Recipe()
    try:
        values = json.loads(metadata[_KEY])
        task, pixel_scale = values["task"], values["pixel_scale"]
        # There is one more logit than `num_classes`. Ids without a name were never a training target.
        labels = {values["num_classes"]: "unused"}
        labels |= {int(class_id): name for class_id, name in values["class_id_to_name"].items()}
        mean = [x / pixel_scale for x in values["means"]]
        scale = [pixel_scale / x for x in values["stds"]]
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        raise Error(f"{_KEY} is malformed; export the model again") from None
    require(
        task in ("detect", "segment"),
        f"the task {task!r} is unsupported; export a detection or segmentation model",
    )
    return Recipe(family="rf-detr", labels=labels, mean=mean, scale=scale)
