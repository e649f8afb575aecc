"""Synthetic street scenes."""

import numpy as np

from edgeseg import Size
from edgeseg.data.labels import camvid
from edgeseg.data.synthetic.scene import SyntheticScene, generate_frames

SIZE = Size(256, 192)


def test_scenes_are_deterministic_and_cover_every_class():
    samples = [SyntheticScene(seed, SIZE).load() for seed in range(10)]
    np.testing.assert_array_equal(SyntheticScene(4, SIZE).load()[0], samples[4][0])
    class_indices = np.unique([labels for _, labels in samples])
    assert class_indices.tolist() == list(range(len(camvid.CLASSES)))


def test_consecutive_frames_differ_less_than_different_scenes():
    first, second = (frame.astype(int) for frame in generate_frames(0, 2, SIZE))
    other_scene, _ = SyntheticScene(1, SIZE).load()
    assert 0 < np.abs(first - second).mean() < np.abs(first - other_scene).mean() / 3
