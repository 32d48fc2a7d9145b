#pragma once

// A chunk in shared memory: tiles of 64 tokens by 64 bf16, swizzled as wgmma has them. A team is
// four warps.

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "ops/recurrent/kernels/arguments.cuh"

namespace sluice::device::recurrent {

/// Of 8 values, in consecutive tiles.
inline uint32_t vector_address(uint32_t tiles, int row, int vector) {
  return tiles + vector / 8 * kTileBytes + swizzled_offset(row, vector % 8);
}

/// By a team, with cp.async. What is past the rows or the columns becomes zeros.
template <int kTiles>
__forceinline__ void request_tiles(uint32_t tiles, const Rows& source, int rows, int columns) {
  const int vector = threadIdx.x % 8, first = threadIdx.x % kTeamThreads / 8;
#pragma unroll
  for (int pass = 0; pass < 4; ++pass) {
    const int row = first + 16 * pass;
    const uint16_t* const own = source.at(min(row, rows - 1), 0);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int column = 64 * tile + 8 * vector;
      cp_async<16>(vector_address(tiles + tile * kTileBytes, first, vector) + pass * 16 * 128,
                   own + (column < columns ? column : 0), row < rows && column < columns ? 16 : 0);
    }
  }
}

/// 16 by 16 values, as the A operand of an MMA has them. Word i has row g + 8 (i % 2) and the
/// columns from 8 (i / 2) + 2t. So has pair i of 8 accumulators.
struct Fragment {
  uint32_t words[4];

  static int row(int word) { return lane_index() / 4 + word % 2 * 8; }
  static int column(int word) { return lane_index() % 4 * 2 + word / 2 * 8; }

  /// `row` and `column` count blocks of 16.
  static Fragment load(uint32_t tiles, int row, int column) {
    Fragment fragment;
    load_matrices(fragment.words, address(tiles, row, column));
    return fragment;
  }
  static Fragment load_transposed(uint32_t tiles, int row, int column) {
    uint32_t words[4];
    load_transposed_matrices(words, address(tiles, row, column));
    return {words[0], words[2], words[1], words[3]};
  }
  template <class Element>
  static Fragment of(const float* sums, float factor = 1) {
    const auto word = [&](int i) {
      return Element::pair(factor * sums[2 * i], factor * sums[2 * i + 1]);
    };
    return {word(0), word(1), word(2), word(3)};
  }

  void store(uint32_t tile, int block_row, int block_column) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *shared_pointer<uint32_t>(
          vector_address(tile, 16 * block_row + row(i), 2 * block_column + i / 2) +
          lane_index() % 4 * 4) = words[i];
    }
  }
  /// Only Hopper has stmatrix.
  template <bool kStmatrix>
  void store_transposed(uint32_t tile, int block_row, int block_column) const {
    if constexpr (kStmatrix) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       address(tile, block_row, block_column)),
                   "r"(words[0]), "r"(words[2]), "r"(words[1]), "r"(words[3])
                   : "memory");
    } else {
      transposed().store(tile, block_row, block_column);
    }
  }
  [[nodiscard]] Fragment transposed() const {
    return {transpose_matrix(words[0]), transpose_matrix(words[2]), transpose_matrix(words[1]),
            transpose_matrix(words[3])};
  }

 private:
  static uint32_t address(uint32_t tiles, int row, int column) {
    return vector_address(tiles, 16 * row + lane_index() % 16, 2 * column + lane_index() / 16);
  }
};

/// sums[16 x 16] += a b^T.
template <class Element>
void add_product(float* sums, const uint32_t* a, const Fragment& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t column[] = {b.words[half], b.words[half + 2]};
    warp_mma<Element>(sums + 4 * half, a, column);
  }
}

/// Products of a team's 64 rows in registers with tiles. With wgmma they are asynchronous.
template <bool kWgmma>
struct TeamMma {
  /// sums[64 x kColumns] (+)= a b^T, or a b if kTransposes, over kSteps blocks of 16.
  template <int kColumns, int kSteps, bool kTransposes>
  static __forceinline__ void start(float (&sums)[kColumns / 2], const uint32_t* a, uint32_t b,
                                    bool accumulates) {
    if constexpr (kWgmma) {
      const uint64_t tiles = swizzled_descriptor(b, 1024, kTransposes ? kTileBytes : 0);
      warpgroup_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int offset = kTransposes ? step * 16 * 128 : step / 4 * kTileBytes + step % 4 * 32;
        wgmma_rs<kColumns, kTransposes>(sums, a + 4 * step, tiles + offset / 16,
                                        accumulates || step > 0);
      }
      warpgroup_commit();
    } else {
#pragma unroll
      for (float& sum : sums) sum = accumulates ? sum : 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int block = 0; block < kColumns / 16; ++block) {
          add_product<BF16>(sums + 8 * block, a + 4 * step,
                            kTransposes ? Fragment::load_transposed(b, step, block)
                                        : Fragment::load(b, block, step));
        }
      }
    }
  }

  /// For all but the latest kStillRunning.
  template <int kStillRunning>
  static __forceinline__ void wait(auto& sums) {
    if constexpr (kWgmma) {
      warpgroup_wait<kStillRunning>();
      pin(sums);
    }
  }
};

}  // namespace sluice::device::recurrent
