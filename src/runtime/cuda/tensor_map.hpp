#pragma once

#include <array>

#include "device/integers.cuh"
#include "runtime/cuda/driver.hpp"

namespace sluice::cuda {

/// Axes go from the innermost out. No number is negative.
template <size_t kRank = 3>
struct BoxedTensor {
  const void* data;
  CUtensorMapDataType type;
  std::array<int64_t, kRank> shape;
  std::array<int64_t, kRank - 1> pitches;
  std::array<int, kRank> box;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
};

template <size_t kRank = 3>
void encode(device::TensorMap& map, const BoxedTensor<kRank>& tensor) {
  static_assert(sizeof(map) == sizeof(CUtensorMap));
  constexpr std::array<cuuint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  SLUICE_CU(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(&map), tensor.type, kRank,
            const_cast<void*>(tensor.data),
            reinterpret_cast<const cuuint64_t*>(tensor.shape.data()),
            reinterpret_cast<const cuuint64_t*>(tensor.pitches.data()),
            reinterpret_cast<const cuuint32_t*>(tensor.box.data()), kEveryElement.data(),
            CU_TENSOR_MAP_INTERLEAVE_NONE, tensor.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace sluice::cuda
