import json
from dataclasses import asdict

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import endorl
from endorl.core.image_preprocessing import ImageConfig
from endorl.core.json_conversion import dataclass_from_json
from endorl.core.observations import ObservationLayout

RGB = np.random.default_rng(0).integers(256, size=(40, 48, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def make_layout(image, **settings):
    max_value = 255 if image.dtype == np.uint8 else 1
    return ObservationLayout.from_space(
        spaces.Box(0, max_value, image.shape, image.dtype), ImageConfig(**settings)
    )


def preprocess(image, **settings):
    layout = make_layout(image, **settings)
    return layout.flatten(image, ()).reshape(layout.parts[0].output_shape)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (RGB, RGB),
        (RGB.transpose(2, 0, 1), RGB),
        (np.float32(RGB / 255), RGB),
        (GREY, GREY[..., None]),
        (GREY[None], GREY[..., None]),
        (np.stack([GREY, ~GREY] * 2), np.dstack([GREY, ~GREY] * 2)),
        (np.stack([RGB, ~RGB]), np.dstack([RGB, ~RGB])),
        (np.stack([RGB, ~RGB]).transpose(0, 3, 1, 2), np.dstack([RGB, ~RGB])),
    ],
)
def test_converts_every_axis_order_to_channels_last(image, expected):
    np.testing.assert_array_equal(preprocess(image), expected)


@given(st.integers(1, 5), st.integers(0, 9), st.integers(0, 9))
def test_downsamples_to_rounded_block_means(shrink, top, left):
    actual = preprocess(RGB, crop=(top, 37, left, 45), shrink=shrink)
    assert actual.shape == ((37 - top) // shrink, (45 - left) // shrink, 3)
    for row, column in [(0, 0), np.array(actual.shape[:2]) - 1]:
        block = RGB[top + row * shrink :, left + column * shrink :][:shrink, :shrink]
        assert np.abs(actual[row, column] - block.mean(axis=(0, 1))).max() <= 0.5


def test_masked_region_does_not_affect_output():
    modified, settings = RGB.copy(), {"crop": (2, 40, 0, 48), "hide": (31, 40, 0, 11), "shrink": 2}
    modified[31:, :11] = 7
    np.testing.assert_array_equal(preprocess(RGB, **settings), preprocess(modified, **settings))
    assert preprocess(RGB, **settings).any(axis=-1).sum() == 19 * 24 - 5 * 6


def test_layout_round_trips_through_json_and_inverts_preprocessing():
    layout = make_layout(RGB.transpose(2, 0, 1), crop=(4, 40, 8, 48), shrink=2)
    assert dataclass_from_json(ObservationLayout, json.loads(json.dumps(asdict(layout)))) == layout
    rows = layout.flatten(RGB.transpose(2, 0, 1)[None], (1,))
    np.testing.assert_array_equal(layout.flatten(layout.unflatten_rows(rows), (1,)), rows)


def test_downsamples_large_image_and_ignores_uint8_vector():
    assert make_layout(np.zeros((210, 160, 3), np.uint8)).parts[0].output_shape == (52, 40, 3)
    assert not make_layout(np.zeros(128, np.uint8)).images


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((32, 32, 32), {}, "--image.channels first or last"),
        ((32, 32, 3), {"crop": (0, 33, 0, 32)}, "32 rows and 32 columns"),
        ((32, 32, 3), {"crop": (0, 16)}, "TOP BOTTOM LEFT RIGHT"),
    ],
)
def test_rejects_invalid_image_settings(shape, settings, message):
    with pytest.raises(endorl.EndorlError, match=message):
        make_layout(np.zeros(shape, np.uint8), **settings)
