"""Tests of edgeseg.models."""
