"""Synthetic street scenes with CamVid's classes, for demos, tests and export checks."""
