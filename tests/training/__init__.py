"""Tests of edgeseg.training."""
