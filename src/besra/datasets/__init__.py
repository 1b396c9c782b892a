"""Labeled datasets in COCO, YOLO and DOTA format, and class names. No image is decoded here."""

from besra.datasets.dataset import Dataset, LabeledImage, LabeledObject, SplitName
from besra.errors import error_context, require
from besra.support.files import PathName, as_path

__all__ = ["Dataset", "LabeledImage", "LabeledObject", "read_dataset"]


def read_dataset(
    source: PathName, images: PathName | None = None, split: SplitName | None = None, task: str = "detect"
) -> Dataset:
    """Read a COCO JSON file, a YOLO directory or YAML file, or a DOTA directory.

    `images` is the image directory of COCO or DOTA labels. `split` applies if the dataset has splits.
    Masks and keypoints are parsed only for the `task` that needs them, so their errors affect no other task.
    """
    # A warm start imports this package for the class names, and must not pay for the readers.
    from besra.datasets import coco, dota, yolo, yolo_config

    path = as_path(source)
    require(path.exists(), f"{path}: there is no such file or directory; check the path")
    if not (path.is_dir() or yolo_config.is_yaml(path)):
        with error_context(path):
            return coco.read_coco(path, images, task)
    path = yolo_config.make_absolute(path)
    if path.is_dir() and (label_directory := dota.find_label_directory(path, split)):
        return dota.read_dota(label_directory, images)
    require(images is None, f"{path}: a YOLO dataset contains its images; `images` is for COCO and DOTA")
    return yolo.read_yolo(path, split, task)
