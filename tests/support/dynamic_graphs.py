"""ONNX models with data-dependent shapes: a builder, and a seeded generator of random ones."""

import numpy as np
from onnx import TensorProto, helper

from tests.support.onnx_cases import INT64_MAX, GraphInput, make_case, make_ints

ROW_COUNT = 12


class DynamicModelBuilder:
    """Calling it adds a node, and returns the name of its output. Arrays become initializers."""

    def __init__(self, **inputs):
        self.nodes, self.operands = [], {name: GraphInput(value) for name, value in inputs.items()}
        self._tensor_count = 0

    def __call__(self, op_type, *inputs, outputs=1, **attributes):
        names = [self._make_name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, list(map(self._get_name, inputs)), names, **attributes))
        return names if outputs > 1 else names[0]

    def _make_name(self):
        self._tensor_count += 1
        return f"t{self._tensor_count}"

    def _get_name(self, operand):
        if not isinstance(operand, str):
            self.operands[name := self._make_name()] = np.asarray(operand)
        return operand if isinstance(operand, str) else name

    def get_length(self, x, axis=0):
        """Return the length of `axis`, as a list of one integer."""
        return self("Gather", self("Shape", x), make_ints(axis))

    def find_rows(self, mask):
        return self("Squeeze", self("NonZero", mask), make_ints(0))

    def filter_rows(self, x, threshold="threshold", column=0):
        scores = self("Gather", x, np.int64(column), axis=1)
        return self("Gather", x, self.find_rows(self("Greater", scores, threshold)))

    def add_if(self, condition, add_then_branch, add_else_branch):
        outer, branches = self.nodes, {}
        for name, add_branch in {"then_branch": add_then_branch, "else_branch": add_else_branch}.items():
            self.nodes = []
            output = helper.make_empty_tensor_value_info(self("Identity", add_branch()))
            branches[name] = helper.make_graph(self.nodes, name, [], [output])
        self.nodes = outer
        return self("If", condition, **branches)

    def build_model(self, *outputs):
        names = [self("Identity", output) for output in outputs]
        return make_case("dynamic", self.nodes, self.operands, names, opset=18).model


def make_row_inputs(rng, threshold):
    """Return `rows` of values in [0, 1), which a `threshold` of -1 keeps entirely, and one of 1 empties."""
    return {"rows": rng.random((ROW_COUNT, 4), np.float32), "threshold": np.array(threshold, np.float32)}


def make_random_model(seed, step_count=6):
    """Return a model with the inputs of `make_row_inputs`. Each step maps [n, 4] rows to [m, 4] rows."""
    rng = np.random.default_rng(seed)
    net = DynamicModelBuilder(**make_row_inputs(rng, 0))
    tensors = [net.filter_rows("rows")]
    for _ in range(step_count):
        add_step = ROW_STEPS[rng.integers(len(ROW_STEPS))]
        tensors.append(add_step(net, rng, tensors[-1], tensors[rng.integers(len(tensors))]))
    return net.build_model(*tensors[1:])


def _add_filter(net, rng, x, other):
    return net.filter_rows(x, np.float32(rng.random() / 2), rng.integers(4))


def _add_concat(net, rng, x, other):
    parts = [x, other, rng.random((2, 4), np.float32)]
    return net("Concat", *rng.permutation(np.array(parts, object))[: rng.integers(2, 4)], axis=0)


def _add_slice(net, rng, x, other):
    bounds = [0, 1, 3, -1, -4, 100, -100, INT64_MAX - 1, -INT64_MAX]
    start, end = (make_ints(bounds[index]) for index in rng.integers(len(bounds), size=2))
    start, end = [(start, end), (make_ints(1), make_ints(9)), (start, net.get_length(other))][rng.integers(3)]
    return net("Slice", x, start, end, make_ints(0), make_ints(rng.choice([1, 1, 2, -1, -3])))


def _add_top_k(net, rng, x, other):
    k = net("Min", make_ints(rng.integers(1, 9)), net.get_length(x))
    return net("TopK", x, k, axis=0, largest=int(rng.integers(2)), outputs=2)[0]


def _add_nms(net, rng, x, other):
    boxes = net("Unsqueeze", net("Abs", x), make_ints(0))
    scores = net("Unsqueeze", net("Transpose", x), make_ints(0))
    limits = make_ints(rng.choice([2, INT64_MAX])), np.float32([0.3]), np.float32([0.2])
    rows = net(
        "NonMaxSuppression",
        boxes,
        scores,
        *limits[: rng.integers(2, 4)],
        center_point_box=int(rng.integers(2)),
    )
    return net("Gather", x, net("Gather", rows, np.int64(2), axis=1))


def _add_reduction(net, rng, x, other):
    op_type = rng.choice(["ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean"])
    nonempty = net("Concat", other, rng.random((1, 4), np.float32), axis=0)
    return net("Add", x, net(op_type, nonempty, make_ints(0)))


def _add_scan(net, rng, x, other):
    if rng.integers(2):
        return net("Softmax", x, axis=0)
    return net("CumSum", x, np.int64(0), reverse=int(rng.integers(2)))


def _add_matmul(net, rng, x, other):
    gram = net("MatMul", net("Transpose", other), other)
    return net("Sin", net("Gemm", x, net("Tanh", gram), rng.random(4, np.float32)))


def _add_reshape(net, rng, x, other):
    if rng.integers(2):  # merges the rows of a dynamic last axis
        return net("Reshape", net("Reshape", net("Transpose", x), make_ints(-1)), make_ints(-1, 4))
    shape = net("Concat", net.get_length(x), make_ints(2, 2), axis=0)
    return net("Flatten", net("Transpose", net("Reshape", x, shape, allowzero=1), perm=[0, 2, 1]))


def _add_pad(net, rng, x, other):
    return net("Pad", x, net("Concat", make_ints(1, 0), net.get_length(other), make_ints(0), axis=0))


def _add_range(net, rng, x, other):
    indices = net("Range", np.int64(0), net("Squeeze", net.get_length(x), make_ints(0)), np.int64(2))
    from_end = net("Sub", np.int64(-1), indices)
    if rng.integers(2):
        return net("GatherND", x, net("Unsqueeze", from_end, make_ints(1)))
    return net("GatherElements", x, net("Expand", net("Unsqueeze", from_end, make_ints(1)), make_ints(1, 4)))


def _add_scatter(net, rng, x, other):
    mask = net("Greater", x, np.float32(0.5))
    if rng.integers(2):
        indices = net("Transpose", net("NonZero", mask))
        return net("ScatterND", x, indices, net("Neg", net("GatherND", x, indices)))
    rows = net.find_rows(net("Gather", mask, np.int64(1), axis=1))
    updates = net("Gather", x, rows)
    indices = net("Expand", net("Unsqueeze", rows, make_ints(1)), net("Shape", updates))
    return net("ScatterElements", x, indices, updates, reduction="add")


def _add_if(net, rng, x, other):
    """The first branch would fail if it ran on fewer than 3 rows."""
    condition = net("Greater", net.get_length(x), make_ints(2))
    return net.add_if(condition, lambda: net("Gather", x, make_ints(2, -3)), lambda: net("Neg", other))


def _add_count(net, rng, x, other):
    return net("Div", x, net("Cast", net("Add", net("Size", other), np.int64(1)), to=TensorProto.FLOAT))


ROW_STEPS = [
    _add_filter, _add_concat, _add_slice, _add_top_k, _add_nms, _add_reduction, _add_scan, _add_matmul,
    _add_reshape, _add_pad, _add_range, _add_scatter, _add_if, _add_count,
]  # fmt: skip
