#pragma once

// Makes a work's queries, in shared memory, the B operand of verify_loop.cuh's first GEMM.

#include "attention/kernels/half_queries.cuh"
#include "device/floats.cuh"
#include "device/unroll.cuh"

namespace sluice::device::attention {

/// By one warpgroup. Each thread takes 16 columns of a row at a time.
template <Tiling kTiling, class Element>
struct VerifyQueries {
  using Shared = SharedMemory<kTiling>;
  static constexpr bool kIsFp8 = kTiling.cache_bytes == 1;
  static constexpr bool kConverts = kIsFp8 && Element::kIsBF16;
  static constexpr int kThreads = 4 * kWarpSize;

  /// Clears the rows that are not in the work. For e4m3 keys, it also makes them f16, in the order
  /// in which a lane gets a key's bytes. Returns the power of two that it took out.
  static __forceinline__ float prepare(const Arguments& arguments, const Work& work,
                                       uint32_t buffer) {
    const int row = threadIdx.x % kTiling.rows();
    const bool exists = Row(arguments, row).is_in(work);
    // Two threads share a row. With an odd number of units, the second has one fewer.
    constexpr int kUnits = divide_up(kTiling.head_dim, 32);
    const auto for_each_unit = [&](const auto& visit) SLUICE_INLINE {
      unroll<kUnits>([&](auto i) SLUICE_INLINE {
        const int unit = 2 * i + threadIdx.x / kTiling.rows();
        if (kTiling.head_dim % 32 != 0 && unit == kTiling.head_dim / 16) return;
        const uint32_t place = buffer + Shared::query_offset(row, 2 * unit);
        visit(i, *shared_pointer<uint4>(place), *shared_pointer<uint4>(place ^ 16));
      });
    };
    uint32_t words[kUnits][8] = {};
    if (kIsFp8 && exists) {
      for_each_unit([&](auto i, uint4 a, uint4 b) SLUICE_INLINE {
        const uint32_t dealt[] = {a.x, a.z, b.x, b.z, a.y, a.w, b.y, b.w};
        unroll<8>([&](auto j) { words[i][j] = dealt[j]; });
      });
    }
    uint32_t exponent = 127;
    if constexpr (kConverts) {
      HalfRange range;
      unroll<8 * kUnits>([&](auto i) { range.add(words[i / 8][i % 8]); });
      exponent = HalfRange::exponent_of(max_over_warpgroup(range.top()));
      unroll<8 * kUnits>([&](auto i) {
        uint32_t& word = words[i / 8][i % 8];
        word = HalfRange::converted(word, exponent);
      });
    }
    if (kIsFp8 || !exists) {
      for_each_unit([&](auto i, uint4& first, uint4& second) SLUICE_INLINE {
        first = {words[i][0], words[i][1], words[i][2], words[i][3]};
        second = {words[i][4], words[i][5], words[i][6], words[i][7]};
      });
    }
    fence_proxy_async();
    sync_consumers<kThreads>();
    return __uint_as_float(exponent << 23);
  }

 private:
  static uint32_t max_over_warpgroup(uint32_t value) {
    uint32_t* of_warps = shared_pointer<uint32_t>(Shared::scratch());
    value = __reduce_max_sync(kAllLanes, value);
    if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = value;
    sync_consumers<kThreads>();
    const auto [x, y, z, w] = *reinterpret_cast<const uint4*>(of_warps);
    return max(max(x, y), max(z, w));
  }
};

}  // namespace sluice::device::attention
