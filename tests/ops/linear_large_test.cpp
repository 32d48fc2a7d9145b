// Sizes that only a GPU runs in reasonable time.

#include "formats/matrix_parts.hpp"
#include "ops/linear_fixture.hpp"

namespace sluice::test {
namespace {

class LinearLarge : public OnEveryPath {
 protected:
  [[nodiscard]] MatrixView repeated(MatrixView matrix, int64_t rows) const {
    const int64_t period = matrix.n();
    for_each_part(matrix, [&](const char*, TensorView& part) {
      if (part.rank() == 1) part = part.reshape({period, 1});
      part = repeat_rows(stream(), part, ceil_div(rows * part.shape[0], period));
    });
    return matrix;
  }

  /// Input and weight repeat. Their integer sums are exact, so every output must equal the
  /// reference's for the small GEMM. Compares the last `checked` rows.
  void expect_periodic(Pairing pairing, int64_t n, int64_t k,
                       std::initializer_list<int64_t> row_counts, int64_t checked) {
    constexpr int64_t kRows = 13;
    const int64_t channels = pairing.format == WeightFormat::FP8Block ? 3 * 128 : 5 * 8;
    Random random(n + k);
    LinearResult small{.weights = {integer_matrix(random, pairing.format, channels, k)}};
    add_input(random, small, pairing.activation, kRows, true);
    const TensorView exact = reference_output(small, DType::BF16);

    const PackedWeight weight = pack(stream(), repeated(small.weights[0], n), {pairing.activation});
    const LinearPlan plan = make_plan(weight, std::max(row_counts));
    for (const int64_t rows : row_counts) {
      const TensorView output = stream().allocate(DType::BF16, {rows, n});
      stream().fill_bytes(output, 0xFF);
      LinearOperands operands{.weight = weight, .output = output};
      if (small.input.is_set()) {
        operands.input = repeat_rows(stream(), small.input, rows);
      } else {
        operands.quantized_input = repeated(small.quantized_input, rows);
      }
      plan.execute(stream(), operands);
      const int64_t first = std::max<int64_t>(rows - checked, 0);
      const TensorView result = to_host(stream(), output.slice(0, first, rows));
      for (int64_t row = first; row < rows; ++row) {
        const auto* got = static_cast<const uint16_t*>(result.data) + (row - first) * n;
        const auto* right = static_cast<const uint16_t*>(exact.data) + row % kRows * channels;
        for (int64_t column = 0; column < n; column += channels) {
          ASSERT_TRUE(std::equal(got + column, got + std::min(column + channels, n), right))
              << "near [" << row << ", " << column << "] of " << output << ", K " << k << ", "
              << pairing << ", " << plan.describe(rows);
        }
      }
    }
  }
};

std::vector<Path> gpu_paths() {
  std::vector<Path> paths = all_paths_and_pairings();
  std::erase_if(paths, [](const Path& path) {
    const auto [format, activation] = path.pairing;
    const bool is_fp8 = format == WeightFormat::FP8 || format == WeightFormat::FP8Block;
    if (format == WeightFormat::MXFP4 && activation == DType::E4M3) return path.device.is_host();
    return path.device.is_host() || activation != (is_fp8 ? DType::E4M3 : DType::BF16);
  });
  return paths;
}
SLUICE_ON_PATHS(LinearLarge, gpu_paths());

// At 590 and 850 rows, the last round has slices that lie wholly past the input.
TEST_P(LinearLarge, EveryOutputOfModelShapesIsExact) {
  for (const auto& [n, k] : {std::pair{4096, 14336}, {5130, 2880}, {28672, 4096}}) {
    expect_periodic(GetParam().pairing, n, k,
                    {1, 5, 16, 31, 64, 90, 100, 170, 256, 300, 513, 590, 850, 1153}, 2048);
  }
}

TEST_P(LinearLarge, OffsetsPastTwoToThe31) {
  const Pairing pairing = GetParam().pairing;
  expect_periodic(pairing, 200, 8192, {300'000}, 20);    // In the input.
  expect_periodic(pairing, 8192, 64, {300'000}, 20);     // In the output.
  expect_periodic(pairing, 600'000, 8192, {1, 20}, 20);  // In the weight.
}

}  // namespace
}  // namespace sluice::test
