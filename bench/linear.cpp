#include "linear.hpp"

#include <algorithm>
#include <chrono>

#include "core/fail.hpp"
#include "cublas.hpp"
#include "data.hpp"
#include "formats/matrix_parts.hpp"
#include "timing.hpp"
#include "weights/pack/weight_spec.hpp"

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
      : stream_(stream), report_(report), floor_(stream), cublas_(Cublas::if_present(stream)) {}

  void run(const LinearSpec& spec, const LinearCases& cases) {
    // Two copies of the weight, here and for cuBLAS, and twice the operands for the floor.
    require_memory(stream_, 16.0 * spec.weight.n * spec.weight.k +
                                8.0 * spec.max_rows * (spec.weight.n + spec.weight.k));
    const auto start = std::chrono::steady_clock::now();
    const LinearPlan plan(stream_, spec);
    const std::chrono::duration<double, std::milli> ready =
        std::chrono::steady_clock::now() - start;
    std::optional<LinearPlan> invariant;
    if (cases.invariant) {
      LinearSpec other = spec;
      other.batch_invariant = true;
      invariant.emplace(stream_, other);
    }

    const WeightSpec& weight = spec.weight;
    const MatrixView matrix = random_weight(weight.format, weight.n, weight.k);
    const std::vector<PackedWeight> weights = rotated_weights(stream_, matrix, {weight.activation});
    for (const int64_t rows : cases.rows) {
      LinearOperands operands = random_operands(stream_, weights[0], rows);
      const double us = checked_us(plan, operands, weights, matrix);
      const int64_t input_bytes = operands.input.is_set() ? operands.input.size_bytes()
                                                          : stored_bytes(operands.quantized_input);
      const double floor =
          floor_.read_us(stored_bytes(matrix) + input_bytes + operands.output.size_bytes());
      Row row{{"suite", "linear"}, {"format", TimedFormat::of(weight).name()},
              {"m", rows},         {"n", weight.n},
              {"k", weight.k},     {"us", us},
              {"floor_us", floor}};
      add_peers(row, weight);
      if (invariant) add_invariant_time(row, checked_us(*invariant, operands, weights, matrix));
      row["plan_ms"] = ready.count();
      row["kernel"] = plan.describe(rows);
      report_.add(row);
    }
  }

 private:
  [[nodiscard]] double checked_us(const LinearPlan& plan, LinearOperands operands,
                                  const std::vector<PackedWeight>& weights,
                                  const MatrixView& matrix) const {
    stream_.fill_bytes(operands.output, 0xFF);
    const double us = time_us(stream_, std::ssize(weights), [&](int copy) {
      operands.weight = weights[copy];
      plan.execute(stream_, operands);
    });
    if (const LinearError error = check_samples(stream_, operands, matrix);
        !error.is_within_bound()) {
      throw std::runtime_error(concat("wrong output [", error.worst_row, ", ", error.worst_column,
                                      "] of ", plan.spec().weight, " at ", operands.output.shape[0],
                                      " rows"));
    }
    return us;
  }

  /// The roof and most targets need cuBLAS too.
  void add_peers(Row& row, const WeightSpec& weight) {
    if (!cublas_) return;
    using Kind = Cublas::Kind;
    const int64_t m = row["m"];
    const bool is_fp8 = weight.activation == DType::E4M3;
    const double floor = row["floor_us"];
    const double roof =
        std::max(floor, cublas_->roof_us(weight.activation, 1.0 * m * weight.n * weight.k));
    row["roof_us"] = roof;
    // From 64 rows, W4A8 has its target from a peer in Python.
    if (!is_w4a8(weight) || m < 64) row["target_us"] = target_us(m, floor, roof);
    row["peers"] = Row::object();
    const auto add = [&](const char* peer, Kind kind) {
      if (const double us = cublas_->gemm_us(kind, m, weight.n, weight.k); us > 0)
        row["peers"][peer] = us;
    };
    add("cublas-bf16", Kind::BF16);
    if (is_fp8 && weight.format == WeightFormat::FP8) add("cublas-fp8", Kind::Fp8ByRow);
    if (is_fp8 && weight.format == WeightFormat::FP8Block)
      add("cublas-fp8-block", Kind::Fp8ByBlock);
  }

  Stream stream_;
  Report& report_;
  Floor floor_;
  std::optional<Cublas> cublas_;
};

}  // namespace

std::vector<LinearSpec> LinearCases::specs() const {
  std::vector<LinearSpec> specs;
  for (const TimedFormat format : formats) {
    for (const auto& [n, k] : shapes) {
      specs.push_back(
          {.weight = {.format = format.weights,
                      .n = n,
                      .k = k,
                      .activation = activation.value_or(format.activation()),
                      .group_size =
                          format.weights == WeightFormat::INT4 ? std::min<int64_t>(128, k) : 0},
           .max_rows = std::ranges::max(rows),
           .portable = portable});
    }
  }
  return specs;
}

void run_linear_suite(const Stream& stream, const LinearCases& cases, Report& report) {
  report.expect(std::ssize(cases.formats) * std::ssize(cases.shapes) * std::ssize(cases.rows));
  LinearSuite suite(stream, report);
  for (const LinearSpec& spec : cases.specs()) suite.run(spec, cases);
}

}  // namespace sluice::bench
