"""Set up faster-coco-eval for the objects and detections of one class."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from besra.errors import import_optional

CocoAnnotation: TypeAlias = dict[str, Any]


def build_evaluator(
    ground_truth: Sequence[list[CocoAnnotation]],
    predictions: Sequence[list[CocoAnnotation]],
    detection_limit: int,
    iou_type: str = "bbox",
) -> Any:
    """Return a `COCOeval` for all object sizes, given a list of annotations for each image.

    An image's id is its index. The annotations are numbered in order, from 1.
    """
    library = import_optional("faster_coco_eval", "eval")
    silent = {"print_function": lambda *_: None}

    def build_coco(images: Sequence[list[CocoAnnotation]]) -> Any:
        annotations: list[CocoAnnotation] = []
        for image_id, image in enumerate(images):
            for annotation in image:
                annotation.update(id=len(annotations) + 1, image_id=image_id, category_id=1)
                annotations.append(annotation)
        content = {"images": [{"id": n} for n in range(len(images))], "categories": [{"id": 1}]}
        return library.COCO(content | {"annotations": annotations}, **silent)

    evaluator = library.COCOeval_faster(build_coco(ground_truth), build_coco(predictions), iou_type, **silent)
    evaluator.params.maxDets = [detection_limit]
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, float("inf")]], ["all"]
    return evaluator
