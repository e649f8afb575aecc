"""Compiling CUDA source at run time, with NVRTC."""

import importlib
from functools import cache
from typing import Any

from edgeseg.errors import BackendUnavailableError, get_first_line


@cache
def compile_cubin(source: str, capability: tuple[int, int]) -> bytes:
    """Compile to machine code, since a driver older than NVRTC cannot load NVRTC's PTX.

    Args:
        source: CUDA C++ source.
        capability: The (major, minor) compute capability of the target GPU.
    """
    try:
        nvrtc: Any = importlib.import_module("cuda.bindings.nvrtc")
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendUnavailableError(
            f"NVRTC does not load ({get_first_line(error)}).",
            "Install nvidia-cuda-nvrtc for CUDA 13, or nvidia-cuda-nvrtc-cu12 for CUDA 12.",
        ) from error
    try:
        target = "sm_{}{}".format(*capability)
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={target}".encode()])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _read_program_output(
                program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog
            )
            cause = " ".join(log.rstrip(b"\0").decode(errors="replace").split())[:300]
            raise BackendUnavailableError(
                f"NVRTC cannot compile for {target} ({cause}).",
                "Install a version of NVRTC that supports this GPU.",
            )
        return _read_program_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read_program_output(program: Any, get_size: Any, get_content: Any) -> bytes:
    content = bytearray(get_size(program)[1])
    get_content(program, content)
    return bytes(content)
