"""Routing, grouped products and the whole layer, against PyTorch and the blocks of transformers."""

import pickle

import pytest
from api_support import random, random_fp4, refused, sluice, torch, version_one_pickle

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

DType, Format, Gating, Scoring = sluice.DType, sluice.WeightFormat, sluice.Gating, sluice.Scoring
HIDDEN, INNER, EXPERTS, TOP_K = 128, 96, 16, 4


def make_block(family, name, **config):
    """In fp32, with weights that bf16 holds exactly."""
    module = getattr(getattr(transformers.models, family), f"modeling_{family}")
    config = transformers.AutoConfig.for_model(
        family, **{"hidden_size": HIDDEN, "num_experts_per_tok": TOP_K} | config
    )
    config._experts_implementation = "eager"
    block = getattr(module, name)(config).eval().requires_grad_(False)
    for seed, tensor in enumerate(block.state_dict().values()):
        tensor.copy_(random(*tensor.shape, seed=seed) / 8)
    return block


def save(path, tensors):
    safetensors.save_file({name: value.contiguous() for name, value in tensors.items()}, path)
    return sluice.Checkpoint.open(path)


def stacked(block, path):
    tensors = {name: value.bfloat16() for name, value in block.state_dict().items()}
    return save(path / "block.safetensors", tensors)


def hidden_states(tokens, skewed, width=HIDDEN):
    """Skewed ones are nearly alike, and so choose the same few experts."""
    states = random(tokens, width, seed=tokens)
    return states / 16 + random(1, width, seed=99) if skewed else states


def run_layer(stream, device, x, logits, routing, banks, gate=None, route_with=None, **operands):
    tokens = len(x)
    ids = torch.empty(tokens, TOP_K, dtype=torch.int32, device=device)
    weights = torch.empty(tokens, TOP_K, device=device)
    sluice.RoutingPlan(
        stream, experts=logits.shape[1], top_k=TOP_K, logits=DType.F32, **routing
    ).execute(stream, logits=logits.to(device), ids=ids, weights=weights, **route_with or {})
    gate_up, down = banks
    plan = sluice.MoePlan(
        stream,
        gate_up=gate_up.spec(),
        down=down.spec(),
        top_k=TOP_K,
        max_tokens=tokens,
        gate=gate or sluice.Gate(),
    )
    output = torch.full_like(x, torch.nan, device=device)
    operands = {name: value.to(device, torch.bfloat16) for name, value in operands.items()}
    plan.execute(
        stream,
        input=x.to(device),
        ids=ids,
        weights=weights,
        gate_up=gate_up,
        down=down,
        output=output,
        **operands,
    )
    plan.status().check_blocking()
    return output.cpu().float()


def assert_tokens_near(actual, expected):
    """Three roundings to bf16, of 2^-9 each."""
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 2**-7


def pack_stacked(stream, checkpoint, gating=Gating.Halves):
    return (
        sluice.pack_bank(stream, checkpoint.bank("experts.gate_up_proj"), gating=gating),
        sluice.pack_bank(stream, checkpoint.bank("experts.down_proj")),
    )


cases = pytest.mark.parametrize(("tokens", "skewed"), [(1, False), (150, False), (150, True)])


@cases
def test_qwen3_from_a_tensor_for_each_expert(stream, device, tmp_path, tokens, skewed):
    block = make_block(
        "qwen3_moe",
        "Qwen3MoeSparseMoeBlock",
        num_experts=EXPERTS,
        moe_intermediate_size=INNER,
        norm_topk_prob=True,
    )
    parts = zip(
        ("gate", "up", "down"),
        (*block.experts.gate_up_proj.chunk(2, 1), block.experts.down_proj),
        strict=True,
    )
    checkpoint = save(
        tmp_path / "block.safetensors",
        {
            f"experts.{expert}.{name}_proj.weight": matrix.bfloat16()
            for name, bank in parts
            for expert, matrix in enumerate(bank)
        },
    )
    gates, ups, downs = (checkpoint.bank(f"experts.{name}_proj") for name in ("gate", "up", "down"))
    banks = (
        sluice.pack_bank(stream, [gates, ups], gating=Gating.Halves),
        sluice.pack_bank(stream, downs),
    )
    x = hidden_states(tokens, skewed)
    logits = x.float() @ block.gate.weight.T
    output = run_layer(stream, device, x, logits, {"renormalize": True}, banks)
    assert_tokens_near(output, block(x.float()[None])[0])


