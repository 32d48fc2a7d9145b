#include "tune.hpp"

#include "core/fail.hpp"
#include "data.hpp"
#include "fit.hpp"
#include "ops/linear/schedule.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

void sweep_problem(const Stream& stream, const LinearSpec& spec, const MatrixView& matrix,
                   const std::vector<PackedWeight>& weights, Report& report) {
  const DeviceProperties device = stream.context().properties();
  gemm::Problem problem = problem_of(spec, device);
  problem.rows = static_cast<int>(spec.max_rows);
  const std::vector<device::Tiling> tilings = gemm::candidate_tilings(problem, device);
  report.expect(std::ssize(tilings));

  // All at once, on all cores: execute_with_tiling would compile them one by one.
  std::vector<BuiltinKernel> kernels;
  kernels.reserve(tilings.size());
  for (const device::Tiling& tiling : tilings) {
    kernels.push_back(gemm::gemm_kernel(tiling, gemm_types(spec)));
  }
  precompile_builtins(kernels, device);

  LinearOperands operands = random_operands(stream, weights[0], spec.max_rows);
  for (const device::Tiling& tiling : tilings) {
    const auto enqueue = [&](int copy) {
      operands.weight = weights[copy];
      execute_with_tiling(stream, spec, tiling, device.multiprocessors, operands);
    };
    enqueue(0);  // Loads the kernel before the capture.
    stream.fill_bytes(operands.output, 0xFF);
    const double us = time_us(stream, std::ssize(weights), enqueue);
    const Row row = sweep_row(spec.weight, {problem, tiling, device.multiprocessors, us});
    if (!check_samples(stream, operands, matrix).is_within_bound()) {
      throw std::runtime_error(concat("wrong output of ", row.dump()));
    }
    report.add(row);
  }
}

}  // namespace

void sweep_tilings(const Stream& stream, const LinearCases& cases, Report& report) {
  for (LinearSpec spec : cases.specs()) {
    const WeightSpec& weight = spec.weight;
    require_memory(stream,
                   12.0 * weight.n * weight.k + 4.0 * spec.max_rows * (weight.n + weight.k));
    const MatrixView matrix = random_weight(weight.format, weight.n, weight.k);
    const std::vector<PackedWeight> weights = rotated_weights(stream, matrix, {weight.activation});
    for (const int64_t rows : cases.rows) {
      spec.max_rows = rows;
      sweep_problem(stream, spec, matrix, weights, report);
    }
  }
}

}  // namespace sluice::bench
