// Packing in place and in the caller's memory, and its inverse.

#include "ops/linear_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

class Repack : public OnEveryContext {
 protected:
  /// A weight's matrices: one, or with gating a gate and an up. N and K end inside a tile.
  std::vector<MatrixView> matrices_for(const WeightSpec& kind) {
    WeightSpec spec = kind;
    spec.n = kind.format == WeightFormat::FP8Block ? 192 : 40;
    spec.k = kind.group_size != 0 ? 3 * kind.group_size : 160;
    std::vector all{matrix_for(random, spec)};
    if (kind.gating != Gating::Halves) return all;
    all.push_back(matrix_for(random, spec));
    all[1].group_index = all[0].group_index;
    return all;
  }

  /// The same matrices on the stream's device, with other codes.
  std::vector<MatrixView> blank_copies(std::vector<MatrixView> matrices) {
    for (MatrixView& matrix : matrices) {
      matrix.codes = stream().allocate(matrix.codes.dtype, matrix.codes.shape);
      stream().fill_bytes(matrix.codes, 0x5A);
    }
    return matrices;
  }

  void expect_same_values(std::vector<MatrixView> got, const std::vector<MatrixView>& expected) {
    for (size_t i = 0; i < got.size(); ++i) {
      got[i].codes = to_host(stream(), got[i].codes);
      EXPECT_EQ(values_of(dequantize(got[i], DType::F32)),
                values_of(dequantize(expected[i], DType::F32)));
    }
  }

  Random random{14};
};
SLUICE_ON_EVERY_CONTEXT(Repack);

TEST_P(Repack, UnpackingGivesBackEveryKindOfWeight) {
  for (WeightSpec kind : all_weight_kinds()) {
    for (const Gating gating : {Gating::None, Gating::Halves, Gating::Interleaved}) {
      kind.gating = gating;
      const std::vector<MatrixView> matrices = matrices_for(kind);
      const PackedWeight weight = pack(stream(), matrices, {kind.activation, gating});
      SCOPED_TRACE(testing::Message() << weight.spec());
      const std::vector<MatrixView> copies = blank_copies(matrices);
      unpack(stream(), weight, copies);
      expect_same_values(copies, matrices);
    }
  }
}

TEST_P(Repack, OneMatrixOfABankChangesAlone) {
  for (const WeightSpec& kind : all_weight_kinds()) {
    std::vector<MatrixView> matrices(3);
    std::ranges::generate(matrices, [&] { return matrices_for(kind)[0]; });
    const PackedBank bank = pack_bank(stream(), matrices, {kind.activation});
    SCOPED_TRACE(testing::Message() << bank.spec());
    matrices[1] = matrices_for(kind)[0];
    repack(stream(), bank, 1, {matrices[1]});
    const std::vector<MatrixView> copies = blank_copies(matrices);
    for (int index = 0; index < 3; ++index) unpack(stream(), bank, index, {copies[index]});
    expect_same_values(copies, matrices);
  }
}

TEST_P(Repack, AGraphSeesTheNewWeightInTheCallersMemory) {
  for (const WeightSpec& kind : all_weight_kinds()) {
    if (kind.activation != DType::BF16) continue;
    std::vector<MatrixView> matrices = matrices_for(kind);
    const WeightSpec spec = pack(stream(), matrices).spec();
    SCOPED_TRACE(testing::Message() << spec);
    const TensorView bytes = stream().allocate(DType::U8, {packed_bytes(spec, stream().device())});
    stream().fill_bytes(bytes, 0);
    const PackedWeight weight(spec, bytes);
    repack(stream(), weight, matrices);
    const LinearPlan plan(stream(), {.weight = spec, .max_rows = 3});
    const TensorView input = random.normal(DType::BF16, {3, spec.k});
    const LinearOperands call{.input = to_device(stream(), input),
                              .weight = weight,
                              .output = stream().allocate(DType::BF16, {3, spec.n})};
    const Graph graph = stream().capture([&] { plan.execute(stream(), call); });
    graph.launch(stream());
    matrices = matrices_for(kind);
    repack(stream(), weight, matrices);
    graph.launch(stream());
    expect_within_bound(
        {.input = input, .weights = matrices, .output = to_host(stream(), call.output)});
  }
}

TEST_P(Repack, WhatDoesNotFitIsRefusedAndChangesNothing) {
  const std::vector matrices{random_matrix(random, WeightFormat::NVFP4, 32, 64)};
  const PackedWeight weight = pack(stream(), matrices);
  const PackedBank bank = pack_bank(stream(), matrices);
  const auto repacks = [&](WeightFormat format, int64_t n) {
    return [&, format, n] { repack(stream(), weight, {random_matrix(random, format, n, 64)}); };
  };
  EXPECT_THAT(repacks(WeightFormat::NVFP4, 48), refuses("matrices: expected nvfp4[32, 64]"));
  EXPECT_THAT(repacks(WeightFormat::MXFP4, 32), refuses("got mxfp4[32, 64]"));
  EXPECT_THAT([&] { repack(stream(), bank, 1, matrices); }, refuses("index: expected"));
  EXPECT_THAT([&] { PackedWeight(weight.spec(), stream().allocate(DType::U8, {64})); },
              refuses("bytes: expected u8["));
  const std::vector<MatrixView> copies = blank_copies(matrices);
  unpack(stream(), weight, copies);
  expect_same_values(copies, matrices);
}

}  // namespace
}  // namespace sluice::test
