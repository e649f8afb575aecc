"""Running model files on CPUs and GPUs, without PyTorch."""
