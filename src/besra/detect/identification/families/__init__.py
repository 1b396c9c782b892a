"""Model families: how to identify each by its graph, and its published preprocessing.

File names and weight values are ignored, since users rename and fine-tune models.
"""

from besra.detect.identification.families.anchor_free import ANCHOR_FREE_FAMILIES
from besra.detect.identification.families.face import FACE_FAMILIES
from besra.detect.identification.families.queries import QUERY_FAMILIES
from besra.detect.identification.families.rcnn import RCNN_FAMILIES
from besra.detect.identification.families.ssd import SSD_FAMILIES
from besra.detect.identification.families.yolo import YOLO_FAMILIES

FAMILIES = (
    RCNN_FAMILIES | QUERY_FAMILIES | YOLO_FAMILIES | ANCHOR_FREE_FAMILIES | FACE_FAMILIES | SSD_FAMILIES
)
"""The first family that matches a graph wins."""
