#pragma once

// Read by the host's reference and by the kernel.

#include "attention/kernels/page_size.cuh"
#include "device/faults.cuh"

namespace sluice::device::top_k {

constexpr int kThreads = 1024;
/// A block holds so many scores in its registers.
constexpr int kChunk = kThreads * kWarpSize;
constexpr int kMostK = 4096;

/// What is left of a row once each chunk has kept its best.
constexpr int survivors(int length, int k) {
  return length / kChunk * k + (length % kChunk < k ? length % kChunk : k);
}

/// Scores with their positions, which are null if those are 0, 1, 2 and so on.
struct Candidates {
  float* scores;
  int* positions;
  int64_t stride;
};

struct Arguments {
  Candidates input;
  Candidates kept;  ///< For the next round, of rows that are longer than a chunk.
  int round;
  int k;
  int rows;
  int resident_blocks;
  const uint32_t* lengths;
  uint32_t width;
  const uint32_t* page_table;
  int64_t table_stride;
  const uint32_t* sequences;
  uint32_t sequence_count;
  uint32_t most_length;
  attention::PageSize page_size;
  int* output;
  int64_t output_stride;
  FaultRecord* status;

  [[nodiscard]] uint32_t sequence_of(int row) const {
    return sequences != nullptr ? sequences[row] : row;
  }

  /// In the first round. 0 after a fault.
  [[nodiscard]] int length_of(int row) const {
    const uint32_t length = lengths != nullptr ? lengths[row] : width;
    const bool has_pages = page_table == nullptr || sequence_of(row) < sequence_count;
    if (length == 0 || (length <= most_length && has_pages)) return static_cast<int>(length);
    report(status, Fault::SequenceLength);
    return 0;
  }

  /// What the output holds for a position.
  [[nodiscard]] int result(int row, int position) const {
    if (page_table == nullptr) return position;
    const uint32_t page = page_table[sequence_of(row) * table_stride + page_size.page_of(position)];
    const uint64_t first = uint64_t{page} * page_size.keys;
    if (first + page_size.keys > uint64_t{1} << 31) return report(status, Fault::PageId), -1;
    return static_cast<int>(first) + page_size.place_of(position);
  }
};

}  // namespace sluice::device::top_k
