"""The paths of the starter weights that ship in the package. MODEL_CARD.md describes them."""

from pathlib import Path

ARCHITECTURE = "sasformer_b0"
CHECKPOINT = Path(__file__).with_name(f"{ARCHITECTURE}.safetensors")
MODEL_FILE = Path(__file__).with_name(f"{ARCHITECTURE}-int8.onnx")
