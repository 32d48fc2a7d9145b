#pragma once

// What changes single logits: the mask, the bias and the penalties. One pass applies them all, and
// leaves the row in the workspace, so that no later pass reads the counts.

#include "ops/sample/kernels/options.cuh"
#include "ops/sample/kernels/row.cuh"

namespace sluice::device {

/// A sequence's logit bias, as a linked list for each thread of the entries that fall to it.
struct alignas(16) BiasLists {
  int heads[kSampleThreads];
  int next[kMostBiases];
  int tokens[kMostBiases];
  float values[kMostBiases];

  /// By the whole block.
  void build(const DrawArguments& arguments, int sequence) {
    const int entry = block_thread();
    int token = -1;
    float value = 0;
    if (entry < arguments.biases) {
      token = arguments.bias_tokens.index(sequence, entry);
      value = *arguments.bias_values.at<float>(sequence, entry);
    }
    heads[block_thread()] = -1;
    __syncthreads();

    if (token < -1 || token >= arguments.plain.vocabulary) {
      report(arguments.plain.status, Fault::RowIndex);
      token = -1;
    } else if (token >= 0 && isnan(value)) {
      report(arguments.plain.status, Fault::NoDistribution);
      token = -1;
    }
    const uint32_t owner = token / kFragmentSize & (Cluster::threads() - 1);
    const bool is_listed = token >= 0 && value != 0 && owner / kSampleThreads == blockIdx.x;
    int& head = heads[owner % kSampleThreads];
    tokens[entry] = is_listed ? token : -1;
    values[entry] = value;
    if (is_listed) next[entry] = atomicExch(&head, entry);
    __syncthreads();

    int copies = 0;
    for (int other = is_listed ? head : -1; other >= 0; other = next[other])
      copies += tokens[other] == token;
    if (!__syncthreads_or(copies > 1)) return;
    if (copies > 1) value = merged(arguments.biases, entry);
    __syncthreads();
    values[entry] = value;
    __syncthreads();
  }

  void add_to(Values& logits, int first) const {
    for (int entry = heads[block_thread()]; entry >= 0; entry = next[entry]) {
      const int place = tokens[entry] - first;
      const float value = values[entry];
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) logits[i] += place == i ? value : 0;
    }
  }

 private:
  /// A list's order varies, so a token's first entry takes the sum of all, and the others 0.
  [[nodiscard]] float merged(int entries, int entry) const {
    static_assert(kMostBiases % 8 == 0);
    const int token = tokens[entry];
    float sum = 0;
    bool is_first = true;
#pragma unroll 1
    for (int first = 0; first < entries; first += 8) {
#pragma unroll
      for (int other = first; other < first + 8; ++other) {
        const float value = values[other];
        const bool is_same = tokens[other] == token;
        sum += is_same ? value : 0;
        is_first &= !is_same || other >= entry;
      }
    }
    return is_first ? sum : 0;
  }
};

/// A sequence's row of the token counts, or -1. By the whole block.
inline int find_slot(const DrawArguments& arguments, int sequence) {
  if (!arguments.token_counts) return -1;
  if (!arguments.count_slots) return sequence;
  const int slot = arguments.count_slots.index(sequence);
  bool is_shared = false;
#pragma unroll 1
  for (int other = block_thread(); other < arguments.sequences; other += kSampleThreads) {
    is_shared |= other != sequence && arguments.count_slots.index(other) == slot;
  }
  is_shared = __syncthreads_or(is_shared);
  const bool is_inside = slot >= 0 && slot < arguments.slots;
  if (is_inside && !is_shared) return slot;
  if (slot != -1 && cluster_thread() == 0) {
    report(arguments.plain.status, is_inside ? Fault::SlotConflict : Fault::StateSlot);
  }
  return -1;
}

inline float penalized(float logit, int count, const RowOptions& options) {
  logit = logit > 0 ? __fdiv_rn(logit, options.repetition) : __fmul_rn(logit, options.repetition);
  if (count < 0) return logit;
  return fmaf(-options.frequency, static_cast<float>(count), logit) - options.presence;
}

/// Each of the three may be null.
struct Edits {
  const uint8_t* mask;
  const BiasLists* bias;
  const int* counts;

  [[nodiscard]] bool any() const { return mask != nullptr || bias != nullptr || counts != nullptr; }

  /// Writes whole fragments, and finds this thread's largest logit before and after.
  template <class Logit>
  void apply(const Row<Logit>& row, const RowOptions& options, float* edited, Best& before,
             Best& after) const {
    before = after = {minus_infinity(), 0};
#pragma unroll 1
    for (int first = cluster_thread() * kFragmentSize; first < row.size;
         first += Cluster::threads() * kFragmentSize) {
      Fragment<32> seen = {};
      if (counts != nullptr) seen = load_fragment<32>(counts, first, row.size);
      const uint32_t allowed = mask != nullptr ? mask[first / kFragmentSize] : 0xFF;
      Values values;
      row.widen(row.load(first), values);
      offer_all(before, values, first);
      if (bias != nullptr) bias->add_to(values, first);
      Fragment<32> result;
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) {
        if (seen.words[i] != 0) values[i] = penalized(values[i], seen.words[i], options);
        if ((allowed >> i & 1) == 0) values[i] = minus_infinity();
        result.words[i] = __float_as_uint(values[i]);
      }
      offer_all(after, values, first);
      *reinterpret_cast<Fragment<32>*>(edited + first) = result;
    }
  }
};

}  // namespace sluice::device
