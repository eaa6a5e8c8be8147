"""The example of a vision transformer, on a tiny random model."""

import importlib

import numpy as np
import pytest
from PIL import Image

from tests.processes import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("dinov2")


def test_symmetric_patches_find_their_mirror_images(script):
    config = script.Config(width=32, heads=2, layers=1, grid=3)
    parameters = script.random_parameters(config)
    halves = np.random.default_rng(0).normal(size=(1, 56, 4, 7, 3)).astype("float32")
    images = np.concatenate([halves, halves[..., ::-1, :]], -2).reshape(1, 56, 56, 3)
    for matches in script.compare_matches(config, parameters, images).values():
        np.testing.assert_array_equal(matches.reshape(4, 4), np.arange(16).reshape(4, 4)[:, ::-1])


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "CMYK"])
def test_any_photograph_is_cropped_and_normalised(script, mode):
    images = script.prepared([Image.new("RGB", (50, 90), "white").convert(mode)], 2)
    assert images.shape == (1, 28, 28, 3)
    np.testing.assert_allclose(images[0, 5, 5], [2.249, 2.429, 2.64], atol=1e-3)
