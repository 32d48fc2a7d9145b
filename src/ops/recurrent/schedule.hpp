#pragma once

#include "ops/recurrent/operands.hpp"
#include "plan/launches.hpp"

namespace sluice::recurrent {

/// `within` a RecurrentPlan it takes only the long sequences, and writes bf16. A width of 0 then
/// only converts.
BuiltinKernel conv_kernel(DType dtype, int64_t width, bool silu, bool within);
LaunchConfig conv_launch(const device::recurrent::ConvArguments& arguments);

/// A RecurrentPlan's kernels. `step` serves short sequences, and the others the long ones.
class Schedule {
 public:
  struct Workspace {
    uint32_t* counters;
    uint16_t* convolved;
    device::recurrent::Prepared prepared;
  };

  Schedule(const RecurrentSpec& spec, KernelList& kernels);

  /// `tokens` is 0 for a call with no long sequence.
  Workspace workspace(const RecurrentSpec& spec, Carver& carver, int64_t tokens) const;
  [[nodiscard]] std::string describe(const RecurrentSpec& spec, int64_t longest) const;
  void launch(const RecurrentSpec& spec, const RecurrentOperands& operands,
              Launches& launches) const;

 private:
  [[nodiscard]] int scan_bytes() const;

  device::recurrent::Shape shape_;
  bool wgmma_;
  int stages_;
  KernelId step_;
  std::optional<KernelId> split_step_, conv_, prepare_, scan_, norm_;
};

}  // namespace sluice::recurrent
