"""Match a model's classes with a dataset's categories."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from besra.datasets import Dataset
from besra.datasets.labels import COCO_IDS, get_coco_category_ids
from besra.errors import Error, require

# Between two letters, or a letter and a digit. Elsewhere punctuation has a meaning, as in "A-" and "1.5".
_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_])[\s_./-]+(?=[^\W_])|(?<=\d)[\s_./-]+(?=[^\W\d_])")
_LISTED_NAME_COUNT = 5


class ClassMatching(NamedTuple):
    categories: dict[int, int]
    """The dataset's category id for each class id of the model that has a match."""
    aliases: dict[int, int]
    """For a category that duplicates another's name, the id of that other category."""


def match_classes(labels: Sequence[str] | None, class_ids: Sequence[int], dataset: Dataset) -> ClassMatching:
    """Match by name if both the model and the dataset have names, and otherwise by id.

    `class_ids` is empty for a model that does not declare its classes.
    """
    category_ids = sorted(dataset.names)
    if labels and dataset.has_names:
        model_names = {class_id: labels[class_id] for class_id in class_ids or range(len(labels))}
        matching = _match_names(model_names, dataset.names)
        _match_coco_spellings(matching.categories, labels, dataset.names)
        if matching.categories:
            return matching
        require(
            all(name == str(category_id) for category_id, name in dataset.names.items()),
            f"no class of the model ({_list_names(model_names)}) matches a name in the dataset "
            f"({_list_names(dataset.names)}); pass the dataset's names as labels",
        )
    if not dataset.has_ids and not len(class_ids) == len(category_ids) == 1:
        message = f"the dataset identifies classes only by name ({_list_names(dataset.names)})"
        raise Error(f"{message}, but the model has no names; pass its names as labels (--labels)")
    if dataset.has_names and len(class_ids) == len(category_ids):  # the ids may start at 1, or have gaps
        return ClassMatching(dict(zip(sorted(class_ids), category_ids, strict=True)), {})
    return ClassMatching({class_id: class_id for class_id in class_ids or category_ids}, {})


def _list_names(names: Mapping[int, str]) -> str:
    return ", ".join(list(names.values())[:_LISTED_NAME_COUNT])


def _normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _fold_case(name: str) -> str:
    return _normalize_unicode(name).casefold()


def _fold_separators(name: str) -> str:
    return _WORD_SEPARATOR.sub("", _fold_case(name))


def _match_names(model_names: Mapping[int, str], category_names: Mapping[int, str]) -> ClassMatching:
    """Try increasingly lossy normalizations, but none that merges two names of the model or the dataset."""
    matching = ClassMatching({}, {})
    for normalize in (_normalize_unicode, _fold_case, _fold_separators):
        category_groups = _group_ids(category_names, normalize)
        for key, class_ids in _group_ids(model_names, normalize).items():
            category_ids = category_groups.get(key, [])
            if len(class_ids) == len(category_ids):
                matching.categories.update(zip(class_ids, category_ids, strict=True))
            elif category_ids:  # Roboflow, for example, repeats a class's name for its supercategory
                matching.categories.update(dict.fromkeys(class_ids, category_ids[0]))
                matching.aliases.update(dict.fromkeys(category_ids[1:], category_ids[0]))
    return matching


def _group_ids(names: Mapping[int, str], normalize: Callable[[str], str]) -> dict[str, list[int]]:
    """Group the ids by normalized name, and omit each group in which the names differ."""
    groups = defaultdict(list)
    for class_id, name in sorted(names.items()):
        groups[normalize(name)].append(class_id)
    return {key: ids for key, ids in groups.items() if len({_normalize_unicode(names[x]) for x in ids}) == 1}


def _match_coco_spellings(categories: dict[int, int], labels: Sequence[str], names: dict[int, str]) -> None:
    """If both have COCO's classes, add the matches that are spelled differently, such as "motorbike"."""
    category_ids = sorted(names)
    model_coco_ids = get_coco_category_ids(labels)
    dataset_coco_ids = get_coco_category_ids([names[x] for x in category_ids])
    if model_coco_ids and dataset_coco_ids:
        by_coco_id = dict(zip(dataset_coco_ids, category_ids, strict=True))
        matched_ids = set(categories.values())
        for class_id, coco_id in enumerate(model_coco_ids):
            if coco_id in COCO_IDS and by_coco_id[coco_id] not in matched_ids:
                categories.setdefault(class_id, by_coco_id[coco_id])
