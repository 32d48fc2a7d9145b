// Attention's output gate, and its chunked mask.

#include <cmath>

#include "ops/attention_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::attention_options_test {
namespace {

using namespace test;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

class AttentionOptions : public AttentionTest {
 protected:
  /// Of one head of 8 whose keys are all alike, and whose value is 2^i at key i.
  [[nodiscard]] Values means(AttentionSpec spec, Lengths lengths, const TensorView& gate) const {
    spec.query_heads = spec.kv_heads = 1;
    spec.head_dim = 8;
    AttentionCase given(spec, {lengths});
    const Dims shape = given.operands.key.shape;
    given.operands.key = filled(DType::BF16, shape, 0);
    given.operands.value = generate(DType::BF16, shape, [](int64_t i) { return 1 << i / 8; });
    given.operands.gate = gate;
    run(given);
    return values_of(given.operands.output);
  }
};
SLUICE_ON_EVERY_ATTENTION_PATH(AttentionOptions);

TEST_P(AttentionOptions, AQuerySeesTheEarlierKeysOfItsOwnChunk) {
  const Values rows = means({.chunk = 2}, {4, 5}, {});
  EXPECT_THAT((Values{rows[0], rows[8], rows[16], rows[24]}), ElementsAre(1.5, 4, 6, 16));
  const Values narrow = means({.window = 2, .chunk = 4}, {3, 5}, {});
  EXPECT_THAT((Values{narrow[0], narrow[8], narrow[16]}), ElementsAre(3, 6, 16));
}

TEST_P(AttentionOptions, AGateMultipliesEachOutputOrItsWholeHead) {
  const Values arguments{-HUGE_VAL, -200, -1, 0, 1, 4, 200, 1e30};
  const TensorView gate = generate(DType::BF16, {1, 1, 8}, [&](int64_t i) { return arguments[i]; });
  EXPECT_THAT(means({.gate = OutputGate::Sigmoid}, {1, 1}, gate),
              Pointwise(DoubleNear(0x1p-9), Values{0, 0, 0.26894, 0.5, 0.73106, 0.98201, 1, 1}));
  EXPECT_THAT(means({.gate = OutputGate::Softplus}, {1, 1}, gate),
              Pointwise(DoubleNear(0.015),
                        Values{0, 0, 0.31326, 0.69315, 1.31326, 4.01815, 200, values_of(gate)[7]}));
  EXPECT_THAT(means({.gate = OutputGate::Sigmoid, .gate_per_head = true}, {1, 2},
                    filled(DType::F32, {1, 1}, 0)),
              testing::Each(0.75));
}

TEST_P(AttentionOptions, QueriesAndGatesMayBeInterleavedByHead) {
  AttentionCase given({.query_heads = 4,
                       .kv_heads = 1,
                       .head_dim = 256,
                       .page_size = 16,
                       .gate = OutputGate::Sigmoid},
                      {{1, 900}, {40, 40}, {2, 3}});
  const TensorView projected = Random(2).normal(DType::BF16, {43, 4, 512});
  given.operands.query = projected.slice(2, 0, 256);
  given.operands.gate = projected.slice(2, 256, 512);
  expect_right(given);
}

TEST_P(AttentionOptions, KvSplitsAreGatedOnceTheyAreMerged) {
  const int64_t keys = GetParam() == AttentionPath::Host ? 100 : 20'000;
  for (const bool per_head : {false, true}) {
    for (const int64_t queries : {1, 20}) {
      expect_right({{.query_heads = 2,
                     .kv_heads = 1,
                     .head_dim = 128,
                     .page_size = 64,
                     .gate = OutputGate::Softplus,
                     .gate_per_head = per_head},
                    {{queries, keys}}});
    }
  }
}

TEST_P(AttentionOptions, EarlierChunksNeedNoPages) {
  expect_right({{.query_heads = 2, .kv_heads = 1, .head_dim = 64, .page_size = 16, .chunk = 200},
                {{1, 200}, {1, 201}, {3, 401}, {300, 690}, {5, 2}}});
}

TEST_P(AttentionOptions, BadInputIsRefusedByName) {
  AttentionSpec spec{2, 1, 64, 3, 1, 3};
  const auto execute = [&](const TensorView& gate) {
    AttentionOperands operands = AttentionCase(spec, {{3, 3}}).on(stream());
    operands.gate = gate;
    return [this, spec, operands] { plan_for(spec).execute(stream(), operands); };
  };
  const TensorView wide = stream().allocate(DType::BF16, {3, 2, 68});
  EXPECT_THAT(execute(wide), refuses("gate: expected none without an elementwise gate, got"));
  spec.gate = OutputGate::Sigmoid;
  EXPECT_THAT(execute({}), refuses("gate: expected bf16[3, 2, 64], got none"));
  EXPECT_THAT(execute(wide.slice(2, 0, 64)), refuses("gate: expected heads on 16-byte boundaries"));
  spec.gate_per_head = true;
  EXPECT_THAT(execute(wide), refuses("gate: expected f32 or bf16[3, 2], got bf16[3, 2, 68]"));
  spec.chunk = 4;
  spec.causal = false;
  EXPECT_THAT([&] { std::ignore = plan_for(spec); },
              refuses("chunk: expected 0 unless causal, got 4"));
}

}  // namespace
}  // namespace sluice::attention_options_test
