#include "support/checkpoint_folder.hpp"

namespace sluice::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using Checkpoints = CheckpointFolder;

TEST_F(Checkpoints, PlainMatricesAreTheWeightsWithTwoAxes) {
  write_weights({{"a.weight", "F32", "[1,1]", bytes_of<float>({3})},
                 {"a.bias", "F16", "[1]", "xy"},
                 {"norm.weight", "F16", "[1]", "xy"},
                 {"table.weight", "U8", "[1,2]", "xy"}});
  folder_.write("config.json", R"({"limit": [0, Infinity]})");
  EXPECT_THAT(open().matrix_names(), ElementsAre("a"));
  EXPECT_EQ(open().scheme(), "none");
  EXPECT_EQ(open().config_text(), R"({"limit": [0, Infinity]})");
  EXPECT_EQ(first_value("a"), 3);
  EXPECT_THAT([&] { (void)open().matrix("a.weight"); },
              fails_with(ErrorCode::InvalidArgument, "leave out '.weight'"));
}

TEST_F(Checkpoints, ModelOptMultipliesUnderEveryFormOfConfig) {
  write_weights(modelopt_layer() + RawTensors{{"m.input_scale", "F32", "[]", "1234"}});
  EXPECT_EQ(first_value("m"), 12);
  folder_.write("hf_quant_config.json", R"({"quantization":{"quant_algo":"NVFP4"}})");
  EXPECT_EQ(first_value("m"), 12);
  for (const char* settings :
       {R"({"quant_method":"modelopt_fp4","quant_algo":"w4a16_nvfp4"})",
        R"({"quant_algo":"MIXED_PRECISION","quantized_layers":{"m":{"quant_algo":"NVFP4"}}})"}) {
    write_settings(settings);
    EXPECT_EQ(first_value("m"), 12);
  }
  EXPECT_EQ(open().scheme(), "modelopt");
  EXPECT_THAT(open().matrix_tensor_names("m"),
              ElementsAre("m.weight", "m.weight_scale", "m.weight_scale_2", "m.input_scale"));
}

TEST_F(Checkpoints, ModelOptStoresMxfp4AsAWeight) {
  RawTensors layer = mxfp4_layer();
  layer[0].name = "mx.weight";
  write_weights(layer);
  for (const std::string algorithm : {"MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"}) {
    write_settings(R"({"group_size":32,"quant_algo":")" + algorithm + "\"}");
    EXPECT_EQ(first_value("mx"), 3);
  }
}

TEST_F(Checkpoints, CompressedTensorsMixesFormatsAndDivides) {
  write_weights(nvfp4_layer() + mxfp4_layer() + RawTensors{{"head.weight", "F16", "[1,1]", "xy"}});
  write_settings(R"({"quant_method":"compressed-tensors","format":"mixed-precision",
    "ignore":["head"],"sparsity_config":{},"transform_config":{},"config_groups":{
      "a":{"format":"nvfp4-pack-quantized","weights":{"group_size":16}},
      "b":{"format":"mxfp4-pack-quantized","weights":{"group_size":32}}}})");
  EXPECT_EQ(first_value("nv"), 0.75);
  EXPECT_EQ(first_value("mx"), 3);
  EXPECT_EQ(open().matrix("head").format, WeightFormat::F16);
}

