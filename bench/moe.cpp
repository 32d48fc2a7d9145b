#include "moe.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "cublas.hpp"
#include "data.hpp"
#include "timing.hpp"

namespace sluice::bench {
namespace {

/// Where two accumulators differ in their last bit, an FP8 code of the inner row may differ by one
/// step.
double tolerance(DType activation) { return activation == DType::E4M3 ? 0.03 : 0.005; }

class MoeSuite {
 public:
  MoeSuite(const Stream& stream, Report& report)
      : stream_(stream), report_(report), floor_(stream), cublas_(Cublas::if_present(stream)) {}

  void run(TimedFormat format, const MoeShape& shape, const MoeCases& cases) {
    const auto [experts, hidden, inner, top_k] = shape;
    const std::string label = concat(experts, "/", hidden, "/", inner, "/", top_k);
    require(top_k <= experts, "shape: expected top-k to be at most the experts, got ", label);
    const int64_t most_tokens = std::ranges::max(cases.tokens);
    require_memory(stream_,
                   12.0 * experts * hidden * inner + 12.0 * most_tokens * top_k * (hidden + inner));
    const DType activation = format.activation();
    const MoeLayers layers(stream_, format.weights, activation, shape);
    MoeSpec spec = layers.spec(most_tokens);
    const MoePlan plan(stream_, spec);
    spec.batch_invariant = true;
    const auto invariant = cases.invariant ? std::optional(MoePlan(stream_, spec)) : std::nullopt;
    for (const int64_t tokens : cases.tokens) {
      const MoeLayers::Calls calls = layers.calls(tokens);
      const auto checked_us = [&](const MoePlan& timed) {
        const double us = time_us(stream_, std::ssize(calls.operands),
                                  [&](int copy) { timed.execute(stream_, calls.operands[copy]); });
        if (const double error = layers.relative_error(calls.operands.back());
            !(error <= tolerance(activation))) {
          throw std::runtime_error(concat("relative error ", error, " in ", format.name(), " ",
                                          label, " at ", tokens, " tokens"));
        }
        return us;
      };
      const double us = checked_us(plan);
      // The input, the output, and the partial results both ways.
      const int64_t row_bytes = byte_size(DType::BF16, tokens * hidden * (2 + 2 * top_k));
      const double floor = floor_.read_us(calls.live_experts * layers.expert_bytes() + row_bytes);
      Row row{{"suite", "moe"},   {"format", format.name()},    {"case", label},
              {"m", tokens},      {"live", calls.live_experts}, {"us", us},
              {"floor_us", floor}};
      if (cublas_) {
        const double roof =
            std::max(floor, cublas_->roof_us(activation, 3.0 * tokens * top_k * hidden * inner));
        row["roof_us"] = roof;
        row["target_us"] = (tokens <= 64 ? 1.25 * floor : 1.6 * roof) + 6;
      }
      if (invariant) add_invariant_time(row, checked_us(*invariant));
      row["peers"] = Row::object();
      row["kernel"] = plan.describe(tokens);
      report_.add(row);
    }
  }

 private:
  Stream stream_;
  Report& report_;
  Floor floor_;
  std::optional<Cublas> cublas_;
};

}  // namespace

void run_moe_suite(const Stream& stream, const MoeCases& cases, Report& report) {
  report.expect(std::ssize(cases.formats) * std::ssize(cases.shapes) * std::ssize(cases.tokens));
  MoeSuite suite(stream, report);
  for (const TimedFormat format : cases.formats) {
    for (const MoeShape& shape : cases.shapes) suite.run(format, shape, cases);
  }
}

}  // namespace sluice::bench
