#include "plan/plan.hpp"

#include "ops/sample/operands.hpp"
#include "ops/sample/reference.hpp"
#include "ops/sample/schedule.hpp"
#include "sluice/ops/sample.hpp"

namespace sluice {

template <>
struct Op<LogprobsSpec> : OpOf<LogprobsPlan> {
  static constexpr const char* kName = "LogprobsPlan";

  static void check(const Spec& spec) { sampling::check_logits(spec.vocabulary, spec.logits); }
  static Symbols symbols(const Spec& spec) {
    return sampling::symbols_for(spec.vocabulary, spec.logits, "rows", sampling::kMostRows);
  }
  static OperandTable table(const Operands& o) {
    OperandTable table{
        reads("logits", o.logits, "logits[rows, vocabulary]",
              "Up to 65,535 rows, which are faster on 16-byte boundaries. A NaN counts as "
              "-infinity."),
        reads("tokens", o.tokens, "index[rows]", "The token of each row, or -1 as padding.")
            .reads_i64(),
        writes("logprobs", o.logprobs, "f32[rows]",
               "The natural logarithm of its probability, or 0 for padding.")};
    sampling::add_top_rows(table, o, {"rows", "rows", ""});
    return table;
  }
  static void check(const Spec& /*spec*/, const Operands& o) { sampling::check_top(o); }

  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    sampling::score_reference(sampling::score_arguments(o, faults), spec.logits);
  }

  Op(const Spec& spec, KernelList& kernels)
      : kernel(kernels.add(sampling::logprobs_kernel(spec.logits))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    launches.add(kernel,
                 sampling::cluster_per_row(o.logits.shape[0], spec.vocabulary, launches.device(),
                                           device::kDrawSharedBytes),
                 sampling::score_arguments(o, launches.faults()));
  }

  KernelId kernel;
};

template class Plan<LogprobsSpec, LogprobsOperands>;

}  // namespace sluice
