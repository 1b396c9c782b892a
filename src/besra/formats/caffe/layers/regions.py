"""The layers of Faster R-CNN and R-FCN."""

import re

from besra.errors import require
from besra.formats.caffe.layers.translation import Blob, CaffeLayer, PendingOp, translates
from besra.formats.protobuf_schema import Schema
from besra.graph.operators.regions import MaxRoiPool, Proposal, PSRoiPool

PROPOSAL: Schema = {
    "feat_stride": 16,
    "base_size": 16,
    "min_size": 16,
    "ratio": [float],
    "scale": [float],
    "pre_nms_topn": 6000,
    "post_nms_topn": 300,
    "nms_thresh": 0.7,
}
PYTHON: Schema = {"module": "", "layer": "", "param_str": "", "share_in_parallel": False}


@translates("Proposal", proposal_param=PROPOSAL)
def translate_proposal(layer: CaffeLayer, scores: Blob, offsets: Blob, info: Blob) -> list[Blob]:
    options = dict(vars(layer.param))
    # Files with this layer target OpenCV, which ignores min_size.
    del options["min_size"]
    ratios = options.pop("ratio") or Proposal.ratios
    scales = options.pop("scale") or Proposal.scales
    op = Proposal(ratios=ratios, scales=scales, **options)
    return _make_tops(layer, op, scores, offsets, info)


@translates("Python:ProposalLayer", python_param=PYTHON)
def translate_python_proposal(layer: CaffeLayer, scores: Blob, offsets: Blob, info: Blob) -> list[Blob]:
    """Translate the original Python layer. Settings that the file omits take their published values."""
    settings = _parse_param_str(layer.param.param_str)
    stride, *extra = settings.pop("feat_stride", (16,))
    scales, ratios = settings.pop("scales", Proposal.scales), settings.pop("ratios", Proposal.ratios)
    require(not settings, f"param_str may set feat_stride, scales and ratios, but not {list(settings)}")
    require(not extra and stride % 1 == 0, f"feat_stride must be one integer, got {[stride, *extra]}")
    op = Proposal(feat_stride=int(stride), scales=scales, ratios=ratios, min_size=16)
    return _make_tops(layer, op, scores, offsets, info)


def _parse_param_str(yaml: str) -> dict[str, tuple[float, ...]]:
    """Return the numbers under each key.

    >>> _parse_param_str("'feat_stride': 8 \\n'scales': !!python/tuple [4, 8]")
    {'feat_stride': (8.0,), 'scales': (4.0, 8.0)}
    """
    _, *parts = re.split(r"(\w+)['\"]?\s*:", yaml)
    numbers = [tuple(map(float, re.findall(r"\d*\.?\d+", value))) for value in parts[1::2]]
    require(all(numbers), f"param_str {yaml!r} must have numbers for each key")
    return dict(zip(parts[::2], numbers, strict=True))


def _make_tops(layer: CaffeLayer, op: Proposal, *bottoms: Blob) -> list[Blob]:
    pending = PendingOp(op, bottoms)
    return [Blob(pending, (None, 5)), Blob(pending, (None, 1), output_index=1)][: layer.top_count or 1]


@translates("ROIPooling", roi_pooling_param={"pooled_h": 0, "pooled_w": 0, "spatial_scale": 1.0})
def translate_roi_pooling(layer: CaffeLayer, x: Blob, rois: Blob) -> Blob:
    size = layer.param.pooled_h, layer.param.pooled_w
    layer.require_positive("pooled_h", "pooled_w")
    return x.apply(MaxRoiPool(size, layer.param.spatial_scale), rois, dims=(rois.dims[0], x.channels, *size))


@translates("PSROIPooling", psroi_pooling_param={"output_dim": 0, "group_size": 0, "spatial_scale": 1.0})
def translate_psroi_pooling(layer: CaffeLayer, x: Blob, rois: Blob) -> Blob:
    channels, size = layer.param.output_dim, layer.param.group_size
    layer.require_positive("output_dim", "group_size")
    require(
        x.channels in (None, channels * size**2),
        f"the bottom must have output_dim * group_size^2 = {channels * size**2} channels, got {x.channels}",
    )
    op = PSRoiPool((size, size), layer.param.spatial_scale)
    return x.apply(op, rois, dims=(rois.dims[0], channels, size, size))
