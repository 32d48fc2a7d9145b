// Another stream's wgmmas delay a GEMM's loads from shared memory, which TMA must not overtake.

#include "ops/attention_fixture.hpp"
#include "ops/bank_fixture.hpp"
#include "support/vectors.hpp"

namespace sluice::busy_neighbour_test {
namespace {

using namespace test;

/// A weight of this size stays in L2, so its stages are refilled early.
constexpr int64_t kSize = 4096;

class BusyNeighbourOnGpu : public OnGpu {
 protected:
  /// Verifies drafts over a few pages, with blocks that leave half of each SM free.
  [[nodiscard]] static Graph neighbour(const Stream& side) {
    constexpr int64_t kSequences = 16, kKeys = 2048, kPages = 64;
    const auto zeros = [&](const Dims& shape) {
      TensorView all = side.allocate(DType::BF16, shape);
      side.fill(all, 0);
      return all;
    };
    const Dims shape{8 * kSequences, 64, 128};
    AttentionOperands operands;
    operands.query = zeros(shape), operands.output = zeros(shape);
    operands.key = operands.value = zeros({kPages, 16, 8, 128});
    std::vector<int32_t> table(kSequences * kKeys / 16);
    for (size_t i = 0; i < table.size(); ++i) table[i] = static_cast<int32_t>(i % kPages);
    operands.page_table = device_vector(side, table).reshape({kSequences, kKeys / 16});
    operands.key_lengths = device_vector(side, std::vector<int32_t>(kSequences, kKeys));
    const AttentionPlan plan(side, {.query_heads = 64,
                                    .kv_heads = 8,
                                    .head_dim = 128,
                                    .max_tokens = shape[0],
                                    .max_batch = kSequences,
                                    .max_context = 2 * kKeys,
                                    .page_size = 16});
    return side.capture([&] {
      for (int i = 0; i < 24; ++i) plan.execute(side, operands);
    });
  }

  /// `multiply` writes one row, which must have the same bits as on an idle GPU.
  void expect_undisturbed(const std::function<void(const TensorView&)>& multiply) const {
    constexpr int64_t kCalls = 64;
    const TensorView output = stream().allocate(DType::BF16, {kCalls, kSize});
    const Graph calls = stream().capture([&] {
      for (int64_t call = 0; call < kCalls; ++call) multiply(output.slice(0, call, call + 1));
    });
    const auto bits = [&] {
      calls.launch(stream());
      return bytes_of(to_host(stream(), output));
    };
    const std::vector<uint8_t> alone = bits();
    const Stream side = context().create_stream();
    const Graph busy = neighbour(side);
    for (int round = 0; round < 20; ++round) {
      busy.launch(side);
      ASSERT_TRUE(bits() == alone) << "in round " << round;
    }
  }
};

TEST_F(BusyNeighbourOnGpu, ChangesNoBitOfADenseOrGroupedGemm) {
  for (const WeightFormat format : {WeightFormat::BF16, WeightFormat::NVFP4}) {
    SCOPED_TRACE(format);
    Random random(1);
    const MatrixView matrix = random_matrix(random, format, kSize, kSize);
    const TensorView input = to_device(stream(), random.normal(DType::BF16, {1, kSize}));

    const PackedWeight weight = pack(stream(), matrix);
    const LinearPlan linear(stream(), {.weight = weight.spec(), .max_rows = 1});
    expect_undisturbed([&](const TensorView& output) {
      linear.execute(stream(), {.input = input, .weight = weight, .output = output});
    });

    const PackedBank bank = pack_bank(stream(), std::vector{matrix});
    const IndexedPlan indexed(stream(), {.bank = bank.spec(), .max_groups = 1});
    const TensorView indices = to_device(stream(), integers({0}));
    expect_undisturbed([&](const TensorView& output) {
      indexed.execute(stream(), indices, {.input = input, .bank = bank, .output = output});
    });
  }
}

}  // namespace
}  // namespace sluice::busy_neighbour_test
