"""Sluice in transformers' attention registry. What its kernels cannot do goes to PyTorch's."""

import inspect
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ._attention import attend, attention
from ._runtime import HALVES, operator

_HEAD_DIMS = (32, 64, 80, 96, 128, 256, 512)
_OPTIONS_OF_SDPA = ("position_bias", "softcap", "s_aux", "output_attentions", "cache")


def _allocate_like_query(query: Tensor, *others: object) -> Tensor:
    return query.new_empty(query.shape)


@operator("listed_decode", _allocate_like_query)
def _listed_decode(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, lengths: Tensor, scale: float | None
) -> Tensor:
    """Reads a cache [batch, heads, keys, D] in place, as a pool with a page for each key."""
    batch, heads, keys, dim = key.shape
    shape, strides = ((batch * heads - heads + 1) * keys, 1, heads, dim), (dim, dim, keys * dim, 1)
    key, value = (each.contiguous().as_strided(shape, strides) for each in (key, value))
    settings = False, 0, 0.0, scale, 1.0, 1.0, 1, False
    return attend(query, key, value, None, None, table, lengths, None, *settings)[0]


def _listed_keys(key: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The pages of the keys that each sequence sees, and their number."""
    batch, heads, keys, _ = key.shape
    numbers = torch.arange(max(batch, keys), dtype=torch.int32, device=key.device)
    pages = numbers[:keys] + numbers[:batch, None] * (heads * keys)
    if mask is None:
        return pages, pages.new_full((batch,), keys)
    is_seen = mask[:, 0, 0].expand(batch, keys)
    counts = is_seen.cumsum(1, dtype=torch.int32)
    # Hidden keys go to the end of the list, so that every place is written once.
    places = torch.where(is_seen, counts - 1, keys - 1 - numbers[:keys] + counts)
    return torch.empty_like(pages).scatter_(1, places.long(), pages), counts[:, -1].contiguous()


def sluice_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """With the meaning of transformers' "sdpa". Tensors come as [batch, heads, tokens, D]."""
    mask, tokens, keys = attention_mask, query.shape[2], key.shape[2]
    if (
        query.dtype in HALVES
        and query.dtype == key.dtype == value.dtype
        and query.shape[3] in _HEAD_DIMS
        and key.shape == value.shape
        and keys > 0
        and not dropout
        and all(options.get(name) is None or options[name] is False for name in _OPTIONS_OF_SDPA)
    ):
        is_list = mask is None or (mask.dtype == torch.bool and mask.shape[1:] == (1, 1, keys))
        if tokens == 1 and is_list and (mask is not None or query.shape[0] > 1):
            table, lengths = _listed_keys(key, mask)
            output = _listed_decode(query[:, :, 0], key, value, table, lengths, scaling)
            return output.unsqueeze(1), None
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        causal = bool(causal and tokens > 1)
        if mask is None and (not causal or keys >= tokens):
            if causal:  # With no mask, queries start at key 0, and a static cache's rest is empty.
                key, value = key[:, :, :tokens], value[:, :, :tokens]
            tensors = (each.transpose(1, 2) for each in (query, key, value))
            return attention(*tensors, causal=causal, scale=scaling), None
    settings = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
    return sdpa_attention_forward(module, query, key, value, mask, **settings, **options)


AttentionInterface.register("sluice", sluice_attention)
AttentionMaskInterface.register("sluice", sdpa_mask)


def _ignores_the_name(model: PreTrainedModel) -> bool:
    """Whether the model uses the registry, and has no branch for an implementation by its name."""
    try:
        source = inspect.getsource(sys.modules[type(model).__module__])
    except (OSError, TypeError):
        return False
    compares = re.search(r"_attn_implementation\)?\s*(==|!=|in\b|not in\b)", source)
    return "ALL_ATTENTION_FUNCTIONS" in source and not compares


def use_sluice_attention(model: PreTrainedModel) -> None:
    parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    if all(x.config._attn_implementation == "sdpa" and _ignores_the_name(x) for x in parts):
        model.set_attn_implementation("sluice")
