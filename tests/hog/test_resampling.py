"""HOG's row resampler on frames with unusual memory layouts."""

import numpy as np

from besra import hog

MODEL = hog.Model(flavour="opencv", gamma=True)


def test_views_equal_contiguous_copies(poisoned_memory):
    bgra = np.random.default_rng(0).integers(0, 256, (40, 75, 4), np.uint8)
    for view in (bgra[..., :3], bgra[::-1, 5:, 2::-1], bgra[..., 1]):
        np.testing.assert_array_equal(hog.describe(view, MODEL), hog.describe(view.copy(), MODEL))


def test_a_window_far_into_a_wide_frame_enlarges_the_workspace(poisoned_memory):
    wide = np.random.default_rng(0).integers(0, 256, (130, 9000, 3), np.uint8)
    expected = hog.windows(wide[:, -66:].copy(), MODEL, corners=[(1, 1)])
    np.testing.assert_array_equal(hog.windows(wide, MODEL, corners=[(9000 - 65, 1)]), expected)
