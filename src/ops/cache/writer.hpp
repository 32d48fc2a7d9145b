#pragma once

#include "ops/cache/kernels/arguments.cuh"
#include "plan/launches.hpp"
#include "sluice/ops/cache.hpp"

namespace sluice {

device::cache::Pairing pairing_of(const CacheWriteSpec& spec);
/// As a kernel's source has it.
std::string initializer(const device::cache::Pairing& pairing);

inline int64_t slot_count(const TensorView& pool) {
  return pool.shape[0] * (pool.rank() == 4 ? pool.shape[1] : 1);
}

/// A CacheWritePlan's work, for it and for attention that appends. Operands have been checked.
class CacheWriter {
 public:
  static void check(const CacheWriteSpec& spec);
  static device::cache::WriteArguments arguments(const CacheWriteSpec& spec,
                                                 const CacheWriteOperands& o,
                                                 device::FaultRecord* faults);
  static void reference(const CacheWriteSpec& spec, const CacheWriteOperands& operands,
                        device::FaultRecord* faults);

  CacheWriter(const CacheWriteSpec& spec, KernelList& kernels);
  void launch(const CacheWriteOperands& o, Launches& launches) const;

 private:
  CacheWriteSpec spec_;
  KernelId kernel_;
};

}  // namespace sluice
