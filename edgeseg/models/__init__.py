"""Network architectures, presets, checkpoints and importers."""
