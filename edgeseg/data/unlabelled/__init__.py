"""Discovery and selection of unlabelled frames for distillation."""
