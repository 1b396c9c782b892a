"""The families of face detectors with dense heads."""

from besra.datasets.labels import FACE
from besra.detect.identification.families.family import Family
from besra.detect.recipe import Recipe

_RETINAFACE = Recipe(
    head="retinaface", size=640, fit="corner", fill=0, color="bgr", mean=(104, 117, 123), scale=1, iou=0.4
)
_SCRFD = Recipe(head="scrfd", size=640, fit="corner", fill=0, color="rgb", mean=127.5, scale=1 / 128, iou=0.4)

FACE_FAMILIES = {
    "blazeface": Family(
        Recipe(head="blazeface", fit="letterbox", fill=0, color="rgb", mean=127.5, scale=1 / 127.5, iou=0.3),
        FACE,
    ),
    "yunet": Family(Recipe(head="yunet", size=640, fit="corner", fill=0, mean=0, scale=1, iou=0.3), FACE),
    "ultraface": Family(
        Recipe(head="ultraface", size=(320, 240), color="rgb", mean=127, scale=1 / 128, iou=0.3),
        FACE,
        ((16, 3, 3), (16, 1, 3), (32, 16, 1), (32, 1, 3)),
    ),
    "retinaface": Family(_RETINAFACE, FACE, ((8, 3, 3), (8, 1, 3), (16, 8, 1), (16, 1, 3)), level_count=3),
    "retinaface-resnet50": Family(_RETINAFACE, FACE, ((64, 3, 7), (64, 64, 1), (64, 64, 3)), level_count=3),
    "scrfd": Family(_SCRFD, FACE, ((None, 3, 3), (None, None, 3)), level_count=3),
}
