#pragma once

// The kernels with every option. A cluster has a sequence, and walks down its tree of drafts, so it
// reads only the rows on the accepted path, and each row's penalties count the tokens before it.
// At each | the whole cluster waits.
//
//   PDL wait -> edit -> raw maximum | bound || shortlist | -> maximum | bound || shortlist |
//                ^      `----- for raw logprobs only ----'            `- for top-k, top-p -'
//                |                                                              |
//                +---- accepted ---- | thread 0 writes <- | judge the drafts, or Gumbel-max

#include "ops/sample/kernels/drafts.cuh"
#include "ops/sample/kernels/edits.cuh"

namespace sluice::device {

struct DrawStorage {
  /// What a sequence's rows share. Registers are too few to hold this and the step.
  struct Sequence {
    SampleRule rule;
    RowOptions options;
    int slot;
  };

  /// The token in hand.
  struct Step {
    uint64_t seed;
    int position;
    int parent;  ///< The draft that it follows.
    int child;   ///< The first draft for it, or -1.
  };

  Cluster::Shared cluster;
  DistributionStorage distribution;
  BiasLists bias;
  DraftTree tree;
  Sequence sequence;
  Step step;
  float raw_largest;  ///< Of the row in hand, before its edits.
  float raw_peak;     ///< The log-probability of that.

