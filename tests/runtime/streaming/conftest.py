"""Fixtures that run the tiny model on ONNX Runtime, which loads it fastest."""

import pytest

from edgeseg import Segmenter


@pytest.fixture(scope="package")
def segment(tiny_model):
    """One Segmenter for all streaming tests, since opening it takes longer than most of them."""
    with Segmenter(tiny_model, "onnxruntime") as segmenter:
        yield segmenter


@pytest.fixture
def cli_run(cli_run):
    """`edgeseg run` on the back end of `segment`, so that their masks are equal."""
    return lambda *arguments: cli_run("--backend", "onnxruntime", *arguments)
