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
