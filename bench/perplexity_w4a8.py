"""A model's perplexity with 4-bit weights, by 16-bit inputs and by FP8 ones.

It runs through sluice.torch, and needs transformers. Weights are rounded to nearest.
"""

import argparse
import copy

import sluice.torch
import torch
from perplexity import PASSAGE
from transformers import AutoModelForCausalLM, AutoTokenizer

INT4_GROUP = 64


def int4_layer(plain: torch.nn.Linear) -> torch.nn.Module:
    """Symmetric, in the layout of compressed-tensors."""
    groups = plain.weight.float().unflatten(1, (-1, INT4_GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).clamp(min=1e-12).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7).flatten(1).long() + 8
    words = (codes.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()
    return sluice.torch.Linear.from_codes(
        "int4", words, scales[..., 0], bias=plain.bias, group_size=INT4_GROUP
    )


def quantized(model: torch.nn.Module, format: str) -> torch.nn.Module:
    model = copy.deepcopy(model)
    if format != "int4":
        sluice.torch.quantize_(model, format)
        return model
    for name, module in list(model.base_model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.base_model.set_submodule(name, int4_layer(module))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with plain weights, or a name on the hub")
    parser.add_argument("--formats", nargs="*", default=["nvfp4", "mxfp4", "int4"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)

    text = " ".join(PASSAGE.read_text("utf-8-sig").split())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, return_tensors="pt").input_ids.to(arguments.device)
    plain = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    for format in arguments.formats:
        model = quantized(plain, format).to(arguments.device)
        for fp8_inputs in (False, True):
            sluice.torch.use_fp8_inputs_(model, fp8_inputs)
            perplexity = model(ids, labels=ids).loss.exp()
            print(f"{format + '-a8' * fp8_inputs:10} {perplexity:.3f}", flush=True)


if __name__ == "__main__":
    main()
