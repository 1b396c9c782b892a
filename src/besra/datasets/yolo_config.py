"""Parse Ultralytics' dataset YAML: the class names, and the images of each split."""

# ruff: noqa: PTH110, PTH112, PTH113  (pathlib raises on a name that is too long)

import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import yaml

from besra.datasets.dataset import SplitName, convert_parse_errors, parse_floats
from besra.errors import Error, error_context, require
from besra.formats.class_names import MAX_CLASS_ID
from besra.media.signatures import IMAGE_SUFFIXES
from besra.media.sources import list_images
from besra.support.files import LoadedFile

_SPLITS = ("train", "val", "test")
_NULLS = ("", "~", "null", "Null", "NULL")
_EXPECTED_FORMAT = "YAML with the keys `names`, `path`, `train` and `val`"


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def make_absolute(path: Path) -> Path:
    """Unlike `resolve`, keep symbolic links, whose names locate the labels."""
    return Path(os.path.abspath(path))  # noqa: PTH100


@dataclass(frozen=True)
class YoloConfig:
    path: Path
    names: dict[int, str]
    """Empty if the file declares only `nc`."""
    class_count: int
    keypoint_shape: tuple[int, int] | None
    """`kpt_shape`: the number of keypoints, and the number of values of each."""
    keypoint_sigmas: list[float]
    """`kpt_oks_sigmas`, or empty."""
    root: str
    """The value of the key `path`."""
    splits: dict[str, list[str]]
    """For each declared split, its directories, image lists and images, as written."""

    @classmethod
    def read(cls, path: Path) -> "YoloConfig":
        with convert_parse_errors(str(path), _EXPECTED_FORMAT, yaml.YAMLError):
            # BaseLoader returns every scalar as a string, since a class may be named "no".
            loaded = yaml.load(LoadedFile.read(path).text, yaml.BaseLoader)
            content = {key: value for key, value in loaded.items() if value not in _NULLS}
            names = {} if "nc" in content and "names" not in content else _parse_names(content["names"])
            class_count = float(content.get("nc", len(names)))
            is_valid = class_count == len(names) if names else class_count in range(1, MAX_CLASS_ID)
            require(is_valid, f"nc is {class_count:g}, but there are {len(names)} names; correct one of them")
            content.setdefault("val", content.get("validation"))
            splits = {split: _parse_paths(content[split]) for split in _SPLITS if content.get(split)}
            (root,) = _parse_paths(content.get("path", ""))
            shape, sigmas = _parse_keypoint_settings(content) if "kpt_shape" in content else (None, [])
        return cls(path, names, int(class_count), shape, sigmas, root, splits)

    def find_root(self, split: SplitName | None) -> Path:
        """Return the directory that the paths of `split` are relative to.

        Ultralytics resolves a relative `path` against the working directory, or else its `datasets_dir`.
        A path relative to the YAML file is accepted too, and so is a dataset that has moved with that file.
        """
        directory = self.path.parent
        if not self.root:
            return directory
        upstream_bases = (Path.cwd(), *_find_datasets_directories())
        upstream_roots = [base / self.root for base in upstream_bases if os.path.isdir(base / self.root)]
        local_roots = [directory / self.root] if os.path.isdir(directory / self.root) else []
        candidates = [*local_roots, *upstream_roots[:1]]
        roots = [root for root in candidates if self.has_split(root, split)]
        if len({root.resolve() for root in roots}) > 1:
            meanings = " or ".join(str(root.resolve()) for root in roots)
            raise Error(f"{self.path}: path {self.root} may mean {meanings}; make it absolute")
        if candidates:
            return make_absolute((roots or candidates)[0])
        if not self.has_split(directory, split):
            raise Error(f"{self.path}: path {self.root} does not exist; set it to the dataset's directory")
        if Path(self.root).name != directory.name:
            message = f"{self.path}: path {self.root} does not exist, so {directory} is read instead"
            warnings.warn(message, stacklevel=2)
        return directory

    def has_split(self, root: Path, split: str | None) -> bool:
        return all(os.path.exists(self._resolve_entry(root, x)) for x in self.splits.get(split or "", ()))

    def list_images(self, root: Path, split: SplitName) -> tuple[list[Path], list[Path]]:
        """Return the images of `split`, and the list files that they were read from."""
        if split not in self.splits:
            raise Error(f"{self.path}: there is no `{split}` split; add one, or pass a directory of images")
        images: list[Path] = []
        list_files: list[Path] = []
        for entry in self.splits[split]:
            path = self._resolve_entry(root, entry)
            if not os.path.exists(path):
                raise Error(f"{self.path}: {path} does not exist; correct `path` or `{split}`")
            if path.is_dir():
                images += list_images(path)
            elif path.suffix.lower() in IMAGE_SUFFIXES:
                images.append(path)
            else:
                images += _read_image_list(path, root)
                list_files.append(path)
        require(images, f"{self.path}: the {split} split has no images; correct `path` or `{split}`")
        return sorted(set(images)), list_files

    def _resolve_entry(self, root: Path, entry: str) -> Path:
        """Roboflow writes a spurious `../`, and YOLOv5's paths are relative to an ancestor of `root`."""
        relative = Path(*(part for part in Path(entry).parts if part not in ("..", "/")))
        from_ancestors = (ancestor / relative for ancestor in (root, *root.parents))
        return _find_existing([root / entry, *(x for x in from_ancestors if x.is_relative_to(root))])


