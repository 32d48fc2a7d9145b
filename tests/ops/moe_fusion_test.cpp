// A MoePlan that routes, has shared experts in its banks, or sums within its down GEMM.

#include <gmock/gmock.h>

#include "ops/moe/one_token.hpp"
#include "ops/moe_fixture.hpp"
#include "support/cards.hpp"
#include "support/expect_error.hpp"

namespace sluice::test {
namespace {

using enum WeightFormat;

MoeSpec spec_for(const MoeOperands& operands, int64_t top_k, int64_t max_tokens) {
  return {operands.gate_up.spec(), operands.down.spec(), top_k, max_tokens};
}

class MoeFusion : public Moe {
 protected:
  [[nodiscard]] std::vector<uint8_t> fetch(const TensorView& view) const {
    return bytes_of(to_host(stream(), view));
  }
};
SLUICE_ON_EVERY_PATH(MoeFusion);

TEST_P(MoeFusion, RoutesWithTheBitsOfARoutingPlanBeforeIt) {
  Random random(1);
  for (const auto& [routing, pairing] :
       {std::pair{RoutingSpec{.experts = 40, .top_k = 8, .renormalize = true}, kNvfp4},
        {{12, 4, Scoring::TopKThenSoftmax, false, 1, 1, DType::F32}, {MXFP4, DType::F16}},
        {{16, 8, Scoring::Sigmoid, true, 4, 2, DType::F32, 1}, {BF16, DType::BF16}},
        {{.experts = 12, .top_k = 10, .shared_experts = 2, .gates_shared = true}, kNvfp4},
        {{.experts = 5, .top_k = 1}, kNvfp4},
        {{.experts = 5, .top_k = 2}, {FP8Block, DType::E4M3}}}) {
    // A plain shared expert has stages to prefetch beyond those that it loads early.
    const int64_t hidden = pairing.format == BF16 ? 4096 : 96;
    const Layer layer(random, pairing, routing.experts + routing.shared_experts, hidden, 64);
    MoeOperands apart = layer.operands(stream());
    MoeSpec spec = spec_for(apart, routing.top_k + routing.shared_experts, 5);
    spec.portable = GetParam().portable;
    const MoePlan mix(stream(), spec);
    spec.routing = routing;
    const MoePlan plan(stream(), spec);
    for (const int64_t tokens : {1, 5}) {
      const TensorView input = random.normal(layer.dtype(), {tokens, hidden});
      const auto allocate = [&](MoeOperands& operands) {
        operands.ids = stream().allocate(DType::I32, {tokens, spec.top_k});
        operands.weights = stream().allocate(DType::F32, operands.ids.shape);
        operands.output = stream().allocate(input.dtype, input.shape);
      };
      apart.input = to_device(stream(), input);
      MoeOperands fused = apart;
      allocate(apart), allocate(fused);
      fused.router_logits = to_device(
          stream(),
          random.normal(routing.logits, {tokens, routing.experts + routing.gates_shared}));
      if (routing.groups > 1)
        fused.selection_bias = to_device(stream(), random.normal(DType::F32, {routing.experts}));
      fused.routing_scale = 1.5;
      RoutingPlan(stream(), routing)
          .execute(stream(),
                   {fused.router_logits, fused.selection_bias, apart.ids, apart.weights, 1.5});
      mix.execute(stream(), apart);
      plan.execute(stream(), fused);
      EXPECT_EQ(fetch(fused.ids), fetch(apart.ids));
      EXPECT_EQ(fetch(fused.weights), fetch(apart.weights));
      EXPECT_EQ(fetch(fused.output), fetch(apart.output));
      Ints ids(fused.ids.size());
      stream().copy_blocking(host_view(ids).reshape(fused.ids.shape), fused.ids);
      expect_output(fused, layer.expected(input, ids, values_of(to_host(stream(), fused.weights))),
                    layer);

      fused.ids = fused.weights = {};
      stream().fill_bytes(fused.output, 0xFF);
      plan.execute(stream(), fused);
      EXPECT_EQ(fetch(fused.output), fetch(apart.output));
    }
  }
}

TEST_P(MoeFusion, OneTokenSkipsAbsentExpertsAndAddsAResidualInPlace) {
  Random random(2);
  const Layer layer(random, kNvfp4, kExperts, 1000 + 8 * 3, 96);
  for (const Ints& ids :
       {Ints{-1, 4, 4}, {7, -1}, {-1, -1}, count_from(0, 12), Ints(16, 3), Ints(17, 1)}) {
    MoeOperands operands = layer.operands(stream());
    Values expected = route(random, layer, ids, std::ssize(ids), operands);
    const TensorView residual = random.normal(DType::BF16, operands.output.shape);
    std::ranges::transform(expected, values_of(residual), expected.begin(), std::plus());
    operands.residual = operands.output = to_device(stream(), residual);
    moe_plan(operands, std::ssize(ids), 1).execute(stream(), operands);
    expect_output(operands, expected, layer);
  }
}

TEST_P(MoeFusion, OneTokenReportsABadId) {
  Random random(3);
  const Layer layer(random, kNvfp4);
  MoeOperands operands = layer.operands(stream());
  const Values expected = route(random, layer, {kExperts, 2, -5}, 3, operands);
  const MoePlan plan = moe_plan(operands, 3, 1);
  plan.execute(stream(), operands);
  EXPECT_THAT(plan.status().take_blocking(), testing::ElementsAre(Fault::MatrixIndex));
  expect_output(operands, expected, layer);
}

TEST_P(MoeFusion, OneTokenHasWideChannelsInBothBanks) {
  Random random(4);
  Layer layer(random, {MXFP4, DType::BF16}, 3, 96, 96);
  for (TestBank* bank : {&layer.gate_up, &layer.down}) {
    for (MatrixView& matrix : bank->matrices)
      matrix.scales =
          generate_bytes(matrix.scales.shape, [](int64_t i) { return i % 7 == 0 ? 3 : 126; });
  }
  expect_right(random, layer, {2, 0, 1}, 3);
}

class OneTokenOnGpu : public WithStream {
 protected:
  void SetUp() override {
    open(Device::cuda(0));
    if (!IsSkipped() && gpu().compute_capability != 90) GTEST_SKIP() << "needs a Hopper GPU";
  }
  [[nodiscard]] DeviceProperties gpu() const { return stream().context().properties(); }

