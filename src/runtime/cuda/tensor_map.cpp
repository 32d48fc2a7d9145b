#include "sluice/runtime/tensor_map.hpp"

#include <cstring>

#include "core/sizes.hpp"
#include "runtime/cuda/context.hpp"

namespace sluice {
namespace {

constexpr int kMaxRank = 5;
constexpr int64_t kMaxSide = 256;
constexpr int64_t kAlignment = 16;

/// Floating-point types are named, because a bulk reduction adds in the map's type.
CUtensorMapDataType map_type(DType dtype) {
  switch (dtype) {
    case DType::BF16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case DType::F16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DType::F32: return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    case DType::F64: return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
    case DType::U16:
    case DType::I16: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case DType::U32: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    case DType::I32: return CU_TENSOR_MAP_DATA_TYPE_INT32;
    case DType::U64: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
    case DType::I64: return CU_TENSOR_MAP_DATA_TYPE_INT64;
    default: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  }
}

void check_tensor(const TensorView& tensor) {
  const int last = tensor.rank() - 1;
  require(last >= 0 && last < kMaxRank && tensor.strides.rank() == tensor.rank(),
          "tensor: expected 1 to ", kMaxRank, " axes with their strides, got ", tensor);
  require(bit_width(tensor.dtype) >= 8, "tensor: expected elements of whole bytes, got ", tensor,
          "; reinterpret it as u8");
  for (const int64_t extent : tensor.shape) {
    require(extent >= 1 && extent <= int64_t{1} << 32,
            "tensor: expected extents from 1 to 2^32, got ", tensor);
  }
  require(tensor.data != nullptr && reinterpret_cast<uintptr_t>(tensor.data) % kAlignment == 0,
          "tensor: expected an address that is a multiple of 16, got ", tensor.data);
  require(tensor.shape[last] == 1 || tensor.strides[last] == 1,
          "tensor: expected consecutive elements in a row, got strides ", tensor.strides);
  for (int axis = 0; axis < last; ++axis) {
    const int64_t pitch = byte_size(tensor.dtype, tensor.strides[axis]);
    require(pitch >= 0 && pitch % kAlignment == 0 && pitch < int64_t{1} << 40,
            "tensor: expected strides that are multiples of 16 bytes under 2^40, got ", pitch,
            " bytes on axis ", axis);
  }
}

void check_box(const TensorView& tensor, const TensorMapOptions& options) {
  const Dims& box = options.box;
  require(box.rank() == tensor.rank(), "box: expected a side for each axis of ", tensor, ", got ",
          box);
  for (const int64_t side : box) {
    require(side >= 1 && side <= kMaxSide, "box: expected sides from 1 to 256, got ", box);
  }
  const int64_t row = byte_size(tensor.dtype, box[box.rank() - 1]);
  require(row % kAlignment == 0, "box: expected rows of a multiple of 16 bytes, got ", row);
  require(options.swizzle <= Swizzle::Bytes128, "swizzle: expected a Swizzle, got the value ",
          static_cast<int>(options.swizzle));
  const int64_t span = 16 << static_cast<int>(options.swizzle);
  require(options.swizzle == Swizzle::None || row <= span, "box: expected rows of at most ", span,
          " bytes for this swizzle, got ", row);
}

}  // namespace

TensorMap::TensorMap(const TensorView& tensor, const TensorMapOptions& options) : tensor_(tensor) {
  check_tensor(tensor);
  check_box(tensor, options);
  if (tensor.device.is_host()) {
    fail(ErrorCode::Unsupported, "tensor: expected it on a CUDA device, got it on the host");
  }
  const cuda::ContextState& context = cuda::ContextState::of(tensor.device.ordinal);
  if (context.properties().compute_capability < 90) {
    fail(ErrorCode::Unsupported, "tensor map: expected sm_90 or newer, got ",
         context.properties().architecture());
  }
  const int64_t box_bytes = byte_size(tensor.dtype, element_count(options.box));
  require(box_bytes <= context.properties().shared_bytes_per_block, "box: expected at most the ",
          context.properties().shared_bytes_per_block, " bytes of shared memory, got ", box_bytes);

  // The driver counts axes from the innermost, and takes no stride for that one.
  std::array<cuuint64_t, kMaxRank> shape{};
  std::array<cuuint64_t, kMaxRank> pitches{};
  std::array<cuuint32_t, kMaxRank> box{};
  constexpr std::array<cuuint32_t, kMaxRank> kEveryElement{1, 1, 1, 1, 1};
  for (int inner = 0, axis = tensor.rank() - 1; axis >= 0; ++inner, --axis) {
    shape[inner] = tensor.shape[axis];
    box[inner] = options.box[axis];
    if (inner > 0) pitches[inner - 1] = byte_size(tensor.dtype, tensor.strides[axis]);
  }
  CUtensorMap map{};
  static_assert(sizeof(map) == kBytes);
  static_assert(static_cast<int>(Swizzle::Bytes128) == CU_TENSOR_MAP_SWIZZLE_128B);
  const cuda::CurrentContext scope(context.raw());
  SLUICE_CU(cuTensorMapEncodeTiled, &map, map_type(tensor.dtype), tensor.rank(), tensor.data,
            shape.data(), pitches.data(), box.data(), kEveryElement.data(),
            CU_TENSOR_MAP_INTERLEAVE_NONE, static_cast<CUtensorMapSwizzle>(options.swizzle),
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  std::memcpy(bytes_.data(), &map, kBytes);
}

}  // namespace sluice
