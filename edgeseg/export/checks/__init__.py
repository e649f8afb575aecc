"""Checks that an exported graph must pass before it is written."""
