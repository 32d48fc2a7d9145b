// Forces the GEMM kernels that the scheduler offers, one by one, on small integers: their sums are
// exact in any order, so one lost or misplaced term shows.

#include <iostream>

#include "core/fail.hpp"
#include "core/sizes.hpp"
#include "ops/bank_fixture.hpp"
#include "ops/linear/schedule.hpp"
#include "ops/linear/spec.hpp"
#include "ops/tiling_fixture.hpp"
#include "plan/core.hpp"
#include "runtime/vectors.hpp"
#include "support/settings.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice::every_tiling_test {
namespace {

using namespace test;
using device::Tiling;

constexpr int kSlices = 32;
/// Keeps gated outputs within f16.
constexpr float kAlpha = 0x1p-6F;

std::vector<GemmKernel> kernels_to_test(const DeviceProperties& device) {
  const std::string level = setting("SLUICE_TEST_TILINGS", "pairwise");
  std::vector<GemmKernel> kernels = offered_kernels(device);
  if (level == "pairwise") return pairwise_cover(kernels, first_seed());
  require(level == "chosen" || level == "all",
          "SLUICE_TEST_TILINGS: expected pairwise, chosen or all, got ", level);
  if (level == "chosen") std::erase_if(kernels, [](const auto& each) { return !each.is_chosen; });
  return kernels;
}

void expect_exact(const LinearResult& result) {
  if (!gate_for(result.gating, result.gate) && result.soft_cap == 0) {
    const Values actual = values_of(result.output);
    const Values exact = values_of(reference_output(result, result.output.dtype));
    const int64_t wrong = std::ranges::mismatch(actual, exact).in1 - actual.begin();
    ASSERT_EQ(wrong, std::ssize(actual))
        << actual[wrong] << " is not " << exact[wrong] << " in " << result.output;
    return;
  }
  // Gates and caps are approximated. The bound alone would let a long sum lose a few terms.
  const LinearError error = check_linear(result);
  EXPECT_LE(error.worst_share_of_bound, 1) << result.output;
  EXPECT_LE(error.relative_norm, 0x1p-7) << result.output;
}

/// One kernel with a random epilogue, on ragged shapes of a few tiles. It is told of so few SMs
/// that its blocks take several tiles each.
class ForcedKernel {
 public:
  ForcedKernel(const GemmKernel& kernel, uint64_t seed)
      : random_(seed), tiling_(kernel.tiling), spec_(*kernel.spec) {
    LinearSpec& linear = spec_.linear;
    // K will grow. A weight of one group shares its dequantiser with groups of 128.
    if (linear.weight.group_size >= linear.weight.k) linear.weight.group_size = 128;
    const bool gated = !tiling_.stages_output && random_.between(0, 3) == 0;
    linear.weight.gating = gated ? Gating::Interleaved : Gating::None;
    linear.gate = {};
    if (gated) linear.gate = Gate{static_cast<GateFunction>(random_.between(0, 3)), 100};
    if (!gated && random_.between(0, 3) == 0) {
      if (tiling_.is_grouped() || random_.coin()) {
        linear.gate = Gate{GateFunction::ReLU2};
      } else {
        linear.soft_cap = 64;
      }
    }
    linear.output = {};
    if (!tiling_.stages_output && random_.coin()) linear.output = DType::F32;
    // The routes are given here. A layer of experts has its own tests.
    spec_.types.router = gemm::GroupedTypes{}.router;
    spec_.types.may_pair = random_.coin();
    spec_.schedule = {tiling_, static_cast<int>(random_.between(1, tiling_.residents)),
                      random_.coin()};
  }

  [[nodiscard]] BuiltinKernel source() const {
    const gemm::GemmTypes types = gemm_types(spec_.linear);
    return tiling_.is_grouped() ? gemm::grouped_kernel(tiling_, types, spec_.types)
                                : gemm::gemm_kernel(tiling_, types);
  }

  void check(const Stream& stream) {
    if (spec_.linear.normalizes) return check_normalizing(stream);
    // A K that wraps the pipeline in every block of a cluster, and one that leaves it nearly empty.
    const int long_k = (tiling_.stages + 1) * tiling_.chunks() * tiling_.cluster;
    if (tiling_.is_grouped()) {
      check_grouped(stream, weight_of(2, long_k));
      check_grouped(stream, weight_of(3, 3));
    } else {
      check_dense(stream, weight_of(2, long_k), 2);
      check_dense(stream, weight_of(3, 3), 4);
      check_dense(stream, weight_of(1, tiling_.chunks() + 2), 1);
    }
  }

 private:
  /// So many units, of which the last is not full.
  int64_t ragged(int64_t units, int64_t unit) {
    return units * unit - (unit > 1 ? random_.between(1, unit - 1) : 0);
  }

  WeightSpec weight_of(int tiles, int chunks) {
    WeightSpec weight = spec_.linear.weight;
    weight.n = ragged(tiles, tiling_.channels());
    // With few gates, all may be shut, and the output then has no norm to speak of.
    if (weight.gating != Gating::None) weight.n = round_up(weight.n, 2) + 32;
    if (!spec_.linear.normalizes) {
      const int64_t step = k_multiple(weight.format);
      weight.k = step * ragged(chunks, dequantizer_of(weight).chunk_values() / step);
    }
    return weight;
  }