TEST_F(Checkpoints, EveryProducersFp8Multiplies) {
  const std::string two = bytes_of<float>({2});
  const std::string ct = R"("quant_method":"compressed-tensors",)";
  const auto ct_fp8 = [&](const std::string& weights) {
    return ct + R"("format":"naive-quantized","config_groups":{"a":{"weights":)" + weights + "}}";
  };
  const std::string blocks = R"("quant_method":"fp8","fmt":"e4m3","weight_block_size":[128,128])";
  using Case = std::tuple<WeightFormat, std::string, RawTensor>;
  for (const auto& [format, settings, scale] : std::vector<Case>{
           {WeightFormat::FP8, R"("quant_algo":"FP8")", {"m.weight_scale", "F32", "[]", two}},
           {WeightFormat::FP8, R"("quant_method":"fp8")", {"m.weight_scale", "F32", "[1]", two}},
           {WeightFormat::FP8, R"("quant_method":"fp8")", {"m.weight_scale_inv", "F32", "[]", two}},
           {WeightFormat::FP8,
            ct_fp8(R"({"strategy":"channel"})"),
            {"m.weight_scale", "F32", "[1,1]", two}},
           {WeightFormat::FP8Block,
            blocks,
            {"m.weight_scale_inv", "BF16", "[1,2]", bytes_of<uint16_t>({0x4000, 0})}},
           {WeightFormat::FP8Block, blocks, {"m.scale", "F8_E8M0", "[1,2]", "\x80x"}},
           {WeightFormat::FP8Block,
            ct_fp8(R"({"strategy":"block"})"),
            {"m.weight_scale", "F32", "[1,2]", two + "1234"}},
           {WeightFormat::FP8Block,
            R"("quant_algo":"fp8_pb_wo")",
            {"m.weight_scale", "F32", "[1,1,2,1]", two + "1234"}},
           {WeightFormat::MXFP8,
            R"("quant_algo":"MXFP8")",
            {"m.weight_scale", "U8", "[1,5]", "\x80xxxx"}},
           {WeightFormat::FP8Block,
            R"("quant_method":"fp8","fmt":"float8_e4m3fn","weight_block_size":[1,128])",
            {"m.weight_scale_inv", "F32", "[1,2]", two + "1234"}},
           {WeightFormat::FP8Block,
            R"("quant_method":"fp8")",
            {"m.weight_scale_inv", "F32", "[1,2]", two + "1234"}},
           {WeightFormat::FP8Block,
            R"("quant_algo":"FP8_PB_WO")",
            {"m.weight_scale_inv", "F32", "[1,1,2,1]", two + "1234"}},
           {WeightFormat::MXFP8,
            R"("quant_algo":"MXFP8")",
            {"m.weight_scale_inv", "U8", "[1,5]", "\x80xxxx"}},
           {WeightFormat::MXFP8,
            R"("quant_method":"mxfp8","weight_block_size":[1,32],"scale_fmt":"ue8m0")",
            {"m.weight_scale_inv", "U8", "[1,5]", "\x80xxxx"}},
           {WeightFormat::MXFP8,
            R"("quant_method":"mxfp8")",
            {"m.weight_scale_inv", "F8_E8M0", "[1,5]", "\x80xxxx"}},
           {WeightFormat::MXFP8,
            R"("quant_method":"fp8","weight_block_size":[1,32])",
            {"m.weight_scale", "U8", "[1,5]", "\x80xxxx"}},
           {WeightFormat::MXFP8,
            ct + R"("format":"mxfp8-quantized")",
            {"m.weight_scale", "U8", "[1,5]", "\x80xxxx"}}}) {
    write_weights({{"m.weight", "F8_E4M3", "[1,160]", std::string(160, 0x3C)}, scale});
    for (const std::string& declared : {settings, std::string()}) {
      write_settings("{" + declared + "}");
      EXPECT_EQ(open().matrix("m").format, format) << settings;
      EXPECT_EQ(first_value("m"), 3) << settings;
    }
  }
}

TEST_F(Checkpoints, GivesTheScalesOfActivations) {
  const auto scale = [](const char* name, float value) {
    return RawTensors{{name, "F32", "[]", bytes_of<float>({value})}};
  };
  write_weights(modelopt_layer() + nvfp4_layer() + mxfp4_layer() + scale("m.input_scale", 2) +
                scale("nv.input_global_scale", 3));
  EXPECT_THAT(open().activation_scale("m"),
              testing::Optional(testing::FieldsAre(2, GlobalScaleRule::Multiply)));
  EXPECT_THAT(open().activation_scale("nv"),
              testing::Optional(testing::FieldsAre(3, GlobalScaleRule::Divide)));
  EXPECT_FALSE(open().activation_scale("mx"));
  write_weights(modelopt_layer() + scale("m.input_scale", 0));
  EXPECT_THAT([&] { (void)open().activation_scale("m"); },
              fails_with(ErrorCode::InvalidFile, "'m.input_scale': expected one finite positive"));
  write_weights(modelopt_layer() + scale("m.input_scale", 2) + scale("m.input_zero_point", 1));
  EXPECT_THAT([&] { (void)open().activation_scale("m"); },
              fails_with(ErrorCode::InvalidFile, "'m.input_zero_point': expected zeros"));
}

