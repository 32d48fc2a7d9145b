#pragma once

#include <array>
#include <cstddef>

#include "sluice/core/tensor.hpp"

namespace sluice {

/// The span within which a box's rows are swizzled in shared memory.
enum class Swizzle : uint8_t { None, Bytes32, Bytes64, Bytes128 };

struct TensorMapOptions {
  /// What one copy moves, in the tensor's order of axes. Each side is 1 to 256.
  Dims box{};
  Swizzle swizzle = Swizzle::None;
};

/// The driver's CUtensorMap, for bulk tensor copies on sm_90 and newer. A kernel takes it as a
/// `const __grid_constant__` parameter, and gives coordinates innermost first. Elements outside the
/// tensor read as zero. It keeps the tensor alive.
class TensorMap {
 public:
  static constexpr size_t kBytes = 128;

  /// `tensor` has 1 to 5 axes, the last of them consecutive. Its address, its other strides and the
  /// box's last side are multiples of 16 bytes.
  TensorMap(const TensorView& tensor, const TensorMapOptions& options);

  [[nodiscard]] const TensorView& tensor() const { return tensor_; }
  [[nodiscard]] const std::array<std::byte, kBytes>& bytes() const { return bytes_; }

 private:
  std::array<std::byte, kBytes> bytes_{};
  TensorView tensor_;
};

}  // namespace sluice
