"""PyTorch's and CuPy's copies, to time alone and under `devsession run`.

It reads and answers as `unchanged.cu` does.
"""

import sys
import time

import cupy
import torch


def measure(work: str, size: int, repeats: int) -> tuple[float, float]:
    host = torch.arange(size // 4, dtype=torch.int32)
    device, array = host.cuda(), cupy.zeros(len(host), dtype="int32")

    def set_array() -> cupy.ndarray:
        array.set(host.numpy())
        return array

    if work == "get":
        set_array()
    copy = {"cuda": host.cuda, "cpu": device.cpu, "set": set_array, "get": array.get}[work]
    torch.cuda.synchronize()
    wall, cpu = time.perf_counter(), time.process_time()
    results = [copy() for _ in range(repeats)]
    torch.cuda.synchronize()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    assert all(torch.equal(torch.as_tensor(result, device="cuda"), device) for result in results)
    return wall, cpu


for line in sys.stdin:
    work, size, repeats = line.split()
    print(*measure(work, int(size), int(repeats)), flush=True)
