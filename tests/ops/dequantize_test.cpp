#include <cmath>

#include "formats/matrix_parts.hpp"
#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/stored_matrices.hpp"

namespace sluice::test {
namespace {

class Dequantize : public OnEveryContext {
 protected:
  [[nodiscard]] Values run(const MatrixView& input) const {
    const TensorView output = stream().allocate(DType::F32, {input.n(), input.k()});
    DequantizePlan(stream(), {input.format, DType::F32}).execute(stream(), {input, output});
    return values_of(to_host(stream(), output));
  }

  /// Calls `write` with an output amid other memory, which it must leave alone.
  [[nodiscard]] Values guarded(Random& random, DType dtype, const Dims& shape,
                               const std::function<void(const TensorView&)>& write) const {
    const int64_t margin = random.pick({1, 8, 8});
    const int64_t width = 2 * margin + round_up(shape[1], margin);
    const TensorView memory = stream().allocate(dtype, {shape[0] + 1, width});
    stream().fill(memory, 77);
    const TensorView output = memory.slice(0, 0, shape[0]).slice(1, margin, margin + shape[1]);
    write(output);
    Values values = values_of(to_host(stream(), output));
    stream().fill(output, 77);
    EXPECT_TRUE(same_values(values_of(to_host(stream(), memory)), Values(memory.size(), 77)));
    return values;
  }
};
SLUICE_ON_EVERY_CONTEXT(Dequantize);

TEST_P(Dequantize, EveryFormOfEveryFormatGivesTheHostsValues) {
  Random random(1);
  for (const WeightFormat format : kAllFormats) {
    for (int trial = 0; trial < (format == WeightFormat::INT4 ? 60 : 12); ++trial) {
      const MatrixView matrix = random_stored(random, format, random.pick({1, 7, 33, 131}),
                                              random.pick({1, 24, 131, 264, 544}));
      const DType dtype = random.pick({DType::BF16, DType::F16, DType::F32});
      const MatrixView input =
          random.coin() ? upload(stream(), matrix) : place(stream(), matrix, random.pick({0, 1}));
      const Values values =
          guarded(random, dtype, {matrix.n(), matrix.k()}, [&](const auto& output) {
            DequantizePlan(stream(), {format, dtype}).execute(stream(), {input, output});
          });
      ASSERT_TRUE(same_values(values, values_of(dequantize(matrix, dtype))))
          << format << " trial " << trial;
    }
  }
}

TEST_P(Dequantize, ThreadsWalkDownTallMatrices) {
  Random random(2);
  const MatrixView matrix = random_stored(random, WeightFormat::NVFP4, 9001, 512);
  EXPECT_TRUE(
      same_values(run(upload(stream(), matrix)), values_of(dequantize(matrix, DType::F32))));
}

TEST_P(Dequantize, SwizzledPaddingIsNeverRead) {
  const MatrixView matrix{.format = WeightFormat::NVFP4,
                          .codes = filled(DType::E2M1, {3, 48}, 1.5),
                          .scales = swizzle(filled(DType::E4M3, {3, 3}, 0x1p-9), 0x7F),
                          .scale_layout = ScaleLayout::Swizzled};
  EXPECT_EQ(run(upload(stream(), matrix)), Values(3 * 48, 0x1.8p-9));
}

TEST_P(Dequantize, AnAwqZeroOfZeroLeavesItsNeighboursAlone) {
  const MatrixView matrix = int4_matrix(
      Int4Layout::AWQ, 8, 1, 128, [](int64_t, int64_t) { return 3; },
      [](int64_t row, int64_t) { return row == 2 ? 0 : 8; }, [](int64_t, int64_t) { return 0.5; });
  EXPECT_EQ(run(upload(stream(), matrix)), (Values{-2.5, -2.5, 1.5, -2.5, -2.5, -2.5, -2.5, -2.5}));
}

TEST_P(Dequantize, AGptqZeroOfZeroLeavesItsNeighboursAlone) {
  const MatrixView matrix = int4_matrix(
      Int4Layout::GPTQ, 16, 8, 128, [](int64_t, int64_t) { return 3; },
      [](int64_t row, int64_t) { return row == 2 || row == 7 ? 0 : 8; },
      [](int64_t, int64_t) { return 0.5; });
  ASSERT_EQ(*static_cast<const uint32_t*>(matrix.zeros.data), 0xF7776F77);
  Values expected(16 * 8, -2.5);
  for (const int row : {2, 7}) std::fill_n(expected.begin() + 8 * row, 8, 1.5);
  EXPECT_EQ(run(upload(stream(), matrix)), expected);
}

TEST_P(Dequantize, RefusesBadOperands) {
  const DequantizePlan plan(stream(), {WeightFormat::FP8});
  const MatrixView input = upload(
      stream(), {WeightFormat::FP8, filled(DType::E4M3, {4, 8}, 1), filled(DType::F32, {4}, 1)});
  const TensorView output = stream().allocate(DType::BF16, {4, 8});
  const auto refuses = [&](const DequantizeOperands& operands, const char* text) {
    EXPECT_THAT([&] { plan.execute(stream(), operands); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses({{WeightFormat::BF16, output}, output}, "input: expected fp8[rows, k], got bf16");
  refuses({{WeightFormat::FP8, input.codes}, output}, "input.scales: expected one or 4");
  refuses({input, output.slice(0, 0, 3)}, "output: expected bf16[4, 8], got bf16[3, 8]");
  refuses({{WeightFormat::FP8, input.codes, output.reshape({32}).slice(0, 28, 32)}, output},
          "overlaps input");
  MatrixView elsewhere = input;
  elsewhere.scales.device = Device::cuda(7);
  EXPECT_THAT(
      [&] {
        plan.execute(stream(), {elsewhere, output});
      },
      fails_with(ErrorCode::ContextMismatch, "input.scales: expected it on"));
  EXPECT_THAT(
      [&] {
        DequantizePlan(stream(), {WeightFormat::FP8, DType::I32});
      },
      fails_with(ErrorCode::InvalidArgument, "output: expected bf16, f16 or f32"));
  plan.execute(stream(), {slice_rows(input, 0, 0), output.slice(0, 0, 0)});
}

using Embedding = Dequantize;
SLUICE_ON_EVERY_CONTEXT(Embedding);

TensorView ids_of(DType dtype, const std::vector<int64_t>& ids) {
  const int64_t width = byte_size(dtype, 1);
  return generate_bytes({std::ssize(ids) * width},
                        [&](int64_t i) { return ids[i / width] >> i % width * 8; })
      .reinterpret(dtype, {std::ssize(ids)});
}

TEST_P(Embedding, TakesRowsOfEveryFormatAndZerosForBadIds) {
  Random random(3);
  for (const WeightFormat format : kAllFormats) {
    for (int trial = 0; trial < 9; ++trial) {
      const MatrixView table = random_stored(random, format, 136, random.pick({5, 64, 136}));
      const DType id_type = std::array{DType::I32, DType::U32, DType::I64}[trial % 3];
      const int64_t far = id_type == DType::I64 ? int64_t{1} << 32 : INT32_MIN;
      const std::vector<int64_t> ids = {135, 0, -1, 136, far, 135, random.between(0, 135)};
      const DType dtype = random.pick({DType::BF16, DType::F32});

      const int64_t k = table.k();
      const Values rows = values_of(dequantize(table, dtype));
      Values expected(ids.size() * k);
      for (const int i : {0, 1, 5, 6}) std::copy_n(&rows[ids[i] * k], k, &expected[i * k]);
      const Values values = guarded(random, dtype, {7, k}, [&](const TensorView& output) {
        EmbeddingPlan(stream(), {.format = format, .output = dtype, .poll_faults = true})
            .execute(stream(),
                     {upload(stream(), table), to_device(stream(), ids_of(id_type, ids)), output});
      });
      ASSERT_TRUE(same_values(values, expected)) << format << " trial " << trial;
    }
  }
}

TEST_P(Embedding, NoIdIsARowOfAnEmptyTable) {
  const TensorView output = to_device(stream(), filled(DType::BF16, {1, 8}, 1));
  EmbeddingPlan(stream(), {.poll_faults = true})
      .execute(stream(), {{.codes = stream().allocate(DType::BF16, {0, 8})},
                          to_device(stream(), ids_of(DType::I32, {0})),
                          output});
  EXPECT_EQ(values_of(to_host(stream(), output)), Values(8, 0));
}

TEST_P(Embedding, AGraphFollowsItsIdsAndKeepsItsTable) {
  const TensorView ids = stream().allocate(DType::I32, {2});
  const TensorView output = stream().allocate(DType::BF16, {2, 8});
  const Graph graph = [&] {
    const EmbeddingPlan plan(stream(), {});
    const MatrixView table =
        upload(stream(), {.codes = generate(DType::BF16, {4, 8}, [](int64_t i) { return i / 8; })});
    return stream().capture([&] { plan.execute(stream(), {table, ids, output}); });
  }();
  stream().fill(stream().allocate(DType::BF16, {4, 8}), 9);
  for (const int id : {3, 1}) {
    stream().fill(ids, id);
    graph.launch(stream());
    EXPECT_EQ(values_of(to_host(stream(), output)), Values(16, id));
  }
}

TEST_P(Embedding, RefusesBadIds) {
  const EmbeddingPlan plan(stream(), {});
  const MatrixView table{.codes = stream().allocate(DType::BF16, {4, 8})};
  const TensorView output = stream().allocate(DType::BF16, {2, 8});
  const auto refuses = [&](const TensorView& ids, const char* text) {
    EXPECT_THAT(
        [&] {
          plan.execute(stream(), {table, ids, output});
        },
        fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses({}, "ids: expected i32, u32 or i64[tokens], got none");
  refuses(stream().allocate(DType::F32, {2}), "got f32[2]");
  refuses(stream().allocate(DType::I32, {3}), "output: expected bf16[3, 8]");
  refuses(output.reinterpret(DType::I32, {8}).slice(0, 0, 2), "overlaps ids");
}

TEST_P(Dequantize, AGroupIndexThatBecomesNoGroupGivesNan) {
  const Table one = [](int64_t, int64_t) { return 1; };
  MatrixView matrix = upload(stream(), int4_matrix(Int4Layout::GPTQ, 1, 8, 4, one, {}, one));
  matrix.group_index = to_device(stream(), ids_of(DType::I32, {0, 0, 0, 0, 1, 1, 1, 1}));
  const TensorView output = stream().allocate(DType::F32, {1, 8});
  const DequantizePlan plan(stream(), {WeightFormat::INT4, DType::F32});
  const Graph graph = stream().capture([&] { plan.execute(stream(), {matrix, output}); });
  stream().copy_blocking(matrix.group_index, ids_of(DType::I32, {0, 1, 2, -1, 0, 0, 0, 0}));
  graph.launch(stream());
  EXPECT_TRUE(
      same_values(values_of(to_host(stream(), output)), {-7, -7, NAN, NAN, -7, -7, -7, -7}));
}

}  // namespace
}  // namespace sluice::test