  /// Random operands for one token, and the output that they should give.
  std::pair<MoeOperands, Values> token_for(Random& random, const Layer& layer,
                                           const Ints& ids) const {
    MoeOperands operands = layer.operands(stream());
    const TensorView input = random.normal(layer.dtype(), {1, layer.down.matrices[0].n()});
    const TensorView weights = random.normal(DType::F32, {1, std::ssize(ids)});
    operands.input = to_device(stream(), input);
    operands.ids = to_device(stream(), host_view(ids).reshape(weights.shape));
    operands.weights = to_device(stream(), weights);
    operands.output = stream().allocate(input.dtype, input.shape);
    return {operands, layer.expected(input, ids, values_of(weights))};
  }
};

class EveryTokenTiling : public OneTokenOnGpu, public testing::WithParamInterface<Pairing> {};
INSTANTIATE_TEST_SUITE_P(, EveryTokenTiling,
                         testing::Values(kNvfp4, Pairing{FP8, DType::BF16},
                                         Pairing{BF16, DType::BF16}));

TEST_P(EveryTokenTiling, GivesTheLayersOutput) {
  Random random(5);
  std::array<std::vector<device::Tiling>, 2> seen;
  // Few SMs stand in for wide experts, and bring out the wide tiles.
  for (const int multiprocessors : {132, 16, 8}) {
    const Layer layer(random, GetParam(), 3, 1056, 544);
    const auto [operands, expected] = token_for(random, layer, {2, 0});
    const MoeSpec spec = spec_for(operands, 2, 1);
    DeviceProperties device = gpu();
    device.multiprocessors = multiprocessors;
    const auto [gate_ups, downs] = OneTokenLayer::candidates(spec, device);
    for (size_t i = 0; !downs.empty() && i < gate_ups.size() + downs.size(); ++i) {
      const OneTokenLayer::Tilings tilings{gate_ups.at(i % gate_ups.size()),
                                           downs[i % downs.size()]};
      if (std::ranges::count(seen[0], tilings[0]) > 0 &&
          std::ranges::count(seen[1], tilings[1]) > 0)
        continue;
      for (const int gemm : {0, 1}) seen[gemm].push_back(tilings[gemm]);
      SCOPED_TRACE(gemm::describe(tilings[0]) + ", then " + gemm::describe(tilings[1]));
      stream().fill_bytes(operands.output, 0xFF);
      execute_with_tilings(stream(), spec, tilings, operands);
      expect_tokens_near(values_of(to_host(stream(), operands.output)), expected, 1056,
                         kTypicalError);
    }
  }
  EXPECT_GE(seen[0].size(), 6);
}

TEST_F(OneTokenOnGpu, AnInvariantLayerHasTheBitsOfTheGroupedGemmsAndTheirSum) {
  Random random(6);
  for (const Pairing pairing : {kNvfp4, Pairing{INT4, DType::F16}, {BF16, DType::BF16}}) {
    const Layer layer(random, pairing, 6, 640, 384);
    const MoeOperands operands = token_for(random, layer, {5, -1, 0, 3}).first;
    MoeSpec spec = spec_for(operands, 4, 1);
    spec.batch_invariant = true;
    const MoePlan plan(stream(), spec);
    EXPECT_THAT(plan.describe(1), testing::EndsWith("and the sum"));
    plan.execute(stream(), operands);
    const TensorView fused = to_host(stream(), operands.output);
    stream().fill_bytes(operands.output, 0xFF);
    execute_with_tilings(stream(), spec, std::nullopt, operands);
    EXPECT_EQ(bytes_of(to_host(stream(), operands.output)), bytes_of(fused));
  }
}

TEST(OneTokenKernels, CompileWithNoWarning) {
  KernelList kernels(kHopper);
  for (const WeightFormat format : {NVFP4, BF16}) {
    const MoeSpec spec{.gate_up = {{format, 1536, 2048, DType::BF16, Gating::Halves}, 257},
                       .down = {{format, 2048, 768}, 257},
                       .top_k = 8,
                       .max_tokens = 1,
                       .routing = RoutingSpec{256, 7, Scoring::Sigmoid, true, 8, 4, DType::F32, 1}};
    const auto tilings = OneTokenLayer::choose_tilings(spec, kHopper);
    if (tilings) (void)OneTokenLayer(spec, *tilings, kernels);
  }
  EXPECT_EQ(kernels.own.size(), 4);
  expect_clean_builds(kernels.own, kHopper);
}

TEST(MoeFusionChecks, ARoutingThatDoesNotFitIsRefusedByName) {
  const Stream host = Context::host().create_stream();
  const auto with = [&](const RoutingSpec& routing) {
    return [&host, routing] {
      MoePlan(host, {.gate_up = {{BF16, 64, 32, DType::BF16, Gating::Halves}, 9},
                     .down = {{BF16, 32, 32}, 9},
                     .top_k = 3,
                     .max_tokens = 1,
                     .routing = routing});
    };
  };
  EXPECT_NO_THROW(with({.experts = 8, .top_k = 2, .shared_experts = 1})());
  EXPECT_THAT(with({.experts = 9, .top_k = 2}),
              refuses("top_k: expected routing's top_k and shared experts, 2, got 3"));
  EXPECT_THAT(with({.experts = 8, .top_k = 3}), refuses("gate_up: expected routing's 8 experts"));
  EXPECT_THAT(with({.experts = 9, .top_k = 3, .gates_shared = true}),
              refuses("routing.shared_experts: expected some"));
  EXPECT_THAT(with({.experts = 9, .top_k = 3, .shared_experts = 30}),
              refuses("routing.shared_experts: expected"));
}

}  // namespace
}  // namespace sluice::test
