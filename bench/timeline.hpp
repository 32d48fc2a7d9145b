#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/cuda/driver.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// One launch, in microseconds from the start of the first. Under PDL, a kernel starts while the
/// one before still runs, and is released from its wait when that has ended.
struct Stage {
  std::string kernel;
  int64_t blocks;
  double start;      ///< Of its first block.
  double released;   ///< The same.
  double first_end;  ///< Of its blocks.
  double end;
};

/// Plans that are made while one lives get kernels whose blocks note the GPU's clock, and must not
/// outlive it. Kernels of cuBLASLt leave gaps.
class Timeline {
 public:
  explicit Timeline(const Stream& stream);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  /// Captures the work, and gives the stages of the last of some replays.
  std::vector<Stage> record(const std::function<void()>& enqueue, int replays);

 private:
  static CUresult launch(const CUlaunchConfig* config, CUfunction kernel, void** arguments,
                         void** extra);

  Stream stream_;
  TensorView stamps_;
  std::vector<Stage> stages_;
  bool is_recording_ = false;
  cuda::Driver driver_ = cuda::driver();
  cuda::Driver substitute_ = driver_;
};

}  // namespace sluice::bench