  static DrawStorage& get() { return *reinterpret_cast<DrawStorage*>(shared_memory); }
};
static_assert(sizeof(DrawStorage) <= kDrawSharedBytes);

template <class Logit>
Row<Logit> raw_row(const DrawArguments& arguments, int node) {
  return {arguments.logits.at<uint8_t>(blockIdx.y, node), arguments.plain.vocabulary, false};
}

template <class Logit>
void prefetch_logits(const DrawArguments& arguments, int node) {
  const Row<Logit> row = raw_row<Logit>(arguments, node);
  prefetch_row(row.data, row.size * (Row<Logit>::kBits / 8));
}

inline void write_top_entry(const DrawArguments& arguments, int position, int rank, int token,
                            float logprob) {
  arguments.top_tokens.set_index(token, blockIdx.y, position, rank);
  arguments.top_logprobs.at<float>(blockIdx.y, position)[rank] = logprob;
}

template <class Logit>
__forceinline__ void write_top(const DrawArguments& arguments, int position,
                               Distribution<Logit>& distribution) {
  distribution.write_top(arguments.top, [&](int rank, int token, float logprob) {
    write_top_entry(arguments, position, rank, token, logprob);
  });
}

/// Reads a sequence's parameters into shared memory.
template <bool kHasDrafts>
void read_sequence(const DrawArguments& arguments, DrawStorage& shared) {
  const int sequence = blockIdx.y;
  const SampleRule rule(arguments.plain, sequence);
  const RowOptions options(arguments, sequence);
  const int slot = find_slot(arguments, sequence);
  if (block_thread() == 0) shared.sequence = {rule, options, slot};
  if (cluster_thread() == 0 && (rule.has_nan() || options.has_fault)) {
    report(arguments.plain.status, Fault::NoDistribution);
  }
  // A small batch waits for latency, and a large one would only push its logits out of L2.
  if (gridDim.x >= kMostBlocksPerRow / 2) {
    const int size = arguments.plain.vocabulary;
    if (slot >= 0 && options.penalizes())
      prefetch_row(arguments.token_counts.at<int>(slot), size * 4);
    if (arguments.token_mask) prefetch_row(arguments.token_mask.at<int>(sequence), size / 8);
  }
  if (kHasDrafts && block_thread() < arguments.drafts) {
    shared.tree.drafts[block_thread()] =
        Draft::read(arguments, sequence, block_thread(), rule.is_greedy());
  }
  if (arguments.biases > 0) shared.bias.build(arguments, sequence);
  __syncthreads();
}

/// A greedy row gives all to its token.
template <class Logit>
void write_probabilities(const DrawArguments& arguments, const Row<Logit>& row,
                         const Distribution<Logit>& target, bool is_greedy) {
  auto* probabilities = arguments.probabilities.at<float>(blockIdx.y);
  const float scale = 1 / target.mass();
#pragma unroll 1
  for (int token = cluster_thread(); token < row.size; token += Cluster::threads()) {
    probabilities[token] = is_greedy ? static_cast<float>(token == target.largest().token)
                                     : target.weight(row.at(token)) * scale;
  }
}

/// Chooses and writes the step's token. Gives the draft that it is, or -1.
template <class Logit, bool kHasDrafts>
__forceinline__ int draw_token(const DrawArguments& arguments, Cluster& cluster,
                               DrawStorage& shared) {
  const int sequence = blockIdx.y;
  const auto& [rule, options, slot] = shared.sequence;
  const auto& [seed, position, parent, child] = shared.step;
  const Row<Logit> raw = raw_row<Logit>(arguments, parent + 1);
  const Edits edits{
      arguments.token_mask ? arguments.token_mask.at<uint8_t>(sequence, parent + 1) : nullptr,
      arguments.biases > 0 ? &shared.bias : nullptr,
      slot >= 0 && options.penalizes() ? arguments.token_counts.at<int>(slot) : nullptr};
  Row<Logit> row = raw;
  Best own_raw;
  Best own;
  if (edits.any()) {
    float* edited = arguments.edited + int64_t{sequence} * arguments.edited_stride;
    edits.apply(raw, RowOptions(options), edited, own_raw, own);
    row = {edited, raw.size, true};
  } else {
    own = own_raw = raw.own_largest();
  }
  if (kHasDrafts && child >= 0) prefetch_logits<Logit>(arguments, child + 1);

  const bool has_logprobs = arguments.logprobs || arguments.top > 0;
  const bool is_processed = has_logprobs && arguments.processed_logprobs;
  if (has_logprobs && !is_processed) {
    Distribution<Logit> softmax(raw, own_raw, cluster, shared.distribution);
    softmax.truncate({}, arguments.top, true);
    write_top(arguments, position, softmax);
    if (block_thread() == 0) {
      shared.raw_largest = softmax.largest().value;
      shared.raw_peak = softmax.logprob(softmax.largest().value);
    }
  }

  Distribution<Logit> target(row, own, cluster, shared.distribution);
  const bool is_greedy = rule.is_greedy() || !isfinite(target.largest().value);
  const bool judges = kHasDrafts && child >= 0 && arguments.draft_probabilities && !is_greedy;
  const bool has_probabilities = !kHasDrafts && arguments.probabilities;
  target.truncate(is_greedy
                      ? Truncation{}
                      : Truncation{rule.safe_temperature(), options.min_p, rule.top_k, rule.top_p},
                  is_processed ? arguments.top : 0, is_processed || judges || has_probabilities);
  if (is_processed) write_top(arguments, position, target);
  if (has_probabilities) write_probabilities(arguments, row, target, is_greedy);

  Verdict verdict{-1, is_greedy ? target.largest().token : -1};
  if (judges) verdict = judge_drafts(arguments, shared.tree, child, target, seed);
  if (verdict.token < 0) {
    const bool is_salted = kHasDrafts && arguments.draft_probabilities;
    verdict.token = target.draw(TokenNoise(is_salted ? seed ^ kResidualSalt : seed));
  }
  const bool is_empty = target.largest().value == minus_infinity();
  if (kHasDrafts && child >= 0 && !judges && !is_empty) {
    verdict.draft = shared.tree.find_child(arguments.drafts, parent, child, verdict.token);
  }

  // Three warps, so that their loads overlap.
  const int token = verdict.token;
  if (cluster_thread() == 0) {
    arguments.tokens.set_index(token, sequence, position);
    if (kHasDrafts && verdict.draft < 0) arguments.last_tokens.set_index(token, sequence);
    if (verdict.draft >= 0) arguments.path.set_index(verdict.draft, sequence, position);
    if (is_empty) report(arguments.plain.status, Fault::NoDistribution);
  } else if (cluster_thread() == kWarpSize && slot >= 0 && !is_empty) {
    int& count = arguments.token_counts.at<int>(slot)[token];
    count = min(max(count, 0), 0x7FFFFFFE) + 1;
  } else if (cluster_thread() == 2 * kWarpSize && arguments.logprobs) {
    const float logit =
        is_processed ? row.at(token) : raw_row<Logit>(arguments, parent + 1).at(token);
    const float from_raw = logit > minus_infinity()
                               ? fminf(logit - shared.raw_largest, 0) + shared.raw_peak
                               : minus_infinity();
    *arguments.logprobs.at<float>(sequence, position) =
        is_processed ? target.logprob(logit) : from_raw;
  }
  // For the next row's edits, and so that no block exits while another reads its shortlist.
  Cluster::sync();
  return verdict.draft;
}

/// Fills the outputs past a sequence's last token.
inline void pad_outputs(const DrawArguments& arguments, int accepted) {
  const int sequence = blockIdx.y;
  const int position = cluster_thread();
  if (position == 0) arguments.rejected.set_index(arguments.drafts - accepted, sequence);
  if (position <= accepted || position > arguments.drafts) return;
  arguments.tokens.set_index(-1, sequence, position);
  arguments.path.set_index(-1, sequence, position - 1);
  if (arguments.logprobs) *arguments.logprobs.at<float>(sequence, position) = 0;
#pragma unroll 1
  for (int rank = 0; rank < arguments.top; ++rank) {
    write_top_entry(arguments, position, rank, -1, minus_infinity());
  }
}

template <class Logit, bool kHasDrafts>
__forceinline__ void draw(const DrawArguments& arguments) {
  DrawStorage& shared = DrawStorage::get();
  pdl_launch_dependents();
  Cluster cluster(shared.cluster);
  pdl_wait();
  prefetch_logits<Logit>(arguments, 0);
  read_sequence<kHasDrafts>(arguments, shared);

  DrawStorage::Step& step = shared.step;
  int parent = kRoot;
#pragma unroll 1
  do {
    if (block_thread() == 0) {
      const int child =
          kHasDrafts ? shared.tree.find_child(arguments.drafts, parent, parent + 1) : -1;
      step = parent == kRoot ? DrawStorage::Step{shared.sequence.rule.seed, 0, parent, child}
                             : DrawStorage::Step{TokenNoise::next_seed(step.seed),
                                                 step.position + 1, parent, child};
    }
    __syncthreads();
    parent = draw_token<Logit, kHasDrafts>(arguments, cluster, shared);
  } while (kHasDrafts && parent >= 0);
  if (kHasDrafts) pad_outputs(arguments, step.position);
  if (cluster_thread() == 0 && shared.sequence.rule.has_seed) {
    arguments.plain.seeds[blockIdx.y] = TokenNoise::next_seed(step.seed);
  }
}

/// The log-probabilities of given tokens.
template <class Logit>
__forceinline__ void score(const DrawArguments& arguments) {
  DrawStorage& shared = DrawStorage::get();
  pdl_launch_dependents();
  Cluster cluster(shared.cluster);
  pdl_wait();
  prefetch_logits<Logit>(arguments, 0);
  const int token = arguments.tokens.index(blockIdx.y);
  const Row<Logit> row = raw_row<Logit>(arguments, 0);
  Distribution<Logit> softmax(row, row.own_largest(), cluster, shared.distribution);
  softmax.truncate({}, arguments.top, true);
  write_top(arguments, 0, softmax);
  if (cluster_thread() == 0) {
    float logprob = 0;
    if (token >= 0 && token < row.size) {
      logprob = softmax.logprob(row.at(token));
      if (softmax.largest().value == minus_infinity()) {
        report(arguments.plain.status, Fault::NoDistribution);
      }
    } else if (token != -1) {
      logprob = minus_infinity();
      report(arguments.plain.status, Fault::RowIndex);
    }
    *arguments.logprobs.at<float>(blockIdx.y) = logprob;
  }
  Cluster::sync();  // Others may still read this block's shortlist.
}

}  // namespace sluice::device
