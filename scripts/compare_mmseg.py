"""Check the import of MMSegmentation checkpoints against MMSegmentation itself.

    python scripts/compare_mmseg.py [--full-size] [--python MMSEG_PYTHON]

It installs mmsegmentation in .venv-mmseg, unless --python names an interpreter that has it. In that
environment, mmseg_reference.py saves checkpoints of the published configs, with their logits.
"""

import argparse
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from edgeseg.models.loading import load_network
from edgeseg.models.network import count_parameters
from edgeseg.models.predictor import Predictor

TOLERANCE = 1e-4
MIN_WINDOW_AGREEMENT = 0.999
ENVIRONMENT_DIRECTORY = Path(".venv-mmseg")
PACKAGES = "torch==2.13.0 mmsegmentation==1.2.2 mmengine==0.10.7 mmcv-lite==2.1.0 ftfy regex"


def install_mmseg() -> Path:
    """Install mmsegmentation in its own environment, and return that interpreter."""
    python = ENVIRONMENT_DIRECTORY / "bin" / "python"
    if not python.exists():
        venv.create(ENVIRONMENT_DIRECTORY, with_pip=True)
    install = ["-m", "pip", "install", "--quiet", *PACKAGES.split(), "setuptools<80"]
    subprocess.run([python, *install], check=True)
    return python


@torch.no_grad()
def compare_checkpoint(checkpoint: Path) -> bool:
    """Print how `checkpoint` compares with its reference, and return whether it passes."""
    network, expected = load_network(checkpoint), np.load(checkpoint.with_suffix(".npz"))
    image = expected["image"]
    actual = functional.interpolate(
        network(torch.from_numpy(image)[None]), image.shape[:2], mode="bilinear"
    )
    error = float(np.abs(actual[0].numpy() - expected["logits"]).max())
    passed = error < TOLERANCE and list(network.metadata.classes) == list(expected["classes"])
    line = (
        f"{checkpoint.stem:<46} {count_parameters(network):>12,} of {expected['params']:>12,} "
        f"parameters, logits up to {np.abs(expected['logits']).max():5.1f}, error {error:.1e}"
    )
    if "sliding_window_mask" in expected:
        mask = Predictor(network, network.metadata.windows).predict_mask(expected["frame"])
        # Window edges lie on multiples of 8, and only edgeseg interpolates across them.
        agreement = float(np.mean((mask == expected["sliding_window_mask"])[4::8, 4::8]))
        passed &= agreement > MIN_WINDOW_AGREEMENT
        line += f", {agreement:.2%} in windows"
    print(line if passed else f"{line}  FAILED")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="an interpreter that has mmsegmentation")
    parser.add_argument("--full-size", action="store_true", help="keep SETR-Large's size")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        script = Path(__file__).with_name("mmseg_reference.py")
        scale = "full" if arguments.full_size else "small"
        subprocess.run([arguments.python or install_mmseg(), script, directory, scale], check=True)
        results = [compare_checkpoint(path) for path in sorted(Path(directory).glob("*.pth"))]
    sys.exit(not (results and all(results)))


if __name__ == "__main__":
    main()
