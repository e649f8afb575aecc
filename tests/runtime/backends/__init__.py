"""Tests of the inference back ends."""
