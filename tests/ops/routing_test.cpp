#include <cmath>

#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/host_tensors.hpp"

namespace sluice::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

struct Routed {
  std::vector<int32_t> ids;
  Values weights;
};

Routed route(const Stream& stream, const RoutingSpec& spec, const TensorView& logits,
             const TensorView& bias = {}, float scale = 1) {
  const Dims slots{logits.shape[0], spec.top_k + spec.shared_experts};
  const RoutingOperands operands{
      .logits = stream.allocate(logits.dtype, {slots[0], logits.shape[1] + 3})
                    .slice(1, 1, logits.shape[1] + 1),
      .selection_bias = bias.is_set() ? to_device(stream, bias) : bias,
      .ids = stream.allocate(DType::I32, slots),
      .weights = stream.allocate(DType::F32, slots),
      .scale = scale};
  stream.copy_blocking(operands.logits, logits);
  RoutingPlan(stream, spec).execute(stream, operands);
  Routed routed{std::vector<int32_t>(operands.ids.size()),
                values_of(to_host(stream, operands.weights))};
  stream.copy_blocking(host_view(routed.ids).reshape(slots), operands.ids);
  return routed;
}

TensorView row_of(const Values& values, DType dtype = DType::F32) {
  return generate(dtype, {1, std::ssize(values)}, [&](int64_t i) { return values[i]; });
}

class Routing : public OnEveryContext {
 protected:
  [[nodiscard]] Routed route_one(RoutingSpec spec, const Values& logits,
                                 const Values& bias = {}) const {
    spec.experts = std::ssize(logits) - spec.gates_shared;
    spec.logits = DType::F32;
    return route(stream(), spec, row_of(logits),
                 bias.empty() ? TensorView{} : row_of(bias).reshape({spec.experts}));
  }
};
SLUICE_ON_EVERY_CONTEXT(Routing);

TEST_P(Routing, ASoftmaxComesBeforeOrAfterTheChoice) {
  const Values logits{std::log(2), std::log(4), 0, std::log(3)};
  const Routed before = route_one({.top_k = 2}, logits);
  EXPECT_THAT(before.ids, ElementsAre(1, 3));
  EXPECT_THAT(before.weights, Pointwise(DoubleNear(1e-6), {0.4, 0.3}));
  for (const RoutingSpec& spec : {RoutingSpec{.top_k = 2, .renormalize = true},
                                  {.top_k = 2, .scoring = Scoring::TopKThenSoftmax}}) {
    EXPECT_THAT(route_one(spec, logits).weights, Pointwise(DoubleNear(1e-6), {4.0 / 7, 3.0 / 7}));
  }
}

TEST_P(Routing, SharedExpertsFollowTheChosenWithAWeightOfTheirOwn) {
  const RoutingSpec spec{.experts = 3, .top_k = 1, .logits = DType::F32, .shared_experts = 2};
  const Routed plain = route(stream(), spec, row_of({0, std::log(2), 0}), {}, 3);
  EXPECT_THAT(plain.ids, ElementsAre(1, 3, 4));
  EXPECT_THAT(plain.weights, Pointwise(DoubleNear(1e-6), {1.5, 1.0, 1.0}));
  const Routed gated =
      route_one({.top_k = 2, .renormalize = true, .shared_experts = 1, .gates_shared = true},
                {0, -9, 0, std::log(3)});
  EXPECT_THAT(gated.ids, ElementsAre(0, 2, 3));
  EXPECT_THAT(gated.weights, Pointwise(DoubleNear(1e-6), {0.5, 0.5, 0.75}));
}

TEST_P(Routing, TheBiasAndTheGroupsChooseButDoNotWeigh) {
  // Expert 0 is the best, but its group's best two add up to less than the other's.
  const Routed routed =
      route_one({.top_k = 2, .scoring = Scoring::Sigmoid, .groups = 2, .top_groups = 1},
                {9, -9, -9, 0, 0, std::log(3)}, {0, 0, 0, 0, 0.3, 0});
  EXPECT_THAT(routed.ids, ElementsAre(4, 5));
  EXPECT_THAT(routed.weights, Pointwise(DoubleNear(1e-6), {0.5, 0.75}));
}

