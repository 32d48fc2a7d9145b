"""Sampling, rejection sampling and log-probabilities."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import sluice
import torch
from torch import Tensor

from ._runtime import describe, operator, refuse, require_axes, require_rank, rows_of, run
from ._step import matrix_of

Number: TypeAlias = Tensor | float | None

# What an operator takes as one list: the options with a number for each sequence, and the bias.
_NUMBERS = {
    "temperature": torch.float32,
    "top_k": torch.int32,
    "top_p": torch.float32,
    "min_p": torch.float32,
    "repetition_penalty": torch.float32,
    "frequency_penalty": torch.float32,
    "presence_penalty": torch.float32,
    "count_slots": torch.int64,
}
_BIAS = "bias_tokens", "bias_values"


class Logprobs(NamedTuple):
    """Those of some tokens, and the likeliest tokens [..., n] with theirs."""

    logprobs: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor


class Verified(NamedTuple):
    """What RejectionSamplePlan writes. `logprobs` is None unless they were asked for."""

    tokens: Tensor
    rejected: Tensor
    path: Tensor
    last_tokens: Tensor
    logprobs: Logprobs | None


def _for_each_row(logits: Tensor, rows: torch.Size, name: str, option: Number) -> Tensor | None:
    if not isinstance(option, Tensor):
        return None if option is None else logits.new_full(rows, option, dtype=_NUMBERS[name])
    if option.dim() > 0 and option.shape != rows:
        refuse(name, f"a number or {list(rows)}", describe(option))
    return option.detach().to(_NUMBERS[name]).expand(rows)


def _require_leading(name: str, tensor: Tensor | None, leading: Sequence[int], last: str) -> None:
    if tensor is not None and (tensor.dim() == 0 or tensor.shape[:-1] != leading):
        refuse(name, f"[{', '.join([*map(str, leading), last])}]", describe(tensor))


def _listed_options(
    logits: Tensor, rows: torch.Size, numbers: Sequence[Number], bias: Sequence[Tensor | None]
) -> list[Tensor | None]:
    for name, tensor in zip(_BIAS, bias, strict=True):
        _require_leading(name, tensor, rows, "biases")
    tokens, values = bias
    return [
        *(_for_each_row(logits, rows, *each) for each in zip(_NUMBERS, numbers, strict=True)),
        tokens,
        None if values is None else values.detach().float(),
    ]


def _seeds_for(logits: Tensor, rows: torch.Size, seeds: Tensor | None) -> Tensor:
    if seeds is None:
        return torch.randint(1 << 62, rows, device=logits.device)
    if seeds.shape != rows:
        refuse("seeds", f"int64{list(rows)}", describe(seeds))
    return seeds


def _require_top(name: str, top: int | None) -> None:
    if top is not None and not 0 <= top <= 20:
        refuse(name, "0 to 20", top)


def _allocate_logprobs(logits: Tensor, top: int | None) -> tuple[Tensor, Tensor, Tensor]:
    rows = (0,) if top is None else logits.shape[:-1]
    return (
        logits.new_empty(rows, dtype=torch.float32),
        logits.new_empty((*rows, top or 0), dtype=torch.int64),
        logits.new_empty((*rows, top or 0), dtype=torch.float32),
    )


def _asked_for(outputs: Sequence[Tensor], top: int | None) -> dict[str, Tensor]:
    count = 0 if top is None else 3 if top > 0 else 1
    return dict(zip(Logprobs._fields[:count], outputs, strict=False))


def _as_rows(outputs: Sequence[Tensor]) -> list[Tensor]:
    return [outputs[0].view(-1), *map(rows_of, outputs[1:])]


def _most_rows(rows: int) -> int:
    """Tighter than other plans' buckets, since each row has a vocabulary of workspace."""
    return min(1 << max(rows - 1, 15).bit_length(), 65535)


def _draw(
    kind: Any,
    spec: dict[str, object],
    logits: Tensor,
    seeds: Tensor,
    options: Sequence[Tensor | None],
    **operands: Tensor | None,
) -> None:
    for name, option in zip([*_NUMBERS, *_BIAS], options, strict=False):
        if option is not None:
            operands[name] = matrix_of(option) if name in _BIAS else option.contiguous().view(-1)
    own_seeds = seeds.contiguous()
    spec = {"vocabulary": logits.shape[-1], "logits": logits.dtype, **spec}
    run(kind, spec, logits, logits=logits, seeds=own_seeds.view(-1), **operands)
    if own_seeds is not seeds:
        seeds.copy_(own_seeds)


def _allocate_tokens(logits: Tensor, *others: object) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


