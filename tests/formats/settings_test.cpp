#include <nlohmann/json.hpp>

#include "support/checkpoint_folder.hpp"

namespace sluice::test {
namespace {

using QuantizationSettings = CheckpointFolder;

struct ProducersConfig {
  const char* settings;
  RawTensors layer;
  double first_value;
};

/// With the keys that each producer writes.
std::vector<ProducersConfig> producers_configs() {
  const RawTensors fp8 = {{"f.weight", "F8_E4M3", "[1,1]", "\x3C"},
                          {"f.weight_scale_inv", "F32", "[1,1]", bytes_of<float>({2})}};
  return {
      // AutoGPTQ, then transformers 4.
      {R"({"quant_method":"gptq","bits":4,"group_size":16,"damp_percent":0.01,"desc_act":false,
        "static_groups":false,"sym":true,"true_sequential":true,"model_name_or_path":"m",
        "model_file_base_name":"model","is_marlin_format":false,"batch_size":1,"dataset":"c4",
        "block_name_to_quantize":"model.layers","cache_block_outputs":true,"use_exllama":true,
        "exllama_config":{"version":1},"model_seqlen":2048,"use_cuda_fp16":false})",
       gptq_layer(0x77), -5},
      // GPTQModel.
      {R"({"quant_method":"gptq","method":"gptq","bits":4,"group_size":16,"desc_act":false,
        "sym":true,"lm_head":false,"format":"gptq","checkpoint_format":"gptq","rotation":null,
        "pack_dtype":"int32","meta":{"quantizer":["gptqmodel:7.7.0"],"mse":0},
        "dynamic":{"-:lm_head":{},"+:q":{"bits":4,"mse":2}}})",
       gptq_layer(0x77), -5},
      {R"({"quant_method":"auto-round","packing_format":"auto_round:auto_gptq","bits":4,
        "group_size":16,"sym":true,"data_type":"int","autoround_version":"0.16.1","iters":1000,
        "model_free":true,"low_gpu_mem_usage":true,"block_name_to_quantize":"model.layers",
        "extra_config":{"q":{"bits":4,"act_bits":16,"super_bits":null,"rotation_config":null}}})",
       gptq_layer(0x77), -5},
      {R"({"quant_method":"awq","bits":4,"group_size":128,"zero_point":true,"version":"gemm",
        "backend":"autoawq","do_fuse":false,"modules_to_not_convert":["gate"]})",
       awq_layer(), 1.5},
      {R"({"quant_method":"modelopt","quant_algo":"MIXED_PRECISION","ignore":["lm_head"],
        "producer":{"name":"modelopt","version":"0.49.0"},
        "kv_cache_scheme":{"dynamic":false,"num_bits":8,"type":"float"},
        "quantized_layers":{"m":{"quant_algo":"NVFP4","group_size":16}},
        "config_groups":{"group_0":{"targets":["m"],
          "weights":{"dynamic":false,"num_bits":4,"type":"float","group_size":16}}}})",
       modelopt_layer(), 12},
      {R"({"quant_method":"modelopt","producer":{"name":"modelopt"},"quantization":{
        "quant_algo":"NVFP4","kv_cache_quant_algo":"FP8","group_size":16,"exclude_modules":[]}})",
       modelopt_layer(), 12},
      {R"({"quant_method":"compressed-tensors","format":"nvfp4-pack-quantized","version":"0.21.0",
        "quantization_status":"compressed","global_compression_ratio":1.5,"transform_config":{},
        "sparsity_config":{"format":"dense","global_sparsity":0.1,"sparsity_structure":"2:4"},
        "config_groups":{"group_0":{"targets":["Linear"],"output_activations":null,
          "input_activations":{"num_bits":4,"dynamic":"local"},
          "weights":{"num_bits":4,"type":"float","symmetric":true,"strategy":"tensor_group",
            "group_size":16,"observer":"mse","observer_kwargs":{"grid":100},"actorder":"static",
            "scale_dtype":"torch.float8_e4m3fn","sub_block_structure":null}}}})",
       nvfp4_layer(), 0.75},
      {R"({"quant_method":"fp8","fmt":"float8_e4m3fn","activation_scheme":"dynamic",
        "weight_block_size":[128,128],"scale_fmt":"ue8m0","weight_per_tensor":false,
        "act_per_tensor":false,"modules_to_not_convert":["lm_head"],"dequantize":false})",
       fp8, 3}};
}

TEST_F(QuantizationSettings, WhatProducersWriteIsRead) {
  for (const auto& [settings, layer, value] : producers_configs()) {
    write_weights(layer);
    write_settings(settings);
    EXPECT_EQ(first_value(open().matrix_names().front().c_str()), value) << settings;
  }
}

TEST_F(QuantizationSettings, AnUnknownOneIsNamedAtEveryLevel) {
  write_weights({});
  int levels = 0;
  for (const ProducersConfig& config : producers_configs()) {
    for (const std::string level :
         {"", "/dynamic/+:q", "/extra_config/q", "/quantization", "/quantized_layers/m",
          "/kv_cache_scheme", "/sparsity_config", "/config_groups/group_0",
          "/config_groups/group_0/weights", "/config_groups/group_0/input_activations"}) {
      auto settings = nlohmann::json::parse(config.settings);
      const nlohmann::json::json_pointer place(level);
      if (!settings.contains(place)) continue;
      settings[place]["rotation"] = "hadamard";
      write_settings(settings.dump());
      std::string name = "quantization_config" + level + R"(/rotation = "hadamard")";
      std::ranges::replace(name, '/', '.');
      expect_refusal(name);
      ++levels;
    }
  }
  EXPECT_EQ(levels, 19);
}