  TensorView small_integers(DType dtype, const Dims& shape) {
    return generate(dtype, shape, [&](int64_t) { return random_.between(-3, 3); });
  }

  LinearResult product_with(const WeightSpec& weight) {
    return {.weights = {matrix_for(random_, weight, true)},
            .gating = weight.gating,
            .gate = spec_.linear.gate.value_or(Gate{}),
            .bias = small_integers(random_.pick({DType::BF16, DType::F32}), {weight.n}),
            .alpha = kAlpha,
            .soft_cap = spec_.linear.soft_cap};
  }

  [[nodiscard]] static int64_t width(const WeightSpec& weight) {
    return weight.gating == Gating::None ? weight.n : weight.n / 2;
  }
  int few_multiprocessors() { return static_cast<int>(random_.between(1, 5)); }

  void check_dense(const Stream& stream, const WeightSpec& weight, int row_tiles) {
    const int64_t rows = tiling_.holds_all_rows ? std::max(tiling_.rows - row_tiles % 2, 1)
                                                : ragged(row_tiles, tiling_.rows);
    SCOPED_TRACE(concat(rows, " rows by ", weight));
    LinearResult product = product_with(weight);
    add_input(random_, product, weight.activation, rows, true);
    if (random_.coin()) {
      product.residual = small_integers(output_type(spec_.linear), {rows, width(weight)});
    }
    product.output = run_linear(stream, false, product,
                                {.output = spec_.linear.output,
                                 .input_gap = random_.between(0, 1),
                                 .output_gap = random_.between(0, 1),
                                 .in_place = random_.coin(),
                                 .tiling = tiling_,
                                 .multiprocessors = few_multiprocessors(),
                                 .batch_invariant = spec_.linear.batch_invariant});
    expect_exact(product);
  }

  /// Its K is part of the kernel. A row of 4s and -4s is normalised to the norm's weight, signed.
  void check_normalizing(const Stream& stream) {
    LinearSpec spec = spec_.linear;
    const WeightSpec& weight = spec.weight = weight_of(3, 0);
    const DType type = weight.activation;
    spec.max_rows = tiling_.rows;
    LinearResult product = product_with(weight);
    const TensorView norm = small_integers(type, {weight.k});
    const Values factors = values_of(norm);
    const int64_t rows = random_.between(tiling_.rows / 2 + 1, tiling_.rows);
    const auto sign = [&](int64_t i) { return i % (3 + i / weight.k) == 0 ? -1.0 : 1.0; };
    product.input = generate(type, {rows, weight.k},
                             [&](int64_t i) { return sign(i) * factors[i % weight.k]; });
    const auto before_norm = [&](int64_t i) { return (4 << i / weight.k) * sign(i); };
    const LinearOperands operands{
        .input = to_device(stream, generate(type, {rows, weight.k}, before_norm)),
        .weight = pack(stream, product.weights, {type, weight.gating}),
        .bias = to_device(stream, product.bias),
        .output = to_device(stream, filled(output_type(spec), {rows, width(weight)}, NAN)),
        .alpha = kAlpha,
        .norm_weight = to_device(stream, norm)};
    spec.weight = operands.weight.spec();
    execute_with_tiling(stream, spec, tiling_, few_multiprocessors(), operands);
    product.output = to_host(stream, operands.output);
    expect_exact(product);
  }

  /// For a loader that quantises: each block's largest value makes its scale a power of two, so
  /// that nothing is lost.
  TensorView losslessly_quantizable(const WeightSpec& weight, int64_t rows) {
    const int largest = input_format(weight) == WeightFormat::NVFP4 ? 6 : 7;
    return generate(DType::BF16, {rows, weight.k}, [&](int64_t i) {
      return i % weight.k % 16 == 0 ? largest : random_.between(-3, 3);
    });
  }

