// Sizes that only a GPU runs in reasonable time.

#include "ops/linear_fixture.hpp"

namespace sluice::test {
namespace {

class LinearLarge : public OnEveryPath {
 protected:
  /// A device matrix that repeats the rows of a host one.
  [[nodiscard]] TensorView repeated(const TensorView& pattern, int64_t rows) const {
    TensorView all = stream().allocate(pattern.dtype, {rows, pattern.shape[1]});
    int64_t done = std::min(rows, pattern.shape[0]);
    stream().copy_blocking(all.slice(0, 0, done), pattern.slice(0, 0, done));
    for (; done < rows; done *= 2) {
      const int64_t count = std::min(done, rows - done);
      stream().copy(all.slice(0, done, done + count), all.slice(0, 0, count));
    }
    return all;
  }

  /// Input and weight repeat with prime periods. Their integer sums are exact, so every output must
  /// equal the reference's for the small product. Compares the last `checked` rows.
  void expect_periodic(int64_t n, int64_t k, std::initializer_list<int64_t> row_counts,
                       int64_t checked) {
    constexpr int64_t kRows = 13;
    constexpr int64_t kChannels = 37;
    Random random(n + k);
    MatrixView small = random_matrix(random, WeightFormat::NVFP4, kChannels, k);
    small.scales = generate_bytes(small.scales.shape, [&](int64_t) {
      return random.pick({0x40, 0x48});
    });
    small.global_scale = {};
    const TensorView pattern =
        generate(DType::BF16, {kRows, k}, [&](int64_t) { return random.between(-2, 2); });
    const Stream host = Context::host().create_stream();
    const PackedWeight plain = pack(host, small);
    const TensorView exact = host_tensor(DType::BF16, {kRows, kChannels});
    LinearPlan(host, {.weight = plain.spec(), .max_rows = kRows})
        .execute(host, {.input = pattern, .weight = plain, .output = exact});

    MatrixView large = small;
    large.codes = repeated(small.codes, n);
    large.scales = repeated(small.scales, n);
    const PackedWeight weight = pack(stream(), large);
    const LinearPlan plan = make_plan(weight, std::max(row_counts));
    for (const int64_t rows : row_counts) {
      const TensorView output = stream().allocate(DType::BF16, {rows, n});
      stream().fill_bytes(output, 0xFF);
      plan.execute(stream(),
                   {.input = repeated(pattern, rows), .weight = weight, .output = output});
      const int64_t first = std::max<int64_t>(rows - checked, 0);
      const TensorView result = to_host(stream(), output.slice(0, first, rows));
      for (int64_t row = first; row < rows; ++row) {
        const auto* got = static_cast<const uint16_t*>(result.data) + (row - first) * n;
        const auto* right = static_cast<const uint16_t*>(exact.data) + row % kRows * kChannels;
        for (int64_t column = 0; column < n; column += kChannels) {
          ASSERT_TRUE(std::equal(got + column, got + std::min(column + kChannels, n), right))
              << "near [" << row << ", " << column << "] of " << output << ", K " << k << ", "
              << plan.describe(rows);
        }
      }
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, LinearLarge,
                         testing::Values(Path{"Gpu", Device::cuda(0), false},
                                         Path{"GpuPortable", Device::cuda(0), true}),
                         [](const auto& info) { return info.param.name; });

TEST_P(LinearLarge, EveryOutputOfModelShapesIsExact) {
  for (const auto& [n, k] : {std::pair{4096, 14336}, {5120, 2880}, {28672, 4096}, {6150, 4112}}) {
    expect_periodic(n, k, {1, 5, 16, 31, 64, 100, 256, 300, 513, 600, 1100, 1153}, 2048);
  }
}

TEST_P(LinearLarge, OffsetsPastTwoToThe31) {
  expect_periodic(40, 8192, {300'000}, 20);     // In the input.
  expect_periodic(8192, 64, {300'000}, 20);     // In the output.
  expect_periodic(600'000, 8192, {1, 20}, 20);  // In the weight's bytes.
}

}  // namespace
}  // namespace sluice::test