TEST_F(QuantizationSettings, AValueThatChangesTheWeightsIsNamed) {
  write_weights({});
  const std::string ct = R"("compressed-tensors","config_groups":{"a":{"format":)";
  for (const auto& [settings, cause] : std::vector<std::pair<std::string, std::string>>{
           // GPTQModel's FP8 divides by its weight_scale_inv.
           {R"("fp8","weight_scale_semantics":"inverse")", "weight_scale_semantics"},
           {R"("fp8","scale_fmt":"e5m3")", "scale_fmt: expected"},
           {R"("mxfp8","store_dtype":"mxfp4")", "store_dtype: expected"},
           {R"("mxfp4","swizzled":true)", "swizzled = true"},
           {R"("gptq","adapter":{"name":"lora"})", "adapter = an object"},
           {R"("gptq","method":"qqq")", R"(method: expected "gptq")"},
           {R"("gptq","format":"gptq_v2","checkpoint_format":"gptq")", "as in checkpoint_format"},
           {R"("gptq","dynamic":{"+:a":{"format":"gptq_v2"}})", "+:a.format: expected"},
           {R"("gptq","dynamic":{"+:a":{"pack_dtype":"int16"}})", "+:a.pack_dtype: expected"},
           {R"("gptq","dynamic":[{"bits":8}])", "dynamic: expected an object"},
           {R"("gptq","desc_act":"true")", "desc_act: expected true or false"},
           {R"("gptq","awq_gemm_checkpoint":true)", "awq_gemm_checkpoint: expected false"},
           {R"("gptq","data_type":"nf4")", "data_type: expected"},
           {R"("awq","group_size":128,"q_group_size":64)", "expected 128 as in group_size"},
           {R"("awq","dynamic":{"+:a":{"bits":8}})", "+:a.bits: expected 4"},
           {R"("auto-round","packing_format":"auto_round:mlx")", "packing_format: expected"},
           {R"("auto-round","act_bits":8)", "act_bits: expected"},
           {R"("auto-round","extra_config":{"a":{"bits":8}})", "extra_config.a.bits: expected 4"},
           {R"("auto-round","packing_format":"auto_round:llm_compressor","data_type":"mx_int")",
            "data_type: expected"},
           {R"("modelopt","quant_algo":"NVFP4","pre_quant_scale":true)",
            "pre_quant_scale: expected"},
           {R"("modelopt","config_groups":{"a":{"weights":{"symmetric":false}}})",
            "weights.symmetric: expected true"},
           {R"("compressed-tensors","sparsity_config":{"format":"sparse-24-bitmask"})",
            "sparsity_config.format: expected"},
           {ct + R"("nvfp4-pack-quantized","weights":{"scale_dtype":"torch.uint8"}}})",
            "scale_dtype: expected"},
           {ct + R"("float-quantized","weights":{"strategy":"attn_head"}}})", "strategy: expected"},
           {ct + R"("pack-quantized","weights":{"actorder":"rows"}}})", "actorder: expected"}}) {
    write_settings(R"({"quant_method":)" + settings + "}");
    expect_refusal(cause);
  }
}

TEST_F(QuantizationSettings, AFolderOfFormatVersionOneOpensWithItsModelsOwnTensors) {
  write_weights(mxfp4_layer() + RawTensors{{"mx.input_max", "F32", "[]", bytes_of<float>({9})}});
  const std::string first_format = R"({"quant_method":"compressed-tensors","ignore":[],
    "format":"mxfp4-pack-quantized","quantization_status":"compressed","config_groups":{"group_0":{
    "format":"mxfp4-pack-quantized","targets":["Linear"],"input_activations":null,
    "output_activations":null,"weights":{"num_bits":4,"type":"float","symmetric":true,
    "group_size":32,"dynamic":false,"strategy":"group","scale_dtype":"torch.uint8"}}})";
  write_settings(first_format + "}");
  EXPECT_EQ(first_value("mx"), 3);
  write_settings(first_format + R"(,"version":"0.21.0"})");
  expect_refusal("mx.input_max");
}

TEST_F(QuantizationSettings, ASideFileCountsBesideConfigJson) {
  write_weights(gptq_layer(0x77));
  write_settings(R"({"quant_method":"gptq","group_size":16})");
  folder_.write("hf_quant_config.json", R"({"quantization":{"quant_algo":"INT4_AWQ"}})");
  folder_.write("quantize_config.json", R"({"bits":4})");
  EXPECT_EQ(first_value("q"), -5);
  folder_.write("quant_config.json", R"({"rotation":"hadamard"})");
  expect_refusal("/quant_config.json: expected only settings");
  folder_.write("quantize_config.json", R"({"rotation":"hadamard"})");
  expect_refusal("/quantize_config.json: expected only settings");
  folder_.write("quantize_config.json", R"({"checkpoint_format":"gptq_v2"})");
  expect_refusal("checkpoint_format: expected gptq as in config.json, got gptq_v2");
}

TEST_F(QuantizationSettings, ThoseOfAModelsPartsCount) {
  write_weights(gptq_layer(0x77));
  const std::string gptq = R"("quantization_config":{"quant_method":"gptq","group_size":16)";
  folder_.write("config.json", R"({"thinker_config":{"text_config":{)" + gptq + "}}}}");
  EXPECT_EQ(first_value("q"), -5);
  folder_.write("config.json", "{" + gptq + R"(},"text_config":{)" + gptq + R"(,"rotation":1}}})");
  expect_refusal("text_config.quantization_config.rotation = 1");
}

}  // namespace
}  // namespace sluice::test