def _parse_names(names: Any) -> dict[int, str]:
    numbered = enumerate(names) if isinstance(names, list) else names.items()
    return {int(class_id): name.strip() for class_id, name in numbered}


def _parse_keypoint_settings(content: dict[str, Any]) -> tuple[tuple[int, int], list[float]]:
    with convert_parse_errors("kpt_shape", "[number of keypoints, 2 or 3]"):
        count, value_count = map(int, _as_list(content["kpt_shape"]))
        if count < 1 or value_count not in (2, 3):
            raise ValueError(f"it is [{count}, {value_count}]")
    with convert_parse_errors("kpt_oks_sigmas", f"{count} positive numbers"):
        sigmas = parse_floats(_as_list(content.get("kpt_oks_sigmas", [])))
        if sigmas and (len(sigmas) != count or min(sigmas) <= 0):
            raise ValueError(f"it is {sigmas}")
    return (count, value_count), sigmas


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse_paths(value: Any) -> list[str]:
    return [os.path.expanduser(x.strip().replace("\\", "/")) for x in _as_list(value)]  # noqa: PTH111


def _find_existing(candidates: Iterable[Path]) -> Path:
    """Return the first candidate that exists, or else the first."""
    paths = list(map(make_absolute, candidates))
    return next(filter(os.path.exists, paths), paths[0])


def _read_image_list(path: Path, root: Path) -> list[Path]:
    """As in Ultralytics, `./` is relative to the list file, and other paths to the working directory."""
    images = []
    for line_number, line in enumerate(LoadedFile.read(path).text.split("\n"), 1):
        (entry,) = _parse_paths(line)
        if entry and not entry.startswith("#"):
            bases = [path.parent] if entry.startswith("./") else [Path.cwd(), path.parent, root]
            images.append(image := _find_existing(base / entry for base in bases))
            with error_context(f"{path}, line {line_number}"):
                require(os.path.isfile(image), f"there is no image {image}; correct or remove the line")
    return images


def _find_datasets_directories() -> list[Path]:
    """Return Ultralytics' `datasets_dir` setting, if it has one, and that setting's default."""
    base = os.environ.get("YOLO_CONFIG_DIR") or platformdirs.user_config_dir(roaming=True)
    default = Path.cwd() / "datasets"
    try:
        settings = json.loads(Path(base, "Ultralytics", "settings.json").expanduser().read_bytes())
        return [Path(settings["datasets_dir"]), default]
    except (OSError, ValueError, LookupError, TypeError):
        return [default]
