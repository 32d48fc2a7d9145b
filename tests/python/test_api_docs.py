"""The docs' Python examples run as they stand; with no GPU, on the host where they can."""

import re
from pathlib import Path

import pytest
from api_support import sluice, torch

safetensors = pytest.importorskip("safetensors.torch")

ROOT = Path(__file__).parents[2]
# test_torch_pretrained.py runs those of sluice.torch.
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if page.name != "torch.md"]
FIRST, *OTHERS = [
    example
    for page in PAGES
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]
SCALE = """template <class T> __global__ void scale(T* y, const T* x, T factor, int count) {
  if (threadIdx.x < count) y[threadIdx.x] = factor * x[threadIdx.x];
}"""


@pytest.fixture
def names(device, tmp_path, monkeypatch):
    """What the first example leaves, on which the others build."""
    monkeypatch.chdir(tmp_path)
    Path("Qwen3-8B-NVFP4").mkdir()
    weights = {"model.layers.0.mlp.up_proj.weight": torch.eye(64, dtype=torch.bfloat16)}
    safetensors.save_file(weights, "Qwen3-8B-NVFP4/model.safetensors")
    text, names = FIRST, {}
    if device == "cpu":
        host = "sluice.Context.host().create_stream()"
        text = text.replace("sluice.Stream.wrap(torch.cuda.current_stream())", host)
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        exec(text.replace('"cuda"', repr(device)), names)
        assert torch.equal(names["y"], names["x"])
        yield names


@pytest.mark.parametrize("example", OTHERS, ids=lambda example: example.splitlines()[0])
def test_an_example_runs(names, device, example):
    if device == "cpu" and re.search(r"torch\.cuda|\.load\(", example):
        compile(example, "example", "exec")
        pytest.skip("this example needs a GPU")
    if "Kernel" in example:
        x = torch.ones(8, device=device)
        names.update(source=SCALE, x=x, y=torch.zeros_like(x))
    x, y, stream = names["x"], names["y"].zero_(), names["stream"]
    exec(example, names)
    if graph := names.get("graph"):
        graph.launch(stream) if isinstance(graph, sluice.Graph) else graph.replay()
    stream.synchronize()
    assert torch.equal(y, x / 2 if "Kernel" in example else x)
