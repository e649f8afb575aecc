"""Decodes compressed video into BGR frames, with FFmpeg."""
