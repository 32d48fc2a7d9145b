#pragma once

// A warp multiplies one group of tokens by 64 rows of its adapter's B, adds the base and applies
// the gate. Warps share nothing. B's rows are dealt to the MMAs so that lane 4g + t ends with
// columns 8g to 8g + 7 of tokens 2t and 2t + 1, which it loads and stores 16 bytes at a time.

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "ops/gate/kernels/function.cuh"
#include "ops/lora/kernels/groups.cuh"

namespace sluice::device::lora {

template <int kTokenTiles, class Element, class Function>
class Expand {
  /// The gates and their partners, if those lie apart.
  static constexpr int kSides = Function::kInHalves ? 2 : 1;
  static constexpr int kLaneColumns = 8;
  static constexpr int kLaneTokens = 2 * kTokenTiles;
  static constexpr int kRowTiles = kChunkColumns / kTileRows;
  static constexpr bool kGuesses = kTokenTiles == 1;

 public:
  struct Sums {
    float accum[kSides][kTokenTiles][kRowTiles][4];
    uint4 base[kSides][kLaneTokens];
  };

  explicit Expand(const ExpandArguments& arguments) : arguments_(arguments) {
    int chunk = blockIdx.x * kExpandWarps + warp_index(), start = 0;
#pragma unroll
    for (int part = 0; part < kMostParts; ++part) {
      const int width = arguments.widths[part];
      if (chunk >= 0 && chunk * kChunkColumns < width)
        part_ = part, first_ = start + chunk * kChunkColumns, end_ = start + width;
      chunk -= divide_up(width, kChunkColumns);
      start += width;
    }
  }

  __forceinline__ void run() {
    pdl_launch_dependents();
    if constexpr (!kGuesses) prefetch_base();
    for_each_group<kTokenTiles * kTileTokens, kGuesses>(arguments_.assignment,
                                                        arguments_.skips_plain_tokens, *this);
  }

  void prefetch(const Group& group) const {
#pragma unroll
    for (int i = 0; i < 2 * kSides; ++i) {
      const int column = first_ + i % 2 * kWarpSize + lane_index();
#pragma unroll 1
      for (int k = 0; column < end_ && k < group.rank; k += 32)
        prefetch_to_l2(row_at(group, i / 2, column) + k);
    }
  }

  __forceinline__ void multiply(const Group& group, Sums& sums) const {
    const bool is_live = column() < end_;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const uint16_t* base =
          arguments_.base + group.token(member(i)) * arguments_.base_stride + column();
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        sums.base[side][i] = load_or_zero<uint4>(is_live && member(i) < group.count,
                                                 base + side * arguments_.widths[0]);
      }
    }
    const Shrunk& input = arguments_.input;
    const uint16_t* inputs[kTokenTiles];
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      inputs[j] = input.data + part_ * input.part_stride +
                  group.token(kTileTokens * j + lane_index() / 4) * input.token_stride;
    }

#pragma unroll 1
    for (int first = 0; first < group.rank; first += 16) {
      // The rank may come in any order, so a lane takes 4 consecutive values.
      const int k = first + lane_index() % 4 * 4;
      uint2 b[kSides][kLaneColumns], x[kSides][kTokenTiles];
      unroll<kSides>([&](auto side) SLUICE_INLINE {
        const uint16_t* rows = row_at(group, side, column()) + k;
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i) {
          b[side][i] =
              load_or_zero<uint2>(is_live && k < group.rank, rows + i * arguments_.row_stride);
        }
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j) {
          x[side][j] = load_or_zero<uint2>(
              kTileTokens * j + lane_index() / 4 < group.count && k < group.rank,
              inputs[j] + side * arguments_.partner_part * input.part_stride + k);
        }
      });
      unroll<kSides * kRowTiles>([&](auto index) SLUICE_INLINE {
        constexpr int kSide = index / kRowTiles, kTile = index % kRowTiles;
        const uint2 even = b[kSide][2 * kTile], odd = b[kSide][2 * kTile + 1];
        const uint32_t left[] = {even.x, odd.x, even.y, odd.y};
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j) {
          const uint32_t right[] = {x[kSide][j].x, x[kSide][j].y};
          warp_mma<Element>(sums.accum[kSide][j][kTile], left, right);
        }
      });
    }
  }

  __forceinline__ void finish(const Group& group, const Sums& sums) const {
    constexpr int kOutputs = kLaneColumns * kSides / Function::kInputs;
    unroll<kLaneTokens>([&](auto i) SLUICE_INLINE {
      float values[kSides][kLaneColumns];
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        const auto [x, y, z, w] = sums.base[side][i];
        const uint32_t words[] = {x, y, z, w};
#pragma unroll
        for (int j = 0; j < kLaneColumns; ++j) {
          values[side][j] = Element::to_float(words[j / 2] >> j % 2 * 16) +
                            sums.accum[side][i / 2][j / 2][j % 2 * 2 + i % 2];
        }
      }
      const auto pair = [&](int j) SLUICE_INLINE {
        return Element::pair(
            Function::apply(values[0], values[kSides - 1], 2 * j, arguments_.limit),
            Function::apply(values[0], values[kSides - 1], 2 * j + 1, arguments_.limit));
      };
      uint16_t* output = arguments_.output + group.token(member(i)) * arguments_.output_stride +
                         column() / kLaneColumns * kOutputs;
      if (column() >= end_ || member(i) >= group.count) return;
      if constexpr (kOutputs == kLaneColumns) {
        *reinterpret_cast<uint4*>(output) = {pair(0), pair(1), pair(2), pair(3)};
      } else {
        *reinterpret_cast<uint2*>(output) = {pair(0), pair(1)};
      }
    });
  }

 private:
  [[nodiscard]] int column() const { return first_ + lane_index() / 4 * kLaneColumns; }
  /// This lane's token i, in its group.
  static int member(int i) { return i / 2 * kTileTokens + lane_index() % 4 * 2 + i % 2; }

  [[nodiscard]] const uint16_t* row_at(const Group& group, int side, int column) const {
    return arguments_.b + group.slot * arguments_.slot_stride +
           (side * arguments_.widths[0] + column) * arguments_.row_stride;
  }

  /// A large base is in DRAM, and one group's loads are too few to keep that busy. It is only a
  /// hint, so it may come before the PDL wait.
  void prefetch_base() const {
    const int64_t token = Window<kWindow>::token();
    if (token >= arguments_.assignment.tokens) return;
#pragma unroll
    for (int i = 0; i < 2 * kSides; ++i) {
      const int column = first_ + i % 2 * kChunkColumns / 2;
      if (column < end_) {
        prefetch_to_l2(arguments_.base + token * arguments_.base_stride +
                       i / 2 * arguments_.widths[0] + column);
      }
    }
  }

  const ExpandArguments& arguments_;
  int part_ = 0;
  int first_ = 0;  ///< This warp's first column, and the end of its part.
  int end_ = 0;
};

}  // namespace sluice::device::lora
