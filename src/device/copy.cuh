#pragma once

// Asynchronous copies between global and shared memory: cp.async, and TMA (cp.async.bulk).

#include "device/sync.cuh"

namespace sluice::device {

/// Writes kBytes: the first `present` from the source, which is not read further, then zeros.
/// It has no L2 policy: with one, ptxas 13.0 may emit an illegal instruction.
template <int kBytes>
void cp_async(uint32_t destination, const void* source, int present) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(present)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source),
                 "n"(kBytes), "r"(present)
                 : "memory");
  }
}

/// This thread arrives once all its cp_async so far have landed.
inline void cp_async_arrive(Barrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier.address) : "memory");
}

/// The wait is for all but the latest groups that this thread has committed.
inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kStillRunning>
void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
}

inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// An L2 policy. Data that is read once should leave first, so that it pushes nothing else out.
inline uint64_t cache_policy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

inline void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}
inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

#define SLUICE_TMA_LOAD(rank, corner, ...)                                               \
  asm volatile("cp.async.bulk.tensor." rank                                              \
               ".shared::cluster.global.mbarrier::complete_tx::bytes"                    \
               ".L2::cache_hint [%0], [%1, {" corner "}], [%2], %3;" ::"r"(destination), \
               "l"(&map), "r"(barrier.address), "l"(policy), __VA_ARGS__                 \
               : "memory")

/// Copies the box that starts at (x, y, z), x innermost. What lies outside the tensor becomes zero.
inline void tma_load(uint32_t destination, const TensorMap& map, int x, int y, int z,
                     Barrier barrier, uint64_t policy) {
  SLUICE_TMA_LOAD("3d", "%4, %5, %6", "r"(x), "r"(y), "r"(z));
}
inline void tma_load_4d(uint32_t destination, const TensorMap& map, int x, int y, int z,
                        Barrier barrier, uint64_t policy) {
  SLUICE_TMA_LOAD("4d", "0, %4, %5, %6", "r"(x), "r"(y), "r"(z));
}
inline void tma_load_5d(uint32_t destination, const TensorMap& map, int y, int z, Barrier barrier,
                        uint64_t policy) {
  SLUICE_TMA_LOAD("5d", "0, 0, 0, %4, %5", "r"(y), "r"(z));
}
inline void tma_load(uint32_t destination, const TensorMap& map, const int (&at)[5],
                     Barrier barrier, uint64_t policy) {
  SLUICE_TMA_LOAD("5d", "%4, %5, %6, %7, %8", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                  "r"(at[4]));
}
#undef SLUICE_TMA_LOAD

/// Multicast: to the same offsets in each of the cluster's blocks whose bit is set.
inline void tma_load_5d(uint32_t destination, const TensorMap& map, int y, int z, Barrier barrier,
                        uint64_t policy, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {0, 0, 0, %4, %5}], [%2], %6, %3;" ::"r"(
          destination),
      "l"(&map), "r"(barrier.address), "l"(policy), "r"(y), "r"(z), "h"(blocks)
      : "memory");
}

/// Asks L2 for what a tma_load would read.
inline void tma_prefetch(const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z));
}
inline void tma_prefetch(const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

/// From shared to global memory. Both addresses and the size are multiples of 16.
inline void tma_store(void* destination, uint32_t source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

/// The two waits are for the stores that this thread has committed.
inline void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
inline void tma_store_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
inline void tma_store_wait() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/// The offset of a 16-byte column in 128-byte rows that are swizzled as TMA and wgmma have them.
/// Row 0 is on a 1024-byte boundary.
inline uint32_t swizzled_offset(uint32_t row, uint32_t column) {
  return row * 128 + (column ^ row % 8) * 16;
}

}  // namespace sluice::device
