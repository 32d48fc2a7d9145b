#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <span>

#include "sluice/core/dtype.hpp"

namespace sluice {

/// Where memory lives: on the host, or on the CUDA device of that ordinal.
struct Device {
  int ordinal = -1;

  static constexpr Device host() { return {}; }
  static constexpr Device cuda(int ordinal) { return {ordinal}; }
  [[nodiscard]] constexpr bool is_host() const { return ordinal < 0; }
  bool operator==(const Device&) const = default;
};

/// A shape or its strides, held inline so that views never allocate.
class Dims {
 public:
  static constexpr int kMaxRank = 6;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values);

  [[nodiscard]] int rank() const { return rank_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }
  [[nodiscard]] const int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const int64_t* end() const { return values_.data() + rank_; }
  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  std::array<int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// The product of a shape. Throws on a negative extent or an overflow.
int64_t element_count(const Dims& shape);

namespace detail {
class StreamBackend;
}

/// Keeps memory or code alive. Streams and graphs hold it for as long as their work needs it, and
/// drop it inside a later call into Sluice: on that caller's thread, with no lock of Sluice's held.
class Owner {
 public:
  virtual ~Owner() = default;

  /// Called before `stream` enqueues work on this memory. Returns true if the owner orders its own
  /// release after that work; otherwise the stream holds it until the work has ended.
  virtual bool orders_release_after(detail::StreamBackend& /*stream*/) { return false; }
};

/// An owner that holds `value`, such as a smart pointer or another library's tensor.
template <class T>
std::shared_ptr<Owner> make_owner(T value) {
  struct Holder final : Owner {
    explicit Holder(T held) : held(std::move(held)) {}
    T held;
  };
  return std::make_shared<Holder>(std::move(value));
}

/// A typed window on memory. Shape and strides count elements. With no owner, the caller keeps the
/// memory alive until all work on it, graph replays included, has ended.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::U8;
  Dims shape{};
  Dims strides{};
  Device device{};
  std::shared_ptr<Owner> owner{};
  bool read_only = false;

  /// A row-major view with no gaps.
  static TensorView contiguous(void* data, DType dtype, const Dims& shape, Device device = {},
                               std::shared_ptr<Owner> owner = {});
  /// The same over constant memory: the view is refused as an output.
  static TensorView contiguous(const void* data, DType dtype, const Dims& shape, Device device = {},
                               std::shared_ptr<Owner> owner = {});

  /// False for a default-constructed view, which stands for an operand that was left out.
  [[nodiscard]] bool is_set() const { return data != nullptr || shape.rank() > 0; }
  [[nodiscard]] int rank() const { return shape.rank(); }
  [[nodiscard]] int64_t size() const { return element_count(shape); }
  /// Bytes of the elements, without the gaps between them.
  [[nodiscard]] int64_t size_bytes() const { return byte_size(dtype, size()); }
  [[nodiscard]] bool is_contiguous() const;

  /// Indices [begin, end) of one axis.
  [[nodiscard]] TensorView slice(int axis, int64_t begin, int64_t end) const;
  /// The same bytes as another type and shape. Needs a contiguous view of the same size in bytes.
  [[nodiscard]] TensorView reinterpret(DType new_dtype, const Dims& new_shape) const;
  [[nodiscard]] TensorView reshape(const Dims& new_shape) const {
    return reinterpret(dtype, new_shape);
  }
};

std::ostream& operator<<(std::ostream& out, Device device);
std::ostream& operator<<(std::ostream& out, const Dims& dims);
/// Prints type and shape, as in "bf16[4, 576]".
std::ostream& operator<<(std::ostream& out, const TensorView& view);

}  // namespace sluice
