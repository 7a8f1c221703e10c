"""Tiny Transformers models as GGUF files, laid out as llama.cpp's converter does.

Nothing here comes from our reader: the container and most names are the `gguf` package's.
"""

import json
import re
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from support.tiny import byte_tokenizer, tiny_model

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType

ARCHITECTURES = {
    "gpt2": "gpt2",
    "llama": "llama",
    "mistral": "llama",
    "ministral3": "mistral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "lfm3": "lfm3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
}
# Those that the package lacks, or that the converter gives by itself.
OWN_NAMES = {
    "self_attn.g_proj.weight": "attn_gate.weight",
    "self_attn.gate_proj.weight": "attn_gate.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
NEVER_QUANTIZED = re.compile(r"conv1d|conv\.conv|shortconv\.conv|gate_inp|position_embd")
MIXED = ["Q4_0", "Q8_0", "Q5_1", "Q4_1", "Q5_0", "F16", "Q4_0"]


@dataclass
class File:
    """Change what it holds, and then `write` it."""

    architecture: str
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # float32 arrays, or pairs of a type and its bytes

    def set(self, settings):
        """Keys of the architecture's own. None deletes one."""
        self.metadata |= {f"{self.architecture}.{key}": value for key, value in settings.items()}
        return self

    def quantize(self, *types):
        """The matrices take turns among the types, as far as their rows allow."""
        matrices = [name for name, array in self.tensors.items() if array.ndim > 1]
        for index, name in enumerate(n for n in matrices if not NEVER_QUANTIZED.search(n)):
            array, kind = self.tensors[name], Type[types[index % len(types)]]
            if array.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
                self.tensors[name] = kind, quantize(array, kind)
        return self

    def fuse(self, fused, *names):
        """Stack these tensors of each layer that has them all."""
        for layer in range(self.metadata[f"{self.architecture}.block_count"]):
            for kind in ("weight", "bias"):
                full = [f"blk.{layer}.{name}.{kind}" for name in names]
                if all(name in self.tensors for name in full):
                    arrays = [self.tensors.pop(name) for name in full]
                    axis = max(0, arrays[0].ndim - 2)
                    self.tensors[f"blk.{layer}.{fused}.{kind}"] = np.concatenate(arrays, axis)
        return self

    def write(self, path, **options):
        """With `split_max_tensors`, the parts are written beside `path`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            if key == "general.alignment":
                writer.add_custom_alignment(value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            kind, array = tensor if isinstance(tensor, tuple) else (None, tensor)
            writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def quantize(array, kind):
    """The package cannot make every type. Those get random blocks whose weights are small."""
    try:
        return gguf.quantize(array, kind)
    except NotImplementedError:
        block, size = gguf.GGML_QUANT_SIZES[kind]
        count = array.size // block
        blocks = np.random.default_rng(array.size).integers(
            256, size=(20 * count, size), dtype="u1"
        )
        blocks[:, 1::2] &= 0xBF if size > 18 else 0xFF  # or few would have two small factors
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
        return np.resize(blocks[largest < 0.5], (count, size)).reshape(*array.shape[:-1], -1)


def blocky_model(family, width=64, **overrides):
    """A tiny model whose rows are whole blocks of 32 weights."""
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 4}
    if family == "gpt2":
        sizes = {"n_embd": width, "n_head": 4, "n_inner": 96}
    if family.startswith("qwen3_5"):
        sizes |= {"linear_value_head_dim": 32}
    if family == "lfm2":
        sizes |= {"block_multiple_of": 32}
    if "moe" in family or family == "gemma4_text":
        sizes |= {"moe_intermediate_size": 32}
    if family == "gemma4_text":
        sizes |= {"hidden_size_per_layer_input": 32}
    return tiny_model(family, **sizes | overrides)


def from_model(model):
    config = model.config
    file = File(ARCHITECTURES[config.model_type], tokenizer_metadata(config.vocab_size))
    file.set(_gpt2(config) if config.model_type == "gpt2" else _settings(model))
    for name, tensor in model.state_dict().items():
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            name, tensor = _name(name, file.architecture), _arranged(name, tensor, config)
            file.tensors[name] = tensor.numpy().copy()
    if file.architecture != "gemma4":
        for name in [name for name in file.tensors if "gate_up_exps" in name]:
            halves = np.split(file.tensors.pop(name), 2, axis=1)
            for half, array in zip(["gate", "up"], halves, strict=True):
                file.tensors[name.replace("gate_up", half)] = array
    if (divisors := _divisors(model)) is not None:
        file.tensors["rope_freqs.weight"] = divisors.numpy()
    return file


def tokenizer_metadata(vocab_size):
    """Of `byte_tokenizer`, with unused tokens to fill the embedding."""
    tokenizer = byte_tokenizer()
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["vocab"]
    tokens = [*sorted(vocabulary, key=vocabulary.get), "zq"]
    padding = [f"[PAD{i}]" for i in range(len(tokens), vocab_size)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [3, 3] + [1] * (len(tokens) - 2) + [5] * len(padding),
        "tokenizer.ggml.merges": ["z q"],  # the package writes no empty list
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _name(name, architecture):
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
        own = OWN_NAMES.get(layer[2])
        if experts := re.search(r"experts\.(gate_up|down)_proj$", name):
            own = f"ffn_{experts[1]}_exps.weight"
        if own:
            return f"blk.{layer[1]}.{own}"
    if architecture == "lfm3" and name == "model.embedding_norm.weight":
        return "output_norm.weight"
    if name == "lm_head.weight":
        return "output.weight"
    numbers = {text: number for number, text in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(numbers[architecture.replace("lfm3", "lfm2")], 8)
    found = names.get_name(name.removeprefix("transformer."), (".weight", ".bias"))
    assert found, name
    return found


def _arranged(name, tensor, config):
    family = config.model_type
    if family == "gpt2" and ".c_" in name and tensor.dim() == 2:
        return tensor.T
    if family in ("llama", "mistral", "ministral3") and re.search(r"\.[qk]_proj", name):
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if name.endswith(("conv.conv.weight", "conv1d.weight", "shared_expert_gate.weight")):
        tensor = tensor.squeeze()
    if "linear_attn" in name:
        return _tile_value_heads(name, -tensor.exp() if "A_log" in name else tensor, config)
    return tensor + 1 if family.startswith("qwen3_5") and name.endswith("norm.weight") else tensor


def _tile_value_heads(name, tensor, config):
    def tile(part, size):
        grouped = part.unflatten(0, (config.linear_num_key_heads, -1, size))
        return grouped.transpose(0, 1).flatten(0, 2)

    size = config.linear_value_head_dim
    values = config.linear_num_value_heads * size
    if re.search("in_proj_qkv|conv1d|in_proj_z", name):
        return torch.cat([tensor[:-values], tile(tensor[-values:], size)])
    if "out_proj" in name:
        return tile(tensor.T, size).T
    return tensor if "norm" in name else tile(tensor, 1)


def _gpt2(config):
    return {
        "block_count": config.n_layer,
        "context_length": config.n_positions,
        "embedding_length": config.n_embd,
        "feed_forward_length": 4 * config.n_embd,
        "attention.head_count": config.n_head,
        "attention.layer_norm_epsilon": config.layer_norm_epsilon,
    }


def _settings(model):
    config, family = model.config, model.config.model_type
    options = config.to_dict()
    kinds = options.get("layer_types") or ["full_attention"] * config.num_hidden_layers
    ropes = config.rope_parameters
    rope = ropes.get("full_attention", ropes)
    kv_heads, size = options["num_key_value_heads"], options.get("head_dim")
    settings = {
        "block_count": len(kinds),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": options.get("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": options.get("norm_eps") or config.rms_norm_eps,
        "attention.sliding_window": options.get("sliding_window"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "expert_count": options.get("num_experts"),
        "expert_used_count": options.get("num_experts_per_tok") or options.get("top_k_experts"),
        "expert_feed_forward_length": options.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": options.get("shared_expert_intermediate_size"),
        "leading_dense_block_count": options.get("num_dense_layers"),
        "shortconv.l_cache": options.get("conv_L_cache"),
        "final_logit_softcapping": options.get("final_logit_softcapping"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_attn_factor": rope.get("attention_factor", rope.get("attn_factor")),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
        }
    if "sliding_attention" in kinds:
        settings["attention.sliding_window_pattern"] = ["sliding" in kind for kind in kinds]
    if family.startswith("lfm"):
        settings["attention.head_count_kv"] = [0 if kind == "conv" else kv_heads for kind in kinds]
        settings["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
    if family.startswith("qwen3_5"):
        settings |= {
            "attention.recurrent_layers": [kind == "linear_attention" for kind in kinds],
            "rope.dimension_count": int(size * rope["partial_rotary_factor"]),
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }
    if family.startswith("gemma4"):
        each = [config.per_layer_config[layer] for layer in range(len(kinds))]
        settings |= {
            "attention.head_count_kv": [layer.num_key_value_heads for layer in each],
            "attention.key_length": each[-1].head_dim,
            "attention.value_length": each[-1].head_dim,
            "attention.key_length_swa": size,
            "attention.value_length_swa": size,
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": options.get("hidden_size_per_layer_input", 0),
            "feed_forward_length": [layer.mlp.up_proj.out_features for layer in model.model.layers],
        }
    return settings


def _divisors(model):
    """The plain frequencies over those that the model uses."""
    ropes, rotary = getattr(model.config, "rope_parameters", None) or {}, None
    if ropes.get("rope_type") == "llama3":
        rotary = model.model.rotary_emb.inv_freq
        plain = ropes["rope_theta"] ** -(torch.arange(len(rotary)) / len(rotary))
        return plain / rotary
    if "full_attention" in ropes:
        return torch.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1.0, 1e30)
    return None
