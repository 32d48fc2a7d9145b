#pragma once

#include "gemm/grouped_schedule.hpp"
#include "gemm/kernels/groups.cuh"
#include "gemm/source.hpp"
#include "jit/builtin.hpp"
#include "runtime/cuda/submission.hpp"
#include "sluice/ops/grouped.hpp"

namespace sluice {

/// All that selects one kernel of a grouped product.
struct BankGemmSpec {
  LinearSpec linear;  ///< Its max_rows are the most in a group.
  gemm::GroupLoad load{};
  bool gathers = false;
  /// With inputs of its own the kernel converts them. Otherwise the weight decides.
  gemm::GroupedTypes types{};
  int scratch_bytes = 0;
  /// Microscaled inputs need no widening: they come as bf16, or `types` makes that of them.
  bool has_widened_inputs = false;
  /// For tests: taken in place of the scheduler's choice.
  std::optional<gemm::GroupedSchedule> schedule{};
};

/// Checked operands. With inputs that the kernel quantises to NVFP4, the global scale is that of
/// `quantized_input`, which has no other part.
struct BankCall {
  const GroupedOperands& operands;
  const GroupedOperands* partner = nullptr;
  device::Routes routes{};
  device::Slots slots{};
  bool routes_are_ready = false;
};

/// One kernel of a grouped product, on CUDA.
class BankGemm {
 public:
  /// Chooses its schedule, which needs no GPU. It prefers the tiling of `like`.
  BankGemm(BankGemmSpec spec, const DeviceProperties& device, const BankGemm* like = nullptr);

  static std::vector<BuiltinKernel> kernels(const std::vector<BankGemm>& products);
  /// Compiles them in parallel, and takes their workspace.
  static void load(const Stream& stream, std::vector<BankGemm>& products);

  /// Notes the use of the operands, but not of what the routes point to.
  void launch(cuda::Submission& submission, const BankCall& call) const;

  [[nodiscard]] const BankGemmSpec& spec() const { return spec_; }
  [[nodiscard]] const gemm::Problem& problem() const { return problem_; }
  [[nodiscard]] const gemm::GroupLoad& load() const { return spec_.load; }
  [[nodiscard]] const device::Tiling& tiling() const { return schedule_.tiling; }

 private:
  BankGemmSpec spec_;
  gemm::Problem problem_;
  int multiprocessors_;
  gemm::GroupedSchedule schedule_;
  CUfunction kernel_ = nullptr;
  int threads_ = 0;
  TensorView tickets_;
};

}  // namespace sluice
