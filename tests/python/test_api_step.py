"""The operations between a step's products, and several ranks, against PyTorch."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from api_support import random, random_fp4, refused, sluice, torch


def test_a_spec_pickled_in_format_version_one_loads():
    stored = (
        b"cfunctools\npartial\n(csluice\nAdvanceSpec\ntR(csluice\nAdvanceSpec\n(t(d"
        b"Vpage_size\nI16\nsNtb(tR."
    )
    assert pickle.loads(stored) == sluice.AdvanceSpec(page_size=16, poll_faults=False)


def test_rms_norm_is_pytorchs_and_quantises_its_output(stream, device):
    rows, residual = (random(5, 576, device=device, seed=seed) for seed in (0, 1))
    weight = random(576, device=device, seed=2)
    total = rows + residual
    plan = sluice.RmsNormPlan(stream, k=576, max_rows=8, format=sluice.WeightFormat.MXFP8)
    quantized = plan.allocate_quantized_output(5)
    plan.execute(
        stream,
        input=rows,
        residual=residual,
        weight=weight,
        sum=residual,
        output=rows,
        quantized_output=quantized,
        epsilon=1e-5,
    )
    expected = torch.nn.functional.rms_norm(total.double(), [576], weight.double(), 1e-5)
    assert torch.equal(residual, total)
    torch.testing.assert_close(rows.double(), expected, rtol=2**-8 + 2**-18, atol=0)
    plain = sluice.MatrixView(format=sluice.WeightFormat.BF16, codes=rows.cpu())
    codes = torch.from_dlpack(sluice.quantize(plain, quantized.format).codes).float()
    assert torch.equal(torch.from_dlpack(quantized.codes).cpu().float(), codes)


def test_sampling_keeps_the_tokens_that_transformers_keeps(stream, device):
    transformers = pytest.importorskip("transformers")
    logits = random(1, 40, dtype=torch.float32)
    kept = logits / 0.8
    for warper in transformers.TopKLogitsWarper(12), transformers.TopPLogitsWarper(0.8):
        kept = warper(None, kept)

    tokens = torch.empty(1000, dtype=torch.int32, device=device)
    sluice.SamplePlan(stream, vocabulary=40, logits=sluice.DType.F32).execute(
        stream,
        logits=logits.repeat(1000, 1).to(device),
        seeds=torch.arange(1000, device=device),
        temperature=torch.full([1000], 0.8, device=device),
        top_k=torch.full_like(tokens, 12),
        top_p=torch.full([1000], 0.8, device=device),
        tokens=tokens,
    )
    assert tokens.unique().tolist() == kept[0].isfinite().nonzero().flatten().tolist()


def test_a_batch_is_placed_and_its_last_rows_selected(stream, device):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    starts, lengths, positions, slots = ints([0, 2, 3]), ints([1, 0]), ints([0] * 3), ints([0] * 3)
    advance = sluice.AdvancePlan(stream, page_size=2)
    advance.execute(
        stream,
        query_starts=starts,
        page_table=ints([[3, 1], [2, 0]]),
        lengths=lengths,
        positions=positions,
        slots=slots,
    )
    advance.status().check_blocking()
    assert [part.tolist() for part in (positions, slots, lengths)] == [[1, 2, 0], [7, 2, 4], [3, 1]]

    rows = random(3, 8, device=device)
    last = torch.empty_like(rows[:2])
    sluice.SelectRowsPlan(stream).execute(
        stream, input=rows, indices=starts[1:], index_offset=-1, output=last
    )
    assert torch.equal(last, rows[1:])


def test_threads_add_up_the_products_of_their_shards():
    host = sluice.Context.host()
    matrix, values = random_fp4("nvfp4", 24, 80)
    rows = random(2, 80)
    group_id = sluice.Communicator.create_id(host)

    def run(rank):
        stream = host.create_stream()
        group = sluice.Communicator.connect_blocking(host, id=group_id, rank=rank, ranks=2)
        begin, end = sluice.shard_range(80, rank=rank, ranks=2, multiple=16)
        weight = sluice.pack(stream, sluice.shard_columns(matrix, rank=rank, ranks=2, multiple=16))
        output = torch.empty(2, 24)
        plan = sluice.LinearPlan(stream, weight=weight.spec(), max_rows=2, output=sluice.DType.F32)
        plan.execute(stream, input=rows[:, begin:end], weight=weight, output=output)
        group.all_reduce(stream, output, output)
        return output

    with ThreadPoolExecutor(2) as pool:
        for output in pool.map(run, range(2)):
            torch.testing.assert_close(output, (rows.double() @ values.T).float())
    with refused("id: expected 128 bytes from create_id, got 2"):
        sluice.Communicator.connect_blocking(host, id=b"no")
