#pragma once

// The bits of a Status. Read by the host and by kernels.

#include "device/integers.cuh"

namespace sluice::device {

enum class Fault : uint32_t {
  MatrixIndex = 1 << 0,
  RowCount = 1 << 1,
  RowOffset = 1 << 2,
  PageId = 1 << 3,
  SequenceLength = 1 << 4,
};

/// From any thread of a kernel, or of a host reference.
inline void report(uint32_t* status, Fault fault) {
#ifdef __CUDACC_RTC__
  atomicOr(status, static_cast<uint32_t>(fault));
#else
  __atomic_fetch_or(status, static_cast<uint32_t>(fault), __ATOMIC_RELAXED);
#endif
}

}  // namespace sluice::device
