// The plans of speculative decoding together: advance, tree attention, rejection sampling and the
// move.

#include <numeric>

#include "support/contexts.hpp"
#include "support/vectors.hpp"

namespace sluice::tree_speculation_test {
namespace {

using namespace test;
using Ints = std::vector<int>;

/// One layer of attention. A token's q, k and v are rows of a table, and its logits are the first
/// values of its output. K and V are the halves of one pool, as in vLLM.
class TinyModel {
 public:
  static constexpr int64_t kBatch = 3, kVocabulary = 4, kDim = 64, kPage = 16, kPages = 5;

  /// With parents, a step reads a tree of each sequence.
  TinyModel(const Stream& stream, const TensorView& parents)
      : stream_(stream),
        width_(parents.is_set() ? parents.shape[1] + 1 : 1),
        rows_(kBatch * width_),
        parents_(parents) {
    Random random(1);
    table_ = to_device(stream, random.normal(DType::BF16, {kVocabulary, 3 * kDim}));
    cos_sin_ = to_device(stream, random.normal(DType::F32, {kPages * kPage, kDim}));
    Ints pages(kBatch * kPages);
    std::iota(pages.rbegin(), pages.rend(), 0);
    pages_ = device_vector(stream, pages).reshape({kBatch, kPages});
    const int width = static_cast<int>(width_);
    starts_ = device_vector(stream, Ints{0, width, 2 * width, 3 * width});
  }

  void read() const {
    advance_.execute(stream_, {starts_, pages_, lengths, positions_, slots_, rejected, parents_});
    embed_.execute(stream_, {table_, tokens, qkv_});
    const auto part = [&](int64_t index) {
      return qkv_.reshape({rows_, 3, kDim}).slice(1, index, index + 1);
    };
    write_.execute(stream_,
                   {part(0), part(1), part(2), {}, keys_, values_, slots_, positions_, cos_sin_});
    attend_.execute(stream_, {.query = part(0),
                              .key = keys_,
                              .value = values_,
                              .output = output.reshape({rows_, 1, kDim}),
                              .page_table = pages_,
                              .key_lengths = lengths,
                              .draft_parents = parents_});
  }
  void keep(const TensorView& path) const {
    move_.execute(stream_, {keys_, values_, {}, slots_, path});
  }

  /// A sequence's keys and values.
  [[nodiscard]] Values cached(int64_t sequence, int64_t length) const {
    Values all;
    for (int64_t page = sequence * kPages; page < (sequence + 1) * kPages; ++page) {
      const int64_t id = kBatch * kPages - 1 - page;
      const Values own = values_of(to_host(stream_, pool_.slice(0, id, id + 1)));
      all.insert(all.end(), own.begin(), own.end());
    }
    all.resize(length * 2 * kDim);
    return all;
  }

 private:
  [[nodiscard]] TensorView zeros(DType dtype, const Dims& shape) const {
    return to_device(stream_, generate_bytes({byte_size(dtype, element_count(shape))},
                                             [](int64_t) { return 0; }))
        .reinterpret(dtype, shape);
  }

  Stream stream_;
  int64_t width_, rows_;
  TensorView parents_, table_, cos_sin_, pages_, starts_;
  TensorView positions_ = zeros(DType::I32, {rows_}), slots_ = zeros(DType::I32, {rows_});
  TensorView qkv_ = zeros(DType::BF16, {rows_, 3 * kDim});
  TensorView pool_ = zeros(DType::BF16, {kBatch * kPages, kPage, 1, 2 * kDim});
  TensorView keys_ = pool_.slice(3, 0, kDim), values_ = pool_.slice(3, kDim, 2 * kDim);
  AdvancePlan advance_{stream_, {kPage}};
  SelectRowsPlan embed_{stream_, {}};
  CacheWritePlan write_{stream_, {1, 1, kDim}};
  AttentionPlan attend_{stream_,
                        {.query_heads = 1,
                         .kv_heads = 1,
                         .head_dim = kDim,
                         .max_tokens = rows_,
                         .max_batch = kBatch,
                         .max_context = kPages * kPage,
                         .page_size = kPage,
                         .tree = parents_.is_set()}};
  CacheMovePlan move_{stream_, {1, kDim}};

