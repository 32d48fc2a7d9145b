"""Runs a PyTorch linear layer in NVFP4: on PyTorch's stream, and inside its CUDA graph."""

import sluice
import torch

HAS_GPU = torch.cuda.is_available()
HOST_STREAM = sluice.Context.host().create_stream()


def current_stream() -> sluice.Stream:
    return sluice.Stream.wrap(torch.cuda.current_stream()) if HAS_GPU else HOST_STREAM


class Fp4Linear:
    def __init__(self, matrix: sluice.MatrixView, max_rows: int) -> None:
        self.weight = sluice.pack(current_stream(), matrix)
        self.plan = sluice.LinearPlan(
            current_stream(), weight=self.weight.spec(), max_rows=max_rows
        )

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(len(x), self.weight.spec().n)
        self.plan.execute(current_stream(), input=x, weight=self.weight, output=y)
        return y


def main() -> None:
    torch.manual_seed(0)
    original = torch.nn.Linear(2048, 1024, bias=False, dtype=torch.bfloat16)
    plain = sluice.MatrixView(format=sluice.WeightFormat.BF16, codes=original.weight)
    matrix = sluice.quantize(plain, sluice.WeightFormat.NVFP4)
    layer = Fp4Linear(matrix, max_rows=16)

    x = torch.randn(4, 2048, dtype=torch.bfloat16, device="cuda" if HAS_GPU else "cpu")
    y = layer(x)
    if HAS_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = layer(x)
        x.normal_()
        graph.replay()

    rounded_weight = torch.from_dlpack(sluice.dequantize(matrix, sluice.DType.F32))
    torch.testing.assert_close(y.cpu(), (x.cpu().float() @ rounded_weight.T).bfloat16())
    print(f"{layer.weight} matches PyTorch, with the kernel: {layer.plan.describe(len(x))}")


if __name__ == "__main__":
    main()
