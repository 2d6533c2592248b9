"""Trains a TorchScript file through Muster's C interface, with NumPy and without PyTorch.

Start it once for each rank: train_file.py LIBRARY MODEL RANK RANKS PORT SETTINGS
It reads the batches `x` and `y` from data.npz, and writes trained/ and predicted.npy.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_double, c_int, c_void_p, py_object, pythonapi

import numpy as np
from numpy.typing import NDArray

pythonapi.PyCapsule_GetPointer.restype = c_void_p
pythonapi.PyCapsule_New.restype = py_object
CAPSULE_NAME = b"dltensor"

muster = ctypes.CDLL(sys.argv[1])
muster.muster_last_error.restype = c_char_p


def check(status: int) -> None:
    if status != 0:
        sys.exit(muster.muster_last_error().decode())


class Tensors:
    """Arrays as a list of DLPack tensors, which ctypes passes as a pointer."""

    def __init__(self, *arrays: NDArray[np.float32]) -> None:
        self.capsules = [array.__dlpack__() for array in arrays]
        pointers = [
            pythonapi.PyCapsule_GetPointer(py_object(c), CAPSULE_NAME) for c in self.capsules
        ]
        self._as_parameter_ = (c_void_p * len(arrays))(*pointers)


class Result(c_void_p):
    """A tensor on the CPU from Muster. NumPy takes it over, and calls its deleter."""

    def __dlpack__(self, **_: object) -> object:
        return pythonapi.PyCapsule_New(self, CAPSULE_NAME, None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)


def main() -> None:
    rank, ranks, port = map(int, sys.argv[3:6])
    accelerator, model = c_void_p(), c_void_p()
    check(muster.muster_create_at(rank, ranks, port, sys.argv[6].encode(), byref(accelerator)))
    check(muster.muster_prepare_file(accelerator, sys.argv[2].encode(), byref(model)))
    check(muster.muster_set_optimizer(model, b"adamw", c_double(0.01), c_double(0.1)))

    group, reader, readers = c_void_p(), c_int(), c_int()
    check(muster.muster_data_parallel_group(accelerator, byref(group)))
    check(muster.muster_group_place(group, byref(reader), byref(readers)))
    own = slice(reader.value, None, readers.value)
    data = np.load("data.npz")
    for x, y in zip(data["x"], data["y"], strict=True):
        check(muster.muster_backward(model, Tensors(x[own], y[own]), 2, None))
        check(muster.muster_step(model))
    check(muster.muster_save_model(model, b"trained"))

    result = Result()
    check(muster.muster_call(model, b"predict", Tensors(data["x"][0]), 1, byref(result)))
    predicted = np.from_dlpack(result)  # type: ignore[arg-type]
    if rank == 0:
        np.save("predicted.npy", predicted)
    muster.muster_destroy(accelerator)


if __name__ == "__main__":
    main()
