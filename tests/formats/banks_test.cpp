#include "sluice/formats/convert.hpp"
#include "sluice/formats/shard.hpp"
#include "support/expect_error.hpp"
#include "support/safetensors_bytes.hpp"
#include "support/temp_folder.hpp"

namespace sluice {
namespace {

using test::bytes_of;
using test::fails_with;
using testing::ElementsAre;
using testing::IsEmpty;

class Banks : public testing::Test {
 protected:
  [[nodiscard]] Checkpoint open(const std::vector<test::RawTensor>& tensors) const {
    folder_.write("model.safetensors", test::safetensors_bytes(tensors));
    return Checkpoint::open(folder_.path());
  }

  static std::vector<double> row_of(const MatrixView& matrix, int64_t row) {
    std::vector<double> values(matrix.k());
    decode_row(matrix, row, values);
    return values;
  }

  static test::RawTensor one_value(const std::string& layer, float value) {
    return {layer + ".weight", "F32", "[1,1]", bytes_of<float>({value})};
  }

  /// 0, 1, 2 and so on.
  static std::string counting(size_t count) {
    std::vector<float> values;
    while (values.size() < count) values.push_back(static_cast<float>(values.size()));
    return bytes_of(values);
  }

  test::TempFolder folder_;
};

TEST_F(Banks, RanksShareTheExpertsInOrder) {
  std::vector<test::RawTensor> tensors;
  tensors.reserve(5);
  for (int index = 0; index < 5; ++index) {
    tensors.push_back(one_value("m.experts." + std::to_string(index) + ".up", index));
  }
  const Checkpoint checkpoint = open(tensors);
  const auto share = [&](int rank) {
    std::vector<double> values;
    for (const MatrixView& expert : shard_experts(checkpoint, "m.experts.up", {rank, 2})) {
      values.push_back(row_of(expert, 0)[0]);
    }
    return values;
  };
  EXPECT_THAT(share(0), ElementsAre(0, 1, 2));
  EXPECT_THAT(share(1), ElementsAre(3, 4));
}

TEST_F(Banks, SeparateExpertsAreInNumericOrder) {
  std::vector<test::RawTensor> tensors{one_value("m.shared_experts.up", -1)};
  for (int index = 0; index < 11; ++index) {
    tensors.push_back(one_value("m.experts." + std::to_string(index) + ".up", index));
  }
  const Checkpoint checkpoint = open(tensors);
  EXPECT_THAT(checkpoint.bank_names(), ElementsAre("m.experts.up"));
  EXPECT_EQ(checkpoint.bank_info("m.experts.up").experts, 11);
  EXPECT_THAT(row_of(checkpoint.expert("m.experts.up", 10), 0), ElementsAre(10));
  EXPECT_THAT(
      [&] { (void)checkpoint.expert("m.experts.up", 11); },
      fails_with(ErrorCode::InvalidArgument, "one of the 11 experts of 'm.experts.up', got 11"));
  EXPECT_THAT([&] { (void)checkpoint.bank_info("m"); },
              fails_with(ErrorCode::InvalidArgument, "no bank"));
}

TEST_F(Banks, AGapOrAnUnlikeExpertMakesNoBank) {
  EXPECT_THAT(open({one_value("experts.0.up", 0), one_value("experts.2.up", 0)}).bank_names(),
              IsEmpty());
  EXPECT_THAT(open({one_value("experts.0.up", 0), {"experts.1.up.weight", "F16", "[1,1]", "xy"}})
                  .bank_names(),
              IsEmpty());
}

TEST_F(Banks, TheShapesOfStackedExpertsTellWhichAxisIsK) {
  const auto second_row = [&](const char* gate_up, const char* down) {
    const Checkpoint checkpoint = open({{"experts.gate_up_proj", "F32", gate_up, counting(8)},
                                        {"experts.down_proj", "F32", down, counting(4)}});
    EXPECT_EQ(checkpoint.bank_info("experts.down_proj").k, 1);
    return row_of(checkpoint.expert("experts.gate_up_proj", 1), 1);
  };
  EXPECT_THAT(second_row("[2,2,2]", "[2,2,1]"), ElementsAre(6, 7));
  EXPECT_THAT(second_row("[2,2,2]", "[2,1,2]"), ElementsAre(5, 7));
}

TEST_F(Banks, OnlyTheModelsTypeTellsTheAxesOfExpertsWithNoGate) {
  const std::vector<test::RawTensor> stacks{{"experts.up_proj", "F32", "[2,3,2]", counting(12)},
                                            {"experts.down_proj", "F32", "[2,2,3]", counting(12)}};
  EXPECT_THAT(open(stacks).bank_names(), IsEmpty());
  folder_.write("config.json", R"({"model_type":"nemotron_h"})");
  const Checkpoint checkpoint = open(stacks);
  EXPECT_THAT(row_of(checkpoint.expert("experts.up_proj", 1), 1), ElementsAre(8, 9));
  EXPECT_THAT(row_of(checkpoint.expert("experts.down_proj", 1), 1), ElementsAre(9, 10, 11));
}

TEST_F(Banks, GptOssBlocksAreMxfp4UnderBothNames) {
  folder_.write("config.json", R"({"quantization_config":{"quant_method":"mxfp4"}})");
  for (const std::string name : {"up_", "up."}) {
    // Each row is 1, 1.5, 1, 1.5 and so on, under scales of 1, 2, 4 and 8.
    const Checkpoint checkpoint =
        open({{name + "blocks", "U8", "[2,2,1,16]", std::string(64, 0x32)},
              {name + "scales", "U8", "[2,2,1]", "\x7F\x80\x81\x82"}});
    EXPECT_EQ(checkpoint.scheme(), "mxfp4");
    EXPECT_EQ(row_of(checkpoint.expert("up", 1), 0)[1], 6);

    const test::TempFolder out;
    dequantize_checkpoint(checkpoint, out.path(), {.dtype = DType::F32});
    const Checkpoint plain = Checkpoint::open(out.path());
    EXPECT_THAT(plain.tensor_names(), ElementsAre("up"));
    const TensorView all = plain.tensor("up");
    EXPECT_EQ(all.shape, name == "up_" ? Dims({2, 32, 2}) : Dims({2, 2, 32}));
    EXPECT_EQ(row_of({WeightFormat::F32, all.reshape({2, 64})}, 1)[1], name == "up_" ? 8 : 6);
  }
}

TEST_F(Banks, BlocksThatDoNotFitTheirScalesAreRefused) {
  const test::RawTensor blocks{"up_blocks", "U8", "[1,1,1,16]", std::string(16, 0)};
  const auto expect_refused = [&](const std::vector<test::RawTensor>& tensors, const char* text) {
    EXPECT_THAT([&] { (void)open(tensors); }, fails_with(ErrorCode::InvalidFile, text));
  };
  expect_refused({blocks}, "expected U8 scales [1, 1, 1] in 'up_scales', got none");
  expect_refused({blocks, {"up_scales", "U8", "[1,1,2]", "xy"}}, "in 'up_scales', got U8");
  expect_refused({{"up_blocks", "U8", "[1,1,2,8]", blocks.bytes}}, "[experts, N, K/32, 16]");
  expect_refused({{"up_blocks", "U8", "[999999999,0,1,16]", ""}}, "no empty axis");
}

}  // namespace
}  // namespace sluice
