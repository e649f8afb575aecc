"""Segmentation metrics, and the evaluation of checkpoints and model files on labeled data."""
