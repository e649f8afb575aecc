"""Importers that read other libraries' checkpoints without importing those libraries."""
