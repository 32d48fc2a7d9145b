#include "sluice/formats/convert.hpp"

#include <cmath>
#include <cstring>
#include <random>

#include "sluice/formats/quantize.hpp"
#include "support/expect_error.hpp"
#include "support/safetensors_bytes.hpp"
#include "support/temp_folder.hpp"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using test::fails_with;

test::RawTensor random_layer(const std::string& name, int n, int k, float magnitude = 1) {
  std::minstd_rand engine(n + k);
  std::vector<float> values(static_cast<size_t>(n) * k);
  for (float& value : values) value = magnitude * (static_cast<float>(engine() % 2001) - 1000);
  return {name + ".weight", "F32", "[" + std::to_string(n) + "," + std::to_string(k) + "]",
          test::bytes_of(values)};
}

test::RawTensor random_stack(const std::string& name, int experts, int rows, int columns) {
  return {name, "F32",
          "[" + std::to_string(experts) + "," + std::to_string(rows) + "," +
              std::to_string(columns) + "]",
          random_layer(name, experts * rows, columns).bytes};
}

test::RawTensor normal_layer(const std::string& name, float deviation) {
  std::mt19937 engine(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(size_t{64} * 512);
  for (float& value : values) value = normal(engine);
  return {name + ".weight", "F32", "[64,512]", test::bytes_of(values)};
}

double relative_error(const MatrixView& actual, const MatrixView& expected) {
  const TensorView ours = dequantize(actual, DType::F32);
  const TensorView theirs = dequantize(expected, DType::F32);
  double errors = 0;
  double squares = 0;
  for (int64_t i = 0; i < theirs.size(); ++i) {
    const double value = static_cast<const float*>(theirs.data)[i];
    errors += std::pow(static_cast<const float*>(ours.data)[i] - value, 2);
    squares += value * value;
  }
  return std::sqrt(errors / squares);
}

bool same_bytes(const TensorView& a, const TensorView& b) {
  return a.size_bytes() == b.size_bytes() && std::memcmp(a.data, b.data, a.size_bytes()) == 0;
}

class Convert : public testing::Test {
 protected:
  Checkpoint model(const std::vector<test::RawTensor>& tensors) const {
    return Checkpoint::open(folder_.write("in/model.safetensors", safetensors_bytes(tensors)));
  }

  test::TempFolder folder_;
  const fs::path out_ = folder_.path() / "new" / "out";
  const fs::path back_ = folder_.path() / "back";
};

TEST_F(Convert, BandsGiveTheBitsOfTheWholeMatrix) {
  const Checkpoint source = model({random_layer("a", 2100, 1024)});
  quantize_checkpoint(source, out_);
  dequantize_checkpoint(Checkpoint::open(out_), back_, {.dtype = DType::F32});
  EXPECT_TRUE(
      same_bytes(Checkpoint::open(back_).tensor("a.weight"),
                 dequantize(quantize(source.matrix("a"), WeightFormat::NVFP4), DType::F32)));
}

TEST_F(Convert, OtherTensorsAreCopiedAndAligned) {
  const Checkpoint source = model({{"a", "F6_E3M2", "[4]", "abc"},
                                   {"b", "C64", "[1,1,1,1,1,1,1]", "12345678"},
                                   {"c", "F16", "[]", "xy"},
                                   random_layer("d", 1, 32)});
  quantize_checkpoint(source, out_, {.format = WeightFormat::MXFP4});
  const Checkpoint result = Checkpoint::open(out_);
  for (const auto& [name, alignment] : {std::pair{"a", 1}, {"b", 8}, {"c", 2}}) {
    EXPECT_TRUE(same_bytes(result.tensor_bytes(name), source.tensor_bytes(name))) << name;
    EXPECT_EQ(result.tensor_info(name).shape, source.tensor_info(name).shape);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(result.tensor_bytes(name).data) % alignment, 0) << name;
  }
}

