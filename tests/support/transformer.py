"""The transformer of an RT-DETR with random weights, in the operators that PyTorch exports."""

import numpy as np
from onnx import helper

from tests.support.onnx_cases import GraphInput, make_case


class TransformerBuilder:
    def __init__(self, width, heads):
        self.width, self.heads, self.nodes, self.operands = width, heads, [], {}
        self.rng = np.random.default_rng(0)

    def __call__(self, op_type, *inputs, outputs=1, **attributes):
        """Add a node. Its inputs are tensor names, or numbers that become initializers."""
        names = [x if isinstance(x, str) else self.add_operand(x) for x in inputs]
        results = [f"{op_type}{len(self.nodes)}.{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def add_operand(self, value):
        name = f"x{len(self.operands)}"
        self.operands[name] = np.float32(value) if isinstance(value, float) else value
        return name

    def sample_normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def add_linear(self, x, inputs=None, outputs=None):
        inputs, outputs = inputs or self.width, outputs or self.width
        return self(
            "Add",
            self.sample_normal(outputs) / 8,
            self("MatMul", x, self.sample_normal(inputs, outputs) / inputs**0.5),
        )

    def add_residual_norm(self, x, residual):
        scale, bias = 1 + self.sample_normal(self.width) / 8, self.sample_normal(self.width) / 8
        return self("LayerNormalization", self("Add", x, residual), scale, bias)

    def split_heads(self, x, perm):
        return self("Transpose", self("Reshape", x, [1, -1, self.heads, self.width // self.heads]), perm=perm)

    def add_self_attention(self, x):
        q, k, v = (
            self.split_heads(self.add_linear(x), perm) for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = self("Softmax", self("MatMul", self("Mul", q, (self.width / self.heads) ** -0.5), k))
        context = self("Transpose", self("MatMul", weights, v), perm=[0, 2, 1, 3])
        return self.add_residual_norm(x, self.add_linear(self("Reshape", context, [1, -1, self.width])))

    def add_feed_forward(self, x):
        hidden = self.add_linear(x, outputs=4 * self.width)
        gelu = self(
            "Mul", self("Mul", hidden, self("Add", self("Erf", self("Div", hidden, 2**0.5)), 1.0)), 0.5
        )
        return self.add_residual_norm(x, self.add_linear(gelu, inputs=4 * self.width))

    def add_deformable_attention(self, x, memory, map_size, points=12):
        values = self(
            "Reshape",
            self.split_heads(self.add_linear(memory), [0, 2, 3, 1]),
            [self.heads, -1, map_size, map_size],
        )
        offsets = self(
            "Reshape", self.add_linear(x, outputs=self.heads * points * 2), [-1, self.heads, points, 2]
        )
        samples = self("GridSample", values, self("Transpose", self("Mul", offsets, 0.5), perm=[1, 0, 2, 3]))
        logits = self("Reshape", self.add_linear(x, outputs=self.heads * points), [1, -1, self.heads, points])
        weights = self("Transpose", self("Softmax", logits), perm=[2, 0, 1, 3])
        context = self("ReduceSum", self("Mul", samples, weights), [-1], keepdims=0)
        return self.add_residual_norm(
            x,
            self.add_linear(self("Transpose", self("Reshape", context, [1, self.width, -1]), perm=[0, 2, 1])),
        )

    def select_queries(self, memory, queries):
        scores = self("ReduceMax", self.add_linear(memory, outputs=80), axes=[-1], keepdims=0)
        _, indices = self("TopK", scores, [queries], outputs=2)
        return self(
            "GatherElements",
            memory,
            self("Tile", self("Unsqueeze", indices, [-1]), [1, 1, self.width]),
            axis=1,
        )


def make_transformer(width=256, heads=8, map_size=20, queries=300, decoders=3):
    """Return one encoder layer over a square feature map, query selection, and `decoders` decoder layers."""
    net = TransformerBuilder(width, heads)
    memory = net.add_feed_forward(
        net.add_self_attention(net.add_operand(GraphInput(net.sample_normal(1, map_size * map_size, width))))
    )
    x = net.select_queries(memory, queries)
    for _ in range(decoders):
        x = net.add_feed_forward(net.add_deformable_attention(net.add_self_attention(x), memory, map_size))
    return make_case("transformer", net.nodes, net.operands, outputs=[x])
