#pragma once

// Where work records its faults. Read by the host and by kernels.

#include "device/integers.cuh"

namespace sluice::device {

/// It has the values of the public Fault.
enum class Fault : uint32_t {
  MatrixIndex = 1 << 0,
  RowCount = 1 << 1,
  RowOffset = 1 << 2,
  PageId = 1 << 3,
  SequenceLength = 1 << 4,
  PageConflict = 1 << 5,
  RowIndex = 1 << 6,
  NoDistribution = 1 << 7,
  Scale = 1 << 8,
  Saturation = 1 << 9,
  StateSlot = 1 << 10,
  SlotConflict = 1 << 11,
};

/// A plan's Status, in device memory.
struct FaultRecord {
  uint32_t bits;
  /// In pinned memory, where the host sees them with no wait; null if the engine polls. They take
  /// plain stores, as PCIe has no atomic OR: a flag for each bit, and one bell for all plans.
  uint8_t* flags;
  uint8_t* bell;
};

/// From any thread of a kernel, or of a host reference.
inline void report(FaultRecord* record, Fault fault) {
  const auto bit = static_cast<uint32_t>(fault);
#ifdef __CUDACC_RTC__
  atomicOr(&record->bits, bit);
  if (record->flags == nullptr) return;
  *static_cast<volatile uint8_t*>(record->flags + __popc(bit - 1)) = 1;
  __threadfence_system();
  *static_cast<volatile uint8_t*>(record->bell) = 1;
#else
  __atomic_fetch_or(&record->bits, bit, __ATOMIC_RELAXED);
  if (record->flags == nullptr) return;
  __atomic_store_n(record->flags + __builtin_ctz(bit), 1, __ATOMIC_SEQ_CST);
  __atomic_store_n(record->bell, 1, __ATOMIC_SEQ_CST);
#endif
}

}  // namespace sluice::device
