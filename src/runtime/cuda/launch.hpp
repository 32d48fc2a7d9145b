#pragma once

#include "runtime/cuda/submission.hpp"
#include "sluice/runtime/launch.hpp"

namespace sluice::cuda {

/// `arguments` points at each of the kernel's parameters. Their owners have been through use().
void launch(const Submission& submission, CUfunction function, const LaunchConfig& config,
            void** arguments);

/// For kernels that take one struct, as all built-in ones do.
template <class Parameters>
void launch_with(const Submission& submission, CUfunction function, const LaunchConfig& config,
                 Parameters& parameters) {
  void* argument = &parameters;
  launch(submission, function, config, &argument);
}

}  // namespace sluice::cuda
