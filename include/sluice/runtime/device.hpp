#pragma once

#include <cstdint>
#include <string>

namespace sluice {

/// What a plan needs to know of a device to choose and compile its kernels.
struct DeviceProperties {
  std::string name{};
  int compute_capability = 0;  ///< 90 for Hopper; 0 for the host.
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;  ///< With the opt-in.
  int shared_bytes_per_multiprocessor = 0;
  int64_t l2_bytes = 0;
  int64_t memory_bytes = 0;

  /// The compiler's name for this device, such as "sm_90a".
  [[nodiscard]] std::string architecture() const;
  bool operator==(const DeviceProperties&) const = default;
};

/// The number of CUDA devices: 0 with no driver, where Context::cuda says what is missing.
int device_count();
DeviceProperties device_properties(int ordinal);

/// The newest CUDA version that the driver supports, such as "13.0".
std::string driver_version();

}  // namespace sluice
