"""Sluice's kernels as PyTorch modules and operators, for inference. docs/torch.md is the manual."""

from ._attention import append_attention, attention, packed_attention, paged_attention, write_cache
from ._cache_move import move_cache
from ._convert import quantize_
from ._experts import Experts
from ._head_linear import head_linear
from ._indexer import indexer_scores, top_k, write_indexer
from ._latent import gather_latents, latent_attention, sparse_latent_attention, write_latents
from ._linear import Linear
from ._lora import gate, lora_expand, lora_shrink
from ._matrix import Matrix
from ._merge import merge_attention
from ._packed import use_fp8_inputs_
from ._pretrained import from_pretrained
from ._quantize import dequantize, quantize
from ._recurrent import causal_conv, recurrent
from ._runtime import synchronize
from ._sample import Logprobs, Verified, logprobs, rejection_sample, sample
from ._sparse import sparse_attention
from ._step import Fp8Norm, add_rms_norm, fp8_rms_norm, rms_norm, route

__all__ = [
    "Experts",
    "Fp8Norm",
    "Linear",
    "Logprobs",
    "Matrix",
    "Verified",
    "add_rms_norm",
    "append_attention",
    "attention",
    "causal_conv",
    "dequantize",
    "fp8_rms_norm",
    "from_pretrained",
    "gate",
    "gather_latents",
    "head_linear",
    "indexer_scores",
    "latent_attention",
    "logprobs",
    "lora_expand",
    "lora_shrink",
    "merge_attention",
    "move_cache",
    "packed_attention",
    "paged_attention",
    "quantize",
    "quantize_",
    "recurrent",
    "rejection_sample",
    "rms_norm",
    "route",
    "sample",
    "sparse_attention",
    "sparse_latent_attention",
    "synchronize",
    "top_k",
    "use_fp8_inputs_",
    "write_cache",
    "write_indexer",
    "write_latents",
]
