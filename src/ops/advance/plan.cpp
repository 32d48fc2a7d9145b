#include "plan/plan.hpp"
#include "ops/advance/kernels/advance.cuh"
#include "ops/attention/batch.hpp"
#include "sluice/ops/advance.hpp"

namespace sluice {

template <>
struct Op<AdvanceSpec> : OpOf<AdvancePlan> {
  static constexpr const char* kName = "AdvancePlan";

  static void check(const Spec& spec) { attention::require_page_size(spec.page_size); }
  static Symbols symbols(const Spec& /*spec*/) { return {{"drafts", AtMost{255}}}; }
  static OperandTable table(const Operands& o) {
    return {reads("page_table", o.page_table, "index[sequences, pages]",
                  "Each sequence's pages, in order."),
            reads("query_starts", o.query_starts, "index[sequences + 1]",
                  "A sequence's new tokens are the rows from its start up to the next one's."),
            writes("lengths", o.lengths, "index[sequences]",
                   "The tokens that each sequence has in the cache. The new ones are added."),
            writes("positions", o.positions, "index[tokens]",
                   "Each token's index in its sequence, or 0 for a row that is in none."),
            writes("slots", o.slots, "index[tokens]",
                   "Each token's page * page_size + position % page_size, or -1."),
            reads("rejected", o.rejected, "index[sequences] | none",
                  "So many of each sequence's last tokens are taken back first."),
            reads("draft_parents", o.draft_parents, "index[sequences, drafts] | none",
                  "As in RejectionSamplePlan. New token i + 1 is draft i, and its position is one "
                  "past its parent's. A sequence with more new tokens is a chain.")};
  }

  static device::Advance work(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const TensorView& table = o.page_table;
    return {
        .starts = static_cast<const uint32_t*>(o.query_starts.data),
        .page_table = static_cast<const uint32_t*>(table.data),
        .rejected = static_cast<const uint32_t*>(o.rejected.data),
        .parents = static_cast<const int*>(o.draft_parents.data),
        .lengths = static_cast<uint32_t*>(o.lengths.data),
        .positions = static_cast<uint32_t*>(o.positions.data),
        .slots = static_cast<int*>(o.slots.data),
        .status = faults,
        .table_stride = table.strides[0],
        .parents_stride = o.draft_parents.strides[0],
        .capacity =
            static_cast<uint32_t>(std::min<int64_t>(table.shape[1] * spec.page_size, INT32_MAX)),
        .sequences = static_cast<int>(table.shape[0]),
        .tokens = static_cast<int>(o.positions.shape[0]),
        .page_size = static_cast<uint32_t>(spec.page_size),
        .drafts = static_cast<uint32_t>(o.draft_parents.is_set() ? o.draft_parents.shape[1] : 0)};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    work(spec, o, faults).run();
  }

  Op(const Spec& /*spec*/, KernelList& kernels)
      : kernel(kernels.add(entry_kernel("advance", "ops/advance/kernels/advance.cuh", "Advance",
                                        "kAdvanceThreads", "arguments.run()"))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    launches.add(kernel, pdl_launch({1}, device::kAdvanceThreads),
                 work(spec, o, launches.faults()));
  }

  KernelId kernel;
};

template class Plan<AdvanceSpec, AdvanceOperands>;

}  // namespace sluice
