#pragma once

// The keys that producers write into quantisation configs, and that Sluice either reads or knows to
// leave the meaning of the stored weights alone. Any other key is refused. Before adding one, check
// that its producer's loader does nothing to the weights or their inputs because of it.

#include <array>
#include <string_view>

namespace sluice::known_settings {

template <class... Names>
constexpr auto names(Names... each) {
  return std::array{std::string_view(each)...};
}

/// Who wrote the file, and how a loader should run it.
inline constexpr auto kOrigin = names("quant_method", "producer", "provider", "quant_library",
                                      "transformers_version", "comment", "_comment", "description",
                                      "dequantize", "run_compressed", "use_optimized_inference");

/// Which layers are quantised, which their tensors tell too.
inline constexpr auto kTargets =
    names("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert",
          "modules_to_convert", "modules_in_block_to_quantize", "block_name_to_quantize",
          "to_quant_block_names", "quant_block_list", "lm_head", "packed_modules_mapping");

/// How an engine may round its KV cache.
inline constexpr auto kKvCache =
    names("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers",
          "kv_cache_schema_version", "kv_cache_deployment_supported", "attention_input_activations",
          "static_kv_dtype", "static_kv_granularity", "static_attention_dtype",
          "static_attention_granularity");

inline constexpr auto kModelOptTop = names("quantization", "quantized_layers", "config_groups");
inline constexpr auto kModelOptLayer =
    names("quant_algo", "group_size", "has_zero_point", "pre_quant_scale");

inline constexpr auto kCompressedTensorsTop =
    names("format", "config_groups", "sparsity_config", "version", "quantization_status",
          "global_compression_ratio");
inline constexpr auto kSparsity = names("format", "targets", "ignore", "global_sparsity",
                                        "sparsity_structure", "registry_requires_subclass");
/// One of config_groups, which ModelOpt writes too.
inline constexpr auto kGroup =
    names("format", "targets", "weights", "input_activations", "output_activations");
/// A group's weights or activations.
inline constexpr auto kRounding =
    names("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder",
          "dynamic", "scale_dtype", "zp_dtype", "observer", "observer_kwargs");

inline constexpr auto kFp8Top = names("fmt", "weight_block_size", "scale_fmt", "expert_dtype",
                                      "store_dtype", "activation_scheme", "weight_per_tensor",
                                      "act_per_tensor", "is_checkpoint_fp8_serialized");

/// GPTQ and AWQ, for the model or for some of its layers.
inline constexpr auto kInt4Layer =
    names("bits", "w_bit", "wbits", "group_size", "q_group_size", "sym", "zero_point", "desc_act",
          "format", "checkpoint_format", "version", "pack_dtype", "is_marlin_format",
          "awq_gemm_checkpoint", "data_type", "act_bits");
/// GPTQModel keeps in `meta` what inference does not need.
inline constexpr auto kInt4Top = names("method", "dynamic", "meta");
/// How AutoGPTQ, GPTQModel and transformers chose the codes.
inline constexpr auto kInt4Calibration =
    names("damp_percent", "damp_auto_increment", "static_groups", "true_sequential",
          "act_group_aware", "mse", "gptaq", "foem", "hessian", "fallback", "tokenizer", "dataset",
          "batch_size", "model_seqlen", "pad_token_id", "cache_block_outputs",
          "module_name_preceding_first_block", "model_name_or_path", "model_file_base_name");
/// Which kernels a loader should choose.
inline constexpr auto kInt4Kernels =
    names("backend", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config",
          "max_input_length", "do_fuse", "fuse_max_seq_len", "modules_to_fuse");

/// auto-round, for the model or for some of its layers. It writes these under other methods too.
inline constexpr auto kAutoRoundLayer =
    names("bits", "group_size", "sym", "data_type", "scale_dtype", "act_bits", "act_data_type",
          "act_group_size", "act_sym", "act_dynamic");
inline constexpr auto kAutoRoundTop =
    names("packing_format", "extra_config", "backend", "desc_act");
inline constexpr auto kAutoRoundTuning =
    names("autoround_version", "model_free", "amp", "batch_size", "train_bs", "dataset",
          "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input",
          "use_quant_input", "gradient_accumulate_steps", "iters", "lr", "minmax_lr",
          "low_gpu_mem_usage", "nsamples", "n_samples", "seqlen", "supported_types");

}  // namespace sluice::known_settings