TEST_F(Convert, ReportsWhyEachMatrixIsKept) {
  const std::map<std::string, std::string> expected = {
      {"model.embed_tokens", "embedding"},
      {"transformer.wpe", "embedding"},
      {"lm_head", "output head"},
      {"output", "output head"},
      {"0.mlp.gate", "router"},
      {"0.mlp.router.layer", "router"},
      {"0.q_norm", "norm"},
      {"model.visual.0.fc", "vision or audio tower"},
      {"1.down_proj", "ignored"},
      {"odd", "K is no multiple of 16"}};
  std::vector tensors = {random_layer("0.mlp.gate_proj", 1, 16),
                         random_layer("0.output.dense", 1, 16)};
  for (const auto& [name, why] : expected) {
    tensors.push_back(random_layer(name, 1, name == "odd" ? 24 : 16));
  }
  const ConversionReport report = quantize_checkpoint(model(tensors), out_, {.ignore = {"1.*"}});
  std::map<std::string, std::string> kept;
  for (const KeptLayer& layer : report.kept) kept[layer.name] = layer.reason;
  EXPECT_EQ(kept, expected);
  EXPECT_THAT(report.converted, testing::ElementsAre("0.mlp.gate_proj", "0.output.dense"));
}

TEST_F(Convert, FusedLayersShareAGlobalScale) {
  const Checkpoint source =
      model({random_layer("0.q_proj", 2, 16, 1), random_layer("0.k_proj", 2, 16, 2),
             random_layer("0.v_proj", 2, 16, 3), random_layer("1.q_proj", 2, 16, 1)});
  quantize_checkpoint(source, out_);
  const Checkpoint result = Checkpoint::open(out_);
  const TensorView of_largest =
      quantize(source.matrix("0.v_proj"), WeightFormat::NVFP4).global_scale;
  for (const std::string& layer : result.matrix_names()) {
    EXPECT_EQ(same_bytes(result.matrix(layer).global_scale, of_largest), layer[0] == '0') << layer;
  }
}

TEST_F(Convert, StackedExpertsBecomeBanksAndComeBack) {
  const Checkpoint source = model({random_stack("experts.gate_up_proj", 3, 32, 128),
                                   random_stack("experts.down_proj", 3, 64, 32)});
  const ConversionReport report =
      quantize_checkpoint(source, out_, {.format = WeightFormat::MXFP8});
  EXPECT_THAT(report.converted, testing::ElementsAre("experts.down_proj", "experts.gate_up_proj"));
  EXPECT_EQ(report.quantized_share, 1);
  const Checkpoint result = Checkpoint::open(out_);
  const MatrixView up = slice_rows(source.expert("experts.gate_up_proj", 2), 64, 128);
  EXPECT_TRUE(same_bytes(result.expert("experts.up_proj", 2).codes,
                         quantize(up, WeightFormat::MXFP8).codes));

  dequantize_checkpoint(result, back_, {.dtype = DType::F32});
  const Checkpoint restored = Checkpoint::open(back_);
  EXPECT_EQ(restored.tensor_names(), source.tensor_names());
  for (const std::string& bank : source.bank_names()) {
    EXPECT_EQ(restored.tensor(bank).shape, source.tensor(bank).shape);
    EXPECT_LT(relative_error(restored.expert(bank, 1), source.expert(bank, 1)), 0.03);
  }
}

TEST_F(Convert, AKeptProjectionIsStillABank) {
  for (const std::string type : {"gpt_oss", "qwen3_moe"}) {
    folder_.write("in/config.json", R"({"model_type": ")" + type + R"("})");
    const bool is_transposed = type == "gpt_oss";
    const Checkpoint source = model(
        {random_stack("experts.gate_up_proj", 2, is_transposed ? 32 : 64, is_transposed ? 64 : 32),
         random_stack("experts.down_proj", 2, 32, 32)});
    quantize_checkpoint(source, out_ / type,
                        {.format = WeightFormat::MXFP4, .ignore = {"*.down_proj"}});
    EXPECT_TRUE(same_bytes(Checkpoint::open(out_ / type).expert("experts.down_proj", 1).codes,
                           source.expert("experts.down_proj", 1).codes))
        << type;
  }
}

