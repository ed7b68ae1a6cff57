"""PyTorch uses a session's buffer without a copy, and the session fills one of its tensors.

The one argument is the path of the shared library.
"""

import ctypes
import sys
from array import array
from types import SimpleNamespace

import torch

LEN = 1 << 20
SIZE = ctypes.c_size_t(4 * LEN)


class Word(ctypes.Structure):
    """A `ds_session`, a `ds_stream` or a `ds_device_ptr`."""

    _fields_ = (("value", ctypes.c_uint64),)


class Buffer(ctypes.Structure):
    """A `ds_buffer`."""

    _fields_ = (("bits", ctypes.c_uint64 * 6),)


def main() -> None:
    library = ctypes.CDLL(sys.argv[1])
    library.ds_last_error.restype = ctypes.c_char_p

    def call(name: str, *args: object) -> None:
        if getattr(library, name)(*args) != 0:
            raise RuntimeError(library.ds_last_error().decode())

    session, address, ours, adopted = Word(), Word(), Buffer(), Buffer()
    host = array("i", range(LEN))
    start = ctypes.c_void_p(host.buffer_info()[0])
    call("ds_session_open", None, ctypes.byref(session))
    call("ds_upload", session, start, SIZE, ctypes.byref(ours))
    call("ds_expose", session, ours, ctypes.byref(address))

    interface = {"shape": (LEN,), "typestr": "<i4", "data": (address.value, False), "version": 2}
    view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    assert view.data_ptr() == address.value
    view *= 3
    call("ds_download", session, ours, start, SIZE)
    assert host == array("i", range(0, 3 * LEN, 3))

    tensor = torch.zeros(LEN, dtype=torch.int32, device="cuda")
    call("ds_adopt", session, Word(tensor.data_ptr()), SIZE, ctypes.byref(adopted))
    call("ds_copy", session, adopted, ours)
    assert tensor.tolist() == host.tolist()
    call("ds_session_close", session)
    assert int(tensor[7]) == 21
    print("memory is shared both ways")


if __name__ == "__main__":
    main()
