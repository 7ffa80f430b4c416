"""A rank program that passes arrays in mock GPU memory to Ringleader through DLPack."""

import ctypes
import os
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ringleader

driver = ctypes.CDLL("libcuda.so")
get_capsule_pointer = ctypes.pythonapi.PyCapsule_GetPointer
get_capsule_pointer.restype, get_capsule_pointer.argtypes = (
    ctypes.c_void_p,
    [ctypes.py_object, ctypes.c_char_p],
)
DLPACK_DEVICE_CUDA = 2
LEGACY_STREAM = 1
DL_TENSOR_BYTES = 48
EXCHANGE_API_NAME = b"dlpack_exchange_api"


def call_driver(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0


class GpuArray:
    def __init__(self, array):
        self.host, self.address = array, ctypes.c_uint64()
        self.byte_count, self.pointer = ctypes.c_size_t(array.nbytes), ctypes.c_void_p(array.ctypes.data)
        call_driver("cuMemAlloc_v2", ctypes.byref(self.address), self.byte_count)
        call_driver("cuMemcpyHtoDAsync_v2", self.address, self.pointer, self.byte_count, None)
        call_driver("cuStreamSynchronize", None)

    @property
    def __cuda_array_interface__(self):
        return {"data": (self.address.value, False)}

    def __dlpack_device__(self):
        return DLPACK_DEVICE_CUDA, 0

    def __dlpack__(self, stream=None):
        """Returns NumPy's capsule, with the data pointer and device type replaced."""
        assert stream == LEGACY_STREAM
        capsule = self.host.__dlpack__()
        dl_tensor = get_capsule_pointer(capsule, b"dltensor")
        ctypes.c_uint64.from_address(dl_tensor).value = self.address.value
        ctypes.c_int32.from_address(dl_tensor + 8).value = DLPACK_DEVICE_CUDA
        return capsule

    def copy_to_host(self):
        """Uses a separate stream, so the data is correct only if the collective completed on return."""
        stream = ctypes.c_void_p()
        call_driver("cuStreamCreate", ctypes.byref(stream), 1)
        call_driver("cuMemcpyDtoHAsync_v2", self.pointer, self.address, self.byte_count, stream)
        call_driver("cuStreamSynchronize", stream)
        return self.host


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
def export_dl_tensor(array, dl_tensor):
    array.capsule = array.__dlpack__(LEGACY_STREAM)
    ctypes.memmove(dl_tensor, get_capsule_pointer(array.capsule, b"dltensor"), DL_TENSOR_BYTES)
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
def get_current_stream(_device_type, _device_id, stream):
    stream[0] = LEGACY_STREAM
    return 0


# `DLPackExchangeAPI`: major version 1, four unused pointers, and two functions.
exchange_api = (ctypes.c_void_p * 7)(
    1,
    0,
    0,
    0,
    0,
    *(ctypes.cast(function, ctypes.c_void_p) for function in (export_dl_tensor, get_current_stream)),
)
create_capsule = ctypes.pythonapi.PyCapsule_New
create_capsule.restype = ctypes.py_object


class TorchGpuArray(GpuArray):
    """Has a current stream and a storage, as a PyTorch tensor does."""

    __dlpack_c_exchange_api__ = create_capsule(exchange_api, EXCHANGE_API_NAME, None)

    def untyped_storage(self):
        return self

    def is_neg(self):
        return False

    def is_conj(self):
        return False


comm = ringleader.join()
rank, peer_rank, context = comm.rank, 1 - comm.rank, ctypes.c_void_p()
call_driver("cuInit", 0)
call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), rank)
call_driver("cuCtxSetCurrent", context)


def make_filled_array(value, length=1000):
    return GpuArray(np.full(length, value, np.float32))


data, blocks = make_filled_array(rank + 1), [make_filled_array(0), make_filled_array(0)]
comm.all_gather(data, blocks)
assert_array_equal([block.copy_to_host() for block in blocks], [[1] * 1000, [2] * 1000])
gathered = make_filled_array(0, 2000)
call_count = comm.total_calls
comm.all_gather(data, blocks if rank == 0 else gathered)
assert comm.total_calls == call_count + 1
assert_array_equal((blocks[1] if rank == 0 else gathered).copy_to_host()[-1], 2)
comm.start.all_reduce(data).wait()
assert_array_equal(data.copy_to_host(), 3)
comm.reduce_scatter(blocks, data)
assert_array_equal(data.copy_to_host(), 2 * (rank + 1))
comm.all_to_all([make_filled_array(10 * rank), make_filled_array(10 * rank + 1)], blocks)
assert_array_equal([block.copy_to_host()[-1] for block in blocks], [rank, 10 + rank])
comm.gather(make_filled_array(rank + 5), blocks if rank == 0 else [], 0)
comm.scatter(blocks if rank == 0 else [], data, 0)
assert_array_equal(data.copy_to_host(), rank + 5)
comm.all_reduce([data], "max")
assert_array_equal(data.copy_to_host(), 6)
comm.all_reduce([data])
assert_array_equal(data.copy_to_host(), 12)
comm.exchange([(make_filled_array(rank), peer_rank, 0)], [(data, peer_rank, 0)])
assert_array_equal(data.copy_to_host(), peer_rank)

if os.environ["RINGLEADER_BACKEND"] == "nccl":
    # Rank 0's kernel cannot end before rank 1 has received the message and made its own call.
    live_arrays = weakref.WeakSet(arrays := [TorchGpuArray(np.ones(4, np.float32)) for _ in range(2)])
    if rank == 1:
        comm.receive(np.empty(0), 0)
    comm.all_reduce(arrays.pop(), output=arrays.pop())
    if rank == 0:
        assert len(live_arrays) == 2
        comm.send(np.empty(0), 1)
    comm.wait_all()
    assert len(live_arrays) == 0

with pytest.raises(ringleader.ArgumentError, match="different devices"):
    comm.all_gather(data, np.zeros(2000, np.float32))
with pytest.raises(ringleader.ArgumentError, match="must be contiguous"):
    comm.all_reduce(GpuArray(np.zeros((3, 2), np.float32).T))
with pytest.raises(ringleader.MismatchError):
    comm.all_reduce(data, ["min", "max"][rank])
