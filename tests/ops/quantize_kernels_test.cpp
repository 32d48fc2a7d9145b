#include "ops/dequantize/dequantizer.hpp"
#include "ops/quantize/quantizer.hpp"
#include "support/cards.hpp"
#include "support/contexts.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

class QuantizeKernels : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(, QuantizeKernels, testing::Values("sm_80", "sm_90a", "sm_120a"),
                         [](const auto& info) { return info.param; });

TEST_P(QuantizeKernels, CompileWithNoWarning) {
  using enum WeightFormat;
  KernelList kernels(kHopper);
  for (const QuantizeSpec& spec : {QuantizeSpec{.format = NVFP4},
                                   {.format = MXFP8, .input = DType::F16},
                                   {.format = FP8, .input = DType::F32},
                                   {.format = FP8Block}}) {
    (void)Quantizer(spec, kernels);
  }
  (void)Dequantizer(NVFP4, DType::BF16, kernels);
  (void)Dequantizer(FP8Block, DType::F32, kernels);
  (void)Dequantizer(INT4, DType::F16, kernels);
  std::vector<Source> sources;
  sources.reserve(kernels.own.size());
  for (const BuiltinKernel& kernel : kernels.own) sources.push_back(kernel.source());
  for (const Binary& binary : compile_all(Compiler::shared(), sources, GetParam())) {
    EXPECT_THAT(binary.log, testing::IsEmpty());
  }
}

TEST(QuantizeKernel, PrecompilingNeedsNoGpuButRefusesAnOldOne) {
  const DeviceProperties ampere{"A100", 80, 108};
  const QuantizeSpec spec{WeightFormat::NVFP4, 16, 1};
  EXPECT_NO_THROW(QuantizePlan::precompile(spec, ampere));
  EXPECT_NO_THROW(DequantizePlan::precompile({}, ampere));
  const DeviceProperties turing{"T4", 75, 40};
  const auto refused = fails_with(ErrorCode::Unsupported, "expected sm_80 or newer");
  EXPECT_THAT([&] { QuantizePlan::precompile(spec, turing); }, refused);
  EXPECT_THAT([&] { EmbeddingPlan::precompile({}, turing); }, refused);
}

constexpr const char* kCountMistakes = R"(#include "ops/quantize/kernels/rounding.cuh"
using namespace sluice::device;
extern "C" __global__ void count_mistakes(int* mistakes) {
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  for (uint32_t low = 0; low < 512; ++low) {
    const float value = __uint_as_float(thread << 9 | low);
    if (e4m3_by_arithmetic(value) != e4m3_pair(value, 0)) atomicAdd(mistakes, 1);

    // Every mantissa of a divisor, with quotients next to where a code changes.
    const Divisor divisor(__uint_as_float(0x3F800000 | thread));
    const float boundary = 1 + low / 16 / 32.f;
    const float x = __uint_as_float(__float_as_uint(divisor.value * boundary) + low % 16 - 8);
    const float exact = __fdiv_rn(x, divisor.value);
    if (divisor.divide<true>(x) != exact || divisor.divide<false>(x) != exact) {
      atomicAdd(mistakes + 1, 1);
    }
  }
  const float widened = F16::to_float(E4M3::widen(thread & 0xFF, false));
  if (e4m3_pair(widened, 0) != ((thread & 0x7F) == 0x7F ? 0x7F : thread & 0xFF) ||
      fabsf(widened - e4m3_to_float(thread)) > 0) {
    atomicAdd(mistakes + 2, 1);
  }
})";

using Rounding = OnGpu;

TEST_F(Rounding, ArithmeticAgreesWithTheInstructionsThatItReplaces) {
  const Module module(context(), Compiler::shared().compile(
                                     BuiltinKernel{"count_mistakes", kCountMistakes}.source(),
                                     context().properties().architecture()));
  const Buffer<int> mistakes = stream().allocate<int>(3);
  stream().fill(mistakes, 0);
  Kernel<int*>(module, "count_mistakes")
      .launch(stream(), {.grid = {1 << 15}, .block = {256}}, mistakes);
  std::array<int, 3> counts{};
  stream().copy_blocking(host_view(counts), mistakes);
  EXPECT_THAT(counts, testing::Each(0));
}

}  // namespace
}  // namespace sluice::test
