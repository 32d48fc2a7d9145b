"""What all plans share in Python: keywords, help, dtypes, streams and graphs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from api_support import random, sluice, torch

ROOT = Path(__file__).parents[2]


def test_the_reference_page_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "scripts/reference.py"], text=True)
    assert made == (ROOT / "docs/reference.md").read_text(), "run `make reference`"


def test_help_has_types_and_shapes():
    text = sluice.AttentionPlan.execute.__doc__
    assert "output: dtype[tokens, query_heads, value_dim], written" in text
    assert "key_scale: float = 1, " in text


def test_a_wrong_keyword_gets_one_line_with_the_nearest(stream, device):
    x = random(2, 8, device=device)
    plan = sluice.RmsNormPlan(stream, k=8, max_rows=2)
    for call, wrong, right in [
        (lambda: plan.execute(stream, input=x, ouput=x), "ouput", "output"),
        (lambda: plan.execute(stream, input=x, output=x, eps=0.1), "eps", "epsilon"),
        (lambda: sluice.RmsNormPlan(stream, k=8, max_row=2), "max_row", "max_rows"),
        (lambda: sluice.LinearSpec(weights=None, max_rows=2), "weights", "weight"),
        (lambda: stream.allocate(torch.int8, shapes=[1]), "shapes", "shape"),
        (lambda: sluice.byte_size(torch.int8, cont=1), "cont", "count"),
    ]:
        with pytest.raises(TypeError) as caught:
            call()
        assert str(caught.value).endswith(f"argument '{wrong}'. Did you mean '{right}'?")
        assert "\n" not in str(caught.value)


def test_a_missing_operand_and_a_wrong_type_are_named(stream, device):
    x = random(2, 8, device=device)
    plan = sluice.RmsNormPlan(stream, k=8, max_rows=2)
    with pytest.raises(TypeError, match=r"^input: expected dtype\[rows, k\], got no such"):
        plan.execute(stream, output=x)
    with pytest.raises(TypeError, match=r"^epsilon: expected float, got str"):
        plan.execute(stream, input=x, output=x, epsilon="small")


def test_pytorchs_dtypes_stand_for_ours():
    spec = sluice.CacheWriteSpec(
        kv_heads=1, head_dim=16, dtype=torch.half, cache=torch.float8_e4m3fn
    )
    assert (spec.dtype, spec.cache) == (sluice.DType.F16, sluice.DType.E4M3)
    host = sluice.Context.host().create_stream()
    for dtype in torch.bfloat16, torch.float64, torch.bool, torch.uint16, torch.long:
        assert torch.from_dlpack(host.allocate(dtype, [2])).dtype == dtype
    with pytest.raises(TypeError):
        host.allocate(torch.complex64, [2])


def test_pytorchs_own_indices_are_taken_and_written(stream, device):
    logits = random(3, 50, device=device)
    tokens = torch.full((3,), -5, device=device)
    plan = sluice.SamplePlan(stream, vocabulary=50)
    plan.execute(stream, logits=logits, tokens=tokens)
    assert torch.equal(tokens, logits.argmax(1))
    assert plan.describe() == ("fp64 reference" if device == "cpu" else "sluice_sample")
    assert plan.workspace_bytes() == 0


@pytest.fixture
def attend(cuda):
    """One plan that splits its keys, as a PyTorch operator on whichever stream is current."""
    plan = sluice.AttentionPlan(
        cuda.create_stream(), query_heads=8, kv_heads=2, head_dim=64, max_tokens=1, max_context=8192
    )
    assert plan.workspace_bytes() > 0
    key, value = (random(8192, 2, 64, device="cuda", seed=seed) for seed in (1, 2))

    @torch.library.custom_op("plan_tests::attend", mutates_args=())
    def attend(query: torch.Tensor) -> torch.Tensor:
        output = torch.empty_like(query)
        stream = sluice.Stream.wrap(torch.cuda.current_stream())
        plan.execute(stream, query=query, key=key, value=value, output=output)
        return output

    attend.register_fake(torch.empty_like)
    return attend


@pytest.mark.parametrize("way", ["reduce-overhead", "make_graphed_callables"])
def test_pytorch_may_warm_up_and_capture_on_streams_of_its_own(attend, way):
    queries = [random(1, 8, 64, device="cuda", seed=seed) for seed in range(5)]
    if way == "reduce-overhead":
        graphed = torch.compile(lambda query: attend(query) * 2, mode=way, fullgraph=True)
    else:
        graphed = torch.cuda.make_graphed_callables(
            lambda query: attend(query) * 2, (queries[0].clone(),)
        )
    for query in queries:
        assert torch.equal(graphed(query), attend(query) * 2)


def test_a_process_may_fork_and_exit_while_kernels_compile(cuda, tmp_path):
    program = """
import os, sluice
stream = sluice.Context.cuda(0).create_stream()
weight = sluice.WeightSpec(format=sluice.WeightFormat.NVFP4, n=512, k=512)
plan = sluice.LinearPlan(stream, weight=weight, max_rows=16)
assert not plan.is_ready()
if os.fork() == 0:
    os._exit(0)
assert os.wait()[1] == 0
other = sluice.LinearPlan(stream, weight=weight, max_rows=16, output=sluice.DType.F32)
"""
    environment = os.environ | {"SLUICE_CACHE_DIR": str(tmp_path), "SLUICE_BACKGROUND_COMPILE": "1"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=120)
