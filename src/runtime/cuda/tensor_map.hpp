#pragma once

#include <array>

#include "device/integers.cuh"
#include "runtime/cuda/driver.hpp"

namespace sluice::cuda {

/// Axes go from the innermost out.
template <size_t kRank = 3>
struct BoxedTensor {
  const void* data;
  CUtensorMapDataType type;
  std::array<cuuint64_t, kRank> shape;
  std::array<cuuint64_t, kRank - 1> pitches;
  std::array<cuuint32_t, kRank> box;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
};

template <size_t kRank = 3>
void encode(device::TensorMap& map, const BoxedTensor<kRank>& tensor) {
  static_assert(sizeof(map) == sizeof(CUtensorMap));
  constexpr std::array<cuuint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  SLUICE_CU(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(&map), tensor.type, kRank,
            const_cast<void*>(tensor.data), tensor.shape.data(), tensor.pitches.data(),
            tensor.box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, tensor.swizzle,
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace sluice::cuda
