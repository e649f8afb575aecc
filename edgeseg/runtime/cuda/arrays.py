"""Exchanging GPU arrays with other libraries, through DLPack and `__cuda_array_interface__`."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from edgeseg.errors import EdgesegError
from edgeseg.runtime.cuda import dlpack
from edgeseg.runtime.cuda.device import LEGACY_STREAM, Device

NO_SYNCHRONIZATION = -1  # DLPack's `stream` value for a consumer that does not read the data


class DeviceArray:
    """A contiguous GPU array, whose content is complete before a caller receives it.

    `torch.from_dlpack`, `cupy.asarray` and similar functions wrap it without a copy, and keep it
    alive.

    Args:
        pointer: The device address of the first element.
        shape: The length of each axis.
        dtype: The element type.
    """

    def __init__(self, pointer: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.pointer, self.shape, self.dtype = pointer, shape, np.dtype(dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.pointer, False)
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("This array can be shared on its GPU, but not copied or moved.")
        return dlpack.make_capsule(self, self.__cuda_array_interface__)

    def __array__(self, *_: object, **__: object) -> Any:
        raise TypeError("This array is on the GPU. Use torch.from_dlpack(array).cpu(), or CuPy.")


class DeviceArrayView(NamedTuple):
    """The address, shape and byte strides of a uint8 GPU array. `owner` keeps it allocated."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: object


def is_on_gpu(frame: Any) -> bool:
    """Return whether `frame` is an array in CUDA device memory or managed memory."""
    if hasattr(frame, "__dlpack_device__"):
        return frame.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    return hasattr(frame, "__cuda_array_interface__")


def get_shape(frame: Any) -> tuple[int, ...]:
    """Return the shape of a frame on the host or the GPU, without waiting for its pixels."""
    if hasattr(frame, "shape"):
        return tuple(frame.shape)
    if hasattr(frame, "__cuda_array_interface__"):
        return tuple(frame.__cuda_array_interface__["shape"])
    tensor = dlpack.get_tensor(_capsule := frame.__dlpack__(stream=NO_SYNCHRONIZATION))
    return tuple(tensor.shape[: tensor.ndim])


def create_device_view(frame: Any, gpu: Device, stream: int) -> DeviceArrayView:
    """Return a view of another library's GPU array, and order `stream` after writes to it.

    Args:
        frame: A uint8 array that has `__dlpack__` or `__cuda_array_interface__`.
        gpu: The device that must own the array. Its context must be current.
        stream: The stream that will read the array.
    """
    # Prefer DLPack: PyTorch's `__cuda_array_interface__` omits the stream that wrote a tensor.
    if hasattr(frame, "__dlpack__"):
        owner = frame.__dlpack__(stream=stream)
        tensor = dlpack.get_tensor(owner)
        pointer, shape = (tensor.data or 0) + tensor.byte_offset, tensor.shape[: tensor.ndim]
        strides = tensor.strides[: tensor.ndim] if tensor.strides else None
        dtype = f"{dlpack.TYPE_NAMES.get(tensor.type_code, 'type ')}{tensor.bits}"
    else:
        owner, interface = frame, frame.__cuda_array_interface__
        pointer, shape, strides = interface["data"][0], interface["shape"], interface.get("strides")
        dtype = np.dtype(interface["typestr"]).name
        # A producer that names no stream, such as PyCUDA, most likely used the default one.
        gpu.wait_stream(stream, interface.get("stream") or LEGACY_STREAM)
    if dtype != "uint8":
        raise EdgesegError(
            f"A frame must be uint8 (0 to 255), not {dtype}.",
            "Convert it on the GPU, or give a NumPy array.",
        )
    if 0 not in shape and not gpu.owns_pointer(int(pointer)):
        raise EdgesegError(
            "The frame is not in the memory of the first visible GPU.",
            "Choose the GPU with CUDA_VISIBLE_DEVICES. With PyCUDA, import autoprimaryctx in place "
            "of autoinit.",
        )
    return DeviceArrayView(
        int(pointer), tuple(shape), tuple(strides or compute_contiguous_strides(shape)), owner
    )


def compute_contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides, in elements, of a C-contiguous array of `shape`."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
