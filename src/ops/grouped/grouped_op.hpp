#pragma once

// What IndexedPlan and VariablePlan share.

#include "ops/grouped/bank_gemm.hpp"
#include "ops/linear/spec.hpp"
#include "plan/plan.hpp"
#include "runtime/vectors.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {

/// Adds the rows of one GEMM, whose input has the extent `input_rows`.
void add_gemm_rows(OperandTable& table, const std::string& prefix, const GroupedOperands& gemm,
                   const char* input_rows);
/// What those rows cannot say.
void check_grouped_operands(const GroupedOperands& gemm);

/// Group heights up to `most`, for each of which it is worth choosing a kernel.
std::vector<int64_t> height_ranges(int64_t most);

/// A kernel for each of several loads.
class GroupedGemms {
 public:
  /// From the lightest load to the heaviest.
  GroupedGemms(const std::vector<BankGemmSpec>& specs, KernelList& kernels);

  /// For so many rows in all, spread over as many groups as can be.
  [[nodiscard]] std::string describe(int64_t rows) const;
  void launch(Launches& launches, const device::Routes& routes, const GroupedOperands& operands,
              const GroupedOperands* partner = nullptr) const;

 private:
  [[nodiscard]] const BankGemm& gemm_for(int64_t groups, double mean_rows) const;

  std::vector<BankGemm> gemms_;
};

/// One group after another through the linear reference. All is on the host, and has been checked.
void grouped_reference(const device::Routes& routes, const GroupedOperands& operands,
                       const Gate& gate);

template <class PlanType>
struct GroupedOp : OpOf<PlanType> {
  using Spec = typename PlanType::Spec;

  static LinearSpec linear_spec(const Spec& spec) {
    return {.weight = spec.bank.weight,
            .max_rows = spec.max_group_rows,
            .output = spec.output,
            .gate = spec.gate,
            .portable = spec.portable,
            .batch_invariant = spec.batch_invariant};
  }
  static Symbols grouped_symbols(const Spec& spec, int64_t max_rows) {
    Symbols all = gemm_symbols(linear_spec(spec));
    all.insert(all.end(), {{"bank", spec.bank},
                           {"matrices", spec.bank.matrices},
                           {"groups", AtMost{spec.max_groups}},
                           {"rows", size_up_to(max_rows)}});
    return all;
  }
  static void workspace(const Spec& /*spec*/, Carver& carver, int64_t /*rows*/) {
    take_tickets(carver);
  }
  static std::vector<BuiltinKernel> packers(const Spec& spec) {
    return pack_kernels(spec.bank.weight);
  }
  [[nodiscard]] std::string describe(const Spec& /*spec*/, int64_t rows) const {
    return gemms.describe(rows);
  }

  GroupedGemms gemms;
};

}  // namespace sluice
