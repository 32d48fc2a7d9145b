#pragma once

// What the tests of sampling's options and of rejection sampling share.

#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/statistics.hpp"
#include "support/vectors.hpp"

namespace sluice::test {

class SamplingTest : public OnEveryContext {
 protected:
  using Ints = std::vector<int>;

  /// Each repeats its values until the shape is full.
  [[nodiscard]] TensorView floats(const Dims& shape, const Values& values = {NAN}) const {
    return to_device(stream(), generate(DType::F32, shape,
                                        [&](int64_t i) { return values[i % values.size()]; }));
  }
  [[nodiscard]] TensorView ints(const Dims& shape, const Ints& values = {99}) const {
    Ints all(element_count(shape));
    for (size_t i = 0; i < all.size(); ++i) all[i] = values[i % values.size()];
    return device_vector(stream(), all).reshape(shape);
  }
  [[nodiscard]] TensorView seeds(int64_t rows, uint64_t first = 0) const {
    std::vector<uint64_t> all(rows);
    std::iota(all.begin(), all.end(), first);
    return device_vector(stream(), all);
  }

  [[nodiscard]] Ints ints_of(const TensorView& view) const {
    return fetch_vector<int>(stream(), view);
  }
  [[nodiscard]] Values floats_of(const TensorView& view) const {
    return values_of(to_host(stream(), view));
  }

  static Values logs_of(Values weights, double total = 1) {
    for (double& weight : weights) weight = std::log(weight / total);
    return weights;
  }
  static auto near(const Values& expected) {
    return testing::Pointwise(testing::DoubleNear(1e-5), expected);
  }
};

}  // namespace sluice::test
