#pragma once

// Ordering within a block, within a cluster and between kernels.

#include "device/shared_memory.cuh"

namespace sluice::device {

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

inline int lane_index() { return threadIdx.x % kWarpSize; }

/// The shuffle tells the compiler that the value is the same in every lane.
inline int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

/// True in one lane. Unlike a test of the lane's index, it leaves operands in uniform registers.
inline bool elect_one_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

/// An mbarrier: a phase ends when its arrivals, and any bytes announced, have come.
struct Barrier {
  static constexpr int kBytes = 8;
  uint32_t address;

  void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  void arrive_if(bool condition) const {
    asm volatile(
        "{ .reg .pred p; .reg .b64 state; setp.ne.b32 p, %1, 0;\n"
        "@p mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address),
        "r"(int{condition})
        : "memory");
  }

  /// For a thread's own writes. Racecheck cannot follow one lane that arrives for its warp.
  void arrive() const { arrive_if(true); }

  void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  /// Waits for the end of the phase with this parity.
  void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred p; again:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 p, [%0], %1;\n"
#endif
        "@!p bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// Shows initialised barriers to TMA and the cluster, at the next synchronisation.
inline void fence_barrier_init() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

/// Comes between ordinary writes of shared memory, cp.async's too, and a wgmma that reads them.
inline void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// A block's named barriers; __syncthreads has 0. A kernel uses only one of these families, whose
/// members an index tells apart.
enum class NamedBarrier {
  Consumers = 1,  ///< The GEMM's, or those of decode attention.
  PingPong = 1,   ///< Prefill with wgmma: a warpgroup's turn at the tensor cores.
  RowGroup = 1,   ///< Prefill with mma.sync: the warps that have the same rows.
};

template <int kThreads>
void sync_consumers() {
  asm volatile("bar.sync %0, %1;" ::"n"(static_cast<int>(NamedBarrier::Consumers)), "n"(kThreads)
               : "memory");
}

/// kThreads counts those that sync and those that only arrive.
template <int kThreads>
void named_barrier_sync(NamedBarrier name, int index) {
  asm volatile("bar.sync %0, %1;" ::"r"(static_cast<int>(name) + index), "n"(kThreads) : "memory");
}

template <int kThreads>
void named_barrier_arrive(NamedBarrier name, int index) {
  asm volatile("bar.arrive %0, %1;" ::"r"(static_cast<int>(name) + index), "n"(kThreads)
               : "memory");
}

/// True if any of them gave true.
template <int kThreads>
bool named_barrier_vote(NamedBarrier name, int index, bool flag) {
  uint32_t any = flag;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
      : "+r"(any)
      : "r"(static_cast<int>(name) + index), "n"(kThreads)
      : "memory");
  return any;
}

/// Every thread of the cluster arrives, then waits. This orders execution, not memory.
inline void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
inline void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// On the barrier with the same offset in the block of that rank.
inline void arrive_in_cluster_block_if(bool condition, int rank, Barrier barrier) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 flag; setp.ne.b32 p, %2, 0; mapa.shared::cluster.u32 flag, %1, "
      "%0;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [flag]; }" ::"r"(rank),
      "r"(barrier.address), "r"(int{condition})
      : "memory");
}

/// Writes to the same offsets in the block of that rank, and counts 16 bytes on its barrier.
inline void store_to_cluster_block(int rank, uint32_t address, Barrier barrier,
                                   const float* values) {
  asm volatile(
      "{ .reg .b32 data, flag;\n"
      "mapa.shared::cluster.u32 data, %1, %0;\n"
      "mapa.shared::cluster.u32 flag, %2, %0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [data], {%3, %4, %5, %6},"
      " [flag]; }" ::"r"(rank),
      "r"(address), "r"(barrier.address), "f"(values[0]), "f"(values[1]), "f"(values[2]),
      "f"(values[3])
      : "memory");
}

/// Programmatic dependent launch (PDL). Before this, a kernel relies only on packed weights.
inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// All that a padding warp does, after the first barrier. Padding makes a block too large for two
/// to share an SM. It stays until the kernel before has made room on every SM.
inline void idle_as_padding() { pdl_wait(); }

inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// How a short kernel starts: it lets the next one in at once, and waits for the one before.
inline void pdl_launch_and_wait() { pdl_launch_dependents(), pdl_wait(); }

}  // namespace sluice::device
