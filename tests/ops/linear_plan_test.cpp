// A LinearPlan's contract: what it refuses, and how it behaves in streams and graphs.

#include <gmock/gmock.h>

#include "ops/linear_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

using testing::Each;

class LinearContract : public OnEveryPath {
 protected:
  LinearOperands operands(int64_t rows) {
    return {.input = to_device(stream(), random.normal(DType::BF16, {rows, 64})),
            .weight = pack(stream(), matrix),
            .output = to_device(stream(), filled(DType::BF16, {rows, 64}, 7))};
  }

  Random random{1};
  MatrixView matrix = random_matrix(random, WeightFormat::NVFP4, 64, 64);
};
SLUICE_ON_EVERY_PATH(LinearContract);

TEST_P(LinearContract, RefusesBadSpecs) {
  const auto expect_refused = [&](const LinearSpec& spec, ErrorCode code, const char* text) {
    EXPECT_THAT([&] { LinearPlan(stream(), spec); }, fails_with(code, text));
  };
  constexpr auto kInvalid = ErrorCode::InvalidArgument;
  constexpr int64_t kMost = int64_t{1} << 30;
  const WeightSpec weight{WeightFormat::NVFP4, 64, 64};
  expect_refused({.weight = weight}, kInvalid, "max_rows: expected 1 to 2^30, got 0");
  expect_refused({.weight = weight, .max_rows = kMost + 1}, kInvalid, "max_rows");
  expect_refused({{WeightFormat::NVFP4, kMost, 64}, kMost}, kInvalid, "at most 2^40 outputs");
  expect_refused({{WeightFormat::NVFP4, 0, 64}, 1}, kInvalid, "N and K from 1 to 2^30");
  expect_refused({{WeightFormat::MXFP4, 8, 48}, 1}, kInvalid, "a multiple of 32, got mxfp4[8, 48]");
  expect_refused({weight, 1, DType::F16}, ErrorCode::Unsupported, "expected bf16 or f32, got f16");
  const auto expect_unsupported = [&](const WeightSpec& spec, const char* text) {
    expect_refused({spec, 1}, ErrorCode::Unsupported, text);
  };
  expect_unsupported({WeightFormat::MXFP4, 8, 64, DType::E2M1},
                     "expected bf16, f16 or e4m3 for mxfp4 weights, got e2m1");
  expect_unsupported({WeightFormat::FP8, 8, 64, DType::F32},
                     "expected bf16, f16 or e4m3 for fp8 weights, got f32");
  expect_unsupported({WeightFormat::F16, 8, 64, DType::BF16}, "expected f16 for f16 weights");
  expect_unsupported({.format = WeightFormat::INT4, .n = 8, .k = 64, .group_size = 8},
                     "a multiple of 16, or K, got 8");
  expect_refused({.weight = weight, .max_rows = 1, .gate = Gate{}}, kInvalid, "packed with gating");
  expect_refused({{WeightFormat::BF16, 7, 8, DType::BF16, Gating::Halves}, 1}, kInvalid,
                 "an even N");
}

