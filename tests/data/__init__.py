"""Tests of datasets, label formats, augmentation and data checks."""
