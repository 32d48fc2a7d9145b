#pragma once

#include "attention/schedule.hpp"
#include "jit/builtin.hpp"

namespace sluice::attention {

/// The decode kernel, then the prefill kernel if there is one.
std::vector<BuiltinKernel> kernels(const Schedule& schedule, DType dtype);

}  // namespace sluice::attention
