#include "cliffs.hpp"

#include <algorithm>

#include "attention.hpp"
#include "core/fail.hpp"
#include "core/sizes.hpp"
#include "data.hpp"
#include "formats/matrix_parts.hpp"
#include "moe_case.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

constexpr double kCliffRatio = 1.25;

/// A plan and its operands, to be timed at any row count.
class TimedLinear {
 public:
  TimedLinear(const Stream& stream, const LinearSpec& spec)
      : stream_(stream),
        plan_(stream, spec),
        matrix_(random_weight(spec.weight.format, spec.weight.n, spec.weight.k)),
        weights_(rotated_weights(stream, matrix_, {spec.weight.activation})),
        all_(random_operands(stream, weights_[0], spec.max_rows)) {}

  [[nodiscard]] double us(int64_t rows, decltype(time_us) timer = time_us) const {
    LinearOperands operands = first_rows(rows);
    return timer(stream_, static_cast<int>(weights_.size()), [&](int copy) {
      operands.weight = weights_[copy];
      plan_.execute(stream_, operands);
    });
  }

  [[nodiscard]] double checked_us(int64_t rows) const {
    stream_.fill_bytes(all_.output, 0xFF);
    const double time = us(rows);
    if (!check_samples(stream_, first_rows(rows), matrix_).is_within_bound())
      throw std::runtime_error(concat("wrong output of ", name(rows)));
    return time;
  }

  [[nodiscard]] std::string name(int64_t rows) const {
    const WeightSpec& weight = plan_.spec().weight;
    return concat(TimedFormat::of(weight).name(), " ", weight.n, "x", weight.k, ", M = ", rows);
  }

 private:
  [[nodiscard]] LinearOperands first_rows(int64_t rows) const {
    LinearOperands operands = all_;
    operands.output = all_.output.slice(0, 0, rows);
    if (all_.input.is_set()) {
      operands.input = all_.input.slice(0, 0, rows);
    } else {
      operands.quantized_input = slice_rows(all_.quantized_input, 0, rows);
    }
    return operands;
  }

  Stream stream_;
  LinearPlan plan_;
  MatrixView matrix_;
  std::vector<PackedWeight> weights_;
  LinearOperands all_;
};

struct NamedTime {
  std::string name;
  double us;
};

Row cliff_row(const char* suite, const NamedTime& call, const NamedTime& neighbour) {
  return {{"suite", suite},
          {"case", call.name},
          {"us", call.us},
          {"neighbour", neighbour.name},
          {"neighbour_us", neighbour.us},
          {"ratio", call.us / neighbour.us}};
}

NamedTime time_linear(const TimedLinear& linear, int64_t rows) {
  return {linear.name(rows), linear.checked_us(rows)};
}

NamedTime time_norm(const Stream& stream, int64_t rows, int64_t k) {
  const int copies = rotation_count(4 * rows * k);
  const TensorView inputs = random_activations(stream, DType::BF16, copies * rows, k);
  const TensorView outputs = stream.allocate(DType::BF16, inputs.shape);
  const RmsNormPlan plan(stream, {.k = k, .max_rows = rows});
  return {concat("RMS norm, ", rows, " rows of ", k), time_us(stream, copies, [&](int copy) {
            plan.execute(stream, {.input = inputs.slice(0, copy * rows, (copy + 1) * rows),
                                  .output = outputs.slice(0, copy * rows, (copy + 1) * rows)});
          })};
}

NamedTime time_experts(const Stream& stream, DType activation) {
  constexpr int64_t kTokens = 4096;
  const MoeLayers layers(stream, WeightFormat::NVFP4, activation, {128, 2048, 768, 8});
  const MoePlan plan(stream, layers.spec(kTokens));
  const std::vector<MoeOperands> calls = layers.calls(kTokens).operands;
  return {concat("MoE 128/2048/768/8, nvfp4 by ", activation, ", M = ", kTokens),
          time_us(stream, static_cast<int>(calls.size()),
                  [&](int copy) { plan.execute(stream, calls[copy]); })};
}

