"""transformers' recurrent layers in float32, as an oracle for all between their projections."""

import importlib

import pytest
from api_support import random, torch

transformers = pytest.importorskip("transformers", reason="needs the transformers package")

HIDDEN = 32
KDA = {"linear_num_heads": 2, "linear_head_dim": 128}


class Oracle:
    """A seeded layer. Its projections are rounded to `dtype`, so Sluice gets the same values."""

    kind, layer_class, settings, last = "", "", {}, "out_proj"

    def __init__(self, dtype=torch.bfloat16):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(self.kind, hidden_size=HIDDEN, **self.settings)
        code = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
        self.config, self.dtype, self.seen = config, dtype, {}
        self.layer = getattr(code, self.layer_class)(config, 0).eval().requires_grad_(False)
        for name, values in self.layer.named_parameters():
            mean = {"A_log": -1, "dt_bias": -2}.get(name.rpartition(".")[2], 0)
            values.normal_(mean, values.shape[1] ** -0.5 if values.dim() == 2 else 0.7)
        setattr(self.layer, self.last, torch.nn.Identity())
        for name, module in self.layer.named_modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_hook(lambda _, x, y, name=name: self._round(name, y))

    def _round(self, name, values):
        self.seen[name] = values[0].to(self.dtype)
        return values.to(self.dtype).float()

    def sequence(self, tokens, seed):
        """Sluice's operands for each token, the layer's output, and its states in our layouts."""
        cache = transformers.DynamicCache(config=self.config)
        output = self.layer(random(1, tokens, HIDDEN, dtype=torch.float32, seed=seed), cache)[0]
        conv_state, state = cache.layers[0].conv_states[0], cache.layers[0].recurrent_states[0]
        return self.rows(), output, self.our_layout(state), conv_state[0].T[1:]

    def our_layout(self, state):
        return state[0].mT


class Qwen(Oracle):
    kind, layer_class = "qwen3_5_text", "Qwen3_5GatedDeltaNet"
    settings = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}

    def rows(self):
        names = {"input": "qkv", "decay": "a", "beta": "b", "gate": "z"}
        return {ours: self.seen[f"in_proj_{theirs}"] for ours, theirs in names.items()}

    def options(self):
        layer = self.layer
        weights = {"a_log": layer.A_log, "dt_bias": layer.dt_bias, "norm_weight": layer.norm.weight}
        return weights | {
            "rule": "gated-delta",
            "norm": "then-silu",
            "conv_weight": layer.conv1d.weight,
        }


class Kimi(Oracle):
    kind, layer_class, settings, last = "kimi_linear", "KimiLinearDeltaAttention", KDA, "o_proj"

    def rows(self):
        names = {"decay": "forget_gate.f_b_proj", "beta": "b_proj", "gate": "g_b_proj"}
        input = torch.cat([self.seen[f"{each}_proj"] for each in "qkv"], 1)
        return {"input": input} | {ours: self.seen[theirs] for ours, theirs in names.items()}

    def options(self):
        layer = self.layer
        return {
            "rule": "kda",
            "norm": "then-sigmoid",
            "a_log": layer.forget_gate.A_log.flatten(),
            "dt_bias": layer.forget_gate.dt_bias,
            "conv_weight": layer.conv1d.weight,
            "norm_weight": layer.o_norm.weight,
            "eps": layer.o_norm.variance_epsilon,
        }


class Glm(Kimi):
    kind, layer_class = "glm5_next_text", "Glm5NextTextLinearAttention"

    def options(self):
        return super().options() | {"decay_bound": -self.config.linear_lower_bound}


class Nemotron(Oracle):
    kind, layer_class = "nemotron_h", "NemotronHMamba2Mixer"
    settings = {"mamba_num_heads": 4, "n_groups": 2, "hybrid_override_pattern": "M"}

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layer.time_step_limit = 0.05, 0.4

    def our_layout(self, state):
        return state[0]

    def rows(self):
        sizes = self.layer.intermediate_size, self.layer.conv_dim, self.layer.num_heads
        parts = self.seen["in_proj"].split(sizes, 1)
        return dict(zip(("gate", "input", "decay"), parts, strict=True))

    def options(self):
        layer = self.layer
        return {
            "rule": "mamba2",
            "norm": "after-silu",
            "a_log": layer.A_log,
            "dt_bias": layer.dt_bias,
            "skip": layer.D,
            "conv_weight": layer.conv1d.weight,
            "conv_bias": layer.conv1d.bias,
            "norm_weight": layer.norm.weight,
            "eps": layer.norm.variance_epsilon,
            "min_step": layer.time_step_limit[0],
            "max_step": layer.time_step_limit[1],
        }


class Lfm(Oracle):
    kind, layer_class = "lfm2", "Lfm2ShortConv"
    settings = {"conv_bias": True, "layer_types": ["conv"], "num_hidden_layers": 1}

    def our_layout(self, state):
        return None

    def rows(self):
        parts = self.seen["in_proj"].chunk(3, 1)
        return dict(zip(("input_gate", "output_gate", "input"), parts, strict=True))

    def options(self):
        return {"weight": self.layer.conv.weight, "bias": self.layer.conv.bias}


def on(device, operands):
    return {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in operands.items()}


def indices(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_heads_near(actual, expected, limit):
    """The relative RMS error of each head, on the first axis."""
    assert actual.shape == expected.shape
    errors = (actual.cpu().double() - expected).flatten(1).norm(dim=1)
    assert (errors / expected.flatten(1).norm(dim=1)).max() <= limit
