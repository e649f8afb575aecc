"""Reading and creating DLPack capsules."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

CUDA, CUDA_MANAGED = 2, 13
TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}


class Tensor(ctypes.Structure):
    """DLPack's DLTensor, which is also the first member of a DLManagedTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),  # in elements; null where the tensor is contiguous
        ("byte_offset", c_uint64),
    )


_get_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def get_tensor(capsule: object) -> Tensor:
    """Return a view of the tensor in `capsule`, which is valid while the capsule is alive.

    The capsule is not marked as consumed, so its own destructor frees the tensor.
    """
    return Tensor.from_address(_get_capsule_pointer(capsule, b"dltensor"))


def make_capsule(owner: object, interface: dict[str, Any]) -> object:
    """Return a DLPack capsule for a GPU array.

    NumPy creates the capsule without reading the memory. Its deleter is written in C, so a consumer
    can call it from any thread and during interpreter exit.

    Args:
        owner: An object that the capsule keeps alive.
        interface: The array's `__cuda_array_interface__`.
    """
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    get_tensor(capsule).device_type = CUDA
    return capsule
