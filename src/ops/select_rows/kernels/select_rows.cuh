#pragma once

// Read by the host and by kernels.

#include "device/faults.cuh"
#ifdef __CUDACC_RTC__
#include "device/sync.cuh"
#endif

namespace sluice::device {

struct SelectRows {
  static constexpr int kThreads = 256;
  static constexpr int kBytes = 16;  ///< That a thread moves from each row.

  const uint8_t* input;
  const void* indices;
  uint8_t* output;
  FaultRecord* status;
  int64_t input_pitch, output_pitch, width;  ///< In bytes.
  int input_rows, output_rows, index_offset;
  bool is_i64, is_u32;

  /// The input's row for this one of the output; null if there is none.
  [[nodiscard]] const uint8_t* source(int row) const {
    const int64_t given =
        is_i64 ? static_cast<const int64_t*>(indices)[row] : static_cast<const int*>(indices)[row];
    const uint64_t index =
        (is_u32 ? given & 0xFFFFFFFF : given) + static_cast<uint64_t>(index_offset);
    if (index < static_cast<uint64_t>(input_rows)) return input + index * input_pitch;
    if (index + 1 != 0 && given != -1) report(status, Fault::RowIndex);
    return nullptr;
  }

  void copy(int row, int64_t first, int64_t count) const {
    const uint8_t* from = source(row);
    uint8_t* to = output + row * output_pitch + first;
#ifdef __CUDACC_RTC__
    if (count == kBytes && (uint64_t(from) | uint64_t(to)) % kBytes == 0) {
      *reinterpret_cast<uint4*>(to) =
          from ? *reinterpret_cast<const uint4*>(from + first) : uint4{};
      return;
    }
#endif
    for (int64_t i = 0; i < count; ++i) to[i] = from != nullptr ? from[first + i] : 0;
  }

#ifdef __CUDACC_RTC__
  /// A thread keeps to its bytes of the columns, and walks down the rows.
  void run() const {
    pdl_launch_dependents();
    pdl_wait();
    const int64_t first = int64_t{blockIdx.x * blockDim.x + threadIdx.x} * kBytes;
    for (int row = blockIdx.y * blockDim.y + threadIdx.y; first < width && row < output_rows;
         row += gridDim.y * blockDim.y) {
      copy(row, first, min(width - first, int64_t{kBytes}));
    }
  }
#endif
};

}  // namespace sluice::device