 public:
  const TensorView tokens = zeros(DType::I32, {rows_});
  const TensorView output = zeros(DType::BF16, {kBatch, width_, kDim});
  const TensorView lengths = zeros(DType::I32, {kBatch});
  const TensorView rejected = zeros(DType::I32, {kBatch});
};

using TreeSpeculation = OnEveryContext;
SLUICE_ON_EVERY_CONTEXT(TreeSpeculation);

TEST_P(TreeSpeculation, OneReplayedGraphMatchesPlainDecoding) {
  constexpr int64_t kBatch = TinyModel::kBatch, kVocabulary = TinyModel::kVocabulary;
  constexpr int64_t kDim = TinyModel::kDim, kDrafts = 11, kSteps = 16;
  const Ints parents{-1, -1, 1, 1, -1, 0, 4, 4, 2, 3, 7};
  const Ints chain{0, /* drafts: */ 0, 1, 0, 2, 2, 3, 1, 3, 1, 2, 0};
  const auto for_each_sequence = [&](const Ints& row) {
    return repeat_rows(stream(), host_view(row).reshape({1, std::ssize(row)}), kBatch);
  };
  const auto seeds = [&] { return device_vector<int64_t>(stream(), {1, 2, 3}); };
  const TensorView tree = for_each_sequence(parents);
  const TinyModel target(stream(), tree);
  const TensorView inputs = target.tokens.reshape({kBatch, kDrafts + 1});
  stream().copy(inputs, for_each_sequence(chain));
  const RejectionSamplePlan verify(stream(), {kVocabulary, kBatch});
  const RejectionSampleOperands verified{.logits = target.output.slice(2, 0, kVocabulary),
                                         .draft_tokens = inputs.slice(1, 1, kDrafts + 1),
                                         .draft_parents = tree,
                                         .seeds = seeds(),
                                         .tokens = for_each_sequence(chain),
                                         .rejected = target.rejected,
                                         .path = for_each_sequence(parents),
                                         .last_tokens = stream().allocate<int>(kBatch)};
  const Graph step = stream().capture([&] {
    target.read();
    verify.execute(stream(), verified);
    target.keep(verified.path);
    stream().copy(inputs.slice(1, 0, 1), verified.last_tokens.reshape({kBatch, 1}));
  });

  // Each sequence's tokens, and the output that each was drawn from.
  std::array<Ints, kBatch> tokens;
  std::array<Values, kBatch> outputs;
  int overlapping_moves = 0;
  for (int replay = 0; replay < kSteps; ++replay) {
    step.launch(stream());
    const Ints drawn = fetch_vector<int>(stream(), verified.tokens);
    const Ints paths = fetch_vector<int>(stream(), verified.path);
    const Values output = values_of(to_host(stream(), target.output));
    for (int64_t sequence = 0; sequence < kBatch; ++sequence) {
      const int64_t first = sequence * (kDrafts + 1);
      const int* path = &paths[sequence * kDrafts];
      for (int i = 0; drawn[first + i] >= 0; ++i) {
        tokens[sequence].push_back(drawn[first + i]);
        const auto row = output.begin() + (first + (i > 0 ? path[i - 1] + 1 : 0)) * kDim;
        outputs[sequence].insert(outputs[sequence].end(), row, row + kDim);
      }
      overlapping_moves += path[0] == 1 && path[1] > 1 ? 1 : 0;
    }
  }
  EXPECT_GT(overlapping_moves, 2);

  // Plain decoding is given those tokens, since a GPU's two kernels may break a near tie otherwise.
  const TinyModel plain(stream(), {});
  const SamplePlan sample(stream(), {kVocabulary});
  const SampleOperands sampled{
      .logits = plain.output.reshape({kBatch, kDim}).slice(1, 0, kVocabulary),
      .seeds = seeds(),
      .tokens = plain.tokens};
  const size_t longest = std::ranges::max(tokens, {}, &Ints::size).size();
  for (size_t position = 0; position < longest; ++position) {
    plain.read();
    sample.execute(stream(), sampled);
    const Values output = values_of(to_host(stream(), plain.output));
    Ints next = fetch_vector<int>(stream(), plain.tokens);
    for (int64_t sequence = 0; sequence < kBatch; ++sequence) {
      if (position >= tokens[sequence].size()) continue;
      for (int i = 0; i < kDim; ++i)
        ASSERT_NEAR(outputs[sequence][position * kDim + i], output[sequence * kDim + i], 0x1p-5);
      EXPECT_TRUE(next[sequence] == tokens[sequence][position] || !GetParam().is_host());
      next[sequence] = tokens[sequence][position];
    }
    stream().copy_blocking(plain.tokens, host_view(next));
  }
  for (int64_t sequence = 0; sequence < kBatch; ++sequence) {
    const int64_t length = std::ssize(tokens[sequence]);
    EXPECT_EQ(target.cached(sequence, length), plain.cached(sequence, length));
  }
}

}  // namespace
}  // namespace sluice::tree_speculation_test
