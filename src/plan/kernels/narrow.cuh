#pragma once

// Copies between i64 indices and the i32 ones that kernels take. Read by the host and by kernels.

#include "device/integers.cuh"
#ifdef __CUDACC_RTC__
#include "device/sync.cuh"
#endif

namespace sluice::device {

constexpr int kNarrowThreads = 256;
constexpr int kMostNarrowedArrays = 12;

struct NarrowArguments {
  struct Array {
    int64_t* wide;
    int* narrow;  ///< Contiguous.
    int64_t count;
    int64_t width;
    int64_t wide_stride;
  };

  Array arrays[kMostNarrowedArrays];
  int array_count;
  bool widens;

  /// An index that 32 bits cannot hold becomes one that is past every limit, signed or not. It is
  /// not widened again unless the operation has replaced it.
  void convert(const Array& array, int64_t index) const {
    int64_t& wide = array.wide[index / array.width * array.wide_stride + index % array.width];
    const int narrow = wide == static_cast<int>(wide) ? static_cast<int>(wide) : -0x7FFFFFFF - 1;
    if (!widens) {
      array.narrow[index] = narrow;
    } else if (array.narrow[index] != narrow) {
      wide = array.narrow[index];
    }
  }

#ifdef __CUDACC_RTC__
  /// A row of the grid for each array.
  void run() const {
    pdl_launch_dependents();
    pdl_wait();
    const Array& array = arrays[blockIdx.y];
    for (int64_t index = blockIdx.x * blockDim.x + threadIdx.x; index < array.count;
         index += gridDim.x * blockDim.x) {
      convert(array, index);
    }
  }
#else
  void run() const {
    for (int which = 0; which < array_count; ++which) {
      for (int64_t index = 0; index < arrays[which].count; ++index) convert(arrays[which], index);
    }
  }
#endif
};

}  // namespace sluice::device
