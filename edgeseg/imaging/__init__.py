"""Image sizes, pixel formats, image files, resizing, sliding windows and overlays."""
