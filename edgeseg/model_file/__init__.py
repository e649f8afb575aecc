"""The metadata schema, and reading, writing and verifying model files."""
