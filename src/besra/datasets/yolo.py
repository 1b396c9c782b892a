"""Read YOLO datasets: a label file for each image, and a file of class names."""

import os
import re
import warnings
from pathlib import Path

from besra.datasets.dataset import NORMALIZED_SIZE, Dataset, LabeledImage, LabeledObject, SplitName
from besra.datasets.yolo_config import YoloConfig, is_yaml
from besra.datasets.yolo_rows import YoloRowParser, is_result_row
from besra.errors import Error, require
from besra.formats.class_names import read_class_names
from besra.media.sources import list_images
from besra.support.files import LoadedFile

_CONFIG_FILES = ("data.yaml", "data.yml", "dataset.yaml", "config.yaml")
_NAME_FILES = (*_CONFIG_FILES, "classes.txt", "obj.names")
_ORIENTED_BOX_POINT_COUNT = 4
_YAML_KEY = re.compile(r"""(?:^|[{,])[ ]*["']?(\w+)["']?[ ]*:""", re.MULTILINE)


def read_yolo(source: Path, split: SplitName | None, task: str) -> Dataset:
    """Read `split`, if a YAML file declares splits, and otherwise every image."""
    name_file = _find_config_file(source) if source.is_dir() else source
    config = YoloConfig.read(name_file) if name_file else None
    image_paths, list_files = _list_images(source, config, split)
    label_paths = [_find_label_file(path) for path in image_paths]
    label_files = [path for path in label_paths if path]
    if not label_files:
        remedy = "for COCO, pass the JSON file, and for DOTA, the directory of label files"
        raise Error(f"{source}: no image has a .txt file beside it or in labels/; {remedy}")
    if not name_file:
        directories = [source, label_files[0].parent, *source.parents[:2]]
        name_file = next(filter(_is_name_file, (x / name for x in directories for name in _NAME_FILES)), None)
        config = YoloConfig.read(name_file) if name_file and is_yaml(name_file) else None
    names = config.names if config else {}
    if name_file and not config:
        names = dict(enumerate(read_class_names(LoadedFile.read(name_file), has_comments=False)))
    class_ids = names or (range(config.class_count) if config else None)
    parser = YoloRowParser(class_ids, config.keypoint_shape if config else None, task == "pose")
    images = [
        LabeledImage(image_paths[index], index, parser.parse_file(path) if path else [], NORMALIZED_SIZE)
        for index, path in enumerate(label_paths)
    ]
    objects = [x for image in images for x in image.objects]
    if not parser.keypoint_shape and objects and not any(x.has_confidence for x in objects):
        lines = (x for path in label_files for x in LoadedFile.read(path).text.splitlines() if x.strip())
        message = "the rows are results with keypoints; set `kpt_shape` in the dataset's YAML file"
        require(not all(map(is_result_row, lines)), f"{objects[0].location}: {message}")
    _check_polygon_rows(objects, bool(config), task)
    files = [*label_files, *list_files, *([name_file] if name_file else [])]
    id_names = {class_id: str(class_id) for class_id in sorted({x.class_id for x in objects})}
    sigmas = config.keypoint_sigmas if config else ()
    return Dataset(images, names or id_names, files, has_names=bool(names), keypoint_sigmas=sigmas)


def _list_images(
    source: Path, config: YoloConfig | None, split: SplitName | None
) -> tuple[list[Path], list[Path]]:
    """Return the image paths, and the list files that they were read from."""
    root = source
    if config and not source.is_dir():
        root = config.find_root(split)
        if split and config.splits:
            return config.list_images(root, split)
    elif config and split:
        # A directory source takes precedence over the YAML's `path`. Its splits may be stale.
        for candidate in (source, source / config.root):
            if any(config.has_split(candidate, name) for name in config.splits):
                return config.list_images(candidate, split)
        for entry in config.splits.get(split, ()):
            moved_split = source.joinpath(*Path(entry).parts[-2:])
            require(
                not os.path.isdir(moved_split),  # noqa: PTH112 (pathlib raises on a long name)
                f"{config.path}: the {split} split, {entry}, does not exist; fix it, or pass {moved_split}",
            )
    paths = list_images(root)
    # Files outside images/, such as a trainer's plots, would be treated as background images.
    paths = [path for path in paths if "images" in path.relative_to(root).parts] or paths
    require(paths, f"{root}: there are no images; pass the directory that contains images/ and labels/")
    return paths, []


def _find_label_file(image: Path) -> Path | None:
    """Search labels/ for the path's last images/, then beside `image`. Its parent may be a link."""
    for path in (image, image.parent.resolve() / image.name):
        image_roots = [parent for parent in path.parents if parent.name == "images"]
        mirrored = [root.with_name("labels") / path.relative_to(root) for root in image_roots]
        candidates = (x.with_suffix(suffix) for x in (*mirrored[:1], path) for suffix in (".txt", ".TXT"))
        if label_file := next(filter(Path.is_file, candidates), None):
            return label_file
    return None


def _is_name_file(path: Path) -> bool:
    """A YAML file without a dataset's keys belongs to another program, and need not be parseable."""
    if not (path.is_file() and is_yaml(path)):
        return path.is_file()
    keys = set(_YAML_KEY.findall(LoadedFile.read(path).text))
    return "names" in keys or {"nc", "val"} <= keys


def _find_config_file(directory: Path) -> Path | None:
    """Return the dataset YAML in `directory`: one with a conventional name, or else the only one."""
    paths = [x for x in sorted(directory.glob("[!.]*.y*ml")) if is_yaml(x) and _is_name_file(x)]
    preferred = (directory / name for name in (*_CONFIG_FILES, f"{directory.name}.yaml"))
    if path := next((x for x in preferred if x in paths), None):
        return path
    require(len(paths) < 2, f"{directory}: there are {' and '.join(x.name for x in paths)}; pass one of them")
    return paths[0] if paths else None


def _check_polygon_rows(objects: list[LabeledObject], has_config: bool, task: str) -> None:
    """Only `kpt_shape` tells keypoints from polygons. Rows that all have the same length may be either."""
    rows = [x for x in objects if x.polygons]
    point_counts = {len(x.polygons[0]) for x in rows}
    remedy = "set `kpt_shape` in the dataset's YAML file"
    if scored_rows := [x for x in rows if x.has_confidence]:
        location = scored_rows[0].location
        message = f"{location}: the polygon lacks a coordinate, or has a confidence that other polygons lack"
        require(len(scored_rows) == len(rows), f"{message}; correct the row")
        message = f"{location}: the row may be a box and keypoints, or a polygon and a confidence"
        is_ambiguous = len(point_counts) == 1 and point_counts != {_ORIENTED_BOX_POINT_COUNT}
        require(not is_ambiguous, f"{message}; for keypoints, {remedy}, or else remove the confidence")
    if len(point_counts) == 1 and len(rows) == len(objects):
        coordinate_count = rows[0].polygons[0].size
        message = (
            f"{rows[0].location}: every row has {coordinate_count} coordinates, which are read as a polygon"
        )
        require(task != "pose", f"{message}; if they include keypoints, {remedy}")
        if not has_config:
            remedy = "to confirm that, add a data.yaml; if they are a box and keypoints, give it `kpt_shape`"
            warnings.warn(f"{message} or an oriented box; {remedy}", stacklevel=2)
