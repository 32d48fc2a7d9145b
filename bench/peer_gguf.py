"""Writes the models of bench/random_model.cpp as GGUF files, for llama.cpp."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray


class Shape(NamedTuple):
    architecture: str
    layers: int
    hidden: int
    query_heads: int
    kv_heads: int
    head_dim: int
    inner: int
    vocabulary: int
    experts: int = 0
    top_k: int = 0


SHAPES = {
    "llama-3.1-8b": Shape("llama", 32, 4096, 32, 8, 128, 14336, 128256),
    "llama-3.2-1b": Shape("llama", 16, 2048, 32, 8, 64, 8192, 128256),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, 32, 4),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, 128, 8),
}
# A block's values, and the bytes before its codes: scales of 2^-6.
FP4_BLOCKS = {"nvfp4": (64, [0x08] * 4), "mxfp4": (32, [121])}
FORMATS = ("bf16", *FP4_BLOCKS)
# Of random FP4 codes under those scales. Beside a unit embedding it keeps tokens apart, so that
# they spread over the experts.
DEVIATION = 0.045
# Drawing all would take minutes. It is a prime, so rows still differ.
DRAWN_BLOCKS = 1_000_003

# By name: the format, and floats or rows of bytes.
Tensors = dict[str, tuple[str, NDArray[Any]]]


def random_matrix(format: str, *shape: int, deviation: float = DEVIATION) -> NDArray[np.uint8]:
    random = np.random.default_rng(shape)
    if format == "bf16":
        values = deviation * random.standard_normal((DRAWN_BLOCKS, 1), np.float32)
        size, blocks = 1, values.view(np.uint8)[:, 2:]
    else:
        size, scales = FP4_BLOCKS[format]
        blocks = random.integers(256, size=(DRAWN_BLOCKS, len(scales) + size // 2), dtype=np.uint8)
        blocks[:, : len(scales)] = scales
    return np.resize(blocks, (math.prod(shape) // size, blocks.shape[1])).reshape(*shape[:-1], -1)


def constants(value: float, *shape: int) -> tuple[str, NDArray[np.float32]]:
    return "f32", np.full(shape, value, np.float32)


def outer_tensors(shape: Shape) -> Tensors:
    table = "bf16", random_matrix("bf16", shape.vocabulary, shape.hidden, deviation=1)
    norm = constants(shape.hidden**-0.5, shape.hidden)
    tensors: Tensors = {"token_embd.weight": table, "output_norm.weight": norm}
    if shape.architecture == "gpt-oss":  # The others may tie their head.
        tensors["output.weight"] = table
    return tensors


def layer_tensors(shape: Shape, format: str) -> Tensors:
    is_gpt_oss = shape.architecture == "gpt-oss"
    hidden, queries = shape.hidden, shape.query_heads * shape.head_dim
    bank, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    attention = "bf16" if is_gpt_oss else format
    matrices = {
        "attn_qkv": (attention, (queries + 2 * shape.kv_heads * shape.head_dim, hidden)),
        "attn_output": (attention, (hidden, queries)),
        f"ffn_gate{suffix}": (format, (*bank, shape.inner, hidden)),
        f"ffn_up{suffix}": (format, (*bank, shape.inner, hidden)),
        f"ffn_down{suffix}": (format, (*bank, hidden, shape.inner)),
    }
    draw = functools.cache(random_matrix)
    tensors: Tensors = {
        f"{name}.weight": (own, draw(own, *sizes)) for name, (own, sizes) in matrices.items()
    }
    for name in ("attn_norm", "post_attention_norm" if is_gpt_oss else "ffn_norm"):
        tensors[f"{name}.weight"] = constants(hidden**-0.5, hidden)
    if shape.experts:  # llama.cpp's converter leaves routers in f32.
        router = np.random.default_rng(0).standard_normal((shape.experts, hidden), np.float32)
        tensors["ffn_gate_inp.weight"] = "f32", router
    if shape.architecture == "qwen3moe":
        tensors |= {f"attn_{name}_norm.weight": constants(1, shape.head_dim) for name in "qk"}
    if is_gpt_oss:
        for name, (_, sizes) in matrices.items():
            tensors[f"{name}.bias"] = constants(0, *sizes[:-1])
        tensors["ffn_gate_inp.bias"] = constants(0, shape.experts)
        tensors["attn_sinks.weight"] = constants(1, shape.query_heads)
    return tensors


def add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_block_count(shape.layers)
    writer.add_context_length(1 << 17)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.query_heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(5e5)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.top_k)
        writer.add_expert_feed_forward_length(shape.inner)
    if shape.architecture == "gpt-oss":
        writer.add_sliding_window(128)


def write_model(folder: Path, shape: Shape, format: str) -> Path:
    """Each layer is a file, so that threads can share the work. Returns the one to load."""
    layer = layer_tensors(shape, format)
    shards = [outer_tensors(shape)]
    shards += [{f"blk.{i}.{name}": x for name, x in layer.items()} for i in range(shape.layers)]

    def write(index: int) -> Path:
        path = folder / f"model-{index + 1:05}-of-{len(shards):05}.gguf"
        writer = gguf.GGUFWriter(path, shape.architecture)
        add_settings(writer, shape)
        writer.add_uint16("split.no", index)
        writer.add_uint16("split.count", len(shards))
        writer.add_int32("split.tensors.count", sum(map(len, shards)))
        for name, (own, data) in shards[index].items():
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[own.upper()])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    with ThreadPoolExecutor() as pool:
        return list(pool.map(write, range(len(shards))))[0]
