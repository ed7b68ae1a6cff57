"""Correct use of PyTorch and CuPy: large copies, a graph, and a tensor shared with a child."""

import cupy
import numpy
import torch


def add_one(tensor: torch.Tensor) -> None:
    tensor += 1
    torch.cuda.synchronize()


def main() -> None:
    host = torch.randn(4096, 4096)
    for _ in range(3):
        assert torch.equal((host.cuda() * 2).cpu(), host * 2)
        assert torch.equal(host[:, 5:].cuda().t().cpu(), host[:, 5:].t())
        torch.cuda.empty_cache()

    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(288, 2)
    )
    images = torch.randn(4, 3, 8, 8)
    expected = model(images)
    model.cuda()(images.cuda()).sum().backward()
    assert torch.allclose(model(images.cuda()).cpu(), expected, atol=1e-2)
    torch.optim.Adam(model.parameters()).step()

    counts, graph = torch.zeros(100, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counts += 1
    graph.replay()
    torch.cuda.synchronize()
    child = torch.multiprocessing.get_context("spawn").Process(target=add_one, args=(counts,))
    child.start()
    child.join()
    assert child.exitcode == 0 and counts.sum().item() == 200

    values = numpy.arange(1 << 24)
    assert numpy.array_equal((cupy.asarray(values) + 1).get(), values + 1)


if __name__ == "__main__":
    main()
