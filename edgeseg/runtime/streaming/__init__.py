"""Reads frames from a source, segments them and writes the results to sinks."""
