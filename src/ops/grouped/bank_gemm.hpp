#pragma once

#include "gemm/cost_model.hpp"
#include "gemm/kernels/groups.cuh"
#include "gemm/source.hpp"
#include "plan/launches.hpp"
#include "sluice/ops/grouped.hpp"

namespace sluice {

// Their inline overloads of `execute` must not instantiate these where their Op is not defined.
extern template class Plan<IndexedSpec, IndexedOperands>;
extern template class Plan<VariableSpec, VariableOperands>;

/// Kernels count a launch's rows and a group's tiles in 32 bits.
constexpr int64_t kMaxGroupedRows = int64_t{1} << 25;

/// For a GEMM with so many rows of output in all. `field` is where they come from.
void require_row_capacity(const char* field, int64_t rows, const WeightSpec& weight);

/// Kernels find a row with one 32-bit multiplication.
void require_short_pitch(const TensorView& input);

/// From checked operands.
device::GemmArguments bank_arguments(const LinearSpec& spec, const device::Tiling& tiling,
                                     const GroupedOperands& operands);

/// All that selects one kernel of a grouped GEMM.
struct BankGemmSpec {
  LinearSpec linear;  ///< Its max_rows are the most in a group.
  gemm::GroupLoad load{};
  bool gathers = false;
  /// With inputs of its own the kernel converts them. Otherwise the weight decides.
  gemm::GroupedTypes types{};
  int scratch_bytes = 0;
  /// Microscaled inputs need no widening: they come as bf16, or `types` makes that of them.
  bool has_widened_inputs = false;
  /// Its gate writes blockwise FP8, if the tiling suits that. See quantizes_blocks().
  bool may_quantize_blocks = false;
  /// For tests: taken in place of the scheduler's choice.
  std::optional<gemm::GroupedSchedule> schedule{};
  device::BlockScaledMma block_scaled{};
};

/// Checked operands. With inputs that the kernel quantises to NVFP4, the global scale is that of
/// `quantized_input`, which has no other part.
struct BankCall {
  const GroupedOperands& operands;
  const GroupedOperands* partner = nullptr;
  device::Routes routes{};
  device::Slots slots{};
  bool routes_are_ready = false;
  /// From take_tickets. A GEMM whose routes are ready draws them early, so it needs its own.
  unsigned long long* tickets = nullptr;
  /// If it quantises blocks: f32 [rows, blocks] by columns. The output is then their codes.
  const TensorView* output_scales = nullptr;
};

inline unsigned long long* take_tickets(Carver& carver) {
  return carver.take<unsigned long long>(Area::Zeros, 2);
}

/// One kernel of a grouped GEMM, on CUDA.
class BankGemm {
 public:
  /// Chooses its schedule, which needs no GPU. It prefers the tiling of `like`.
  BankGemm(BankGemmSpec spec, const DeviceProperties& device, const BankGemm* like = nullptr);

  void add_kernel(KernelList& kernels);
  void launch(Launches& launches, const BankCall& call) const;

  [[nodiscard]] const BankGemmSpec& spec() const { return spec_; }
  [[nodiscard]] const gemm::Problem& problem() const { return problem_; }
  [[nodiscard]] const gemm::GroupLoad& load() const { return spec_.load; }
  [[nodiscard]] const device::Tiling& tiling() const { return schedule_.tiling; }
  [[nodiscard]] bool quantizes_blocks() const {
    return tiling().stages_output && spec_.linear.weight.gating != Gating::None;
  }

 private:
  BankGemmSpec spec_;
  gemm::Problem problem_;
  int sms_;
  gemm::GroupedSchedule schedule_;
  KernelId kernel_{};
};

}  // namespace sluice
