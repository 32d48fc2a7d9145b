#pragma once

#include <ranges>
#include <type_traits>

#include "sluice/core/element.hpp"
#include "sluice/core/tensor.hpp"

namespace sluice {

namespace detail {

/// What code that is not a template needs to know of a C++ type.
struct Element {
  std::optional<DType> dtype;
  int64_t size;
  int64_t alignment;

  template <class T>
  static constexpr Element of() {
    static_assert(std::is_trivially_copyable_v<T>, "elements are copied as bytes");
    return {kDTypeOf<std::remove_cv_t<T>>, sizeof(T), alignof(T)};
  }

  /// A type with no DType is held as its bytes: u8[count, size].
  [[nodiscard]] DType storage() const { return dtype.value_or(DType::U8); }
  [[nodiscard]] Dims shape(int64_t count) const { return dtype ? Dims{count} : Dims{count, size}; }

  /// The bytes of a contiguous view as such elements.
  [[nodiscard]] TensorView reinterpret(const TensorView& view) const;
  /// The same, for a view that already has this type.
  [[nodiscard]] TensorView flatten(const TensorView& view) const;
};

}  // namespace detail

/// Consecutive elements of type T, on any device. Copies and slices share the memory, and it goes
/// wherever a TensorView does.
template <class T>
class Buffer {
 public:
  /// All elements of a contiguous view of T's DType, or of u8 if T has none.
  explicit Buffer(const TensorView& view) : view_(detail::Element::of<T>().flatten(view)) {}

  [[nodiscard]] T* data() const { return static_cast<T*>(view_.data); }
  [[nodiscard]] int64_t size() const { return view_.shape[0]; }
  [[nodiscard]] const TensorView& view() const { return view_; }
  operator const TensorView&() const { return view_; }

  /// Elements [begin, end).
  [[nodiscard]] Buffer slice(int64_t begin, int64_t end) const {
    return Buffer(view_.slice(0, begin, end));
  }

  /// The same bytes, which must be a whole number of aligned U.
  template <class U>
  [[nodiscard]] Buffer<U> reinterpret() const {
    return Buffer<U>(detail::Element::of<U>().reinterpret(view_));
  }

 private:
  TensorView view_;
};

/// A view of a vector, array or span on the host. It has no owner.
template <std::ranges::contiguous_range Range>
TensorView host_view(Range&& range) {
  constexpr auto kElement = detail::Element::of<std::ranges::range_value_t<Range>>();
  return TensorView::contiguous(std::ranges::data(range), kElement.storage(),
                                kElement.shape(std::ranges::ssize(range)));
}

}  // namespace sluice
