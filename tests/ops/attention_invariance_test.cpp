// Batch invariance: the same query gets the same bits, whatever else is in its call.

#include <algorithm>
#include <cmath>

#include "ops/latent_fixture.hpp"
#include "support/settings.hpp"

namespace sluice::attention_invariance_test {
namespace {

using namespace test;

/// Queries [begin, end) of one of a case's sequences.
struct Piece {
  int sequence;
  int begin;
  int end;
};
using Call = std::vector<Piece>;

/// The bytes of one row of a contiguous host tensor.
std::span<const uint8_t> row_bytes(const TensorView& view, int64_t row) {
  const size_t size = view.size_bytes() / view.shape[0];
  return {static_cast<const uint8_t*>(view.data) + row * size, size};
}

TensorView rows_of(const TensorView& view, const std::vector<int64_t>& rows) {
  if (!view.is_set()) return view;
  Dims shape = view.shape;
  shape[0] = std::ssize(rows);
  TensorView chosen = host_tensor(view.dtype, shape);
  auto* next = static_cast<uint8_t*>(chosen.data);
  for (const int64_t row : rows) next = std::ranges::copy(row_bytes(view, row), next).out;
  return chosen;
}

/// Runs a paged case whole, and then any of its pieces, each call in a plan that just fits it.
template <class Plan, class Case>
class Replay {
 public:
  Replay(const Stream& stream, Case given) : stream_(stream), whole_(std::move(given)) {
    EXPECT_THAT(run_plan<Plan>(stream, whole_.spec, whole_.operands), testing::IsEmpty());
    for (const double value : values_of(whole_.operands.lse)) EXPECT_FALSE(std::isnan(value));
  }

  [[nodiscard]] const Case& whole() const { return whole_; }

  void expect_same(const Call& call) const {
    const auto& all = whole_.operands;
    const std::span<int32_t> first_tokens = ints_in(all.query_starts);
    std::vector<int64_t> tokens, sequences, lengths, starts{0};
    int64_t longest = 1;
    for (const auto& [sequence, begin, end] : call) {
      for (int token = begin; token < end; ++token)
        tokens.push_back(first_tokens[sequence] + token);
      const int later = first_tokens[sequence + 1] - first_tokens[sequence] - end;
      sequences.push_back(sequence);
      lengths.push_back(ints_in(all.key_lengths)[sequence] - later);
      starts.push_back(std::ssize(tokens));
      longest = std::max<int64_t>(longest, end - begin);
    }
    auto spec = whole_.spec;
    spec.max_tokens = std::ssize(tokens);
    spec.max_batch = std::ssize(call);
    spec.max_context = std::ranges::max(lengths);
    auto operands = all;
    operands.query = rows_of(all.query, tokens);
    operands.output = filled(all.output.dtype, rows_of(all.output, tokens).shape, 0);
    operands.lse = filled(DType::F32, rows_of(all.lse, tokens).shape, 0);
    operands.page_table = rows_of(all.page_table, sequences);
    operands.key_lengths = integers(lengths);
    operands.query_starts = integers(starts);
    operands.max_query_length = longest;
    if constexpr (requires { all.gate; }) operands.gate = rows_of(all.gate, tokens);
    if (spec.tree) {
      operands.draft_parents = host_tensor(DType::I32, {std::ssize(call), 8});
      for (int i = 0; int32_t & parent : ints_in(operands.draft_parents)) parent = i++ % 8 - 1;
    }
    EXPECT_THAT(run_plan<Plan>(stream_, spec, operands), testing::IsEmpty());
    int64_t different = 0;
    for (int64_t row = 0; row < std::ssize(tokens); ++row) {
      different +=
          !std::ranges::equal(row_bytes(operands.output, row),
                              row_bytes(all.output, tokens[row])) ||
          !std::ranges::equal(row_bytes(operands.lse, row), row_bytes(all.lse, tokens[row]));
    }
    EXPECT_EQ(different, 0) << "of " << tokens.size() << " tokens in " << call.size()
                            << " sequences, with " << text_of(spec);
  }

  /// Single tokens, a few drafts and longer chunks: each alone, and all in one batch.
  void expect_same_in_any_cut(const std::vector<Lengths>& lengths) const {
    Random random(first_seed());
    Call call;
    for (int sequence = 0; sequence < std::ssize(lengths); ++sequence) {
      const int queries = static_cast<int>(lengths[sequence].queries);
      for (int begin = 0; begin < queries; begin = call.back().end)
        call.push_back(
            {sequence, begin, std::min(begin + random.pick({1, 1, 2, 3, 7, 20, 90}), queries)});
    }
    expect_same(call);
    for (int i = 0; i < 4; ++i) expect_same({call[random.between(0, std::ssize(call) - 1)]});
    for (Piece& piece : call) piece.begin = piece.end - 1;
    expect_same(call);
  }

 private:
  Stream stream_;
  Case whole_;
};

class AttentionInvariance : public AttentionTest {
 protected:
  template <class Spec>
  [[nodiscard]] Spec invariant(Spec spec) const {
    spec.batch_invariant = true;
    spec.portable = GetParam() == AttentionPath::GpuPortable;
    return spec;
  }

  void expect_invariant(const AttentionSpec& spec) const {
    AttentionCase given(invariant(spec), kPrompts);
    given.operands.sinks = Random(3).normal(DType::F32, {spec.query_heads});
    Replay<AttentionPlan, AttentionCase>(stream(), given).expect_same_in_any_cut(kPrompts);
  }