TEST_F(Checkpoints, GptqTakesItsZerosOffsetFromAConfig) {
  write_weights({{"q.qweight", "I32", "[1,1]", "3333"},
                 {"q.qzeros", "I32", "[1,1]", "7777"},
                 {"q.scales", "F16", "[1,1]", "xy"}});
  expect_refusal("only a config can tell whether it is gptq or gptq_v2");
  write_weights(gptq_layer(0x77));
  folder_.write("quantize_config.json", R"({"bits":4,"group_size":16,"sym":true})");
  EXPECT_EQ(first_value("q"), -5);
  EXPECT_EQ(open().scheme(), "gptq");
  EXPECT_FALSE(open().matrix("q").group_index.is_set());
  write_weights(gptq_layer(0x88));
  EXPECT_EQ(first_value("q"), -5);
  write_settings(R"({"quant_method":"gptq","group_size":16,"sym":false})");
  EXPECT_EQ(first_value("q"), -6);
  write_settings(R"({"quant_method":"gptq","group_size":16,"checkpoint_format":"gptq_v2"})");
  EXPECT_EQ(first_value("q"), -5);
}

TEST_F(Checkpoints, AGptqZeroOfZeroBorrowsFromTheNextNibble) {
  write_weights({{"q.qweight", "I32", "[1,8]", std::string(32, 0)},
                 {"q.qzeros", "I32", "[1,1]", bytes_of<uint32_t>({0x88888088 - 0x11111111})},
                 {"q.scales", "F32", "[1,8]", bytes_of(std::vector<float>(8, -1))}});
  write_settings(R"({"quant_method":"gptq","sym":false})");
  std::vector<double> zeros;
  for (std::vector<double> row(8); zeros.size() < 8; zeros.push_back(row[0])) {
    decode_row(open().matrix("q"), std::ssize(zeros), row);
  }
  EXPECT_THAT(zeros, ElementsAre(8, 8, 0, 8, 8, 8, 8, 8));
}

TEST_F(Checkpoints, GptqIsTakenForMislabelledOnlyIfAllItsZerosAreEight) {
  RawTensors layer = gptq_layer(0x88);
  layer[1].bytes[4] = 0x77;
  write_weights(layer);
  write_settings(R"({"quant_method":"gptq","group_size":16,"sym":true})");
  EXPECT_EQ(first_value("q"), -6);
}

TEST_F(Checkpoints, AutoRoundNamesTheLayoutThatItWrote) {
  const auto write_packing = [&](const std::string& settings) {
    write_settings(R"({"quant_method":"auto-round","bits":4,)" + settings + "}");
  };
  write_weights(gptq_layer(0x55));
  for (const auto& [packing, value] : {std::pair{R"("packing_format":"auto_round:auto_gptq")", -3},
                                       {R"("backend":"auto_round:gptq:exllamav2")", -3},
                                       {R"("sym":false)", -3},
                                       {R"("packing_format":"auto_round:gptqmodel")", -2},
                                       {R"("packing_format":"auto_round","backend":"auto")", -2}}) {
    write_packing(std::string(R"("group_size":16,)") + packing);
    EXPECT_EQ(first_value("q"), value) << packing;
  }
  write_packing(R"("group_size":-1,"extra_config":{"q":{"group_size":16},
    "lm_head":{"bits":16,"data_type":"fp"}})");
  EXPECT_EQ(open().matrix("q").group_size, 16);

  write_weights(awq_layer());
  write_packing(R"("packing_format":"auto_round:auto_awq")");
  EXPECT_EQ(first_value("q"), 1.5);
  write_weights(nvfp4_layer() + mxfp4_layer());
  write_packing(R"("packing_format":"auto_round:llm_compressor","data_type":"nv_fp","act_bits":4,
    "group_size":16,"extra_config":{"mx":{"data_type":"mx_fp","group_size":32}})");
  EXPECT_EQ(first_value("nv"), 0.75);
  EXPECT_EQ(first_value("mx"), 3);
}

