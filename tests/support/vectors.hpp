#pragma once

#include "support/host_tensors.hpp"

namespace sluice::test {

template <class T>
TensorView device_vector(const Stream& stream, const std::vector<T>& values) {
  return to_device(stream, host_view(values));
}

/// The elements of a view whose rows are consecutive, row after row.
template <class T>
std::vector<T> fetch_vector(const Stream& stream, const TensorView& view) {
  const Buffer<T> elements(to_host(stream, view));
  return {elements.data(), elements.data() + elements.size()};
}

}  // namespace sluice::test
