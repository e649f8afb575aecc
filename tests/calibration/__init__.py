"""Tests of edgeseg.calibration."""