TEST_P(LinearContract, RefusesBadOperandsAndWritesNothing) {
  const LinearOperands good = operands(4);
  const LinearPlan plan = make_plan(good.weight, 4);
  const auto expect_refused = [&](TensorView LinearOperands::*operand, const TensorView& view,
                                  const char* text) {
    LinearOperands bad = good;
    bad.*operand = view;
    EXPECT_THAT([&] { plan.execute(stream(), bad); }, fails_with(ErrorCode::InvalidArgument, text));
  };
  const auto tensor = [&](DType dtype, const Dims& shape) {
    return stream().allocate(dtype, shape);
  };
  const auto input = &LinearOperands::input;
  const auto output = &LinearOperands::output;
  expect_refused(input, {}, "input: expected bf16[rows, 64]");
  expect_refused(input, tensor(DType::F16, {4, 64}), "expected bf16[rows, 64], got f16[4, 64]");
  expect_refused(input, tensor(DType::BF16, {4, 48}), "expected bf16[rows, 64], got bf16[4, 48]");
  expect_refused(input, tensor(DType::BF16, {5, 64}), "input: expected at most 4 rows");
  expect_refused(input, tensor(DType::BF16, {4, 72}).slice(1, 1, 65), "a multiple of 16, got");
  expect_refused(input, tensor(DType::BF16, {4, 68}).slice(1, 0, 64), "of 16 bytes, got 136");
  expect_refused(output, tensor(DType::BF16, {3, 64}), "expected bf16[4, 64], got bf16[3, 64]");
  expect_refused(output, good.input, "overlaps input");
  expect_refused(&LinearOperands::bias, tensor(DType::BF16, {63}), "bias: expected");
  expect_refused(&LinearOperands::bias, good.output.slice(0, 1, 2).reshape({64}), "overlaps bias");
  expect_refused(&LinearOperands::residual, tensor(DType::F32, {4, 64}),
                 "residual: expected bf16[4, 64]");
  TensorView changed = good.output;
  changed.strides = {1, 4};
  expect_refused(output, changed, "output: expected consecutive elements in a row");
  changed.strides = {0, 1};
  expect_refused(output, changed, "output: expected a stride of at least 64 on axis 0");
  changed = good.output;
  changed.read_only = true;
  expect_refused(output, changed, "output: expected writable memory");

  LinearOperands bad = good;
  bad.weight = pack(stream(), matrix, {.activation = DType::F16});
  EXPECT_THAT([&] { plan.execute(stream(), bad); },
              fails_with(ErrorCode::InvalidArgument, "for bf16, got nvfp4[64, 64] for f16"));
  bad = good;
  bad.input.device = Device::cuda(7);
  EXPECT_THAT([&] { plan.execute(stream(), bad); },
              fails_with(ErrorCode::ContextMismatch, "input"));
  EXPECT_THAT(values_of(to_host(stream(), good.output)), Each(7));
}

