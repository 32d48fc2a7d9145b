"""A model of transformers', with its linear layers, experts and recurrences on Sluice."""

import contextlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sluice
import torch

from ._convert import checked_format
from ._matrix import PLAIN_DTYPES, format_name, plain_format
from ._model_hooks import use_sluice_recurrences
from ._runtime import refuse
from ._traced import Sources

_HUB_OPTIONS = {"revision", "token", "cache_dir", "local_files_only", "force_download"}
_INDEX = "model.safetensors.index.json"
_OPTIONAL_FILES = (
    _INDEX,
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "adapter_config.json",
)


def _download(name: str, options: dict[str, Any]) -> Path:
    """Only the files that are read: repositories often hold their weights in other forms too."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(hf_hub_download(name, "config.json", **options)).parent
    for file in _OPTIONAL_FILES:
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(name, file, **options)
    shards = {"model.safetensors"}
    if (folder / _INDEX).exists():
        shards = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    for shard in sorted(shards):
        hf_hub_download(name, shard, **options)
    return folder


def _find_folder(name: str | os.PathLike[str], hub_options: dict[str, Any]) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if not isinstance(name, str) or folder.exists() or name.startswith(("/", ".", "~")):
            refuse("name_or_folder", "a model's folder, or its name on the Hub", name)
        folder = _download(name, hub_options)
    if (folder / "adapter_config.json").exists():
        refuse(str(folder), "a model whose adapter is merged", "adapter_config.json")
    return folder


def _plain_config(checkpoint: sluice.Checkpoint) -> Any:
    """That of the dequantised folder."""
    import transformers

    def without_quantization(settings: dict[str, Any]) -> dict[str, Any]:
        dropped = ("quantization_config", "compression_config", "sluice_expert_stacks")
        return {key: value for key, value in settings.items() if key not in dropped}

    if not checkpoint.config_text():
        refuse(str(checkpoint.folder()), "config.json", "none")
    settings = json.loads(
        checkpoint.config_text().lstrip("\ufeff"), object_hook=without_quantization
    )
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        known = f"one that transformers {transformers.__version__} has"
        refuse("model_type", known, repr(settings.get("model_type")))
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(settings))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _class_and_config(config: Any) -> tuple[Any, Any]:
    """The class that the config names, or else the one that AutoModelForCausalLM would take."""
    import transformers

    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config):
            return named, config
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:
        refuse("architectures", "a class that transformers has", config.architectures)
    is_text_only = kind.config_class is config.sub_configs.get("text_config")
    return kind, config.get_text_config() if is_text_only else config


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    device: torch.device | str | None = None,
    format: str | sluice.WeightFormat | None = None,
    *,
    dtype: torch.dtype | None = None,
    ignore: Sequence[str] = (),
    batch_invariant: bool = False,
    **hub_options: Any,
) -> Any:
    """An ordinary model of transformers', from any checkpoint that Sluice reads.

    `format` quantises a plain checkpoint as it loads, but for the layers that `quantize_` would
    keep. `device` is by default the current GPU, or the CPU if there is none, and `dtype` is the
    config's. `hub_options`, such as `revision` and `token`, go to `hf_hub_download`.
    `model.sluice_kept` says which layers were not converted, and why. `batch_invariant` is that of
    every `Linear` and `Experts`.
    """
    import transformers

    from ._quantizer import SluiceConfig
    from ._stand_ins import stand_in_state

    if unknown := hub_options.keys() - _HUB_OPTIONS:
        raise TypeError(f"from_pretrained() got an unexpected keyword argument {unknown.pop()!r}")
    format = None if format is None else checked_format(format)
    device = device if device is not None else "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.empty(0, device=device).device
    folder = _find_folder(name_or_folder, hub_options)
    checkpoint = sluice.Checkpoint.open(folder)
    if format is not None and checkpoint.scheme() != "none":
        if format not in (stored := _stored_formats(checkpoint)):
            refuse("format", f"None for a checkpoint in {' and '.join(sorted(stored))}", format)
        format = None
    kind, config = _class_and_config(_plain_config(checkpoint))
    dtype = dtype or PLAIN_DTYPES.get(format or "") or config.dtype or torch.bfloat16
    plain_format(dtype)
    sources = Sources()
    with torch.device("cpu"):
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=stand_in_state(checkpoint, sources),
            dtype=dtype,
            quantization_config=SluiceConfig(format, ignore, str(device)),
            output_loading_info=True,
            use_kernels=False,  # It would fetch kernels for the CPU, which the model is to leave.
        )
    if missing := sorted(report["missing_keys"]):
        got = f"none for {missing[0]}" + (f" and {len(missing) - 1} more" if missing[1:] else "")
        refuse(str(folder), f"every weight of {type(model).__name__}", got)
    use_sluice_recurrences(model)
    model.name_or_path = model.config.name_or_path = str(name_or_folder)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    conversion = vars(model.hf_quantizer).pop("conversion")
    for layer in sorted(sources.expanded_by_loader):
        conversion.keep(layer, "transformers changes it while loading; it is dequantised")
    conversion.report()
    if batch_invariant:
        conversion.make_batch_invariant()
    return model


def _stored_formats(checkpoint: sluice.Checkpoint) -> set[str]:
    formats = {checkpoint.matrix(layer).format for layer in checkpoint.matrix_names()}
    formats |= {checkpoint.bank_info(bank).format for bank in checkpoint.bank_names()}
    return {format_name(each) for each in formats if not sluice.is_plain(each)}
