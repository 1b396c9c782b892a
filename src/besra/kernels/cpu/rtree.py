"""A packed R-tree of the remaining NMS candidates, which also serves as their priority queue.

A node is a vector of 16 entries, and node k has the children 16k + 1 to 16k + 16. A leaf entry is a
candidate. An internal entry holds its subtree's best key, its range of areas, and the bounding box of its
cores (`BoxArray.get_core`). So the root yields the next box to keep, without a sort by score.

A small input is loaded unsorted, and a search is a linear scan. A large one uses sort-tile-recursive (STR)
loading: by size class, into slices by x, then by y. That uses ranks, so scale and outliers do not matter.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from besra.jit import Pointer, U8Ptr, Value, Variable, clamp, literal, maximum, minimum, prefetch, sqrt, where
from besra.jit.control import else_, loop, when, while_
from besra.jit.intrinsics import any_lane, iota, iterate_active_lanes, prefix_mask, reduce_lanes, to_bitmask
from besra.jit.ir import Type, f32, i32, i64
from besra.kernels.boxes.geometry import AxisAlignedBoxes, Bounds, Box, BoxArray
from besra.kernels.boxes.ranking import EMPTY_KEY, KeySorter, decode_index, pack_key, to_ordered_int

FANOUT = 16

_MAX_UNSORTED_COUNT = 256  # up to this count, STR loading costs more than it saves
_SAMPLE_COUNT = 64
_KEY_LANES = 8
_EMPTY_ENTRY = (math.inf, math.inf, -math.inf, -math.inf, math.inf)
_COMBINERS = (minimum, minimum, maximum, maximum, minimum, maximum)


def get_bytes_per_entry(element: Type) -> int:
    """Return a candidate's workspace for nodes, the queue and sort keys. A tree needs two extra nodes too."""
    return 64 if element == f32 else 128


def _get_area_exponent(bounds: Bounds) -> Value:
    return where(bounds.is_valid, bounds.area, 1).to(f32).view(i32) >> 23


