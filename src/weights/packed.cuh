#pragma once

// The packed form of a weight. Read by the host and by kernels.

#include "device/integers.cuh"

namespace sluice::device {

/// A GEMM goes along K in chunks: 128 bytes of each row of the input, which tensor cores take in
/// four steps. A tile of the weight is 16 channels by one chunk. Rows g and g + 8 of the tensor
/// cores' A are channels 2g and 2g + 1, so that a lane's accumulators are neighbours in the
/// output, or a gate and its partner.
constexpr int kTileChannels = 16;
constexpr int kChunkBytes = 128;
constexpr int kStepsPerChunk = 4;
constexpr int kPlainTileBytes = kTileChannels * kChunkBytes;

/// Values in a chunk of a weight that is dequantised to 16 bits. To e4m3 there are twice as many.
constexpr int kDequantizedChunk = kChunkBytes / 2;

/// Four lanes share each word of scales.
constexpr int quantized_tile_bytes(int code_bits, int scale_words) {
  return kTileChannels * kDequantizedChunk * code_bits / 8 + kWarpSize * scale_words;
}

/// What a weight's format asks of a kernel.
struct TileKind {
  int bytes = 0;
  /// FP8 tensor cores add with too few bits, so each chunk is summed afresh and then added in fp32.
  bool promotes = false;
  /// That addition applies scales of the weight and of the input, which a stage holds too.
  bool has_block_scales = false;

  [[nodiscard]] constexpr bool is_plain() const { return bytes == kPlainTileBytes; }
  /// 4-bit codes that become e4m3. Such a tile is as large as one of 8-bit codes for 16 bits.
  [[nodiscard]] constexpr bool is_w4a8() const { return promotes && !is_plain(); }
  /// Eight bits or more.
  [[nodiscard]] constexpr bool has_wide_codes() const {
    return bytes >= quantized_tile_bytes(8, 0);
  }
  bool operator==(const TileKind&) const = default;
};

/// One matrix, or a bank of like ones. Then each part but `wide` holds one matrix after another.
struct PackedMatrix {
  /// Padded with zeros to whole tiles. A quantised weight is [chunk][tile], and each tile the
  /// lanes' codes, then the scales. A plain one is row-major, as cuBLASLt takes it.
  uint8_t* data;
  /// What each channel's accumulator is multiplied by; NaN if one of its scales is. In a format
  /// with E8M0 scales a sign bit marks a wide channel: its scales, or its neighbour's, lie too far
  /// apart for the activation type, and are stored as they came.
  float* factors;
  /// How many pairs of channels are wide, then, unless in a bank, the first channel of each.
  int* wide;
  /// Blockwise FP8 by FP8: [chunk][tile], the scales of the even and of the odd channels.
  float* block_scales;
  /// If the weight's columns were reordered: which column of the input each multiplies.
  int* order;
  int n;
  int k;
  int chunks;
  int matrices;  ///< 0 unless it is a bank.

  [[nodiscard]] constexpr int tile_count() const { return divide_up(n, kTileChannels); }
  [[nodiscard]] constexpr int64_t tile_index(int tile, int chunk, int matrix = 0) const {
    return (int64_t{matrix} * chunks + chunk) * tile_count() + tile;
  }
  [[nodiscard]] constexpr int64_t plain_pitch() const { return int64_t{chunks} * kChunkBytes; }
};

/// The row that a channel had before packing. Halves, of gates and then of their partners, are
/// interleaved.
constexpr int source_row(int channel, int n, bool in_halves) {
  return in_halves ? channel / 2 + channel % 2 * (n / 2) : channel;
}

}  // namespace sluice::device
