#pragma once

#include "support/contexts.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {

/// One way to run a plan.
struct Path {
  const char* name;
  Device device;
  bool portable;
};

/// How a product is called, beside its input and weight.
struct Call {
  TensorView bias{};
  std::optional<DType> output{};
  int64_t max_rows = 0;  ///< By default the input's.
  int64_t input_gap = 0;
  int64_t output_gap = 0;
  int64_t output_offset = 0;
};

/// Uniform codes, and scales that vary by a few binades.
MatrixView random_matrix(Random& random, WeightFormat format, int64_t n, int64_t k);

/// Expects every element of a host output within the documented bound.
void expect_within_bound(const TensorView& input, const MatrixView& matrix, const TensorView& bias,
                         const TensorView& output);

/// For TEST_P: the host's reference, the tuned kernels and the portable ones.
class OnEveryPath : public WithStream, public testing::WithParamInterface<Path> {
 protected:
  void SetUp() override { open(GetParam().device); }

  [[nodiscard]] LinearPlan make_plan(const PackedWeight& weight, int64_t max_rows,
                                     std::optional<DType> output = {}) const;

  /// From host operands to a host output. The output starts as NaN, as do the gaps between rows of
  /// the input; all around the output must stay untouched.
  [[nodiscard]] TensorView multiply(const TensorView& input, const MatrixView& matrix,
                                    const Call& call = {}) const;

  /// The same, and expects the output within its bound.
  void expect_right(const TensorView& input, const MatrixView& matrix, const Call& call = {}) const;
};

#define SLUICE_ON_EVERY_PATH(Suite)                                                             \
  INSTANTIATE_TEST_SUITE_P(                                                                     \
      , Suite,                                                                                  \
      testing::Values(Path{"Host", Device::host(), false}, Path{"Gpu", Device::cuda(0), false}, \
                      Path{"GpuPortable", Device::cuda(0), true}),                              \
      [](const auto& info) { return info.param.name; })

}  // namespace sluice::test
