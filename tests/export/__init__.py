"""Tests of edgeseg.export."""
