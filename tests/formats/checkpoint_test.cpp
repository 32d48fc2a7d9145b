#include "sluice/formats/checkpoint.hpp"

#include "support/expect_error.hpp"
#include "support/safetensors_bytes.hpp"
#include "support/temp_folder.hpp"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using test::bytes_of;
using test::fails_with;
using test::safetensors_bytes;
using testing::ElementsAre;
using Tensors = std::vector<test::RawTensor>;

// Each holds one row whose codes are all 1.5, under block scales of 2.
Tensors modelopt_layer() {
  return {{"m.weight", "U8", "[1,8]", std::string(8, 0x33)},
          {"m.weight_scale", "F8_E4M3", "[1,1]", "\x40"},
          {"m.weight_scale_2", "F32", "[]", bytes_of<float>({4})}};
}

Tensors nvfp4_layer() {
  return {{"nv.weight_packed", "U8", "[1,8]", std::string(8, 0x33)},
          {"nv.weight_scale", "F8_E4M3", "[1,1]", "\x40"},
          {"nv.weight_global_scale", "F32", "[1]", bytes_of<float>({4})}};
}

Tensors mxfp4_layer() {
  return {{"mx.weight_packed", "U8", "[1,16]", std::string(16, 0x33)},
          {"mx.weight_scale", "U8", "[1,1]", "\x80"}};
}

Tensors operator+(Tensors first, const Tensors& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class Checkpoints : public testing::Test {
 protected:
  void write_weights(const Tensors& tensors, const char* file = "model.safetensors") const {
    folder_.write(file, safetensors_bytes(tensors));
  }
  void write_settings(const std::string& json) const {
    folder_.write("config.json", R"({"quantization_config":)" + json + "}");
  }
  void write_index(const std::string& weight_map) const {
    folder_.write("model.safetensors.index.json", R"({"weight_map":)" + weight_map + "}");
  }
  [[nodiscard]] Checkpoint open() const { return Checkpoint::open(folder_.path()); }
  void expect_refusal(const std::string& text) const {
    EXPECT_THAT([&] { (void)open(); }, fails_with(ErrorCode::InvalidFile, text));
  }
  [[nodiscard]] double first_value(const char* layer) const {
    const MatrixView matrix = open().matrix(layer);
    std::vector<double> row(matrix.k());
    decode_row(matrix, 0, row);
    return row[0];
  }

  test::TempFolder folder_;
};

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
  write_weights(modelopt_layer() + Tensors{{"m.input_scale", "F32", "[]", "1234"}});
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

TEST_F(Checkpoints, CompressedTensorsMixesFormatsAndDivides) {
  write_weights(nvfp4_layer() + mxfp4_layer() + Tensors{{"head.weight", "F16", "[1,1]", "xy"}});
  write_settings(R"({"quant_method":"compressed-tensors","format":"mixed-precision",
    "ignore":["head"],"sparsity_config":{},"transform_config":{},"config_groups":{
      "a":{"format":"nvfp4-pack-quantized","weights":{"group_size":16}},
      "b":{"format":"mxfp4-pack-quantized","weights":{"group_size":32}}}})");
  EXPECT_EQ(first_value("nv"), 0.75);
  EXPECT_EQ(first_value("mx"), 3);
  EXPECT_EQ(open().matrix("head").format, WeightFormat::F16);
}

TEST_F(Checkpoints, NamesAnyMissingPart) {
  for (const Tensors& layer : {modelopt_layer(), nvfp4_layer()}) {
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
  Tensors layer = nvfp4_layer();
  write_weights(layer + Tensors{{"nv.weight", "F16", "[1,1]", "xy"}});
  expect_refusal("two weights");
  write_weights(layer + Tensors{{"nv.weight_zero_point", "U8", "[1,1]", "x"}});
  expect_refusal("unknown scheme");
  layer[2].bytes = bytes_of<float>({0});
  write_weights(layer);
  EXPECT_THAT([&] { (void)open().matrix("nv"); }, fails_with(ErrorCode::InvalidFile, "nonzero"));
  layer[1] = {"nv.weight_scale", "F8_E4M3", "[1,2]", "xy"};
  write_weights(layer);
  expect_refusal("layer 'nv' (nvfp4): scales: expected shape [1, 1]");
}

TEST_F(Checkpoints, RefusesUnknownSchemes) {
  write_weights({{"a.weight", "F8_E4M3", "[1,1]", "x"}, {"a.weight_scale_inv", "U8", "[]", "x"}});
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
  const Tensors layer = mxfp4_layer();
  const test::TempFolder blobs;
  fs::create_symlink(blobs.write("blob", safetensors_bytes({layer[0]})), folder_.path() / "1");
  write_index(R"({"mx.weight_packed":"1","mx.weight_scale":"2"})");
  expect_refusal("/2: this shard is missing");
  write_weights({}, "2");
  expect_refusal("/2: tensor 'mx.weight_scale' is missing");
  write_weights({layer[1]}, "2");
  EXPECT_EQ(first_value("mx"), 3);
  EXPECT_EQ(open().tensor_info("mx.weight_scale").file, 1);
}

TEST_F(Checkpoints, ShardNamesStayInTheFolder) {
  const test::TempFolder other;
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
}

}  // namespace
}  // namespace sluice
