"""Labelled datasets: reading, checking and augmenting them, and generating synthetic ones."""
