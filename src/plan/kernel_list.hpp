#pragma once

#include <algorithm>

#include "jit/builtin.hpp"

namespace sluice {

/// A kernel's place in its plan's list.
enum class KernelId : int {};

/// The kernels that an operation chooses for a GPU. List those of a decode step first.
class KernelList {
 public:
  explicit KernelList(const DeviceProperties& device) : device(device) {
    require_supported(device);
  }

  KernelId add(BuiltinKernel kernel) {
    const auto index = std::ranges::find(own, kernel.text, &BuiltinKernel::text) - own.begin();
    if (index == std::ssize(own)) own.push_back(std::move(kernel));
    return KernelId(index);
  }

  const DeviceProperties& device;
  std::vector<BuiltinKernel> own;
};

}  // namespace sluice