  void check_grouped(const Stream& stream, const WeightSpec& weight) {
    SCOPED_TRACE(concat(weight));
    constexpr int kMatrices = 2;
    TestBank bank{
        .activation = weight.activation,
        .gating = weight.gating,
        .alphas = generate(DType::F32, {kMatrices}, [](int64_t i) { return kAlpha / (1 + i); }),
        .bias = small_integers(DType::BF16, {kMatrices, weight.n}),
        .gate = spec_.linear.gate.value_or(Gate{})};
    for (int i = 0; i < kMatrices; ++i) bank.matrices.push_back(matrix_for(random_, weight, true));

    // A group for the main loop of each width, one of none, and one of two tiles.
    Ints rows{0, static_cast<int32_t>(ragged(2, tiling_.rows))};
    for (int piece = 1; piece <= tiling_.slices; ++piece) {
      rows.push_back(static_cast<int32_t>(ragged(piece, tiling_.rows / tiling_.slices)));
    }
    Ints matrices, offsets, sources;
    std::vector<ExpectedGroup> groups;
    for (const int32_t count : rows) {
      const auto first = static_cast<int32_t>(sources.size());
      for (int row = 0; row <= count; ++row) {  // The last is a gap.
        sources.push_back(spec_.gathers ? random_.between(0, first + row) : first + row);
      }
      matrices.push_back(random_.between(0, kMatrices - 1));
      offsets.push_back(first);
      groups.push_back({matrices.back(), first, {sources.begin() + first, sources.end() - 1}});
    }
    const auto height = static_cast<int>(sources.size());

    LinearResult source{.weights = bank.matrices};
    const bool quantizes = spec_.types.inputs.starts_with("RoundedInputs");
    if (quantizes) {
      source.input = losslessly_quantizable(weight, height);
    } else if (spec_.has_widened_inputs) {
      source.input = small_integers(DType::BF16, {height, weight.k});
    } else {
      add_input(random_, source, weight.activation, height, true);
    }
    GroupedOperands operands = grouped_operands(stream, bank, source, 0);
    ASSERT_EQ(operands.bank.spec().weight, weight);
    if (source.input.is_set() && weight.activation == DType::E2M1) {
      operands.quantized_input.global_scale = to_device(stream, filled(DType::F32, {1}, 1));
    }
    const int64_t pitch = round_up(width(weight), random_.pick({1, 8}));
    operands.output =
        stream.allocate(output_type(spec_.linear), {height, pitch}).slice(1, 0, width(weight));
    stream.fill_bytes(operands.output, 0xFF);

    BankGemmSpec spec = spec_;
    spec.linear.weight = weight;
    DeviceProperties device = stream.context().properties();
    device.multiprocessors = few_multiprocessors();
    BankGemm gemm(spec, device);
    KernelList kernels(device);
    gemm.add_kernel(kernels);
    detail::PlanCore plan(stream, "a forced GEMM", std::nullopt);
    plan.load(kernels);
    std::vector<TensorView> arrays;
    const auto on_device = [&](const Ints& values) {
      return static_cast<int*>(arrays.emplace_back(to_device(stream, host_view(values))).data);
    };
    on_device(matrices);
    const device::Routes routes{
        .indices = indices_of(arrays[0]),
        .rows = on_device(rows),
        .offsets = on_device(offsets),
        .sources = spec_.gathers ? on_device(sources) : nullptr,
        .status = reinterpret_cast<device::FaultRecord*>(on_device(Ints(16))),
        .groups = static_cast<int>(rows.size()),
        .matrices = kMatrices,
        .most_rows = 2 * tiling_.rows,
        .output_rows = height,
        .scale_rows = height,
        .input_rows = height,
        .top_k = 1};
    {
      Carver measure;
      take_tickets(measure);
      Launches launches(plan, stream);
      launches.begin({}, measure.taken());
      gemm.launch(
          launches,
          {.operands = operands, .routes = routes, .tickets = take_tickets(launches.workspace())});
    }
    expect_groups(stream, bank, source, operands.output, groups, expect_exact);
  }

  Random random_;
  Tiling tiling_;
  BankGemmSpec spec_;
};

class EveryTiling : public WithStream, public testing::WithParamInterface<int> {
  void SetUp() override { open(Device::cuda(0)); }
};
INSTANTIATE_TEST_SUITE_P(, EveryTiling, testing::Range(0, kSlices),
                         [](const auto& info) { return concat("Gpu", info.param); });

TEST_P(EveryTiling, GemmsOfIntegersAreExact) {
  static const std::vector<GemmKernel> kernels = kernels_to_test(context().properties());
  ASSERT_GT(std::ssize(kernels), kSlices);
  const auto forced = [](size_t index) {
    return ForcedKernel(kernels[index], first_seed() * kernels.size() + index);
  };
  // Shards keep the cores busy. Without them, the compiler's own threads must.
  if (setting("GTEST_TOTAL_SHARDS", "1") == "1") {
    std::vector<BuiltinKernel> sources;
    for (size_t index = GetParam(); index < kernels.size(); index += kSlices) {
      sources.push_back(forced(index).source());
    }
    precompile_builtins(sources, context().properties());
  }
  for (size_t index = GetParam(); index < kernels.size(); index += kSlices) {
    // Before it runs, so that a kernel that hangs is named too.
    std::cerr << concat(index, " of ", kernels.size(), ": ", kernels[index], "\n");
    ASSERT_NO_THROW(forced(index).check(stream()));
  }
}

TEST_P(EveryTiling, NarrowBlocksOfBatchInvariantPlansAreExactToo) {
  static const std::vector<GemmKernel> kernels = invariant_kernels(context().properties());
  ASSERT_GT(std::ssize(kernels), kSlices);
  for (size_t index = GetParam(); index < kernels.size(); index += kSlices) {
    SCOPED_TRACE(kernels[index]);
    ASSERT_NO_THROW(ForcedKernel(kernels[index], index).check(stream()));
  }
}

}  // namespace
}  // namespace sluice::every_tiling_test
