"""Training: recipes, the optimization loop, validation and resuming."""
