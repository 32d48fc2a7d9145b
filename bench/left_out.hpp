#pragma once

#include <string_view>

#include "runtime/cuda/driver.hpp"

namespace sluice::bench {

/// While one lives, kernels with `word` in their names are not launched. In a chain of kernels that
/// overlap, the time that this saves says what they cost better than their own durations do.
class LeftOut {
 public:
  explicit LeftOut(std::string_view word) {
    word_ = word;
    launch_ = table_.cuLaunchKernelEx;
    table_.cuLaunchKernelEx = &launch_others;
    cuda::substitute_driver(&table_);
  }
  LeftOut(const LeftOut&) = delete;
  LeftOut& operator=(const LeftOut&) = delete;
  ~LeftOut() { cuda::substitute_driver(nullptr); }

 private:
  static CUresult launch_others(const CUlaunchConfig* config, CUfunction kernel, void** arguments,
                                void** extra) {
    const char* name = "";
    SLUICE_CU(cuFuncGetName, &name, kernel);
    if (std::string_view(name).find(word_) != std::string_view::npos) return CUDA_SUCCESS;
    return launch_(config, kernel, arguments, extra);
  }

  static inline std::string_view word_;
  static inline PFN_cuLaunchKernelEx_v11060 launch_ = nullptr;
  cuda::Driver table_ = cuda::driver();
};

}  // namespace sluice::bench
