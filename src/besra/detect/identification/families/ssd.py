"""The families whose graphs end in `DetectionOutput`."""

from besra.datasets.labels import COCO, COCO_WITH_GAPS, FACE, VOC
from besra.detect.identification.families.family import Family
from besra.detect.recipe import Recipe

_MOBILENET = ((32, 3, 3), (32, 1, 3), (64, 32, 1), (64, 1, 3), (128, 64, 1))

SSD_FAMILIES = {
    "tensorflow-ssd": Family(
        Recipe(head="ssd", size=300, color="rgb", mean=0, scale=1),
        COCO_WITH_GAPS,
        takes_raw_pixels=True,
        has_input_layers=True,
    ),
    "res10": Family(
        Recipe(head="ssd", size=300, color="bgr", mean=(104, 177, 123), scale=1),
        FACE,
        ((32, 3, 7), (32, 32, 3), (32, 32, 3), (128, 32, None)),
        takes_raw_pixels=False,
        has_input_layers=True,
    ),
    "libfacedetection": Family(
        Recipe(head="ssd", size=(320, 240), mean=(104, 117, 123), scale=1),
        FACE,
        ((16, 3, 3), (16, 16, 1), (16, 16, 3), (16, 16, 1), (32, 16, 3)),
        takes_raw_pixels=False,
    ),
    "mobilenet-ssd": Family(
        Recipe(head="ssd", size=300, mean=127.5, scale=0.007843),
        VOC,
        _MOBILENET,
        takes_raw_pixels=False,
        channels_last=False,
    ),
    "tensorflow-mobilenet-ssd": Family(  # a float graph without the API's preprocessor
        Recipe(head="ssd", size=300, color="rgb", mean=127.5, scale=1 / 127.5),
        COCO_WITH_GAPS,
        _MOBILENET,
        takes_raw_pixels=False,
        channels_last=True,
    ),
    "vgg-ssd": Family(
        Recipe(head="ssd", size=300, mean=(104, 117, 123), scale=1),
        COCO,
        ((64, 3, 3), (64, 64, 3), (128, 64, 3), (128, 128, 3), (256, 128, 3)),
        takes_raw_pixels=False,
    ),
}
