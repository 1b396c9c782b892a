"""Parse a model's metadata: the recipe from besra's readers and exporter, and Ultralytics' keys."""

import ast
import json
import re
from collections.abc import Mapping

from besra.detect.heads.protocol import HeadMatch
from besra.detect.recipe import TASKS, Recipe
from besra.errors import Error, require


def read_metadata_recipe(metadata: Mapping[str, str]) -> Recipe:
    task = metadata.get("task", "detect")
    require(task in TASKS, f"the task is {task[:40]!r}; export a model for one of {', '.join(TASKS)}")
    try:
        names, lengths = (ast.literal_eval(metadata.get(key, "None")) for key in ("names", "imgsz"))
        if isinstance(names, dict):  # JSON has only strings as keys
            names = {int(class_id): name for class_id, name in names.items()}
        values = dict(json.loads(metadata.get("recipe", "{}")))
    except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError, OverflowError):
        raise Error("names, imgsz or recipe is malformed; export the model again") from None
    size = lengths[::-1] if isinstance(lengths, list | tuple) else lengths
    values = {"labels": names, "size": size} | values
    # A string would be read as a path.
    require(not isinstance(values["labels"], str), "labels must be a list of class names, not a string")
    return Recipe.from_dict(values)


def validate_task(metadata: Mapping[str, str], match: HeadMatch) -> None:
    """Raise `Error` if Ultralytics' task or kpt_shape is not that of the graph."""
    remedy = "export the model again, or give a recipe with its task"
    task = metadata.get("task", match.task)
    require(task == match.task, f"the task is {task!r}, but the graph's is {match.task!r}; {remedy}")
    if "kpt_shape" in metadata and (coder := match.predictions and match.predictions.keypoint_coder):
        actual, expected = list(coder.row_shape), metadata["kpt_shape"]
        is_equal = re.findall(r"\d+", expected) == list(map(str, actual))
        require(is_equal, f"kpt_shape is {expected[:40]}, but the graph's keypoints are {actual}; {remedy}")


def is_ultralytics(metadata: Mapping[str, str]) -> bool:
    return metadata.get("task") in TASKS and "Ultralytics" in metadata.get("author", "")
