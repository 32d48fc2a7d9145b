#include "sluice/runtime/device.hpp"

#include <array>

#include "core/fail.hpp"
#include "runtime/cuda/driver.hpp"

namespace sluice {

std::string DeviceProperties::architecture() const {
  // wgmma and the block-scaled mma.sync need the "a" target.
  return concat("sm_", compute_capability,
                compute_capability == 90 || compute_capability == 120 ? "a" : "");
}

int device_count() try {
  int count = 0;
  SLUICE_CU(cuDeviceGetCount, &count);
  return count;
} catch (const Error& error) {
  if (error.code() == ErrorCode::Driver || error.code() == ErrorCode::DeviceFatal) throw;
  return 0;
}

DeviceProperties device_properties(int ordinal) {
  int count = 0;
  SLUICE_CU(cuDeviceGetCount, &count);
  require(ordinal >= 0 && ordinal < count, "device: expected 0 to ", count - 1, ", got ", ordinal);
  CUdevice device = 0;
  SLUICE_CU(cuDeviceGet, &device, ordinal);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    SLUICE_CU(cuDeviceGetAttribute, &value, which, device);
    return value;
  };
  std::array<char, 256> name{};
  SLUICE_CU(cuDeviceGetName, name.data(), name.size() - 1, device);
  size_t memory = 0;
  SLUICE_CU(cuDeviceTotalMem, &memory, device);
  return {
      .name = name.data(),
      .compute_capability = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .shared_bytes_per_multiprocessor =
          attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
      .memory_bytes = static_cast<int64_t>(memory),
  };
}

std::string driver_version() {
  int version = 0;
  SLUICE_CU(cuDriverGetVersion, &version);
  return concat(version / 1000, ".", version % 1000 / 10);
}

}  // namespace sluice
