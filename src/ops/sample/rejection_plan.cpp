#include "plan/plan.hpp"

#include "ops/sample/operands.hpp"
#include "ops/sample/reference.hpp"
#include "ops/sample/schedule.hpp"
#include "sluice/ops/sample.hpp"

namespace sluice {

template <>
struct Op<RejectionSampleSpec> : OpOf<RejectionSamplePlan> {
  static constexpr const char* kName = "RejectionSamplePlan";

  static void check(const Spec& spec) {
    sampling::check_logits(spec.vocabulary, spec.logits);
    require_range("max_sequences", spec.max_sequences, 1, sampling::kMostRows);
  }
  static Symbols symbols(const Spec& spec) {
    return sampling::symbols_for(spec.vocabulary, spec.logits, "sequences", spec.max_sequences);
  }
  static OperandTable table(const Operands& o) {
    OperandTable table{
        reads("logits", o.logits, "logits[sequences, drafts + 1, vocabulary]",
              "The target's. Row 0 follows a sequence's last token, and row i + 1 its draft i."),
        reads("draft_tokens", o.draft_tokens, "index[sequences, drafts]",
              "Up to 255 for each sequence, or -1 as padding.")
            .reads_i64(),
        reads("draft_parents", o.draft_parents, "index[sequences, drafts] | none",
              "The earlier draft that each follows, or -1 for the last token. By default a chain.")
            .reads_i64(),
        reads("draft_probabilities", o.draft_probabilities,
              "f32[sequences, drafts, vocabulary] | none",
              "What each draft was drawn from, given its earlier siblings. Leave it out for drafts "
              "that were chosen in any other way.")};
    sampling::add_rule_rows(table, o, "sequences");
    table.push_back(writes("tokens", o.tokens, "index[sequences, drafts + 1]",
                           "The accepted drafts, one token more, and then -1.")
                        .reads_i64());
    sampling::add_option_rows(table, o, {"sequences", "sequences, drafts + 1", ""});
    table.insert(
        table.end(),
        {writes("rejected", o.rejected, "index[sequences] | none",
                "How many drafts were not accepted, padding included, as AdvancePlan takes it.")
             .reads_i64(),
         writes("path", o.path, "index[sequences, drafts] | none",
                "Which drafts were accepted, and then -1.")
             .reads_i64(),
         writes("last_tokens", o.last_tokens, "index[sequences] | none",
                "The token after the accepted drafts, which starts the next step.")
             .reads_i64()});
    return table;
  }
  static void check(const Spec& /*spec*/, const Operands& o) { sampling::check_options(o); }

  static device::DrawArguments arguments(const Spec& spec, const Operands& o,
                                         device::FaultRecord* faults, float* edited) {
    device::DrawArguments arguments = sampling::draw_arguments(spec, o, faults, edited);
    arguments.draft_tokens = sampling::strided(o.draft_tokens);
    arguments.draft_parents = sampling::strided(o.draft_parents);
    arguments.draft_probabilities = sampling::strided(o.draft_probabilities);
    arguments.rejected = sampling::strided(o.rejected);
    arguments.path = sampling::strided(o.path);
    arguments.last_tokens = sampling::strided(o.last_tokens);
    arguments.drafts = sampling::width_of(o.draft_tokens);
    return arguments;
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    sampling::draw_reference(arguments(spec, o, faults, nullptr), spec.logits);
  }

  Op(const Spec& spec, KernelList& kernels)
      : kernel(kernels.add(sampling::rejection_kernel(spec.logits))) {}

  static float* workspace(const Spec& spec, Carver& carver, int64_t sequences) {
    return carver.take<float>(Area::Scratch, sequences * sampling::edited_stride(spec.vocabulary));
  }
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const int64_t sequences = o.logits.shape[0];
    float* edited = workspace(spec, launches.workspace(), sequences);
    launches.add(kernel,
                 sampling::cluster_per_row(sequences, spec.vocabulary, launches.device(),
                                           device::kDrawSharedBytes),
                 arguments(spec, o, launches.faults(), edited));
  }

  KernelId kernel;
};

template class Plan<RejectionSampleSpec, RejectionSampleOperands>;

}  // namespace sluice