TEST_P(LinearContract, RefusesBadQuantisedInputs) {
  const auto tensor = [&](DType dtype, const Dims& shape) {
    return stream().allocate(dtype, shape);
  };
  const PackedWeight weight =
      pack(stream(), random_matrix(random, WeightFormat::FP8Block, 8, 256), {DType::E4M3});
  const LinearPlan plan = make_plan(weight, 4);
  const auto expect_refused = [&](const MatrixView& input, const char* text) {
    const LinearOperands call{
        .quantized_input = input, .weight = weight, .output = tensor(DType::BF16, {4, 8})};
    EXPECT_THAT([&] { plan.execute(stream(), call); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  const TensorView codes = tensor(DType::E4M3, {4, 256});
  expect_refused({}, "quantized_input: expected fp8-block[rows, 256], got none");
  expect_refused({WeightFormat::FP8Block, codes}, "quantized_input.scales");
  expect_refused({WeightFormat::FP8Block, codes, tensor(DType::BF16, {4, 2})},
                 "expected f32, got bf16");
  expect_refused({WeightFormat::FP8Block, codes, tensor(DType::F32, {1, 2})},
                 "a row for each of the 4");
  expect_refused({WeightFormat::FP8, codes, tensor(DType::F32, {4})},
                 "quantized_input: expected fp8-block[rows, 256], got fp8");
  expect_refused(
      {WeightFormat::FP8Block, tensor(DType::E4M3, {4, 128}), tensor(DType::F32, {4, 1})},
      "expected fp8-block[rows, 256], got fp8-block[4, 128]");
}

TEST_P(LinearContract, BlockScalesOfTheInputMayBeColumnMajor) {
  LinearResult product{.weights = {random_matrix(random, WeightFormat::FP8Block, 8, 300)}};
  add_input(random, product, DType::E4M3, 4);
  MatrixView& input = product.quantized_input;
  input.codes = generate(DType::E4M3, {4, 304}, [](int64_t i) { return i % 11; });
  const PackedWeight weight = pack(stream(), product.weights, {DType::E4M3});
  LinearOperands call{
      .quantized_input = {input.format, to_device(stream(), input.codes).slice(1, 0, 300),
                          to_device(stream(), input.scales)},
      .weight = weight,
      .output = stream().allocate(DType::BF16, {4, 8})};
  input.codes = input.codes.slice(1, 0, 300);
  call.quantized_input.scales.strides = input.scales.strides = {1, 4};
  make_plan(weight, 4).execute(stream(), call);
  product.output = to_host(stream(), call.output);
  expect_within_bound(product);
}

TEST_P(LinearContract, RefusesMatricesThatCannotBeJoined) {
  const auto part = [&](WeightFormat format, int64_t n, int64_t k) {
    return random_matrix(random, format, n, k);
  };
  const auto expect_refused = [&](const std::vector<MatrixView>& parts, const PackOptions& options,
                                  ErrorCode code, const char* text) {
    EXPECT_THAT([&] { (void)pack(stream(), parts, options); }, fails_with(code, text));
  };
  constexpr auto kInvalid = ErrorCode::InvalidArgument;
  expect_refused({}, {}, kInvalid, "expected 1 to 8, got 0");
  expect_refused({matrix, part(WeightFormat::NVFP4, 8, 32)}, {}, kInvalid, "matrices[1]");
  expect_refused({matrix, part(WeightFormat::MXFP4, 8, 64)}, {}, kInvalid, "matrices[1]");
  expect_refused({matrix, part(WeightFormat::NVFP4, 8, 64)}, {.gating = Gating::Halves}, kInvalid,
                 "as many gates as partners, got 64 and 8");
  const MatrixView blocks = part(WeightFormat::FP8Block, 130, 64);
  expect_refused({blocks, blocks}, {DType::E4M3}, ErrorCode::Unsupported, "pack it for bf16");

  MatrixView uneven = part(WeightFormat::INT4, 8, 256);
  std::vector<int32_t> groups(256, 1);
  uneven.group_index = TensorView::contiguous(groups.data(), DType::I32, {256});
  expect_refused({uneven}, {}, ErrorCode::Unsupported,
                 "128 columns in each group but the last, got 0 in group 0");
}

TEST_P(LinearContract, NoRowsIsNoWork) {
  EXPECT_EQ(multiply({.input = host_tensor(DType::BF16, {0, 64}), .weights = {matrix}}).shape,
            Dims({0, 64}));
}

TEST_P(LinearContract, BlockFp8IsRightWithWholeBlocksAndWithRaggedOnes) {
  for (const auto& [n, k] : {std::pair{256, 384}, {144, 384}, {256, 272}}) {
    LinearResult product{.weights = {random_matrix(random, WeightFormat::FP8Block, n, k)}};
    add_input(random, product, DType::E4M3, 264);
    expect_right(product);
    const LinearPlan plan = make_plan(pack(stream(), product.weights, {DType::E4M3}), 264);
    EXPECT_TRUE(n + k == 640 || !plan.describe(264).starts_with("cuBLASLt"));
  }
}

TEST_P(LinearContract, OnlyTheTunedPathUsesTheLibrary) {
  const bool is_tuned = !stream().device().is_host() && !GetParam().portable;
  for (const WeightFormat format :
       {WeightFormat::BF16, WeightFormat::FP8, WeightFormat::FP8Block}) {
    if (!is_plain(format) && context().properties().compute_capability != 90) continue;
    const DType type = is_plain(format) ? DType::BF16 : DType::E4M3;
    const LinearPlan plan =
        make_plan(pack(stream(), random_matrix(random, format, 256, 384), {type}), 301);
    EXPECT_EQ(plan.describe(264).find("cuBLASLt") != std::string::npos, is_tuned) << format;
    EXPECT_EQ(plan.describe(264).starts_with("cuBLASLt"), is_tuned && format != WeightFormat::FP8);
    EXPECT_EQ(plan.describe(1).find("cuBLASLt"), std::string::npos);
  }
}

TEST_P(LinearContract, KeepsItsSpec) {
  const LinearSpec spec{.weight = {WeightFormat::NVFP4, 64, 64}, .max_rows = 1};
  EXPECT_EQ(LinearPlan(stream(), spec).spec(), spec);
}

TEST_P(LinearContract, InputAndOutputMayBeColumnsOfOneMatrix) {
  const TensorView both = to_device(stream(), random.normal(DType::BF16, {4, 128}));
  const LinearOperands call{.input = both.slice(1, 0, 64),
                            .weight = pack(stream(), matrix),
                            .output = both.slice(1, 64, 128)};
  make_plan(call.weight, 4).execute(stream(), call);
  expect_within_bound({.input = to_host(stream(), call.input),
                       .weights = {matrix},
                       .output = to_host(stream(), call.output)});
}

TEST_P(LinearContract, PacksStridedPartsFromTheDevice) {
  MatrixView wide = random_matrix(random, WeightFormat::NVFP4, 20, 160);
  MatrixView on_device = wide;
  on_device.codes = to_device(stream(), wide.codes).slice(1, 3, 43);
  on_device.scales = to_device(stream(), wide.scales).slice(1, 1, 6);
  on_device.global_scale = to_device(stream(), wide.global_scale);
  wide.codes = wide.codes.slice(1, 3, 43);
  wide.scales = wide.scales.slice(1, 1, 6);
  const TensorView input = random.normal(DType::BF16, {4, 80});
  const TensorView output = multiply({.input = input, .weights = {on_device}});
  expect_within_bound({.input = input, .weights = {wide}, .output = output});
}

TEST_P(LinearContract, APackedWeightStaysNearItsStoredSize) {
  const MatrixView large = random_matrix(random, WeightFormat::NVFP4, 64, 2880);
  EXPECT_LT(pack(stream(), large).size_bytes(), 64 * 2880 * 0.57);
}

TEST_P(LinearContract, PackCannotBeCaptured) {
  EXPECT_THAT([&] { (void)stream().capture([&] { (void)pack(stream(), matrix); }); },
              fails_with(ErrorCode::InvalidCapture, "pack"));
}

TEST_P(LinearContract, AGraphOutlivesThePlanAndItsOperands) {
  std::optional<LinearOperands> call = operands(4);
  const TensorView output = call->output;
  std::optional<LinearPlan> plan = make_plan(call->weight, 4);
  plan->execute(stream(), *call);
  const auto eager = bytes_of(to_host(stream(), output));

  const Stream side = context().create_stream();
  const Graph graph = side.capture([&] { plan->execute(side, *call); });
  plan.reset();
  call.reset();
  std::vector<TensorView> others;
  for (int i = 0; i < 32; ++i) {
    others.push_back(stream().allocate(DType::U8, {512 * (1 + i % 8)}));
    stream().fill_bytes(others.back(), 0xFF);
  }
  stream().fill_bytes(output, 0xFF);
  graph.launch(stream());
  EXPECT_EQ(bytes_of(to_host(stream(), output)), eager);
}

// Each GEMM reads what the one before wrote, and overwrites what that one read.
TEST_P(LinearContract, AChainGivesTheSameBitsWithAndWithoutDependentLaunch) {
  const int64_t size = stream().device().is_host() ? 32 : 2048;
  std::vector<MatrixView> squares;
  for (const WeightFormat format : {WeightFormat::NVFP4, WeightFormat::BF16, WeightFormat::INT4}) {
    squares.push_back(random_matrix(random, format, size, size));
  }
  std::vector<int32_t> groups(size);
  for (int64_t k = 0; k < size; ++k) groups[k * 37 % size] = static_cast<int32_t>(k / 128);
  squares[2].group_index = TensorView::contiguous(groups.data(), DType::I32, {size});
  for (const int64_t rows : {1, 16, 140}) {
    const TensorView start = random.normal(DType::BF16, {rows, size});
    const auto run = [&](bool dependent) {
      set_dependent_launch(dependent);
      const TensorView buffers[] = {to_device(stream(), start), to_device(stream(), start)};
      for (const MatrixView& square : squares) {
        const PackedWeight weight = pack(stream(), square);
        const LinearPlan plan = make_plan(weight, 140);
        const auto chain = [&] {
          for (int i = 0; i < 6; ++i) {
            plan.execute(stream(), {.input = buffers[i % 2],
                                    .weight = weight,
                                    .residual = buffers[1 - i % 2],
                                    .output = buffers[1 - i % 2],
                                    .alpha = 0.01F,
                                    .beta = 0.5F});
          }
        };
        chain();
        stream().capture(chain).launch(stream());
      }
      return values_of(to_host(stream(), buffers[0]));
    };
    const Values plain = run(false);
    EXPECT_TRUE(std::isnormal(plain[0]));
    for (int repeat = 0; repeat < 2; ++repeat) EXPECT_TRUE(run(true) == plain) << rows << " rows";
  }
}

}  // namespace
}  // namespace sluice::test
