"""The peer of rejection sampling: the same steps in eager PyTorch, on the same kind of drafts."""

import torch
from peer_timing import Row, rotation_count, time_us

TEMPERATURE, DRAFT_TEMPERATURE = 0.8, 1.1


def draw(weights: torch.Tensor) -> torch.Tensor:
    """Gumbel-max, since torch.multinomial takes longer."""
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1)


def reject(logits: torch.Tensor, drafts: torch.Tensor, drafted: torch.Tensor) -> torch.Tensor:
    """As engines do it, a token is drawn for every place where the chain could end."""
    target = (logits.float() / TEMPERATURE).softmax(-1)
    p, q = (each.gather(-1, drafts[..., None])[..., 0] for each in (target, drafted))
    accepted = (torch.rand_like(p) * q < p).cumprod(-1).sum(-1, keepdim=True)
    target[:, :-1].sub_(drafted).clamp_(min=0)
    places = torch.arange(logits.shape[1], device=logits.device)
    tokens = torch.where(places < accepted, torch.nn.functional.pad(drafts, (0, 1)), draw(target))
    return tokens.masked_fill_(places > accepted, -1)


def reject_us(row: Row) -> float:
    shape = row["batch"], row["m"] // row["batch"], row["n"]
    copies = rotation_count(6 * row["m"] * row["n"])
    logits = torch.randn(copies, *shape, dtype=torch.bfloat16, device="cuda")
    drafted = (logits[:, :, :-1].float() / DRAFT_TEMPERATURE).softmax(-1)
    drafts = draw(drafted)

    def call(index: int) -> torch.Tensor:
        return reject(logits[index % copies], drafts[index % copies], drafted[index % copies])

    share = (call(0)[:, 0] == drafts[0, :, 0]).float().mean()
    if not 0.65 < share < 1:
        raise SystemExit(f"pytorch: accepted {share:.0%} of the first drafts, and not about 86%")
    return time_us(call, copies)


def add_peers(rows: list[Row]) -> None:
    torch.manual_seed(0)
    for row in rows:
        if row["case"] == "reject":
            row["peers"] = {"pytorch": reject_us(row)}
            row["target_us"] = 0.1 * row["peers"]["pytorch"]