@cases
def test_deepseek_from_stacked_tensors(stream, device, tmp_path, tokens, skewed):
    block = make_block(
        "deepseek_v3",
        "DeepseekV3MoE",
        n_routed_experts=EXPERTS,
        moe_intermediate_size=INNER,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
    )
    x = hidden_states(tokens, skewed)
    output = run_layer(
        stream,
        device,
        x,
        x.float() @ block.gate.weight.T,
        {"scoring": Scoring.Sigmoid, "renormalize": True, "groups": 4, "top_groups": 2},
        pack_stacked(stream, stacked(block, tmp_path)),
        route_with={"selection_bias": block.gate.e_score_correction_bias.to(device), "scale": 2.5},
        residual=block.shared_experts(x.float()),
    )
    assert_tokens_near(output, block(x.float()[None])[0])


def run_gpt_oss(stream, device, block, checkpoint, x):
    output = run_layer(
        stream,
        device,
        x,
        x.float() @ block.router.weight.T + block.router.bias,
        {"scoring": Scoring.TopKThenSoftmax},
        pack_stacked(stream, checkpoint, Gating.Interleaved),
        sluice.Gate(function=sluice.GateFunction.ClampedSwiGLU),
        gate_up_bias=block.experts.gate_up_proj_bias,
        down_bias=block.experts.down_proj_bias,
    )
    assert_tokens_near(output, block(x.float()[None])[0][0])


@cases
def test_gpt_oss_from_transposed_tensors(stream, device, tmp_path, tokens, skewed):
    block = make_block("gpt_oss", "GptOssMLP", num_local_experts=EXPERTS, intermediate_size=INNER)
    run_gpt_oss(stream, device, block, stacked(block, tmp_path), hidden_states(tokens, skewed))


