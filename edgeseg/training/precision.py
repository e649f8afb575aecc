"""Mixed precision for training."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def select_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest floating-point type that `device` supports natively."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return a context manager for mixed precision.

    Args:
        device: the device that the model is on.
        dtype: the type to compute in. FP32 disables autocasting.
    """
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
