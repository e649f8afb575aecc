"""Label masks, shapes, class names, and the mappings from file contents to class indices."""