def test_gpt_oss_from_mxfp4_blocks_of_width_2880(stream, device, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    block = make_block(
        "gpt_oss", "GptOssMLP", num_local_experts=5, hidden_size=2880, intermediate_size=INNER
    )
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name in ("experts.gate_up_proj", "experts.down_proj"):
        experts, k, n = block.get_parameter(name).shape
        shape = (experts, n, k // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(119, 123, shape, dtype=torch.uint8, generator=generator)
        block.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    checkpoint = save(tmp_path / "blocks.safetensors", tensors)
    run_gpt_oss(stream, device, block, checkpoint, hidden_states(9, False, 2880))


def test_grouped_products_take_pytorchs_tensors(stream, device):
    matrix, values = random_fp4("nvfp4", 3 * 32, 64, device)
    bank = sluice.pack_bank(stream, [sluice.slice_rows(matrix, i, i + 32) for i in (0, 32, 64)])
    x = random(6, 64)
    products = x.double() @ values.view(3, 32, 64).mT
    first, second = torch.zeros(2, 6, 32, device=device)
    operands = {"input": x.to(device), "bank": bank}

    def words(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def assert_equal(output, *parts):
        torch.testing.assert_close(output.cpu(), torch.cat(parts).float(), atol=1e-4, rtol=1e-5)

    indexed = sluice.IndexedPlan(
        stream, bank=bank.spec(), max_groups=2, max_group_rows=3, output=DType.F32
    )
    indexed.execute(stream, words(2, 0).long(), output=first, **operands)
    assert_equal(first, products[2, :3], products[0, 3:])

    plan = sluice.VariablePlan(
        stream, bank=bank.spec(), max_groups=2, max_group_rows=5, max_rows=6, output=DType.F32
    )
    groups = sluice.RowGroups(indices=words(1, 2), rows=words(5, 1), offsets=words(1, 0))
    doubled = torch.full((3,), 2.0, device=device)
    plan.execute_pair(
        stream,
        groups,
        gate=sluice.GroupedOperands(output=first, **operands),
        up=sluice.GroupedOperands(output=second, alphas=doubled, **operands),
    )
    assert_equal(first, products[2, :1], products[1, 1:])
    assert torch.equal(second, 2 * first)

    bad = sluice.RowGroups(indices=words(3), rows=words(1), offsets=words(0))
    plan.execute(stream, bad, output=first, **operands)
    assert plan.status().take_blocking() == [sluice.Fault.MatrixIndex]
    with refused("output: expected f32[rows, 32]"):
        plan.execute(stream, groups, output=first.bfloat16(), **operands)


@cases
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_layer_routes_by_itself_with_shared_experts_in_its_banks(
    stream, device, tokens, skewed, is_gated
):
    first = random(EXPERTS + 2, 2 * INNER, HIDDEN, seed=1) / 8
    second = random(EXPERTS + 2, HIDDEN, INNER, seed=2) / 8
    gate_up, down = (
        sluice.pack_bank(
            stream,
            [sluice.MatrixView(format=Format.BF16, codes=each) for each in bank],
            gating=gating,
        )
        for bank, gating in ((first, Gating.Halves), (second, Gating.Off))
    )
    x = hidden_states(tokens, skewed)
    logits = x.float() @ random(HIDDEN, EXPERTS + is_gated, seed=3).float() / 8
    bias = random(EXPERTS, dtype=torch.float32, seed=4) / 8
    routing = sluice.RoutingSpec(
        experts=EXPERTS,
        top_k=TOP_K,
        scoring=Scoring.Sigmoid,
        logits=DType.F32,
        shared_experts=2,
        gates_shared=is_gated,
    )
    scores = logits.sigmoid()
    chosen = (scores[:, :EXPERTS] + bias).topk(TOP_K).indices
    expected_ids = torch.cat([chosen, torch.arange(EXPERTS, EXPERTS + 2).expand(tokens, 2)], 1)
    shared = scores[:, -1:] if is_gated else torch.ones(tokens, 1)
    expected_weights = torch.cat([2.5 * scores.gather(1, chosen), shared, shared], 1)
    gates, ups = (x.float() @ first.float().mT).chunk(2, -1)
    rows = (torch.nn.functional.silu(gates) * ups) @ second.float().mT
    terms = rows[expected_ids, torch.arange(tokens)[:, None]] * expected_weights[..., None]

    def new_routes():
        ids = torch.zeros(tokens, TOP_K + 2, dtype=torch.int32, device=device)
        return {"ids": ids, "weights": ids.float()}

    logits, bias, alone, fused = logits.to(device), bias.to(device), new_routes(), new_routes()
    sluice.RoutingPlan(stream, routing).execute(
        stream, logits=logits, selection_bias=bias, scale=2.5, **alone
    )
    sizes = {"gate_up": gate_up.spec(), "down": down.spec(), "max_tokens": tokens}
    plan = sluice.MoePlan(stream, **sizes, top_k=TOP_K + 2, routing=routing)
    operands = {"input": x.to(device), "gate_up": gate_up, "down": down, "selection_bias": bias}
    for routes in ({}, fused):
        output = torch.full_like(x, torch.nan, device=device)
        plan.execute(
            stream, router_logits=logits, routing_scale=2.5, output=output, **operands, **routes
        )
        plan.status().check_blocking()
        assert_tokens_near(output.cpu().float(), terms.sum(1))
    for routes in (alone, fused):
        assert torch.equal(routes["ids"].cpu(), expected_ids.int())
        torch.testing.assert_close(routes["weights"].cpu(), expected_weights)
    with refused("router_logits: expected"):
        plan.execute(stream, output=output, **operands)
    with refused("top_k: expected routing's top_k and shared experts, 6, got 4"):
        sluice.MoePlan(stream, **sizes, top_k=TOP_K, routing=routing)


def test_specs_pickle_with_routing_and_those_of_version_one_load():
    choice = {"experts": 6, "top_k": 2}
    bank = sluice.BankSpec(weight=sluice.WeightSpec(format=Format.BF16, n=64, k=64), matrices=7)
    sizes = {"gate_up": bank, "down": bank, "top_k": 3, "max_tokens": 8}
    routing = sluice.RoutingSpec(**choice, shared_experts=1, gates_shared=True)
    for name, old, spec in (
        ("RoutingSpec", choice, routing),
        ("MoeSpec", sizes, sluice.MoeSpec(**sizes, routing=routing)),
    ):
        plain = getattr(sluice, name)(**old)
        assert {plain: "plain", spec: "fused"}[pickle.loads(pickle.dumps(spec))] == "fused"
        assert pickle.loads(version_one_pickle(name, **old)) == plain
