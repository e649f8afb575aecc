"""kernels.cu, compiled for the CPU. A launch runs its threads sequentially."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from edgeseg.runtime.cuda import kernels

PRELUDE = """
#include <algorithm>
#include <cmath>
using std::min;
#define __global__
#define __device__
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
"""
LAUNCHER = """
extern "C" int size_of_{name}() {{ return sizeof({struct}); }}
extern "C" void launch_{name}({struct}* arguments, unsigned blocks, unsigned threads) {{
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {name}(*arguments);
}}
"""


def compile_library(source, suffix, *options):
    with tempfile.TemporaryDirectory() as directory:
        path, library = Path(directory, f"source{suffix}"), Path(directory, "library.so")
        path.write_text(source)
        subprocess.run(
            ["gcc", "-O1", "-shared", "-fPIC", *options, path, "-o", library, "-lm"], check=True
        )
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@cache
def load_kernels():
    launchers = (
        LAUNCHER.format(name=name, struct=structure.__name__)
        for structure, name in kernels.KERNEL_NAMES.items()
    )
    return compile_library(PRELUDE + kernels.SOURCE_PATH.read_text() + "".join(launchers), ".cpp")


def launch(arguments, block_count, thread_count):
    name = kernels.KERNEL_NAMES[type(arguments)]
    assert getattr(load_kernels(), f"size_of_{name}")() == ctypes.sizeof(arguments)
    getattr(load_kernels(), f"launch_{name}")(ctypes.byref(arguments), block_count, thread_count)