  static inline const std::vector<Lengths> kPrompts{{600, 600}, {200, 2400}};
};
INSTANTIATE_TEST_SUITE_P(, AttentionInvariance,
                         testing::Values(AttentionPath::Gpu, AttentionPath::GpuPortable),
                         path_name);

TEST_P(AttentionInvariance, ASequenceOf8kAloneAndAmong63Others) {
  std::vector<Lengths> lengths;
  for (int64_t i = 0; i < 64; ++i) lengths.push_back({1, i == 40 ? 8192 : 1 + i * i});
  const Replay<AttentionPlan, AttentionCase> replay(
      stream(),
      {invariant(AttentionSpec{.query_heads = 8, .kv_heads = 2, .head_dim = 128, .page_size = 16}),
       lengths});
  replay.expect_same({{40, 0, 1}});
  expect_within_bound(replay.whole());
}

TEST_P(AttentionInvariance, ASequenceThatFindsNoRoomToSpread) {
  const Replay<AttentionPlan, AttentionCase> replay(
      stream(), {invariant(AttentionSpec{
                     .query_heads = 128, .kv_heads = 1, .head_dim = 128, .page_size = 16}),
                 {{1, 8192}}});
  replay.expect_same(Call(64, {0, 0, 1}));
}

TEST_P(AttentionInvariance, AnyCutOfAPrompt) {
  expect_invariant({.query_heads = 8, .kv_heads = 2, .head_dim = 128, .page_size = 16});
  expect_invariant(
      {.query_heads = 8, .kv_heads = 2, .head_dim = 128, .page_size = 16, .window = 334});
}

TEST_P(AttentionInvariance, AnFp8CacheWithASoftCap) {
  expect_invariant({.query_heads = 6,
                    .kv_heads = 2,
                    .head_dim = 128,
                    .page_size = 48,
                    .cache = DType::E4M3,
                    .soft_cap = 4});
}

TEST_P(AttentionInvariance, ChunksAndGatesInF16) {
  expect_invariant({.query_heads = 8,
                    .kv_heads = 1,
                    .head_dim = 64,
                    .page_size = 16,
                    .dtype = DType::F16,
                    .chunk = 700,
                    .gate = OutputGate::Softplus});
}

TEST_P(AttentionInvariance, WideHeads) {
  for (const int64_t head_dim : {256, 512})
    expect_invariant({.query_heads = 2, .kv_heads = 1, .head_dim = head_dim, .page_size = 64});
}

TEST_P(AttentionInvariance, OddHeads) {
  expect_invariant({.query_heads = 3, .kv_heads = 3, .head_dim = 72, .page_size = 1});
  expect_invariant(
      {.query_heads = 20, .kv_heads = 1, .head_dim = 192, .page_size = 16, .value_dim = 128});
}

TEST_P(AttentionInvariance, AChainOfDraftsInAPlanForTrees) {
  expect_invariant({.query_heads = 8,
                    .kv_heads = 2,
                    .head_dim = 128,
                    .page_size = 16,
                    .window = 300,
                    .tree = true});
}

TEST_P(AttentionInvariance, PagesOfAnySizeOrNone) {
  std::vector<std::vector<uint8_t>> outputs;
  for (const int64_t page_size : {0, 1, 16, 528}) {
    AttentionCase given(invariant(AttentionSpec{.query_heads = 8,
                                                .kv_heads = 2,
                                                .head_dim = 128,
                                                .page_size = page_size,
                                                .window = 500}),
                        {{1, 900}, {100, 777}});
    EXPECT_THAT(run(given), testing::IsEmpty());
    if (page_size == 0) expect_within_bound(given);
    outputs.push_back(bytes_of(given.operands.output));
    EXPECT_TRUE(outputs.back() == outputs.front()) << page_size;
  }
}

TEST_P(AttentionInvariance, Latents) {
  for (const auto& [heads, cache] : {std::pair{5, DType::BF16}, {80, DType::U8}}) {
    const std::vector<Lengths> lengths{{40, 270}, {30, 1300}};
    const LatentCase given(
        invariant(LatentAttentionSpec{.heads = heads, .page_size = 64, .cache = cache}), lengths);
    const Replay<LatentAttentionPlan, LatentCase> replay(stream(), given);
    replay.expect_same_in_any_cut(lengths);
    if (heads < 16) {
      EXPECT_LE(replay.whole().share_of_bound(), 1);
    }
  }
}

TEST_P(AttentionInvariance, Lists) {
  const auto expect_last_alike = [&]<class Plan>(auto given) {
    EXPECT_THAT(run_plan<Plan>(stream(), given.spec, given.operands), testing::IsEmpty());
    EXPECT_LE(given.share_of_bound(), 1);
    const std::vector<int64_t> last{given.spec.max_tokens - 1};
    auto& operands = given.operands;
    const std::vector<uint8_t> expected = bytes_of(rows_of(operands.output, last));
    operands.query = rows_of(operands.query, last);
    operands.slots = rows_of(operands.slots, last);
    operands.output = rows_of(operands.output, {0});
    operands.lse = {};
    given.spec.max_tokens = 1;
    run_plan<Plan>(stream(), given.spec, operands);
    EXPECT_TRUE(bytes_of(operands.output) == expected);
  };
  expect_last_alike.operator()<SparseAttentionPlan>(
      SparseCase(invariant(SparseAttentionSpec{
                     .query_heads = 4, .kv_heads = 2, .head_dim = 128, .max_context = 700}),
                 48, 40));
  expect_last_alike.operator()<LatentAttentionPlan>(
      LatentCase(invariant(LatentAttentionSpec{
                     .heads = 4, .max_context = 700, .page_size = 48, .sparse = true}),
                 {{20, 400}}));
}

}  // namespace
}  // namespace sluice::attention_invariance_test
