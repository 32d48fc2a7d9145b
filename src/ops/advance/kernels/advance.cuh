#pragma once

// Read by the host and by kernels, which both go through the same three passes.

#include "device/faults.cuh"
#ifdef __CUDACC_RTC__
#include "device/sync.cuh"
#endif

namespace sluice::device {

constexpr int kAdvanceThreads = 256;

/// Read as unsigned, a negative number is past every limit.
struct Advance {
  const uint32_t* starts;
  const uint32_t* page_table;
  const uint32_t* rejected;  ///< May be null.
  const int* parents;        ///< Null if there are no drafts.
  uint32_t* lengths;
  uint32_t* positions;
  int* slots;
  FaultRecord* status;
  int64_t table_stride;
  int64_t parents_stride;
  uint32_t capacity;  ///< The tokens that a row of the table holds.
  int sequences;
  int tokens;
  uint32_t page_size;
  uint32_t drafts;

  [[nodiscard]] bool is_disordered(int sequence) const {
    return starts[sequence] > starts[sequence + 1] ||
           starts[sequence + 1] > static_cast<uint32_t>(tokens);
  }

  void place(uint32_t token, bool disordered) const {
    positions[token] = 0;
    slots[token] = -1;
    if (disordered || token < starts[0] || token >= starts[sequences]) return;
    const int sequence = sequence_of(token);
    if (!fits(sequence)) return;
    const uint32_t row = token - starts[sequence];
    const uint32_t index = kept(sequence) + row;
    positions[token] = kept(sequence) + depth_of(sequence, row);
    const uint64_t page = page_table[sequence * table_stride + index / page_size];
    const uint64_t slot = page * page_size + index % page_size;
    if (slot >> 31 != 0) return report(status, Fault::PageId);
    slots[token] = static_cast<int>(slot);
  }

  void grow(int sequence, bool disordered) const {
    if (disordered || !fits(sequence)) return report(status, Fault::SequenceLength);
    lengths[sequence] = kept(sequence) + added(sequence);
  }

#ifdef __CUDACC_RTC__
  /// By one block, since lengths change only when all tokens have read them.
  void run() const {
    pdl_launch_and_wait();
    bool disordered = false;
    for (int i = threadIdx.x; i < sequences; i += blockDim.x) disordered |= is_disordered(i);
    disordered = __syncthreads_or(disordered);
    for (int i = threadIdx.x; i < tokens; i += blockDim.x) place(i, disordered);
    __syncthreads();
    for (int i = threadIdx.x; i < sequences; i += blockDim.x) grow(i, disordered);
  }
#else
  void run() const {
    bool disordered = false;
    for (int i = 0; i < sequences; ++i) disordered |= is_disordered(i);
    for (int i = 0; i < tokens; ++i) place(i, disordered);
    for (int i = 0; i < sequences; ++i) grow(i, disordered);
  }
#endif

 private:
  [[nodiscard]] uint32_t added(int sequence) const {
    return starts[sequence + 1] - starts[sequence];
  }
  /// Past every limit if the length is, or if more would be taken back than there are.
  [[nodiscard]] uint32_t kept(int sequence) const {
    const uint32_t length = lengths[sequence];
    const uint32_t taken = rejected != nullptr ? rejected[sequence] : 0;
    return length <= capacity && taken <= length ? length - taken : 0xFFFFFFFF;
  }
  [[nodiscard]] bool fits(int sequence) const {
    return uint64_t{kept(sequence)} + added(sequence) <= capacity;
  }

  /// How many of its sequence's new tokens a row follows.
  [[nodiscard]] uint32_t depth_of(int sequence, uint32_t row) const {
    if (added(sequence) > drafts + 1) return row;
    uint32_t depth = 0;
    for (int draft = static_cast<int>(row) - 1; draft >= 0; ++depth) {
      const int parent = parents[sequence * parents_stride + draft];
      const bool is_valid = parent >= -1 && parent < draft;
      if (!is_valid) report(status, Fault::RowIndex);
      draft = is_valid ? parent : -1;
    }
    return depth;
  }

  /// The last one that starts at or before the token.
  [[nodiscard]] int sequence_of(uint32_t token) const {
    int first = 0;
    for (int end = sequences; end - first > 1;) {
      const int middle = first + (end - first) / 2;
      (starts[middle] <= token ? first : end) = middle;
    }
    return first;
  }
};

}  // namespace sluice::device
