"""Knowledge distillation: fitting a teacher, and training a student on its targets."""