/// A call of a sweep, and its rough time.
struct SweptCall {
  const TimedLinear* linear;
  int64_t rows;
  double us;
};

/// `shapes` ascend. Rough times find the suspects, and exact ones confirm them.
void report_cliffs(const std::vector<TimedLinear>& shapes, int64_t most_rows, Report& report) {
  std::optional<SweptCall> cheapest_larger;
  std::optional<std::pair<SweptCall, SweptCall>> worst;
  const auto end_run = [&] {
    if (!worst) return;
    const auto [call, larger] = *std::exchange(worst, std::nullopt);
    const Row row = cliff_row("sweep", time_linear(*call.linear, call.rows),
                              time_linear(*larger.linear, larger.rows));
    if (row["ratio"] > kCliffRatio) report.add(row);
  };
  for (int64_t rows = most_rows; rows >= 1; --rows) {
    SweptCall call{};
    for (auto shape = shapes.rbegin(); shape != shapes.rend(); ++shape) {
      call = {&*shape, rows, shape->us(rows, rough_time_us)};
      if (!cheapest_larger || call.us < cheapest_larger->us) cheapest_larger = call;
    }
    const SweptCall larger = cheapest_larger.value_or(call);
    const double ratio = call.us / larger.us;
    // The graph's launch adds to both times, so a rough ratio is a little too low.
    if (ratio <= 0.96 * kCliffRatio) {
      end_run();
    } else if (!worst || ratio > worst->first.us / worst->second.us) {
      worst = {call, larger};
    }
  }
  end_run();
}

}  // namespace

void run_cliffs_suite(const Stream& stream, Report& report) {
  using enum WeightFormat;
  report.expect(7);
  const auto add = [&](const NamedTime& call, const NamedTime& neighbour) {
    report.add(cliff_row("cliffs", call, neighbour));
  };
  add(time_norm(stream, 262'144, 128), time_norm(stream, 8192, 4096));
  const TimedLinear nvfp4(stream, {{NVFP4, 4096, 4096}, 4096});
  add(time_linear(nvfp4, 513), time_linear(nvfp4, 512));
  add(time_linear({stream, {{BF16, 4096, 4100}, 8192}}, 8192),
      time_linear({stream, {{BF16, 4096, 4096}, 8192}}, 8192));
  add(time_experts(stream, DType::E2M1), time_experts(stream, DType::BF16));
  const auto time_prefill = [&](int64_t head_dim) {
    return NamedTime{concat("a TFLOP of prefill at D = ", head_dim),
                     1e6 / prefill_tflops(stream, head_dim)};
  };
  const NamedTime usual = time_prefill(128);
  for (const int64_t head_dim : {80, 96, 512}) add(time_prefill(head_dim), usual);
}

LinearCases sweep_cases() {
  return {.formats = {{WeightFormat::NVFP4}, {WeightFormat::FP8Block}, {WeightFormat::BF16}},
          .shapes = {{4096, 4096}, {2112, 7168}, {5120, 2880}, {4099, 1056}},
          .rows = {1100}};
}

void sweep_for_cliffs(const Stream& stream, const LinearCases& cases, Report& report) {
  for (LinearSpec spec : cases.specs()) {
    const int64_t most_rows = spec.max_rows;
    spec.max_rows = std::max<int64_t>(most_rows, 4096);  // As an engine's plan would have.
    WeightSpec& weight = spec.weight;
    require_memory(stream,
                   24.0 * weight.n * weight.k + 8.0 * spec.max_rows * (weight.n + weight.k));
    std::vector shapes{TimedLinear(stream, spec)};
    if (weight.n % 128 != 0 || weight.k % 128 != 0) {
      weight.n = round_up(weight.n, 128);
      weight.k = round_up(weight.k, 128);
      shapes.emplace_back(stream, spec);
    }
    report_cliffs(shapes, most_rows, report);
  }
}

}  // namespace sluice::bench
