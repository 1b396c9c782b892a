"""The head of a Darknet model, whose `Region` layers hold all decoding parameters."""

import numpy as np

from besra.detect.heads.anchors import create_grid_anchors
from besra.detect.heads.protocol import Head, HeadMatch, Predictions, has_static_outputs
from besra.detect.recipe import Size
from besra.errors import require
from besra.graph import Graph
from besra.graph import operators as ops
from besra.graph.operators.darknet import Region
from besra.graph.operators.heads import BoxCoder, HeadLevel, ScoreTransform


class DarknetHead(Head):
    name = "darknet"
    is_self_describing = True

    def match(self, graph: Graph, size: Size, is_named: bool = False) -> HeadMatch | None:
        regions = [(pin.layer, pin.op) for pin in graph.outputs.values() if isinstance(pin.op, Region)]
        if len(regions) != len(graph.outputs) or not has_static_outputs(graph):
            return None
        variants = {(op.classes, op.softmax, op.new_coords) for _, op in regions}
        require(
            len(variants) == 1,
            "the yolo layers differ in classes, softmax or new_coords; use besra.load to run the model",
        )
        class_count, softmax, new_coords = variants.pop()
        levels, anchors = [], []
        for layer, op in regions:
            x = layer.inputs[0]
            if new_coords:  # the convolution includes the sigmoid
                message = f"{layer}: with new_coords, give its convolution activation=logistic"
                require(isinstance(x.op, ops.Sigmoid), message)
                x = x.layer.inputs[0]
            channels = np.arange(x.shape[1]).reshape(len(op.anchors), 5 + class_count)
            slices = HeadLevel(channels[:, :4], channels[:, 5:], channels[:, 4])
            level = slices.map_items(lambda i: graph.add(ops.Gather(axis=1), x, i.ravel(), name=layer.name))
            levels.append(level)
            stride = np.divide(size, grid := (x.shape[3], x.shape[2]))
            sizes = np.array(op.anchors) * (stride if op.anchors_in_cells else 1)
            anchors.append(create_grid_anchors(grid, stride, 0.5, stride * op.scale_x_y, sizes))
        box_coder = BoxCoder("yolov5" if new_coords else "darknet")
        score_transform = ScoreTransform("softmax" if softmax else "sigmoid", "sigmoid")
        return HeadMatch(self, Predictions(levels, box_coder, score_transform, np.vstack(anchors)))
