#pragma once

// Differential tests: a plan runs a random legal spec on operands with random strides and offsets,
// and is held to a reference that saw contiguous ones.

#include <functional>

#include "core/fail.hpp"
#include "ops/linear_fixture.hpp"

namespace sluice::test {

/// One random case. All its choices follow from its seed.
class Trial : public Random {
 public:
  Trial(const Stream& stream, bool portable, uint64_t seed);

  /// Says what the case is, in the message of any failure that follows.
  template <class... Parts>
  void note(const Parts&... parts) {
    trace_.emplace(__FILE__, __LINE__, concat("SLUICE_TEST_SEED=", seed_, ": ", parts...));
  }

  /// From 1 to the limit for this device, small as often as large.
  int64_t extent(int64_t most_on_host, int64_t most_on_gpu);
  DType float_type() { return pick({DType::BF16, DType::F16, DType::F32}); }
  DType index_type() { return pick({DType::I32, DType::U32, DType::I64}); }
  int64_t page_size() { return coin() ? 1 << between(0, 7) : 16 * between(1, 35); }
  /// The view, or half the time none.
  TensorView maybe(const TensorView& view) { return coin() ? view : TensorView{}; }

  /// Copies a contiguous host tensor to the device, with an offset, gaps after rows and its outer
  /// axes in any order. Rows start on multiples of `alignment` bytes. Unset stays unset.
  TensorView scatter(const TensorView& view, int64_t alignment = 1);
  /// The same with only an offset.
  TensorView shift(const TensorView& view, int64_t alignment = 1);
  /// Scatters each part. Scales that may have any strides are sometimes stored by columns.
  MatrixView scatter(MatrixView matrix, int64_t code_alignment);
  /// Room for an output, whose every byte is 0xFF.
  TensorView blank(DType dtype, const Dims& shape, int64_t alignment = 1);

  /// A contiguous host copy of a view with any strides. Unset stays unset.
  [[nodiscard]] TensorView gather(const TensorView& view) const;

  /// Expects that nothing was written before, after or between the rows of those copies.
  void expect_gaps_untouched() const;

  const Stream stream;
  const Stream host = Context::host().create_stream();
  const bool portable;

 private:
  struct Placed {
    TensorView frame;
    TensorView view;
  };

  /// The power of two, in elements, that a new view's offset and strides are multiples of.
  int64_t unit_for(DType dtype, int64_t alignment);
  TensorView place(const TensorView& view, const Dims& strides, int64_t unit);

  uint64_t seed_;
  std::shared_ptr<void> workspace_;
  std::optional<testing::ScopedTrace> trace_;
  std::vector<Placed> placed_;
};

/// Runs a plan on scattered copies of host operands, and returns contiguous copies of those.
template <class Plan>
typename Plan::Operands run_scattered(Trial& trial, const typename Plan::Spec& spec,
                                      typename Plan::Operands operands) {
  const auto for_each_tensor = [&](const auto& visit) {
    for (const OperandInfo& row : Plan::operands()) {
      if (row.kind == OperandInfo::Kind::Tensor) visit(row, row.in<TensorView>(&operands));
    }
  };
  for_each_tensor([&](const OperandInfo& row, TensorView& view) {
    if (!view.is_set()) return;
    const bool is_odd = row.help.find("8 will do") != std::string::npos &&
                        byte_size(view.dtype, view.shape[view.rank() - 1]) % 16 != 0;
    view = trial.scatter(view, row.help.find("16-byte") == std::string::npos ? 1 : is_odd ? 8 : 16);
  });
  Plan(trial.stream, spec).execute(trial.stream, operands);
  for_each_tensor([&](const OperandInfo&, TensorView& view) { view = trial.gather(view); });
  return operands;
}

/// The same, and then the reference on `host` itself.
template <class Plan>
typename Plan::Operands run_both(Trial& trial, const typename Plan::Spec& spec,
                                 const typename Plan::Operands& host) {
  auto results = run_scattered<Plan>(trial, spec, host);
  Plan(trial.host, spec).execute(trial.host, host);
  return results;
}

/// Of a host view with any strides.
TensorView contiguous_copy(const TensorView& view);

/// For fp32 arithmetic that is rounded once: each value is the expected one or, in a narrower type,
/// its neighbour. Magnitudes below `floor` count as that.
void expect_within_a_step(const TensorView& actual, const TensorView& expected, double floor = 0);

/// A host tensor of i32, u32 or i64.
TensorView index_tensor(DType dtype, const std::vector<int64_t>& values);

/// 0 to count - 1 in a random order.
std::vector<int64_t> permutation(Random& random, int64_t count);

/// For plans with one kind of kernel: on the host and on the GPU.
class Differential : public OnEveryPath {
 protected:
  /// SLUICE_TEST_CASES overrides the count.
  void run_trials(int usual_count, const std::function<void(Trial&)>& body) const;
};

/// For those that have portable kernels too.
class DifferentialPaths : public Differential {};

}  // namespace sluice::test
