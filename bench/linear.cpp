#include "linear.hpp"

#include <algorithm>
#include <chrono>
#include <iostream>
#include <map>

#include "core/fail.hpp"
#include "cublas.hpp"
#include "data.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

double target_us(int64_t rows, double floor, double roof) {
  if (rows == 1) return 1.10 * floor + 0.5;
  if (rows <= 16) return 1.20 * floor + 1.5;
  return (rows <= 256 ? 1.35 : 1.15) * roof + 2;
}

/// Times cases of one shape after another. What several formats share is measured once.
class LinearSuite {
 public:
  LinearSuite(const Stream& stream, Report& report)
      : stream_(stream), report_(report), floor_(stream) {}

  void run(const LinearSpec& spec, const std::vector<int64_t>& row_counts) {
    const auto start = std::chrono::steady_clock::now();
    const LinearPlan plan(stream_, spec);
    const std::chrono::duration<double, std::milli> ready =
        std::chrono::steady_clock::now() - start;

    const auto& [format, n, k, activation] = spec.weight;
    require_memory(spec);
    const MatrixView matrix = random_weight(format, n, k);
    const std::vector<PackedWeight> weights = rotated_weights(stream_, matrix, {activation});
    for (const int64_t rows : row_counts) {
      const TensorView input = random_activations(stream_, activation, rows, k);
      const TensorView output = stream_.allocate(activation, {rows, n});
      stream_.fill_bytes(output, 0xFF);
      const double us = time_us(stream_, std::ssize(weights), [&](int copy) {
        plan.execute(stream_, {.input = input, .weight = weights[copy], .output = output});
      });
      if (const LinearError error = check_samples(stream_, input, matrix, output);
          !error.is_within_bound()) {
        throw std::runtime_error(concat("wrong output [", error.worst_row, ", ", error.worst_column,
                                        "] of ", spec.weight, " at ", rows, " rows"));
      }
      const double floor =
          floor_.read_us(stored_bytes(matrix) + input.size_bytes() + output.size_bytes());
      Row row{{"suite", "linear"}, {"format", name(format)}, {"m", rows}, {"n", n}, {"k", k},
              {"us", us},          {"floor_us", floor}};
      add_peers(row);
      row["plan_ms"] = ready.count();
      row["kernel"] = plan.describe(rows);
      report_.add(row);
    }
  }

 private:
  /// Two copies of the weight, here and for cuBLAS, and twice the operands for the floor.
  void require_memory(const LinearSpec& spec) const {
    const double n = spec.weight.n;
    const double k = spec.weight.k;
    const double needed = 8 * n * k + 8 * spec.max_rows * (n + k);
    const int64_t memory = stream_.context().properties().memory_bytes;
    if (needed > memory) {
      fail(ErrorCode::OutOfMemory, "shape: expected a case that fits in ", memory / 1e9,
           " GB, got one that needs ", needed / 1e9, " GB");
    }
  }

  /// The roof and most targets need cuBLAS too.
  void add_peers(Row& row) {
    if (!has_cublas_) return;
    try {
      const int64_t m = row["m"];
      const int64_t n = row["n"];
      const int64_t k = row["k"];
      constexpr int64_t kSide = 8192;
      const double us_per_product = cublas_us(kSide, kSide, kSide) / (kSide * kSide * kSide);
      const double floor = row["floor_us"];
      const double roof = std::max(floor, us_per_product * m * n * k);
      row["roof_us"] = roof;
      row["target_us"] = target_us(m, floor, roof);
      row["peers"]["cublas-bf16"] = cublas_us(m, n, k);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::MissingLibrary) throw;
      std::cerr << "No roofs or peers: " << error.what() << '\n';
      has_cublas_ = false;
    }
  }

  double cublas_us(int64_t m, int64_t n, int64_t k) {
    if (!cublas_) cublas_.emplace(stream_);
    double& us = cublas_times_[{m, n, k}];
    if (us == 0) us = cublas_->product_us(m, n, k);
    return us;
  }

  Stream stream_;
  Report& report_;
  Floor floor_;
  bool has_cublas_ = true;
  std::optional<Cublas> cublas_;
  std::map<std::array<int64_t, 3>, double> cublas_times_;
};

}  // namespace

void run_linear_suite(const Stream& stream, const LinearCases& cases, Report& report) {
  report.expect(std::ssize(cases.formats) * std::ssize(cases.shapes) * std::ssize(cases.rows));
  LinearSuite suite(stream, report);
  for (const WeightFormat format : cases.formats) {
    for (const auto& [n, k] : cases.shapes) {
      suite.run({.weight = {format, n, k, cases.activation},
                 .max_rows = *std::max_element(cases.rows.begin(), cases.rows.end()),
                 .portable = cases.portable},
                cases.rows);
    }
  }
}

}  // namespace sluice::bench
