"""mAP on coco128, by faster-coco-eval."""

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image
from timing import SHARED

IMAGES = sorted((SHARED / "images/coco128/images").glob("*.jpg"))


def compute_map(detector, paths):
    """Return mAP in points. The detector should have a low threshold."""
    annotations, results, images = [], [], []
    for image_id, path in enumerate(paths):
        size, labels = Image.open(path).size, path.parents[1] / "labels" / f"{path.stem}.txt"
        images.append({"id": image_id, "width": size[0], "height": size[1]})
        for class_id, *box in (
            np.loadtxt(labels, ndmin=2) if labels.exists() and labels.stat().st_size else ()
        ):
            center, sides = np.reshape(box, (2, 2)) * size
            entry = {
                "image_id": image_id,
                "category_id": int(class_id),
                "bbox": [*center - sides / 2, *sides],
            }
            annotations.append(entry | {"id": len(annotations) + 1, "area": sides.prod(), "iscrowd": 0})
        detections = detector(path)
        for (x1, y1, x2, y2), score, class_id in zip(
            *(x.tolist() for x in (detections.xyxy, detections.confidence, detections.class_id)), strict=True
        ):
            results.append(
                {
                    "image_id": image_id,
                    "category_id": class_id,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "score": score,
                }
            )
    coco = COCO({"images": images, "annotations": annotations, "categories": [{"id": n} for n in range(80)]})
    evaluation = COCOeval_faster(coco, coco.loadRes(results), "bbox", print_function=lambda *_: None)
    evaluation.run()
    return 100 * evaluation.stats[0]
