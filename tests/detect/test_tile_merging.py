"""Merging the boxes of tiles."""

import numpy as np
import pytest

import besra
from besra.detect.predictors.spatial_index import GridIndex
from besra.detect.predictors.tile_merging import TileMerger
from besra.graph.operators.detections import enclose_rotated_boxes
from besra.masks import CroppedMasks


def test_a_query_includes_every_intersecting_box_of_its_group():
    rng, grid = np.random.default_rng(0), GridIndex(50)
    corners, groups = rng.integers(-200, 200, (300, 2)), rng.integers(0, 2, 300)
    boxes = np.hstack([corners, corners + rng.geometric(0.03, (300, 2))])
    for index, (box, group) in enumerate(zip(boxes, groups, strict=True)):
        grid.insert(index, box, group)
    for box, group, overlaps in zip(boxes, groups, besra.ops.box_iou(boxes, boxes), strict=True):
        indices = grid.query(box, group)
        assert set(np.flatnonzero((overlaps > 0) & (groups == group))) <= set(indices)
        assert (groups[indices] == group).all()


def test_query_cost_does_not_grow_with_the_box_count(monkeypatch):
    def find_squares(outputs, size):
        """Return the boxes of a lattice of bright squares, or none for the full image, which has too many."""
        is_bright = next(iter(outputs.values()))[0, 0] > 200
        rows, columns = (
            np.flatnonzero(np.diff(np.pad(is_bright.any(axis), 1))).reshape(-1, 2) for axis in (1, 0)
        )
        boxes = [(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns] if len(rows) < 8 else []
        return boxes, [0.9] * len(boxes), [0] * len(boxes)

    def record_query(*arguments):
        candidate_counts.append(len(indices := query(*arguments)))
        return indices

    query, candidate_counts, graph = GridIndex.query, [], besra.Graph()
    monkeypatch.setattr(GridIndex, "query", record_query)
    graph.add(besra.graph.operators.Relu(), graph.input("x", (1, 3, 100, 100)))
    recipe = besra.Recipe(head=find_squares, mean=0, scale=1)
    detector = besra.Detector(graph, recipe=recipe, tile=100, tile_overlap=0.25, max_detections=10**4)
    for square_count in (12, 36):
        square = np.pad(np.full((14, 14, 3), 255, np.uint8), [(3, 3), (3, 3), (0, 0)])
        boxes = detector(np.tile(square, (square_count, square_count, 1))).xyxy
        assert len(boxes) == square_count**2 and (boxes[:, 2:] - boxes[:, :2] == 14).all()
        assert 0 < max(candidate_counts) <= 100  # the squares in 4 by 4 cells, which contain a tile


LEFT, RIGHT = (0, 0, 100, 100), (70, 0, 170, 100)


def merge_parts(fields_by_tile, image_size=(170, 100)):
    """Merge detections whose fields are in the image's coordinates. The pass over the image finds none."""
    parts = []
    for (left, top, right, bottom), fields in fields_by_tile.items():
        if "xywhr" in fields:
            fields = fields | {"xyxy": enclose_rotated_boxes(np.array(fields["xywhr"]))}
        count = len(fields["xyxy"])
        part = besra.Detections(
            **{"confidence": [0.5] * count} | fields, class_id=[0] * count, image_size=image_size
        )
        parts.append(part.translate(-left, -top, (right - left, bottom - top)))
    full_image = parts[0][:0].translate(0, 0, image_size)
    return TileMerger(
        [full_image, *parts], np.array([(0, 0, *image_size), *fields_by_tile]), 100, False
    ).merge(0.7)


def create_segment(start, stop, offset=0.0):
    """Return the xywhr of a bar's part between x = `start` and `stop`. `offset` is across the bar."""
    angle, center = np.pi / 6, (start + stop) / 2
    y = 50 + (center - 85) * np.tan(angle) + offset / np.cos(angle)
    return [center, y, (stop - start) / np.cos(angle), 6, angle]


def test_a_merged_mask_is_the_union_of_its_fragments():
    y, x = np.mgrid[:100, :170]
    mask = np.hypot((x - 85) / 2, y - 50) < 30
    fields = {}
    for tile, is_in_tile in ((LEFT, x < 100), (RIGHT, x >= 70)):
        masks = CroppedMasks.from_dense([mask & is_in_tile])
        fields[tile] = {"xyxy": masks.bounds, "cropped_masks": masks}
    merged = merge_parts(fields)
    assert merged.xyxy.tolist() == merged.cropped_masks.bounds.tolist() == [[26, 21, 145, 80]]
    assert (merged.mask == mask).all()


@pytest.mark.parametrize("has_confidence", [True, False])
def test_each_keypoint_comes_from_the_fragment_that_saw_it_best(has_confidence):
    """A keypoint on a tile's edge has been clipped, however confident the model is."""
    left = {"xyxy": [[20, 20, 100, 80]], "keypoints": [[[30, 50], [100, 50], [80, 50], [90, 50]]]}
    right = {"xyxy": [[70, 20, 150, 80]], "keypoints": [[[70, 51], [140, 51], [81, 51], [np.nan, 51]]]}
    if has_confidence:
        left["keypoint_confidence"] = [[0.5, 1, 0.75, 0.25]]
        right["keypoint_confidence"] = [[1, 0.25, 0.5, 1]]
    merged = merge_parts({LEFT: left, RIGHT: right | {"confidence": [0.75]}})
    assert merged.confidence.tolist() == [0.75]
    assert merged.keypoints.tolist() == [
        [[30, 50], [140, 51], [80, 50] if has_confidence else [81, 51], [90, 50]]
    ]
    if has_confidence:
        assert merged.keypoint_confidence.tolist() == [[0.5, 0.25, 0.75, 0.25]]


def test_parallel_oriented_boxes_are_not_duplicates():
    boxes = [[85, 50 + offset, 34, 2, np.pi / 4] for offset in (0, 3, 6)]
    merged = merge_parts({LEFT: {"xywhr": boxes}, RIGHT: {"xywhr": boxes}})
    assert besra.ops.box_iou(merged.xyxy, merged.xyxy).min() > 0.5
    np.testing.assert_allclose(merged.xywhr, boxes, atol=1e-4)


def test_an_oriented_fragment_is_covered_only_by_its_own_object():
    complete, fragment = create_segment(75, 160), create_segment(75, 101)
    neighbor = create_segment(90, 101, offset=7)
    merged = merge_parts({LEFT: {"xywhr": [fragment, neighbor]}, RIGHT: {"xywhr": [complete]}})
    np.testing.assert_allclose(merged.xywhr, [complete, neighbor], atol=1e-4)


def test_oriented_fragments_are_joined_along_their_object():
    """The two bars overlap slightly, as adjacent vehicles do."""
    left, right, expected = (
        [create_segment(*span, offset) for offset in (0, 5)] for span in ((30, 100), (70, 140), (30, 140))
    )
    merged = merge_parts({LEFT: {"xywhr": left}, RIGHT: {"xywhr": right[::-1]}})
    merged = merged[merged.xywhr[:, 1].argsort()]
    np.testing.assert_allclose(merged.xywhr, expected, atol=1e-3)
    np.testing.assert_allclose(
        merged.xyxy, np.hstack([merged.corners.min(1), merged.corners.max(1)]), atol=1e-3
    )


def test_neighbors_along_a_seam_are_not_joined():
    left, right = ([[x1, 10, x2, 51], [x1, 49, x2, 90]] for x1, x2 in ((20, 100), (70, 150)))
    merged = merge_parts({LEFT: {"xyxy": left}, RIGHT: {"xyxy": right}})
    assert sorted(merged.xyxy.tolist()) == [[20, 10, 150, 51], [20, 49, 150, 90]]


def test_an_object_in_four_tiles_is_one_box():
    tiles = [(x, y, x + 100, y + 100) for x in (0, 70) for y in (0, 70)]
    merged = merge_parts({tile: {"xyxy": [np.clip(tile, 20, 150)]} for tile in tiles}, (170, 170))
    assert merged.xyxy.tolist() == [[20, 20, 150, 150]]


def test_a_huge_oriented_box_is_indexed_only_inside_the_image():
    assert len(merge_parts({LEFT: {"xywhr": [[50, 50, 1e12, 1e12, 0.5]]}})) == 1