TEST_F(Checkpoints, GptqActOrderNeedsAnIndexOfGroups) {
  write_settings(R"({"quant_method":"gptq","group_size":16,"desc_act":true})");
  RawTensors layer = gptq_layer(0x77);
  layer[3].bytes[0] = 1;
  write_weights(layer);
  EXPECT_EQ(first_value("q"), -10);
  layer[3].bytes[0] = 2;
  write_weights(layer);
  expect_refusal("layer 'q' (int4): group_index: expected 0 to 1, got 2");
  layer.pop_back();
  write_weights(layer);
  expect_refusal("'q.g_idx' is missing");
}

TEST_F(Checkpoints, AGroupSizeIsNotGuessed) {
  write_weights(gptq_layer(0x77));
  write_settings(R"({"quant_method":"gptq"})");
  expect_refusal("unclear for 2 groups in K = 24");
  write_settings(R"({"quant_method":"gptq","group_size":-1,"dynamic":{"+:q":{"group_size":16}}})");
  EXPECT_EQ(open().matrix("q").group_size, 16);
  RawTensors layer = gptq_layer(0x77);
  layer.pop_back();
  write_weights(layer);
  write_settings(R"({"quant_method":"gptq","group_size":12,"dynamic":{"+:q":{"group_size":16}}})");
  expect_refusal("two of the config's group sizes, 12 and 16");
}

TEST_F(Checkpoints, AwqIsReadUnderEveryFormOfConfig) {
  write_weights(awq_layer());
  EXPECT_EQ(first_value("q"), 1.5);
  folder_.write("quant_config.json", R"({"w_bit":4,"q_group_size":128,"version":"GEMM"})");
  EXPECT_EQ(open().matrix("q").group_size, 128);
  write_settings(R"({"quant_method":"awq","bits":4,"group_size":64,"version":"gemm"})");
  EXPECT_EQ(open().matrix("q").group_size, 64);
  EXPECT_EQ(open().scheme(), "awq");
}

TEST_F(Checkpoints, PackedInt4AgreesWithItsShapeAndItsConfig) {
  RawTensors layer = {{"q.weight_packed", "I32", "[1,2]", "33333333"},
                      {"q.weight_scale", "F32", "[1,1]", bytes_of<float>({2})},
                      {"q.weight_shape", "I64", "[2]", bytes_of<int64_t>({1, 13})}};
  write_weights(layer);
  EXPECT_EQ(open().matrix("q").k(), 13);
  EXPECT_EQ(first_value("q"), -10);
  layer[2].bytes = bytes_of<int64_t>({1, 8});  // Eight bits.
  write_weights(layer);
  expect_refusal("weight_shape: expected [1, 16] for 4-bit codes");
  layer[2].bytes = bytes_of<int64_t>({1, 16});
  write_settings(R"({"quant_method":"compressed-tensors","format":"pack-quantized","config_groups":
    {"a":{"weights":{"strategy":"group","group_size":16,"symmetric":false,"actorder":"group"}}}})");
  write_weights(layer);
  expect_refusal("'q.weight_zero_point' is missing");
  layer.push_back({"q.weight_zero_point", "I32", "[1,1]", "1111"});
  write_weights(layer);
  expect_refusal("'q.weight_g_idx' is missing");
  write_weights(layer + RawTensors{{"q.weight_g_idx", "I32", "[16]", std::string(64, 0)}});
  EXPECT_EQ(first_value("q"), 4);
}

TEST_F(Checkpoints, RefusesWhatItCannotRun) {
  write_weights({});
  const auto ct = [](const std::string& format, const std::string& weights) {
    return R"("compressed-tensors","format":")" + format +
           R"(","config_groups":{"a":{"weights":{)" + weights + "}}}";
  };
  for (const auto& [settings, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"("fp8","weight_block_size":[32,32])", "or [1,32] for fp8, got [32,32]"},
           {R"("fp8","fmt":"e5m2")", "fmt: expected"},
           {R"("awq","version":"gemv")", "expected version gemm"},
           {R"("awq","bits":8)", "bits: expected 4"},
           {R"("awq","group_size":"128")", "group_size: expected -1 or 1 to 2^30"},
           {R"("gptq","bits":3)", "bits: expected 4 for gptq, got 3"},
           {R"("gptq","dynamic":{"+:a":{"bits":8}})", "bits: expected 4"},
           {R"("gptq","checkpoint_format":"marlin")", "gptq or gptq_v2"},
           {ct("pack-quantized", R"("num_bits":8)"), "num_bits: expected 4"},
           {ct("naive-quantized", R"("type":"int")"), "type: expected"},
           {ct("float-quantized", R"("strategy":"group","group_size":64)"),
            "group_size: expected 128"},
           {ct("float-quantized", R"("strategy":"block","block_structure":[64,64])"),
            "got [64,64]"}}) {
    write_settings(R"({"quant_method":)" + settings + "}");
    expect_refusal("config.json: ");
    expect_refusal(cause);
  }
}

