"""Optimization passes: rewrites that preserve a static graph's results and reduce its cost.

Each pass produces a graph, which `print` lists and `Graph.evaluate` can verify. To see why a rule did not
apply to a layer, set the level of the logger `besra.graph.passes` to DEBUG.
"""

from collections.abc import Collection, Iterator

from besra.graph import Graph, Operator
from besra.graph.passes import (
    channels,
    channels_last,
    convolutions,
    expansion,
    fusion,
    gathers,
    normalization,
    pruning,
    quantization,
    transformers,
)
from besra.graph.rewrite import RewriteRule, rewrite_graph

PASSES: list[tuple[RewriteRule, ...]] = [
    (
        quantization.insert_fake_quantize,
        quantization.sink_quantize,
        quantization.cancel_quantize_dequantize,
        quantization.fuse_dynamic_quantize,
        quantization.remove_int32_round_trip,
    ),
    (
        quantization.expand_quantization,
        quantization.promote_to_float,
        quantization.hoist_fake_quantize,
        expansion.expand_arg_min_max,
        transformers.fuse_gelu,
        normalization.fuse_normalization,
        normalization.fuse_l2_normalization,
        normalization.fold_normalization_constants,
    ),
    (
        quantization.absorb_clip,
        expansion.remove_identity,
        expansion.expand_lrn,
        expansion.expand_conv_transpose,
        expansion.expand_tile,
        gathers.hoist_row_gather,
        channels_last.cancel_transposes,
    ),
    (
        transformers.fuse_matmul_bias,
        fusion.canonicalize_conv,
        fusion.canonicalize_scale_shift,
        fusion.fuse_swish,
        channels.canonicalize_channel_gather,
    ),
    (
        fusion.fold_scale_shift,
        fusion.fold_padding,
        channels.fold_space_to_depth,
        transformers.canonicalize_matmul,
        transformers.fold_matmul_scale,
    ),
    (
        fusion.fuse_activation,
        fusion.fuse_residual,
        quantization.fuse_add_or_pool,
        fusion.move_padding_into_image,
        fusion.convert_pad_to_conv,
        convolutions.merge_linear_convs,
        pruning.prune_channels,
        transformers.fuse_matmul_activation,
        transformers.fuse_matmul_residual,
    ),
    (convolutions.fuse_parallel_convs, convolutions.subtract_background_logits),
    (
        convolutions.move_conv_before_resize,
        convolutions.split_score_conv,
        convolutions.split_attribute_conv,
        convolutions.factor_narrow_conv,
    ),
]
"""The rules of each pass that follows the expansion of composite operators."""


def iterate_passes(
    graph: Graph, *, keep: Collection[type[Operator]] = (), skip: Collection[RewriteRule] = ()
) -> Iterator[Graph]:
    """Yield the graph after each pass, without the rules in `skip` or expanding the composites in `keep`."""
    graph = expansion.expand_composites(graph, keep)
    yield graph
    for rules in PASSES:
        if selected := [rule for rule in rules if rule not in skip]:
            graph = rewrite_graph(graph, *selected)
            yield graph


def optimize_graph(
    graph: Graph, *, keep: Collection[type[Operator]] = (), skip: Collection[RewriteRule] = ()
) -> Graph:
    *_, last = iterate_passes(graph, keep=keep, skip=skip)
    return last
