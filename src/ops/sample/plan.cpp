#include "plan/plan.hpp"

#include "ops/sample/operands.hpp"
#include "ops/sample/reference.hpp"
#include "ops/sample/schedule.hpp"
#include "sluice/ops/sample.hpp"

namespace sluice {

template <>
struct Op<SampleSpec> : OpOf<SamplePlan> {
  static constexpr const char* kName = "SamplePlan";

  static void check(const Spec& spec) {
    sampling::check_logits(spec.vocabulary, spec.logits);
    require_range("max_rows", spec.max_rows, 0, sampling::kMostRows);
  }
  static Symbols symbols(const Spec& spec) {
    Symbols symbols =
        sampling::symbols_for(spec.vocabulary, spec.logits, "rows",
                              spec.max_rows > 0 ? spec.max_rows : sampling::kMostRows);
    symbols.push_back({"max_rows", spec.max_rows});
    return symbols;
  }
  static OperandTable table(const Operands& o) {
    OperandTable table{
        reads("logits", o.logits, "logits[rows, vocabulary]",
              "Up to 65,535 rows, which are faster on 16-byte boundaries. A NaN counts as "
              "-infinity, which is never drawn. A row with nothing else is a fault.")};
    sampling::add_rule_rows(table, o, "rows");
    table.push_back(writes("tokens", o.tokens, "index[rows]", ""));
    sampling::add_option_rows(table, o, {"rows", "rows", " with max_rows"});
    table.push_back(writes("probabilities", o.probabilities,
                           "f32[rows, vocabulary] with max_rows | none",
                           "What the token was drawn from, as RejectionSamplePlan takes it."));
    return table;
  }
  static void check(const Spec& /*spec*/, const Operands& o) { sampling::check_options(o); }

  static device::DrawArguments arguments(const Spec& spec, const Operands& o,
                                         device::FaultRecord* faults, float* edited) {
    device::DrawArguments arguments = sampling::draw_arguments(spec, o, faults, edited);
    arguments.probabilities = sampling::strided(o.probabilities);
    return arguments;
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    sampling::draw_reference(arguments(spec, o, faults, nullptr), spec.logits);
  }

  Op(const Spec& spec, KernelList& kernels)
      : plain(kernels.add(sampling::plain_kernel(spec.logits))),
        with_options(spec.max_rows > 0 ? kernels.add(sampling::options_kernel(spec.logits))
                                       : plain) {}

  float* workspace(const Spec& spec, Carver& carver, int64_t rows) const {
    if (with_options == plain) return nullptr;
    return carver.take<float>(Area::Scratch, rows * sampling::edited_stride(spec.vocabulary));
  }
  [[nodiscard]] std::string describe(const Spec& /*spec*/, int64_t /*rows*/) const {
    return with_options == plain ? "sluice_sample" : "sluice_sample, or sluice_sample_options";
  }

  /// Each of the others comes with one of these.
  static bool has_options(const Operands& o) {
    return o.min_p.is_set() || o.token_counts.is_set() || o.bias_tokens.is_set() ||
           o.token_mask.is_set() || o.logprobs.is_set() || o.top_tokens.is_set() ||
           o.probabilities.is_set();
  }
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const int64_t rows = o.logits.shape[0];
    const auto grid = [&](int shared_bytes) {
      return sampling::cluster_per_row(rows, spec.vocabulary, launches.device(), shared_bytes);
    };
    if (!has_options(o)) {
      return launches.add(plain, grid(0), sampling::plain_arguments(o, launches.faults()));
    }
    launches.add(
        with_options, grid(device::kDrawSharedBytes),
        arguments(spec, o, launches.faults(), workspace(spec, launches.workspace(), rows)));
  }

  KernelId plain;
  KernelId with_options;
};

template class Plan<SampleSpec, SampleOperands>;

}  // namespace sluice
