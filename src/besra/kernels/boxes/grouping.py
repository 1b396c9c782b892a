"""OpenCV's groupRectangles as two sweeps over rectangles of (x1, y1, x2, y2) that are sorted by x1."""

from besra.jit import F64Ptr, I64Ptr, Int, Pointer, Value, Variable, break_, kernel, loop, when, while_
from besra.jit.intrinsics import maximum, minimum, rint
from besra.kernels.boxes.geometry import Box


@kernel
def cluster_rectangles(rectangles: F64Ptr, count: Int, eps: F64Ptr, parents: I64Ptr) -> None:
    """Union-find over similar rectangles. `parents` goes from 0, 1, 2... to each set's lowest index."""
    for i in loop(count):
        a = Box.load(rectangles + 4 * i)
        max_distance = eps[0] * (a.x2 - a.x1 + a.y2 - a.y1) * 0.5
        for j in loop(i + 1, count):
            b = Box.load(rectangles + 4 * j)
            with when(b.x1 - a.x1 > max_distance):
                break_()
            tolerance = eps[0] * (minimum(a.x2 - a.x1, b.x2 - b.x1) + minimum(a.y2 - a.y1, b.y2 - b.y1)) * 0.5
            left, top, right, bottom = (abs(p - q) for p, q in zip(a, b, strict=True))
            with when(maximum(maximum(left, top), maximum(right, bottom)) <= tolerance):
                first, second = _find_root(parents, i), _find_root(parents, j)
                parents[maximum(first, second)] = minimum(first, second)
    for i in loop(count):
        parents[i] = parents[parents[i]]


def _find_root(parents: Pointer, index: Value) -> Value:
    node = Variable(index)
    with while_(lambda: parents[node] != node):
        parents[node] = parents[parents[node]]
        node.set(parents[node])
    return node.get()


@kernel
def mark_nested(
    rectangles: F64Ptr, member_counts: I64Ptr, count: Int, eps: F64Ptr, is_nested: I64Ptr
) -> None:
    """Mark each cluster inside another (expanded by `eps`) if it has under 3 members or is outnumbered."""
    for j in loop(count):
        b = Box.load(rectangles + 4 * j)
        dx, dy = rint((b.x2 - b.x1) * eps[0]), rint((b.y2 - b.y1) * eps[0])
        start = Variable(j)
        with while_(lambda: (start > 0) & (rectangles[4 * maximum(start - 1, 0)] >= b.x1 - dx)):
            start -= 1
        for i in loop(start.get(), count):
            a = Box.load(rectangles + 4 * i)
            with when(a.x1 > b.x2 + dx):
                break_()
            is_inside = (a.y1 >= b.y1 - dy) & (a.x2 <= b.x2 + dx) & (a.y2 <= b.y2 + dy) & (i != j)
            is_weaker = (member_counts[j] > maximum(member_counts[i], 3)) | (member_counts[i] < 3)
            with when(is_inside & is_weaker):
                is_nested[i] = 1