TEST_F(Checkpoints, NamesAnyMissingPart) {
  for (const RawTensors& layer : {modelopt_layer(), nvfp4_layer()}) {
    for (const int missing : {1, 2}) {
      write_weights({layer[0], layer[3 - missing]});
      expect_refusal("model.safetensors: tensor '" + layer[missing].name + "' is missing");
    }
    write_weights({layer[1], layer[2]});
    expect_refusal("parts missing");
  }
  write_weights({mxfp4_layer()[0]});
  write_settings(R"({"quant_method":"compressed-tensors","format":"mxfp4-pack-quantized"})");
  expect_refusal("'mx.weight_scale' is missing");
}

TEST_F(Checkpoints, RefusesPartsThatDoNotFit) {
  RawTensors layer = nvfp4_layer();
  write_weights(layer + RawTensors{{"nv.weight", "F16", "[1,1]", "xy"}});
  expect_refusal("two weights");
  write_weights(layer + RawTensors{{"nv.weight_zero_point", "U8", "[1,1]", "x"}});
  expect_refusal("unknown scheme");
  layer[2].bytes = bytes_of<float>({0});
  write_weights(layer);
  EXPECT_THAT([&] { (void)open().matrix("nv"); }, fails_with(ErrorCode::InvalidFile, "nonzero"));
  layer[1] = {"nv.weight_scale", "F8_E4M3", "[1,2]", "xy"};
  write_weights(layer);
  expect_refusal("layer 'nv' (nvfp4): scales: expected shape [1, 1]");
}

TEST_F(Checkpoints, RefusesUnknownTensorsBesideAQuantisedWeight) {
  const auto one = [](const std::string& name, float value = 2) {
    return RawTensors{{name, "F32", "[1,1]", bytes_of<float>({value})}};
  };
  for (const std::string suffix : {"pre_quant_scale", "smooth_scale", "lora_A.weight", "zeros",
                                   "svdquant_lora_a", "input_quantizer._pre_quant_scale"}) {
    write_weights(modelopt_layer() + one("m." + suffix));
    expect_refusal("model.safetensors: tensor 'm." + suffix + "'");
  }
  write_weights(modelopt_layer() + one("m.bias") + one("m.k_scale") + one("m_2.scale"));
  EXPECT_EQ(first_value("m"), 12);

  const RawTensors bank = {{"e_blocks", "U8", "[1,1,1,16]", std::string(16, 0)},
                           {"e_scales", "U8", "[1,1,1]", "x"}};
  write_weights(bank + one("e_bias"));
  EXPECT_THAT(open().bank_names(), ElementsAre("e"));
  write_weights(bank + one("e_zeros"));
  expect_refusal("tensor 'e_zeros'");

  for (const std::string name : {"mlp.act.scales", "mlp.gelu_impl.scales"}) {
    write_weights(awq_layer() + one(name));
    expect_refusal("tensor '" + name + "' (F32[1, 1]) divides the inputs");
    write_weights(awq_layer() + one(name, 1));
    EXPECT_EQ(first_value("q"), 1.5);
  }
}

