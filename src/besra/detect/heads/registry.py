"""All heads, by the name that recipes use."""

from dataclasses import dataclass

from besra.detect.heads.anchor_free import ANCHOR_FREE_HEADS
from besra.detect.heads.darknet import DarknetHead
from besra.detect.heads.face import FACE_HEADS
from besra.detect.heads.faster_rcnn import FasterRcnnHead
from besra.detect.heads.final_boxes import FINAL_BOXES_HEADS
from besra.detect.heads.functions import HeadFunction
from besra.detect.heads.mmdeploy import MmdeployHead
from besra.detect.heads.nms_tail import find_fixed_limits
from besra.detect.heads.protocol import Head, HeadMatch
from besra.detect.heads.queries import QUERY_HEADS
from besra.detect.heads.ssd import SsdHead
from besra.detect.heads.torchvision import TorchvisionHead
from besra.detect.heads.yolo import YOLO_HEADS
from besra.detect.recipe import Size
from besra.errors import require
from besra.graph import Graph


@dataclass
class FunctionHead(Head):
    """The graph cannot verify a function, so it matches if and only if it is named."""

    name: str
    function: HeadFunction

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        if not is_named:
            return None
        return HeadMatch(self, function=self.function, fixed_limits=find_fixed_limits(graph))


_DENSE_HEADS = [*YOLO_HEADS, *ANCHOR_FREE_HEADS, *FACE_HEADS]
_FINAL_HEADS = [*FINAL_BOXES_HEADS, MmdeployHead()]
_ALL_HEADS = [
    *_DENSE_HEADS,
    DarknetHead(),
    SsdHead(),
    *QUERY_HEADS,
    FasterRcnnHead(),
    TorchvisionHead(),
    *_FINAL_HEADS,
]
HEADS: dict[str, Head] = {head.name: head for head in _ALL_HEADS}
FINAL_HEAD_NAMES = [head.name for head in _FINAL_HEADS]
"""The heads that read the result of a model's own post-processing."""


def get_head(head: str | HeadFunction) -> Head:
    """Return the head for the value of a recipe's `head`."""
    if callable(head):
        return FunctionHead("function", head)
    require(head in HEADS, f"the recipe's head must be one of {', '.join(HEADS)}, not {head!r}")
    return HEADS[head]