@dataclass(frozen=True)
class RTree:
    boxes: BoxArray
    """Bound to `threshold`."""
    threshold: Value
    """The IoU above which two boxes overlap."""
    memory: U8Ptr
    count: Value

    @property
    def _is_sorted(self) -> Value:
        return self.count > _MAX_UNSORTED_COUNT

    @property
    def _leaf_count(self) -> Value:
        return (self.count + FANOUT - 1) // FANOUT

    @property
    def _first_leaf(self) -> Value:
        return (self._leaf_count + FANOUT - 3) // (FANOUT - 1)

    @property
    def _queue(self) -> Pointer:
        return self._get_keys(self._first_leaf + self._leaf_count)

    @property
    def _node_bytes(self) -> int:
        return FANOUT * (8 + 6 * self.boxes.element.bits // 8)

    def get_best_key(self, node: Value | int = 0) -> Value:
        return reduce_lanes(minimum, self._get_keys(node).load(0, FANOUT))

    def build_tree(self, keys: Pointer, sorter: KeySorter) -> None:
        empty_bounds = [literal(x, self.boxes.element.vector(FANOUT)) for x in (*_EMPTY_ENTRY, 0)]
        for node in loop(self._first_leaf):
            self._store_node(node, empty_bounds, EMPTY_KEY)
        order, y_keys = self._queue, (self._queue + self.count + FANOUT).view(i32)
        with when(self._is_sorted):
            self._write_sort_keys(keys, order, y_keys)
            sorter.sort(order, self.count, upper_only=True)
        slice_size = sqrt(self._leaf_count.to(f32)).to(i64) * FANOUT
        for start in loop(0, self.count, slice_size):  # one slice at a time, while its boxes are in cache
            stop = minimum(start + slice_size, self.count)
            with when(self._is_sorted):
                for i in loop(start, stop):
                    position = decode_index(order[i])
                    order[i] = pack_key(y_keys[position], position)
                    prefetch(self.boxes.get_row(decode_index(keys[position])))
                sorter.sort(order + start, stop - start, upper_only=True)
            for first in loop(start, stop, FANOUT):
                mask = prefix_mask(stop - first, FANOUT)
                unsorted = iota(FANOUT, i64) + first
                positions = where(self._is_sorted, decode_index(order.load(first, FANOUT, mask)), unsorted)
                self._fill_leaf(self._first_leaf + first // FANOUT, keys.gather(positions, mask), mask)
        for i in loop(1, self._first_leaf):
            node = self._first_leaf - i
            self._write_parent_entry(node, [self._load_column(node, column) for column in range(6)])

    def suppress_neighbors(
        self, key: Value, visit_all: Value, decay: Callable[[Value, Value, Value], Value]
    ) -> None:
        """Remove `key`, and replace the keys near it with `decay(keys, ious, ious > threshold)`."""
        queue_length = Variable(0)
        for node, keys, ious, overlaps in self._search_leaves(key, queue_length, visit_all):
            self._get_keys(node)[0] = where(keys == key, EMPTY_KEY, decay(keys, ious, overlaps))
        for i in loop(1, queue_length):  # children first
            self._update_parent_key(self._queue[queue_length - i])
        with when(queue_length > 1):  # that subtree's best box will soon be the overall best
            prefetch(self.boxes.get_row(decode_index(self._get_keys(0)[self._queue[1] - 1])))

    def iterate_kept(self, stack: Pointer, is_running: Callable[[], Value]) -> Iterator[Value]:
        """Yield, leaf by leaf, each key that no better key overlaps, then remove it and its neighbors.

        Hard NMS keeps exactly these local maxima in any order, and this order has good cache locality.
        """
        stop, queue_length = self._first_leaf + self._leaf_count, Variable(0)
        suppressed = self._queue + stop  # a bit mask of entries for each leaf
        for leaf in loop(self._first_leaf, stop):
            for lane in loop(FANOUT):
                prefetch(self.boxes.get_row(decode_index(self._get_keys(minimum(leaf + 1, stop - 1))[lane])))
            depth = Variable(0)
            with while_(lambda: is_running() & ((depth > 0) | (self.get_best_key(leaf) != EMPTY_KEY))):
                key = where(depth > 0, stack[maximum(depth - 1, 0)], self.get_best_key(leaf))
                neighbors = Variable(literal(EMPTY_KEY, i64.vector(FANOUT)))
                is_present = Variable(False)
                for node, keys, _, overlaps in self._search_leaves(key, queue_length):
                    suppressed[node] = to_bitmask(overlaps | (keys == key))
                    neighbors.set(minimum(neighbors, where(overlaps, keys, EMPTY_KEY)))
                    is_present.set(is_present | any_lane(keys == key))
                with when(any_lane(neighbors < key)):
                    stack[depth] = reduce_lanes(minimum, neighbors.get())
                    depth += 1
                with else_():
                    # A search misses its query box only if that can overlap nothing: a degenerate box,
                    # or any box if `threshold` exceeds 1. Boxes on the stack have overlapped one already.
                    with when((depth == 0) & ~is_present):
                        self._remove_key(leaf, key)
                        is_present.set(True)
                    depth.set(maximum(depth - 1, 0))
                    with when(is_present):
                        yield key
                        self._remove_suppressed(suppressed, queue_length)

    def write_leaf_indices(self, leaves: Pointer) -> None:
        """Write the leaf of each key that `build_tree` got. Call this before a search reuses the queue."""
        for i in loop(self.count):
            position = where(self._is_sorted, decode_index(self._queue[i]), i)
            leaves[position] = self._first_leaf + i // FANOUT

    def has_better_neighbor(self, key: Value, leaf: Value) -> Value:
        """Return whether the box of a better key overlaps that of `key`, which is in `leaf`.

        The search goes bottom-up, and stops at the first such box, so that it is short in a dense cluster.
        """
        query, stack = self._load_query(key), self._queue
        ancestor, searched_child = Variable(leaf), Variable(leaf)
        depth, is_found = Variable(1), Variable(False)
        stack[0] = leaf
        with while_(lambda: (depth > 0) & ~is_found):
            depth -= 1
            node = stack[depth]
            keys = self._get_keys(node).load(0, FANOUT)
            with when(node >= self._first_leaf):
                ious = self._compute_ious(key, query, node, keys, keys < key)
                is_found.set(any_lane((keys < key) & (ious > self.threshold)))
            with else_():
                for lane in iterate_active_lanes(self._find_near_children(query, node) & (keys < key)):
                    stack[depth] = child = node * FANOUT + 1 + lane
                    depth += (child != searched_child).to(i64)
            with when((depth == 0) & (ancestor > 0)):
                searched_child.set(ancestor)
                ancestor.set((ancestor - 1) >> 4)
                stack[0] = ancestor
                depth.set(1)
        return is_found.get()

    def _remove_key(self, leaf: Value, key: Value) -> None:
        """Remove `key` from `leaf`, and update the best key of each ancestor."""
        keys = self._get_keys(leaf).load(0, FANOUT)
        self._get_keys(leaf)[0] = where(keys == key, EMPTY_KEY, keys)
        node = Variable(leaf)
        with while_(lambda: node > 0):
            self._update_parent_key(node.get())
            node.set((node - 1) >> 4)

    def _remove_suppressed(self, suppressed: Pointer, queue_length: Value) -> None:
        for i in loop(1, queue_length):  # children first
            with when((node := self._queue[queue_length - i]) >= self._first_leaf):
                mask = suppressed[node] >> iota(FANOUT, i64) & 1 != 0
                self._get_keys(node)[0] = where(mask, EMPTY_KEY, self._get_keys(node).load(0, FANOUT))
            self._update_parent_key(node)

    def _search_leaves(
        self, key: Value, queue_length: Variable, visit_all: Value | bool = False
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Yield (leaf, keys, ious, ious > threshold) for the leaves near the box of `key`, breadth first.

        Afterwards, the queue holds the `queue_length` visited nodes.
        """
        query, queue = self._load_query(key), self._queue
        position = Variable(0)
        queue[0] = 0
        queue_length.set(1)
        with while_(lambda: position < queue_length):
            node = queue[position]
            keys = self._get_keys(node).load(0, FANOUT)
            with when(node >= self._first_leaf):
                ious = self._compute_ious(key, query, node, keys, keys != EMPTY_KEY)
                yield node, keys, ious, ious > self.threshold
            with else_():
                is_near = self._find_near_children(query, node)
                for lane in iterate_active_lanes((is_near | visit_all | (keys == key)) & (keys != EMPTY_KEY)):
                    queue[queue_length] = child = node * FANOUT + 1 + lane
                    for offset in range(0, self._node_bytes - 64, 64):  # a leaf has no last column
                        prefetch(self.memory + (child * self._node_bytes + offset))
                    queue_length += 1
            position += 1

    def _load_query(self, key: Value) -> Bounds:
        """Return the bounds of the box of `key`. A degenerate box gets an area that nothing can overlap."""
        bounds = self.boxes.load_bounds(decode_index(key))
        return bounds._replace(area=where(bounds.is_valid, bounds.area, math.inf))

    def _load_column(self, node: Value, column: int) -> Value:
        return self._get_bounds(node).load(column * FANOUT, FANOUT)

    def _find_near_children(self, query: Bounds, node: Value) -> Value:
        """Return False for the entries of an internal node in which no box can overlap `query`."""
        x1, y1, x2, y2, min_area, max_area = (self._load_column(node, column) for column in range(6))
        core, ratio = (
            self.boxes.get_core(query, self.threshold),
            self.boxes.get_min_area_ratio(self.threshold),
        )
        intersects = (x1 <= core.x2) & (y1 <= core.y2) & (x2 >= core.x1) & (y2 >= core.y1)
        is_similar = (min_area * ratio <= query.area) & (max_area >= query.area * ratio)
        return intersects & is_similar | (self.threshold < 0)

    def _compute_ious(self, key: Value, query: Bounds, leaf: Value, keys: Value, mask: Value) -> Value:
        """Return the IoU of the box of `key` with the other boxes of `leaf`. Only `mask` is valid.

        An IoU of at most `threshold` may be returned as 0.
        """
        *corners, areas = (self._load_column(leaf, column) for column in range(5))
        entries = Bounds(Box(*corners), areas)
        compute_iou = partial(self.boxes.compute_iou, decode_index(key), query, decode_index(keys), entries)
        if isinstance(self.boxes, AxisAlignedBoxes):  # they equal their bounds, so IoU costs less than a test
            return compute_iou(mask)
        is_near = mask & self.boxes.may_overlap(query, entries, self.threshold)
        ious = Variable(literal(0, areas.type))
        with when(any_lane(is_near & (keys != key))):
            ious.set(where(is_near, compute_iou(is_near), 0))
        return ious.get()

    def _write_sort_keys(self, keys: Pointer, x_keys: Pointer, y_keys: Pointer) -> None:
        """Write keys that sort by size class, then by the box's center. `x_keys` include the position."""
        exponent_sum = Variable(0, i32)
        for i in loop(_SAMPLE_COUNT):
            index = decode_index(keys[i * self.count // _SAMPLE_COUNT])
            exponent_sum += _get_area_exponent(self.boxes.load_bounds(index))
        for i in loop(0, self.count, _KEY_LANES):
            indices = decode_index(keys.load(i, _KEY_LANES, prefix_mask(self.count - i, _KEY_LANES)))
            bounds = self.boxes.load_bounds(indices)
            # Each size class spans a factor of 256 in area, and one is centered on the mean exponent.
            size_class = clamp((_get_area_exponent(bounds) - exponent_sum // _SAMPLE_COUNT + 4) >> 3, -4, 3)
            centers = (to_ordered_int((bounds.box[axis] + bounds.box[axis + 2]).to(f32)) for axis in (0, 1))
            x, y = ((size_class << 29) + (center >> 3) + (1 << 28) for center in centers)
            x_keys[i], y_keys[i] = pack_key(x, iota(_KEY_LANES, i64) + i), y

    def _fill_leaf(self, leaf: Value, keys: Value, mask: Value) -> None:
        bounds = self.boxes.load_bounds(decode_index(keys), mask)
        pairs = zip((*bounds.box, bounds.area), _EMPTY_ENTRY, strict=True)
        columns = [where(mask & bounds.is_valid, value, empty) for value, empty in pairs]
        self._store_node(leaf, columns, where(mask, keys, EMPTY_KEY))
        with when(leaf > 0):
            areas = columns[4]
            core = self.boxes.get_core(Bounds(Box(*columns[:4]), areas), self.threshold)
            # These replace a NaN, as in the core of an empty entry, with the identity.
            edges = [_COMBINERS[i](edge, _EMPTY_ENTRY[i]) for i, edge in enumerate(core)]
            self._write_parent_entry(leaf, [*edges, areas, where(areas < math.inf, areas, 0)])

    def _write_parent_entry(self, node: Value, columns: list[Value]) -> None:
        entry = self._get_bounds((node - 1) >> 4) + ((node - 1) & FANOUT - 1)
        for index, (combine, column) in enumerate(zip(_COMBINERS, columns, strict=True)):
            entry[index * FANOUT] = reduce_lanes(combine, column)
        self._update_parent_key(node)

    def _get_keys(self, node: Value | int) -> Pointer:
        return (self.memory + node * self._node_bytes).view(i64)

    def _get_bounds(self, node: Value) -> Pointer:
        """Return a pointer to [(x1, y1, x2, y2, minimum area, maximum area), entry]."""
        return (self._get_keys(node) + FANOUT).view(self.boxes.element)

    def _store_node(self, node: Value, columns: list[Value], keys: Value | int) -> None:
        for index, column in enumerate(columns):
            self._get_bounds(node)[index * FANOUT] = column
        self._get_keys(node)[0] = literal(0, i64.vector(FANOUT)) + keys

    def _update_parent_key(self, node: Value) -> None:
        self._get_keys((node - 1) >> 4)[(node - 1) & FANOUT - 1] = self.get_best_key(node)
