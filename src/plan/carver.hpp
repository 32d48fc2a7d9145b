#pragma once

#include <vector>

#include "core/sizes.hpp"
#include "formats/host_matrix.hpp"
#include "runtime/cuda/workspace.hpp"

namespace sluice {

using cuda::Area;

/// Hands out consecutive parts of a workspace's areas. An operation describes its workspace once,
/// by taking from one: first with no memory behind it, to measure, and then in each call.
class Carver {
 public:
  /// One that only measures.
  Carver() = default;
  Carver(Device device, const std::array<void*, cuda::kAreas>& areas)
      : device_(device), areas_(areas) {}
  /// For references: parts are new memory, which lasts as long as it does.
  static Carver on_host() {
    Carver carver;
    carver.allocates_ = true;
    return carver;
  }

  template <class T>
  T* take(Area area, int64_t count) {
    const int64_t bytes = checked_mul(count, sizeof(T));
    if (allocates_) {
      return static_cast<T*>(parts_.emplace_back(allocate_host_tensor(DType::U8, {bytes})).data);
    }
    const auto index = static_cast<size_t>(area);
    const int64_t start = taken_[index];
    taken_[index] = checked_add(start, round_up(bytes, kAlignment));
    return areas_[index] != nullptr
               ? reinterpret_cast<T*>(static_cast<char*>(areas_[index]) + start)
               : nullptr;
  }

  TensorView tensor(DType dtype, const Dims& shape, Area area = Area::Scratch) {
    void* data = take<std::byte>(area, byte_size(dtype, element_count(shape)));
    return TensorView::contiguous(data, dtype, shape, device_);
  }

  /// A matrix whose rows start on 16-byte boundaries.
  TensorView aligned_rows(DType dtype, int64_t rows, int64_t width) {
    TensorView matrix = tensor(dtype, {rows, round_up(width, 128 / bit_width(dtype))});
    matrix.shape[1] = width;
    return matrix;
  }

  [[nodiscard]] const cuda::AreaBytes& taken() const { return taken_; }

 private:
  static constexpr int64_t kAlignment = 512;  // As cudaMalloc's. cuBLASLt wants 256.

  Device device_;
  std::array<void*, cuda::kAreas> areas_{};
  cuda::AreaBytes taken_{};
  bool allocates_ = false;
  std::vector<TensorView> parts_;
};

}  // namespace sluice
