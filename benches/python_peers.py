"""Times pageable copies of 256 MiB in devsession, PyTorch and CuPy, in turn and in one process,
and a cached file of 1 GiB beside the loaders of safetensors, fastsafetensors and InstantTensor.

cargo build --release --features cuda --example devsession_c
python3 benches/python_peers.py target/release/examples/libdevsession_c.so [RESULTS.json]
"""

import ctypes
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cupy
import fastsafetensors
import instanttensor
import numpy
import safetensors.torch
import torch

BYTES = 256 << 20
TENSORS = 4
ROUNDS = 9

Copy = Callable[[], object]
Figures = dict[str, float]


class Stream(ctypes.Structure):
    """A `ds_session` or a `ds_stream`."""

    _fields_ = (("id", ctypes.c_uint64),)


class Buffer(ctypes.Structure):
    """A `ds_buffer`."""

    _fields_ = (("bits", ctypes.c_uint64 * 6),)


def race(copies: dict[str, Copy], check: Callable[[], None], size: int) -> dict[str, Figures]:
    """Runs a round to warm up, then rounds in which the contenders take turns to go first."""
    names = list(copies)
    walls: dict[str, list[float]] = {name: [] for name in names}
    cpus: dict[str, list[float]] = {name: [] for name in names}
    for turn in range((ROUNDS + 1) * len(names)):
        name = names[(turn + turn // len(names)) % len(names)]
        cpu, wall = time.process_time(), time.perf_counter()
        copies[name]()
        torch.cuda.synchronize()
        walls[name].append(time.perf_counter() - wall)
        cpus[name].append(time.process_time() - cpu)
        check()

    results = {}
    for name in names:
        low, median, high = statistics.quantiles(walls[name][1:])
        results[name] = {
            "median_s": median,
            "spread": (high - low) / median,
            "cpu_s": statistics.median(cpus[name][1:]),
            "gb_per_s": size / median / 1e9,
            "ratio": median / statistics.median(walls[names[0]][1:]),
        }
    return results


def race_file(
    call: Callable[..., None], session: Stream, source: torch.Tensor
) -> dict[str, Figures]:
    """Each reads the header, allocates every tensor, and fills it."""
    tensors = {f"layer{index}": source + index for index in range(TENSORS)}
    ours: dict[str, Buffer] = {}
    theirs: dict[str, torch.Tensor] = {}

    def load(path: str) -> None:
        with open(path, "rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            for name, info in json.loads(file.read(header_bytes)).items():
                first, end = info["data_offsets"]
                ours[name], offset = Buffer(), ctypes.c_int64(8 + header_bytes + first)
                call("ds_alloc", session, ctypes.c_size_t(end - first), ctypes.byref(ours[name]))
                call("ds_read_file", session, ours[name], file.fileno(), offset, None)

    def fast(path: str) -> None:
        with fastsafetensors.fastsafe_open(path, device="cuda:0", nogds=True) as file:
            theirs.update((name, file.get_tensor(name)) for name in tensors)

    def instant(path: str, backend: object) -> None:
        with instanttensor.safe_open(path, framework="pt", device=0, backend=backend) as file:
            theirs.update(file.tensors())

    def check() -> None:
        host = torch.zeros_like(source)
        for name, expected in tensors.items():
            if ours:
                start, buffer = ctypes.c_void_p(host.data_ptr()), ours.pop(name)
                call("ds_download", session, buffer, start, ctypes.c_size_t(BYTES))
                call("ds_fill", session, buffer, 0)
                call("ds_free", session, buffer)
            else:
                host.copy_(theirs.pop(name))
            if not torch.equal(host, expected):
                raise RuntimeError("a file gave a wrong result")
        torch.cuda.synchronize()

    # By default both of those loaders read past the page cache.
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
        safetensors.torch.save_file(tensors, file.name)
        loads: dict[str, Copy] = {
            "devsession": lambda: load(file.name),
            "safetensors": lambda: theirs.update(safetensors.torch.load_file(file.name, "cuda")),
            "fastsafetensors": partial(fast, file.name),
            "InstantTensor": partial(instant, file.name, instanttensor.BackendPolicy.BUFFERED),
            "the same, mapped": partial(instant, file.name, instanttensor.Backend.MMAP),
        }
        return race(loads, check, TENSORS * BYTES)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    library = ctypes.CDLL(sys.argv[1])
    library.ds_last_error.restype = ctypes.c_char_p

    def call(name: str, *args: object) -> None:
        if getattr(library, name)(*args) != 0:
            raise RuntimeError(library.ds_last_error().decode())

    source = numpy.random.default_rng(1).integers(1, 256, BYTES, dtype=numpy.uint8)
    target = numpy.full(BYTES, 0, dtype=numpy.uint8)
    start, end = ctypes.c_void_p(source.ctypes.data), ctypes.c_void_p(target.ctypes.data)
    session, ours, size = Stream(), Buffer(), ctypes.c_size_t(BYTES)
    call("ds_session_open", None, ctypes.byref(session))
    call("ds_zeros", session, size, ctypes.byref(ours))
    tensor = torch.zeros(BYTES, dtype=torch.uint8, device="cuda")
    array = cupy.zeros(BYTES, dtype=cupy.uint8)

    def check_download() -> None:
        if not numpy.array_equal(source, target):
            raise RuntimeError("a copy gave a wrong result")
        target[::4096] = 0

    uploads: dict[str, Copy] = {
        "devsession": lambda: call("ds_write", session, ours, start, size),
        "PyTorch": lambda: tensor.copy_(torch.from_numpy(source)),
        "CuPy": lambda: array.set(source),
    }
    downloads: dict[str, Copy] = {
        "devsession": lambda: call("ds_download", session, ours, end, size),
        "PyTorch": lambda: torch.from_numpy(target).copy_(tensor),
        "CuPy": lambda: array.get(out=target),
    }
    # The downloads check what the uploads wrote.
    results = {
        "Pageable upload, 256 MiB": race(uploads, lambda: None, BYTES),
        "Pageable download, 256 MiB": race(downloads, check_download, BYTES),
        "A cached file of 1 GiB": race_file(call, session, torch.from_numpy(source)),
    }
    call("ds_session_close", session)

    print(f"{'':19}{'time':>10}{'spread':>8}{'CPU time':>11}{'GB/s':>7}{'our speed':>11}")
    for work, contenders in results.items():
        print(work)
        for name, one in contenders.items():
            times = (
                f"{one['median_s'] * 1e3:7.2f} ms{one['spread']:8.0%}{one['cpu_s'] * 1e3:8.2f} ms"
            )
            print(f"  {name:17}{times}{one['gb_per_s']:7.1f}{one['ratio']:10.2f}x")
    if len(sys.argv) > 2:
        Path(sys.argv[2]).write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
