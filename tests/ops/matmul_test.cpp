#include <gmock/gmock.h>

#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {
namespace {

class Matmul : public OnEveryContext {
 protected:
  /// Small integers, with `gap` unused elements after each row. `heads` puts the batch inside the
  /// rows, as attention has it.
  struct Operand {
    Operand(Random& random, const Stream& stream, DType dtype, const Dims& shape, int64_t gap,
            bool heads) {
      const int64_t pitch = shape[2] + gap;
      const TensorView host = generate(dtype, {shape[0] * shape[1] * pitch},
                                       [&](int64_t) { return random.between(-3, 3); });
      values = values_of(host);
      view = memory = to_device(stream, host);
      view.shape = shape;
      view.strides = heads ? Dims{pitch, shape[0] * pitch, 1} : Dims{shape[1] * pitch, pitch, 1};
    }

    double& at(int64_t batch, int64_t row, int64_t column, bool transposed = false) {
      if (transposed) std::swap(row, column);
      return values[batch * view.strides[0] + row * view.strides[1] + column];
    }

    Values values;
    TensorView memory;
    TensorView view;
  };
};
SLUICE_ON_EVERY_CONTEXT(Matmul);

TEST_P(Matmul, IntegerProductsAreExactWithAnyStrides) {
  for (int seed = 0; seed < 24; ++seed) {
    Random random(seed);
    const int64_t unit = random.pick({1, 8});
    const DType input = random.pick({DType::BF16, DType::F16, DType::F32});
    const MatmulSpec spec{.input = input,
                          .output = random.pick({input, DType::F32}),
                          .max_batch = 3,
                          .max_rows = 24,
                          .n = unit * random.between(1, 5),
                          .k = unit * random.between(1, 3),
                          .transpose_a = seed % 2 == 1,
                          .transpose_b = seed % 4 >= 2};
    const int64_t batch = random.between(1, 3);
    const int64_t m = random.between(1, 24);
    const auto operand = [&](DType dtype, int64_t rows, int64_t columns, bool transposed) {
      return Operand(random, stream(), dtype,
                     transposed ? Dims{batch, columns, rows} : Dims{batch, rows, columns},
                     random.pick({0, 0, 1, 8}), random.coin());
    };
    Operand a = operand(input, m, spec.k, spec.transpose_a);
    Operand b = operand(input, spec.k, spec.n, spec.transpose_b);
    if (seed % 3 == 0) b.view.strides[0] = 0;
    Operand output = operand(*spec.output, m, spec.n, false);
    Operand residual = random.coin() ? output : operand(*spec.output, m, spec.n, false);
    const MatmulOperands operands{a.view,      b.view, residual.view,
                                  output.view, -1,     random.pick({0.0F, 2.0F})};
    const MatmulPlan plan(stream(), spec);
    stream().capture([&] { plan.execute(stream(), operands); }).launch(stream());

    for (int64_t i = 0; i < batch * m * spec.n; ++i) {
      const auto [index, row, column] = std::array{i / spec.n / m, i / spec.n % m, i % spec.n};
      double& expected = output.at(index, row, column) =
          operands.beta * residual.at(index, row, column);
      for (int64_t k = 0; k < spec.k; ++k) {
        expected -=
            a.at(index, row, k, spec.transpose_a) * b.at(index, k, column, spec.transpose_b);
      }
    }
    EXPECT_EQ(values_of(to_host(stream(), output.memory)), output.values) << "seed " << seed;
  }
}

TEST_P(Matmul, OneMatrixStandsForTheBatchAndF32IsNotRounded) {
  const MatmulPlan plan(stream(),
                        {.input = DType::F32, .max_batch = 2, .max_rows = 16, .n = 16, .k = 16});
  const TensorView output = stream().allocate(DType::F32, {2, 16, 16});
  plan.execute(stream(), {.a = to_device(stream(), filled(DType::F32, {2, 16, 16}, 1 + 0x1p-16)),
                          .b = to_device(stream(), filled(DType::F32, {16, 16}, 1)),
                          .output = output});
  EXPECT_THAT(values_of(to_host(stream(), output)), testing::Each(16 + 0x1p-12));
}

TEST_P(Matmul, RefusesBadSpecsAndOperands) {
  EXPECT_THAT([&] { MatmulPlan(stream(), {.max_rows = 1, .n = 1}); },
              fails_with(ErrorCode::InvalidArgument, "k: expected 1 to 2^30, got 0"));
  EXPECT_THAT([&] { MatmulPlan(stream(), {.input = DType::E4M3}); },
              fails_with(ErrorCode::Unsupported, "LinearPlan"));
  const MatmulPlan plan(stream(), {.max_batch = 2, .max_rows = 8, .n = 8, .k = 8});
  const auto tensor = [&](const Dims& shape) { return stream().allocate(DType::BF16, shape); };
  const TensorView good = tensor({2, 8, 8});
  const auto expect_refused = [&](const TensorView& a, const TensorView& output, const char* text) {
    const MatmulOperands operands{.a = a, .b = tensor({8, 8}), .output = output};
    EXPECT_THAT([&] { plan.execute(stream(), operands); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  expect_refused(good, tensor({3, 8, 8}), "output: expected at most 2 matrices, got bf16[3, 8, 8]");
  expect_refused(tensor({2, 8, 4}), good,
                 "a: expected bf16[2, 8, 8] or bf16[8, 8], got bf16[2, 8, 4]");
  expect_refused(good, good, "overlaps a");
  TensorView folded = tensor({2, 8, 8});
  folded.strides[0] = 8;
  expect_refused(good, folded, "elements that do not overlap");
}

}  // namespace
}  // namespace sluice::test
