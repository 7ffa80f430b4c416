"""Substitutes for PyTorch's CUDA tensors, streams and events, on top of the mock driver in `tests/mock`.

The process must have started with the mock on `LD_LIBRARY_PATH`.
"""

import ctypes
import functools

import torch

DLPACK_DEVICE_CUDA = 2


@functools.cache
def load_driver():
    return ctypes.CDLL("libcuda.so")


def call_driver(name, *arguments):
    assert getattr(load_driver(), name)(*arguments) == 0


class MockTensor(torch.Tensor):
    """A CPU tensor that exports a copy of its elements in mock GPU memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    __dlpack_c_exchange_api__ = None
    is_cuda = True

    @classmethod
    def from_values(cls, values):
        tensor = torch.tensor(values).as_subclass(cls)
        tensor.address = ctypes.c_uint64()
        call_driver("cuMemAlloc_v2", ctypes.byref(tensor.address), ctypes.c_size_t(tensor.nbytes))
        tensor.copy_memory(tensor.address, ctypes.c_uint64(tensor.data_ptr()))
        return tensor

    def copy_memory(self, destination, source):
        call_driver("cuMemcpyAsync", destination, source, ctypes.c_size_t(self.nbytes), None)

    def tolist(self):
        self.copy_memory(ctypes.c_uint64(self.data_ptr()), self.address)
        return super().tolist()

    def __dlpack__(self, **_options):
        capsule = torch.utils.dlpack.to_dlpack(self)
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        dl_tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint64.from_address(dl_tensor).value = self.address.value
        ctypes.c_int32.from_address(dl_tensor + 8).value = DLPACK_DEVICE_CUDA
        return capsule


class MockEvent:
    def __init__(self):
        self.handle = ctypes.c_void_p()
        call_driver("cuEventCreate", ctypes.byref(self.handle), 0)
        call_driver("cuEventRecord", self.handle, None)

    def query(self):
        return load_driver().cuEventQuery(self.handle) == 0


class DefaultStream:
    def record_event(self):
        return MockEvent()

    def wait_event(self, event):
        call_driver("cuStreamWaitEvent", None, event.handle, 0)

    def synchronize(self):
        call_driver("cuStreamSynchronize", None)


def select_gpu(ordinal):
    """Makes a mock GPU current in this process, and returns a function that creates tensors on it."""
    context, stream = ctypes.c_void_p(), DefaultStream()
    call_driver("cuInit", 0)
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal)
    call_driver("cuCtxSetCurrent", context)
    torch.cuda.current_stream, torch.cuda.synchronize = lambda _device: stream, stream.synchronize
    return MockTensor.from_values