TEST_P(Routing, TiesGoToTheLowerIndexAndNanComesLast) {
  Values logits(70, -INFINITY);
  logits[69] = logits[37] = logits[5] = 2;
  logits[40] = 0;
  logits[8] = -0.0;
  logits[0] = NAN;
  EXPECT_THAT(route_one({.top_k = 7, .scoring = Scoring::Sigmoid}, logits).ids,
              ElementsAre(5, 37, 69, 8, 40, 1, 2));
  EXPECT_THAT(route_one({.top_k = 2, .groups = 2}, Values(4, NAN)).ids, ElementsAre(0, 1));
}

TEST_P(Routing, ScoresThatUnderflowKeepTheirRatiosWhenRenormalised) {
  for (const Scoring scoring : {Scoring::Sigmoid, Scoring::SoftmaxThenTopK}) {
    for (const double low : {-89.0, -800.0, -3e38}) {
      Values logits(16, 0);
      Values bias(16, 0);
      std::fill_n(logits.begin(), 8, low);
      std::fill_n(bias.begin(), 8, 2);
      const RoutingSpec spec{.top_k = 8, .scoring = scoring, .renormalize = true};
      EXPECT_THAT(route_one(spec, logits, bias).weights, testing::Each(0.125)) << low;
    }
    const Routed unequal = route_one({.top_k = 2, .scoring = scoring, .renormalize = true},
                                     {-800, -801, 0}, {3, 2, 0});
    const double first = 1 / (1 + std::exp(-1));
    EXPECT_THAT(unequal.weights, Pointwise(DoubleNear(1e-6), {first, 1 - first}));
  }
}

class RoutingOnGpu : public OnGpu {};

TEST_F(RoutingOnGpu, EqualsTheReference) {
  Random random(1);
  using enum Scoring;
  for (const RoutingSpec& spec : {RoutingSpec{128, 8, SoftmaxThenTopK, true},
                                  {32, 4, TopKThenSoftmax},
                                  {256, 8, Sigmoid, true, 8, 4, DType::F32},
                                  {160, 6, SoftmaxThenTopK, false, 8, 3, DType::F16},
                                  {1024, 32, Sigmoid, false, 32, 5, DType::F32},
                                  {45, 9, Sigmoid, true, 1, 1, DType::F32},
                                  {1, 1}}) {
    const TensorView logits = random.normal(spec.logits, {37, spec.experts});
    const TensorView bias =
        spec.scoring == Sigmoid ? random.normal(DType::BF16, {spec.experts}) : TensorView{};
    const Routed actual = route(stream(), spec, logits, bias, 2.5);
    const Routed expected = route(Context::host().create_stream(), spec, logits, bias, 2.5);
    EXPECT_EQ(actual.ids, expected.ids) << spec.experts;
    EXPECT_THAT(actual.weights, Pointwise(DoubleNear(3e-6), expected.weights)) << spec.experts;
  }
}

TEST(RoutingChecks, BadSpecsAndOperandsAreRefusedByName) {
  const Stream stream = Context::host().create_stream();
  const auto refuses = [&](const RoutingSpec& spec, const TensorView& logits,
                           const std::string& text) {
    EXPECT_THAT([&] { RoutingPlan(stream, spec).execute(stream, {.logits = logits}); },
                fails_with(ErrorCode::InvalidArgument, text));
  };
  refuses({1025, 1}, {}, "experts: expected 1 to 1024, got 1025");
  refuses({.experts = 8, .top_k = 3, .groups = 4}, {}, "top_k: expected 1 to 2, got 3");
  refuses({.experts = 8, .top_k = 1, .groups = 3}, {}, "groups: expected 1 to 32 that divide 8");
  refuses({2, 1}, row_of({1, 2}), "logits: expected bf16[tokens, 2], got f32[1, 2]");
  refuses({2, 1}, row_of({1, 2}, DType::BF16), "ids: expected i32, u32 or i64[1, 1], got none");
}

}  // namespace
}  // namespace sluice::test