@operator("sample", _allocate_tokens, mutates=("seeds",))
def _sample(
    logits: Tensor,
    seeds: Tensor,
    temperature: Tensor | None,
    top_k: Tensor | None,
    top_p: Tensor | None,
) -> Tensor:
    tokens = _allocate_tokens(logits)
    options = temperature, top_k, top_p
    _draw(sluice.SamplePlan, {}, matrix_of(logits), seeds, options, tokens=tokens.view(-1))
    return tokens


def _allocate_draws(
    logits: Tensor, top: int | None, has_probabilities: bool, *others: object
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    probabilities = logits.new_empty(logits.shape if has_probabilities else 0, dtype=torch.float32)
    return _allocate_tokens(logits), probabilities, *_allocate_logprobs(logits, top)


@operator("sample_with_options", _allocate_draws, mutates=("seeds", "token_counts"))
def _sample_with_options(
    logits: Tensor,
    top: int | None,
    has_probabilities: bool,
    processed: bool,
    seeds: Tensor,
    token_counts: Tensor | None,
    token_mask: Tensor | None,
    options: Sequence[Tensor | None],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    outputs = _allocate_draws(logits, top, has_probabilities)
    tokens, probabilities, *scores = outputs
    _draw(
        sluice.SamplePlan,
        {"max_rows": _most_rows(tokens.numel()), "processed_logprobs": processed},
        matrix_of(logits),
        seeds,
        options,
        token_counts=token_counts,
        token_mask=None if token_mask is None else matrix_of(token_mask),
        tokens=tokens.view(-1),
        probabilities=rows_of(probabilities) if has_probabilities else None,
        **_asked_for(_as_rows(scores), top),
    )
    return outputs


def sample(
    logits: Tensor,
    *,
    temperature: Number = None,
    top_k: Tensor | int | None = None,
    top_p: Number = None,
    seeds: Tensor | None = None,
    min_p: Number = None,
    repetition_penalty: Number = None,
    frequency_penalty: Number = None,
    presence_penalty: Number = None,
    token_counts: Tensor | None = None,
    count_slots: Tensor | None = None,
    bias_tokens: Tensor | None = None,
    bias_values: Tensor | None = None,
    token_mask: Tensor | None = None,
    logprobs: int | None = None,
    processed_logprobs: bool = False,
    return_probabilities: bool = False,
) -> Any:
    """Draws int64 tokens [...] from logits [..., vocabulary]. A temperature of 0 is greedy.

    Each option is a number, or has one for each row. `seeds` are int64 [...], a generator for each
    row, and move on in place. Without them, PyTorch's generator seeds the call. The penalties need
    `token_counts`, int32 [slots, vocabulary], which are updated in place. `token_mask` is int32
    [..., words], and the bias is [..., biases].

    `logprobs=n` adds a `Logprobs` with the n likeliest tokens to the result, which is then a tuple.
    `return_probabilities` adds, last, the distribution that `rejection_sample` takes.
    """
    require_axes("logits", logits, "vocabulary")
    rows = logits.shape[:-1]
    _require_top("logprobs", logprobs)
    _require_leading("token_mask", token_mask, rows, "words")
    penalties = repetition_penalty, frequency_penalty, presence_penalty
    numbers = temperature, top_k, top_p, min_p, *penalties, count_slots
    options = _listed_options(logits, rows, numbers, (bias_tokens, bias_values))
    seeds = _seeds_for(logits, rows, seeds)
    others = *options[3:], token_counts, token_mask, logprobs
    if all(each is None for each in others) and not return_probabilities:
        return _sample(logits.detach(), seeds, *options[:3])

    wanted = logprobs, return_probabilities, processed_logprobs
    tokens, probabilities, *scores = _sample_with_options(
        logits.detach(), *wanted, seeds, token_counts, token_mask, options
    )
    extras = [] if logprobs is None else [Logprobs(*scores)]
    extras += [probabilities] if return_probabilities else []
    return (tokens, *extras) if extras else tokens


def _allocate_verdicts(
    logits: Tensor, top: int | None, *others: object
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    sequences, positions, _ = logits.shape
    return (
        _allocate_tokens(logits),
        logits.new_empty(sequences, dtype=torch.int32),
        logits.new_empty((sequences, positions - 1), dtype=torch.int32),
        logits.new_empty(sequences, dtype=torch.int64),
        *_allocate_logprobs(logits, top),
    )


def _dense_positions(tensor: Tensor) -> Tensor:
    """A slice of the positions stays one: a copy would cost more than the kernel."""
    *outer, last = tensor.stride()
    return tensor if last == 1 and min(outer) >= tensor.shape[-1] else tensor.contiguous()


@operator("rejection_sample", _allocate_verdicts, mutates=("seeds", "token_counts"))
def _rejection_sample(
    logits: Tensor,
    top: int | None,
    processed: bool,
    draft_tokens: Tensor,
    draft_parents: Tensor | None,
    draft_probabilities: Tensor | None,
    seeds: Tensor,
    token_counts: Tensor | None,
    token_mask: Tensor | None,
    options: Sequence[Tensor | None],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    outputs = _allocate_verdicts(logits, top)
    inputs = {
        "draft_tokens": draft_tokens,
        "draft_parents": draft_parents,
        "draft_probabilities": draft_probabilities,
        "token_mask": token_mask,
    }
    _draw(
        sluice.RejectionSamplePlan,
        {"max_sequences": _most_rows(len(logits)), "processed_logprobs": processed},
        _dense_positions(logits),
        seeds,
        options,
        token_counts=token_counts,
        **{name: _dense_positions(x) for name, x in inputs.items() if x is not None},
        **dict(zip(Verified._fields[:4], outputs, strict=False)),
        **_asked_for(outputs[4:], top),
    )
    return outputs


def rejection_sample(
    logits: Tensor,
    draft_tokens: Tensor,
    draft_probabilities: Tensor | None = None,
    *,
    draft_parents: Tensor | None = None,
    temperature: Number = None,
    top_k: Tensor | int | None = None,
    top_p: Number = None,
    seeds: Tensor | None = None,
    min_p: Number = None,
    repetition_penalty: Number = None,
    frequency_penalty: Number = None,
    presence_penalty: Number = None,
    token_counts: Tensor | None = None,
    count_slots: Tensor | None = None,
    bias_tokens: Tensor | None = None,
    bias_values: Tensor | None = None,
    token_mask: Tensor | None = None,
    logprobs: int | None = None,
    processed_logprobs: bool = False,
) -> Verified:
    """Verifies drafts [sequences, drafts] against logits [sequences, drafts + 1, vocabulary].

    `tokens` has the accepted drafts, one token more, and then -1. The drafts are a chain unless
    they have `draft_parents`, which all sequences may share. The options are those of `sample`, for
    each sequence, but `token_mask` has a row for each row of logits.
    """
    require_rank("logits", logits, "sequences", "drafts + 1", "vocabulary")
    require_rank("draft_tokens", draft_tokens, "sequences", "drafts")
    if logits.shape[1] != draft_tokens.shape[1] + 1:
        refuse("logits", f"a row more than the {draft_tokens.shape[1]} drafts", describe(logits))
    rows = logits.shape[:1]
    _require_top("logprobs", logprobs)
    if draft_parents is not None and draft_parents.dim() == 1:
        draft_parents = draft_parents.expand(logits.shape[0], -1)
    _require_leading("draft_parents", draft_parents, rows, "drafts")
    _require_leading("draft_probabilities", draft_probabilities, draft_tokens.shape, "vocabulary")
    _require_leading("token_mask", token_mask, logits.shape[:2], "words")
    penalties = repetition_penalty, frequency_penalty, presence_penalty
    numbers = temperature, top_k, top_p, min_p, *penalties, count_slots
    tokens, rejected, path, last_tokens, *scores = _rejection_sample(
        logits.detach(),
        logprobs,
        processed_logprobs,
        draft_tokens,
        draft_parents,
        None if draft_probabilities is None else draft_probabilities.detach(),
        _seeds_for(logits, rows, seeds),
        token_counts,
        token_mask,
        _listed_options(logits, rows, numbers, (bias_tokens, bias_values)),
    )
    asked = None if logprobs is None else Logprobs(*scores)
    return Verified(tokens, rejected, path, last_tokens, asked)


@operator("logprobs", lambda logits, tokens, top: _allocate_logprobs(logits, top))
def _logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _allocate_logprobs(logits, top)
    run(
        sluice.LogprobsPlan,
        {"vocabulary": logits.shape[-1], "logits": logits.dtype},
        logits,
        logits=matrix_of(logits),
        tokens=tokens.contiguous().view(-1),
        **_asked_for(_as_rows(outputs), top),
    )
    return outputs


def logprobs(logits: Tensor, tokens: Tensor, top: int = 0) -> Logprobs:
    """log_softmax(logits) at `tokens` [...], in float32, and the `top` likeliest. -1 gives 0."""
    require_axes("logits", logits, "vocabulary")
    _require_top("top", top)
    if tokens.shape != logits.shape[:-1]:
        refuse("tokens", list(logits.shape[:-1]), describe(tokens))
    return Logprobs(*_logprobs(logits.detach(), tokens, top))
