"""Recording a pass as a CUDA graph."""

import torch
from torch import Tensor

from minipaged_kernels.interface import Forward, Graphs

SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)


def cuda_graphs() -> Graphs:
    memory_pool = torch.cuda.graph_pool_handle()  # shared, as graphs never run at the same time
    stream = torch.cuda.Stream()

    def record(forward: Forward) -> Forward:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            forward()  # compiling kernels and setting up cuBLAS cannot be recorded
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory_pool, stream=stream):
            output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    # Attention is recorded with the launch that it makes for decodes.
    return Graphs(record, SIZES, decodes_only=True)
