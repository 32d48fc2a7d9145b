// Trees of drafts, in AttentionPlan and LatentAttentionPlan.

#include "ops/latent_fixture.hpp"
#include "support/expect_error.hpp"

namespace sluice::attention_tree_test {
namespace {

using namespace test;
using testing::ElementsAre;
using testing::IsEmpty;

class AttentionTrees : public AttentionTest {
 protected:
  /// The keys that each query sees, as bits. All logits are equal, and key i's value is column i.
  [[nodiscard]] std::vector<int> sights(AttentionSpec spec, Lengths lengths,
                                        const std::vector<int64_t>& parents,
                                        const std::vector<Fault>& faults = {}) const {
    spec.query_heads = spec.kv_heads = 1;
    spec.head_dim = 8;
    spec.poll_faults = spec.tree = true;
    AttentionCase given(spec, {lengths});
    const Dims shape = given.operands.key.shape;
    given.operands.key = filled(DType::BF16, shape, 0);
    given.operands.value = generate(DType::BF16, shape, [](int64_t i) { return i / 8 == i % 8; });
    given.operands.draft_parents = integers(parents).reshape({1, std::ssize(parents)});
    EXPECT_EQ(run(given), faults);
    const Values output = values_of(given.operands.output);
    std::vector<int> seen(lengths.queries);
    for (size_t i = 0; i < output.size(); ++i) seen[i / 8] |= (output[i] > 0 ? 1 : 0) << i % 8;
    return seen;
  }

  /// Trees of every size, plain decode and a prefill. The host only needs to agree with itself.
  [[nodiscard]] std::vector<Lengths> mixture() const {
    if (GetParam() == AttentionPath::Host) return {{12, 20}, {1, 3}, {66, 66}};
    return {{5, 700}, {1, 300}, {65, 190}, {0, 0}, {2, 2}, {8, 1029}, {70, 200}, {19, 19}, {3, 0}};
  }
};
SLUICE_ON_EVERY_ATTENTION_PATH(AttentionTrees);

// Key 2 is the root. Keys 3 and 4 are its children, 5 is 3's, 6 is 4's and 7 is 5's.
const std::vector<int64_t> kParents{-1, -1, 0, 1, 2};

TEST_P(AttentionTrees, ADraftSeesThePastItsAncestorsAndItself) {
  EXPECT_THAT(sights({}, {6, 8}, kParents),
              ElementsAre(0b111, 0b1111, 0b10111, 0b101111, 0b1010111, 0b10101111));
}

TEST_P(AttentionTrees, ASequenceMayHaveFewerDraftsAndWithMoreIsCausal) {
  EXPECT_THAT(sights({}, {3, 3}, kParents), ElementsAre(0b1, 0b11, 0b101));
  EXPECT_THAT(sights({}, {4, 4}, {-1, -1}), ElementsAre(0b1, 0b11, 0b111, 0b1111));
}

TEST_P(AttentionTrees, WindowsAndChunksGoByDepth) {
  EXPECT_THAT(sights({.window = 2}, {6, 8}, kParents),
              ElementsAre(0b110, 0b1100, 0b10100, 0b101000, 0b1010000, 0b10100000));
  EXPECT_THAT(sights({.chunk = 4}, {6, 8}, kParents),
              ElementsAre(0b111, 0b1111, 0b10111, 0b100000, 0b1000000, 0b10100000));
}

TEST_P(AttentionTrees, AParentThatIsNotEarlierIsAFaultAndBecomesTheRoot) {
  for (const int64_t parent : {1, 2, -2, INT32_MAX, INT32_MIN}) {
    EXPECT_THAT(sights({}, {4, 4}, {-1, parent, 1}, {Fault::RowIndex}),
                ElementsAre(0b1, 0b11, 0b101, 0b1101));
  }
  EXPECT_THAT(sights({}, {2, 2}, {-1, 99}), ElementsAre(0b1, 0b11)) << "The second is not used";
}

TEST_P(AttentionTrees, OneCallMixesTreesDecodeAndPrefill) {
  for (const auto& [cache, window] :
       {std::pair{DType::BF16, 0}, {DType::BF16, 3}, {DType::E4M3, 0}, {DType::E4M3, 140}}) {
    const AttentionSpec spec{.query_heads = 8,
                             .kv_heads = 1,
                             .head_dim = 128,
                             .page_size = 16,
                             .cache = cache,
                             .window = window,
                             .tree = true};
    expect_right({spec, mixture()});
    expect_right({spec, {{2, 66}, {1, 9}}});
  }
}

TEST_P(AttentionTrees, LatentsMayBeTrees) {
  for (const DType cache : {DType::BF16, DType::E4M3}) {
    LatentCase given({.heads = 3,
                      .page_size = 64,
                      .cache = cache,
                      .portable = GetParam() == AttentionPath::GpuPortable,
                      .tree = true},
                     mixture());
    EXPECT_THAT(run_plan<LatentAttentionPlan>(stream(), given.spec, given.operands), IsEmpty());
    EXPECT_LE(given.share_of_bound(), 1) << cache;
    given.spec.tree = false;
    EXPECT_GT(given.share_of_bound(), 1) << "A causal mask would not do";
  }
}

TEST(AttentionTreeChecks, WhatCannotBeATreeIsRefused) {
  const Stream host = Context::host().create_stream();
  AttentionCase given({.query_heads = 1, .kv_heads = 1, .head_dim = 8, .tree = true}, {{2, 2}});
  const auto execute = [&] { AttentionPlan(host, given.spec).execute(host, given.operands); };
  given.operands.draft_parents = host_tensor(DType::I32, {1, 65});
  EXPECT_THAT(execute, refuses("draft_parents: expected at most 64 drafts"));
  given.spec.max_batch = 2;
  given.operands.draft_parents = host_tensor(DType::I32, {2, 1});
  given.operands.query_starts = given.operands.key_starts = {};
  EXPECT_THAT(execute, refuses("draft_parents: expected one row"));
  given.spec.causal = false;
  EXPECT_THAT(execute, refuses("tree: expected false unless causal"));
  LatentAttentionSpec sparse{.heads = 1, .max_tokens = 1, .max_context = 1, .page_size = 1};
  sparse.sparse = sparse.tree = true;
  EXPECT_THAT([&] { LatentAttentionPlan(host, sparse); }, refuses("tree: expected false"));
}

}  // namespace
}  // namespace sluice::attention_tree_test