TEST_F(Convert, ExpertsKeepAGlobalScaleWhereTheyNeedOne) {
  struct Case {
    float deviation;
    const char* scheme;
    double bound;
  };
  for (const auto& [deviation, scheme, bound] : {Case{1000, "modelopt", 0.097},
                                                 {1, "compressed-tensors", 0.095},
                                                 {0.02F, "compressed-tensors", 0.095},
                                                 {0.008F, "compressed-tensors", 0.106},
                                                 {0.007F, "modelopt", 0.097}}) {
    const Checkpoint source = model({normal_layer("experts.0.up_proj", deviation)});
    const fs::path out = out_ / std::to_string(deviation);
    EXPECT_EQ(quantize_checkpoint(source, out).scheme, scheme) << deviation;
    EXPECT_LT(relative_error(Checkpoint::open(out).expert("experts.up_proj", 0),
                             source.expert("experts.up_proj", 0)),
              bound)
        << deviation;
  }
}

TEST_F(Convert, ALayerWithFurtherTensorsIsKept) {
  const ConversionReport report = quantize_checkpoint(
      model({random_layer("a", 1, 32), {"a.gain", "F16", "[]", "xy"}, random_layer("b", 1, 32)}),
      out_);
  EXPECT_THAT(report.converted, testing::ElementsAre("b"));
  EXPECT_EQ(Checkpoint::open(out_).matrix("a").format, WeightFormat::F32);
}

TEST_F(Convert, ANoteOfStacksThatDoesNotFitIsRefused) {
  quantize_checkpoint(model({random_layer("moe.experts.0.input_linear", 2, 32)}), out_,
                      {.format = WeightFormat::FP8});
  const auto expect_refused = [&](const std::string& shape, const char* text) {
    folder_.write(
        "new/out/config.json",
        R"({"sluice_expert_stacks": {"joined": {}, "split": {"moe.input_linear.weight": )" + shape +
            "}}}");
    EXPECT_THAT([&] { dequantize_checkpoint(Checkpoint::open(out_), back_); },
                fails_with(ErrorCode::InvalidFile, text));
    EXPECT_FALSE(fs::exists(back_));
  };
  expect_refused("[1, 4, 32]", "expected [4, 32] to fit");
  expect_refused("[1, -2, 32]", "config.json: sluice_expert_stacks: expected the shapes");
  expect_refused("null", "config.json: sluice_expert_stacks: expected the shapes");
}

TEST_F(Convert, AFailureRemovesTheFoldersThatItMade) {
  const Checkpoint source = model({random_layer("a", 1, 32), random_layer("b", 1, 32, NAN)});
  for (const WeightFormat format : {WeightFormat::NVFP4, WeightFormat::MXFP4}) {
    EXPECT_THAT([&] { quantize_checkpoint(source, out_, {.format = format}); },
                fails_with(ErrorCode::InvalidFile, "model.safetensors: tensor 'b.weight'"));
    EXPECT_FALSE(fs::exists(out_.parent_path()));
  }
}

TEST_F(Convert, AbandoningLeavesAnExistingFolderEmpty) {
  fs::create_directories(out_);
  const auto stop = [](int64_t done, int64_t total) {
    if (done == total) throw Error(ErrorCode::Io, "stop");
  };
  EXPECT_THAT(
      [&] { quantize_checkpoint(model({random_layer("a", 1, 32)}), out_, {.progress = stop}); },
      fails_with(ErrorCode::Io, "stop"));
  EXPECT_TRUE(fs::is_empty(out_));
}

}  // namespace
}  // namespace sluice
