"""The drawing kernels, compared with Pillow."""

import numpy as np
import pytest
from PIL import Image

from besra.masks import CroppedMasks
from besra.media.frames import as_frame
from besra.media.raster import tint_masks, warp_upright

PIXELS = np.random.default_rng(0).integers(0, 256, (41, 53, 4), np.uint8)
LAYOUTS = {
    "packed": PIXELS[..., :3].copy(),
    "bgra": PIXELS,
    "gray": PIXELS[..., 0].copy(),
    "flipped": PIXELS[..., :3].copy()[::-1, :, ::-1],
    "narrow": PIXELS[:1, :2, :3].copy(),
}


def convert_to_pil(pixels):
    return Image.fromarray(pixels if pixels.ndim == 2 else pixels[..., 2::-1].copy()).convert("RGB")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_warp_upright_equals_a_quad_transform(layout):
    corners = np.array([[20.3, -15.2], [70.1, 18.7], [36.2, 68.5], [-13.6, 34.6]])
    actual = warp_upright(as_frame(LAYOUTS[layout], "bgr", "bgr"), corners)
    quad = corners[[0, 3, 2, 1]].ravel().tolist()
    source = convert_to_pil(LAYOUTS[layout])
    expected = source.transform((60, 60), Image.Transform.QUAD, quad, Image.Resampling.BILINEAR)
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected).astype(int), atol=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tint_masks_equals_blending_and_clips_to_the_image(layout):
    crops = np.random.default_rng(1).random((4, 30, 37)) < 0.6
    masks = CroppedMasks.from_crops(crops, [(3, 2), (-5, -4), (30, 20), (60, 0)])
    colors = [(255, 0, 90), (10, 200, 30), (0, 0, 255), (1, 2, 3)]
    expected = convert_to_pil(LAYOUTS[layout])
    for crop, bounds, color in zip(crops, masks.bounds.tolist(), colors, strict=True):
        region = expected.crop(bounds)
        tinted = Image.blend(region, Image.new("RGB", region.size, color), 0.5)
        expected.paste(tinted, bounds, Image.fromarray(crop))
    pixels = as_frame(LAYOUTS[layout], "bgr", "bgr").as_bgr()
    original = pixels.copy()
    actual = tint_masks(pixels, masks, colors, 0.5)[..., ::-1]
    np.testing.assert_allclose(actual, np.asarray(expected).astype(int), atol=1)  # older Pillow truncates
    np.testing.assert_array_equal(pixels, original)
