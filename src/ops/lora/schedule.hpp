#pragma once

// The kernels and grids of the two LoRA plans. Each has a kernel for decode and one for prefill.

#include "ops/lora/kernels/arguments.cuh"
#include "plan/launches.hpp"
#include "sluice/ops/lora.hpp"

namespace sluice::lora {

struct Launch {
  KernelId kernel;
  LaunchConfig config;
};

/// `operation` is "shrink" or "expand".
std::string kernel_name(const char* operation, int64_t tokens);

class ShrinkSchedule {
 public:
  ShrinkSchedule(const LoraShrinkSpec& spec, KernelList& kernels);
  [[nodiscard]] Launch launch(int64_t tokens, int64_t slots) const;

 private:
  struct Kernel {
    device::lora::ShrinkTiling tiling;
    KernelId id;
  };

  int64_t sms_;
  int64_t steps_;
  int row_tiles_;
  bool is_invariant_;  ///< K is then split in one way for every call.
  Kernel decode_{};
  Kernel prefill_{};
};

class ExpandSchedule {
 public:
  ExpandSchedule(const LoraExpandSpec& spec, KernelList& kernels);
  [[nodiscard]] Launch launch(int64_t tokens, int64_t slots) const;

  /// As ExpandArguments has them.
  [[nodiscard]] const std::vector<int64_t>& widths() const { return widths_; }

 private:
  struct Kernel {
    int token_tiles;
    int residents;  ///< Blocks on an SM, as their registers allow.
    KernelId id;
  };

  int64_t sms_;
  std::vector<int64_t> widths_;
  Kernel decode_{};
  Kernel prefill_{};
};

}  // namespace sluice::lora