TEST_F(Checkpoints, RefusesUnknownSchemes) {
  write_weights({{"a.weight", "F8_E4M3", "[1,1]", "x"}, {"a.weight_scale_inv", "I8", "[]", "x"}});
  expect_refusal("'a.weight_scale_inv'");
  write_weights({});
  folder_.write("hf_quant_config.json", R"({"quantization":{"quant_algo":"INT4_AWQ"}})");
  expect_refusal("hf_quant_config.json: unknown modelopt scheme");
  write_settings(R"({"quant_method":"bitsandbytes"})");
  expect_refusal("config.json: unknown scheme");
  write_settings(R"({"quant_method":"modelopt","quant_algo":"NVFP4","group_size":32})");
  expect_refusal("group_size: expected 16");
  write_settings(R"({"quant_method":"compressed-tensors","format":"mixed-precision",
    "config_groups":{"a":{"format":"marlin-24","weights":{}}}})");
  expect_refusal("marlin-24");
  write_settings(R"({"quant_method":"compressed-tensors","transform_config":{"a":1}})");
  expect_refusal("transform_config");
}

TEST_F(Checkpoints, RefusesBrokenConfigs) {
  write_weights({});
  folder_.write("config.json", "{\n\"a\": 1,\n}");
  expect_refusal("config.json: invalid JSON: parse error at line 3");
  folder_.write("config.json", "[]");
  expect_refusal("expected a JSON object");
  write_settings(std::string(100'000, '['));
  expect_refusal("nested");
}

TEST_F(Checkpoints, OnlyTheModelFileTakesTheConfigBesideIt) {
  write_weights({});
  write_weights({}, "other.safetensors");
  folder_.write("config.json", "{}");
  EXPECT_EQ(Checkpoint::open(folder_.path() / "model.safetensors").config_text(), "{}");
  EXPECT_EQ(Checkpoint::open(folder_.path() / "other.safetensors").config_text(), "");
}

TEST_F(Checkpoints, ALayerMaySpanShardsThatAreLinks) {
  const RawTensors layer = mxfp4_layer();
  const TempFolder blobs;
  fs::create_symlink(blobs.write("blob", safetensors_bytes({layer[0]})), folder_.path() / "1");
  write_index(R"({"mx.weight_packed":"1","mx.weight_scale":"2"})");
  expect_refusal("/2: this shard is missing");
  write_weights({}, "2");
  expect_refusal("/2: tensor 'mx.weight_scale' is missing");
  write_weights({layer[1]}, "2");
  EXPECT_EQ(first_value("mx"), 3);
  EXPECT_EQ(open().tensor_info("mx.weight_scale").file, 1);
}

TEST_F(Checkpoints, TheModelFileMayBeOneShardOfSeveral) {
  write_weights({{"a", "U8", "[]", "x"}});
  write_weights({{"b", "U8", "[]", "x"}}, "extra.safetensors");
  write_index(R"({"a":"model.safetensors","b":"extra.safetensors"})");
  EXPECT_THAT(open().tensor_names(), ElementsAre("a", "b"));
  EXPECT_THAT(Checkpoint::open(folder_.path() / "model.safetensors").tensor_names(),
              ElementsAre("a", "b"));
  write_index(R"({"a":"./model.safetensors","b":"absent.safetensors"})");
  expect_refusal("absent.safetensors: this shard is missing");
  // As is left when a sharded model is saved again in one file.
  write_index(R"({"a":"model-1-of-2.safetensors","b":"model-2-of-2.safetensors"})");
  EXPECT_THAT(open().tensor_names(), ElementsAre("a"));
}

TEST_F(Checkpoints, ShardNamesStayInTheFolder) {
  const TempFolder other;
  const fs::path outside = other.write("w", safetensors_bytes({{"a", "U8", "[]", "x"}}));
  for (const fs::path& name : {outside, fs::relative(outside, folder_.path()), fs::path()}) {
    write_index(R"({"a":")" + name.string() + "\"}");
    expect_refusal("within the folder");
  }
}

TEST_F(Checkpoints, SaysWhatAFolderLacks) {
  expect_refusal("found no safetensors file");
  write_weights({}, "model-00001-of-00002.safetensors");
  expect_refusal("model.safetensors.index.json: missing");
  EXPECT_THAT([&] { Checkpoint::open(folder_.path() / "absent"); },
              fails_with(ErrorCode::Io, "absent: cannot open"));
  EXPECT_THAT([] { return Checkpoint::open("SomeOwner/some-model"); },
              fails_with(ErrorCode::Io, "fetch it with `hf download`"));
}

}  // namespace
}  // namespace sluice::test
