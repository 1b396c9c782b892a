"""Read COCO annotation files."""

import json
from pathlib import Path
from typing import Any

from besra.datasets.coco_shapes import parse_keypoints, parse_segmentation
from besra.datasets.dataset import Dataset, LabeledImage, LabeledObject, convert_parse_errors, parse_floats
from besra.errors import Error, require
from besra.support.files import LoadedFile, PathName

_ANNOTATION_FORMAT = "image_id, category_id and bbox as [x, y, width, height]"
_SHAPE_PARSERS = {"segment": parse_segmentation, "obb": parse_segmentation, "pose": parse_keypoints}


def read_coco(path: Path, image_directory: PathName | None, task: str) -> Dataset:
    with convert_parse_errors("", "COCO JSON with images, annotations and categories"):
        content = json.loads(bytes(LoadedFile.read(path).content))
        categories = [(_parse_category_id(x["id"]), str(x["name"]).strip()) for x in content["categories"]]
        names = dict(categories)
        files = [Path(image["file_name"].replace("\\", "/")) for image in content["images"]]
        objects: dict[int | str, list[LabeledObject]] = {image["id"]: [] for image in content["images"]}
        sizes = [(int(x.get("width") or 0), int(x.get("height") or 0)) for x in content["images"]]
        annotations = list(content["annotations"])
    require(files, "the file lists no images")
    require(all(isinstance(key, int | float | str) for key in objects), "an image has no id")
    require(len(names) == len(set(categories)), "two categories have the same id")
    require(len(objects) == len(files), "two images have the same id")
    for index, annotation in enumerate(annotations):
        with convert_parse_errors(f"annotations[{index}]", _ANNOTATION_FORMAT):
            image_id = annotation["image_id"]
            category_id = _parse_category_id(annotation["category_id"])
            x, y, width, height = parse_floats(annotation["bbox"])
            require(image_id in objects, f"no image has the id {image_id!r}")
            require(category_id in names, f"no category has the id {category_id}")
            require(min(width, height) >= 0, f"bbox has a negative size, {width} by {height}")
            is_crowd = int(annotation.get("iscrowd") or 0) > 0
            shape = _SHAPE_PARSERS[task](annotation) if task in _SHAPE_PARSERS else {}
            location, box = f"{path}: annotations[{index}]", (x, y, x + width, y + height)
            objects[image_id].append(LabeledObject(location, category_id, box, is_crowd, **shape))
    root = _find_image_directory(path, files[0]) if image_directory is None else Path(image_directory)
    if missing := [root / file for file in files if not (root / file).is_file()]:
        raise Error(f"{len(missing)} images are missing, such as {missing[0]}; specify --images DIRECTORY")
    # Some tools write 0 or 1 for an unknown size.
    images = [
        LabeledImage(root / file, image_id, objects[image_id], size if min(size) > 1 else None)
        for file, image_id, size in zip(files, objects, sizes, strict=True)
    ]
    return Dataset(images, names, [path])


def _parse_category_id(value: Any) -> int:
    (number,) = parse_floats([value])
    require(number.is_integer(), f"a category id must be an integer, not {number}")
    return int(number)


def _find_image_directory(path: Path, first_file: Path) -> Path:
    """Search the conventional locations. COCO's annotations/instances_val2017.json refers to val2017/."""
    split = path.stem.rpartition("_")[2]
    candidates = (".", "images", "data", f"../{split}", f"../images/{split}", "../images", "..")
    directories = (path.parent / candidate for candidate in candidates)
    return next((x for x in directories if (x / first_file).is_file()), path.parent)
