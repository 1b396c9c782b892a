"""The class names of the datasets that published detectors are trained on."""

from collections.abc import Sequence


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


COCO = _split_names(
    """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant,
    stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe,
    backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat,
    baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl,
    banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch,
    potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard, cell phone, microwave,
    oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"""
)
COCO_IDS = [x for x in range(1, 91) if x not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
COCO_WITH_GAPS = tuple(COCO[COCO_IDS.index(x)] if x in COCO_IDS else "unused" for x in range(1, 91))
VOC = _split_names(
    """aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse,
    motorbike, person, pottedplant, sheep, sofa, train, tvmonitor"""
)
FACE = ("face",)

_DARKNET_SPELLINGS = {
    "motorcycle": "motorbike",
    "airplane": "aeroplane",
    "couch": "sofa",
    "potted plant": "pottedplant",
    "dining table": "diningtable",
    "tv": "tvmonitor",
}
DARKNET_COCO = tuple(_DARKNET_SPELLINGS.get(name, name) for name in COCO)


def get_coco_category_ids(labels: Sequence[str]) -> list[int] | None:
    """Return COCO's category id for each class id, or None if `labels` are not COCO's classes in order.

    `labels` may include the unused ids, and a background class before the first class.

    >>> get_coco_category_ids(COCO)[11], get_coco_category_ids(COCO_WITH_GAPS)[12]
    (13, 13)
    """
    for names, category_ids in [(COCO, COCO_IDS), (COCO_WITH_GAPS, list(range(1, 91)))]:
        background_count = len(labels) - len(names)
        if background_count in (0, 1) and _is_mostly_equal(names, labels[background_count:]):
            return [0] * background_count + category_ids
    return None


def _is_mostly_equal(expected: Sequence[str], actual: Sequence[str]) -> bool:
    return sum(x == y.casefold() for x, y in zip(expected, actual, strict=True)) > 0.75 * len(COCO)
