"""Replays a trace of allocations from standard input in PyTorch, and prints the peak reserved.

A trace is a JSON list of `[buffer, bytes]`. A step makes the buffer, gives it a new size, or with
0 bytes frees it. `PYTORCH_CUDA_ALLOC_CONF` chooses the allocator's settings.
"""

import json
import sys

import torch


def main() -> None:
    live: dict[int, torch.Tensor] = {}
    for buffer, size in json.load(sys.stdin):
        if size == 0:
            del live[buffer]
        elif buffer in live:
            old = len(live[buffer])
            live[buffer].resize_(size)[old:].fill_(buffer % 251)
        else:
            live[buffer] = torch.full((size,), buffer % 251, dtype=torch.uint8, device="cuda")
    peak = torch.cuda.max_memory_reserved()
    for buffer, tensor in live.items():
        if [int(tensor[0]), int(tensor[-1])] != [buffer % 251] * 2:
            sys.exit("a buffer has wrong contents")
    print(peak)


if __name__ == "__main__":
    main()
