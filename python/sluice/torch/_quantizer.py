"""Sluice as a quantisation method of transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from ._convert import Conversion, expand_parameters
from ._model_attention import use_sluice_attention


@register_quantization_config("sluice")
class SluiceConfig(QuantizationConfigMixin):
    def __init__(
        self,
        format: str | None = None,
        ignore: Sequence[str] = (),
        device: str = "cpu",
        **others: object,
    ) -> None:
        self.quant_method = "sluice"
        self.format, self.ignore, self.device = format, ignore, device


@register_quantizer("sluice")
class SluiceQuantizer(HfQuantizer):
    """The model loads on the CPU, as views of its files, and then moves a layer at a time."""

    conversion: Conversion

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **options: Any) -> Any:
        settings = self.quantization_config
        device = torch.device(settings.device)
        self.conversion = Conversion(model, settings.format, settings.ignore, device)
        self.conversion.run(lambda x: logging.tqdm(x, desc="Packing weights"), packs_plain=True)
        for holder in dict.fromkeys(name.rpartition(".")[0] for name in expand_parameters(model)):
            reason = self.conversion.kept.get(holder, "it is no linear layer")
            self.conversion.keep(holder, f"{reason}; it is dequantised")
        use_sluice_attention(model)
        return model.to(device)

    @property
    def is_compileable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    def is_serializable(self, *arguments: object, **options: object) -> bool:
        """The error of save_pretrained sends its reader to this warning."""
        logging.get_logger().warning(
            "Sluice's packed weights are not saved. For a quantised folder, call "
            "sluice.quantize_checkpoint(sluice.Checkpoint.open(folder), out) on the plain model's."
        )
        return False


def mark_quantized(model: PreTrainedModel, format: str) -> None:
    """So that save_pretrained raises, and does not write codes that would load as plain weights."""
    model.hf_quantizer = SluiceQuantizer(SluiceConfig(format), pre_quantized=False)
