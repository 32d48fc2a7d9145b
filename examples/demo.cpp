// Quantises a weight to NVFP4, packs it, plans a GEMM, and replays it as a graph.

#include <chrono>
#include <iostream>
#include <random>
#include <vector>

#include "sluice/sluice.hpp"

using sluice::DType;

namespace {

sluice::TensorView host_matrix(int64_t rows, int64_t columns) {
  return sluice::Context::host().create_stream().allocate(DType::BF16, {rows, columns});
}

sluice::TensorView random_matrix(int64_t rows, int64_t columns) {
  std::mt19937 random(rows);
  std::normal_distribution<double> normal;
  std::vector<double> values(rows * columns);
  for (double& value : values) value = normal(random);
  sluice::TensorView matrix = host_matrix(rows, columns);
  sluice::encode(DType::BF16, values, matrix.data);
  return matrix;
}

}  // namespace

int main() try {
  const bool has_gpu = sluice::device_count() > 0;
  const auto context = has_gpu ? sluice::Context::cuda(0) : sluice::Context::host();
  const auto stream = context.create_stream();
  std::cout << (has_gpu ? "Running on the GPU: " + context.properties().name
                        : "No GPU was found: running on the host, through the fp64 reference")
            << '\n';

  constexpr int64_t kRows = 4;
  constexpr int64_t kN = 2048;
  constexpr int64_t kK = 2880;
  const auto matrix =
      sluice::quantize({.codes = random_matrix(kN, kK)}, sluice::WeightFormat::NVFP4);
  const auto weight = sluice::pack(stream, matrix);
  const sluice::LinearPlan plan(stream, {.weight = weight.spec(), .max_rows = 16});

  const auto input = random_matrix(kRows, kK);
  const auto x = stream.allocate(DType::BF16, {kRows, kK});
  const auto y = stream.allocate(DType::BF16, {kRows, kN});
  stream.copy_blocking(x, input);

  const int gemms = has_gpu ? 1000 : 2;
  const auto graph = stream.capture([&] {
    for (int i = 0; i < gemms; ++i) {
      plan.execute(stream, {.input = x, .weight = weight, .output = y});
    }
  });
  graph.launch(stream);
  stream.synchronize();
  const auto start = std::chrono::steady_clock::now();
  graph.launch(stream);
  stream.synchronize();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;

  const auto output = host_matrix(kRows, kN);
  stream.copy_blocking(output, y);
  const auto error = sluice::check_linear({.input = input, .weights = {matrix}, .output = output});
  std::cout << "GEMM     " << x << " by " << weight.spec() << '\n'
            << "Kernel   " << plan.describe(kRows) << '\n'
            << "Time     " << time.count() / gemms << " us, in a graph of " << gemms << '\n'
            << "Error    " << error.relative_norm << " against fp64, "
            << (error.is_within_bound() ? "within" : "OUTSIDE") << " the bound\n";
  return error.is_within_bound() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
