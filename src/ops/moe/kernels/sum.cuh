#pragma once

// Weighs and adds a token's partial results, in the order of its slots.

#include "device/activations.cuh"
#include "device/block.cuh"
#include "ops/moe/kernels/arguments.cuh"
#include "weights/stored/kernels/fragments.cuh"

namespace sluice::device {

/// `count` values, and then zeros. A whole fragment lies on a 16-byte boundary.
inline Fragment<16> load_fragment(const uint16_t* source, int count, bool is_whole) {
  Fragment<16> fragment = {};
  if (is_whole) fragment = *reinterpret_cast<const Fragment<16>*>(source);
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
    if (!is_whole && i < count) fragment.words[i / 2] |= uint32_t{source[i]} << i % 2 * 16;
  }
  return fragment;
}

/// sigmoid(gate . input), by a whole block. All of a token's blocks get the same bits.
template <class Element>
float shared_expert_weight(const SharedExpert& shared, int token, int hidden) {
  if (shared.gate == nullptr) return 1;
  const uint16_t* input = shared.input + token * shared.input_stride;
  const int whole = hidden / kFragmentSize;
  float sum = 0;
#pragma unroll 4
  for (int index = threadIdx.x; index < whole; index += kSumThreads) {
    const auto inputs = reinterpret_cast<const Fragment<16>*>(input)[index];
    const auto gates = reinterpret_cast<const Fragment<16>*>(shared.gate)[index];
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      sum = fmaf(Element::to_float(inputs.at(i)), Element::to_float(gates.at(i)), sum);
    }
  }
  if (const int column = whole * kFragmentSize + threadIdx.x; column < hidden) {
    sum = fmaf(Element::to_float(input[column]), Element::to_float(shared.gate[column]), sum);
  }
  return sigmoid(block_sum<kSumThreads>(sum));
}

/// A token's routes, in every lane of a warp. A slot that adds nothing has a negative row.
template <int kTopK>
struct SlotWeights {
  int rows[kTopK];
  float weights[kTopK];

  /// Lane j has slot j's.
  __forceinline__ SlotWeights(int own_row, float own_weight) {
#pragma unroll
    for (int j = 0; j < kTopK; ++j) {
      rows[j] = __shfl_sync(kAllLanes, own_row, j);
      weights[j] = __shfl_sync(kAllLanes, own_weight, j);
    }
  }
};

/// `partial_of(j)` gives that fragment of slot j's partial result.
template <class Element, bool kHasShared, int kTopK, class PartialOf>
__forceinline__ void sum_fragment(const SumArguments& arguments, int token, int column,
                                  const SlotWeights<kTopK>& slots, float shared_weight,
                                  const PartialOf& partial_of) {
  const int count = min(arguments.hidden - column, kFragmentSize);
  const bool is_whole = arguments.aligned && count == kFragmentSize;

  Fragment<16> residual = {};
  if (arguments.residual != nullptr) {
    residual = load_fragment(arguments.residual + token * arguments.residual_stride + column, count,
                             is_whole);
  }
  Fragment<16> shared = {};
  if constexpr (kHasShared) {
    shared = load_fragment(
        arguments.shared.output + token * arguments.shared.output_stride + column, count, is_whole);
  }

  float sums[kFragmentSize] = {};
  uint4 partials[kTopK];
#pragma unroll
  for (int j = 0; j < kTopK; ++j) partials[j] = partial_of(j);
#pragma unroll
  for (int j = 0; j < kTopK; ++j) {
    const Fragment<16> values{partials[j].x, partials[j].y, partials[j].z, partials[j].w};
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      sums[i] = slots.rows[j] >= 0
                    ? fmaf(slots.weights[j], Element::to_float(values.at(i)), sums[i])
                    : sums[i];
    }
  }
#pragma unroll
  for (int i = 0; kHasShared && i < kFragmentSize; ++i) {
    sums[i] = fmaf(shared_weight, Element::to_float(shared.at(i)), sums[i]);
  }

  Fragment<16> result;
#pragma unroll
  for (int i = 0; i < kFragmentSize; i += 2) {
    result.words[i / 2] = Element::pair(sums[i] + Element::to_float(residual.at(i)),
                                        sums[i + 1] + Element::to_float(residual.at(i + 1)));
  }
  uint16_t* target = arguments.output + token * arguments.output_stride + column;
  if (is_whole) *reinterpret_cast<Fragment<16>*>(target) = result;
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
    if (!is_whole && i < count) target[i] = result.at(i);
  }
}

/// A thread takes one fragment of a row. The partial results' rows are padded to whole fragments.
template <class Element, int kTopK, bool kStartsEarly, bool kHasShared>
void sum_slots(const SumArguments& arguments) {
  const int token = blockIdx.x / arguments.blocks_per_token;
  const int column =
      (blockIdx.x % arguments.blocks_per_token * kSumThreads + threadIdx.x) * kFragmentSize;
  pdl_launch_dependents();

  // The down GEMM lets this kernel in only after its own wait, so the routes are complete, though
  // L1 may hold older ones.
  kStartsEarly ? __threadfence() : pdl_wait();
  const int slot = token * kTopK + min(lane_index(), kTopK - 1);
  const int place = arguments.places != nullptr ? arguments.places[slot] : slot;
  const uint32_t own_bits = load_float_bits(arguments.weights, arguments.weight_type, slot);
  const SlotWeights<kTopK> slots(
      static_cast<uint32_t>(arguments.ids[slot]) < arguments.experts ? place : -1,
      float_from_bits(own_bits, arguments.weight_type));
  // The layer's input is complete too, so this is done while the down GEMM runs.
  float shared_weight = 0;
  if constexpr (kHasShared) {
    shared_weight = shared_expert_weight<Element>(arguments.shared, token, arguments.hidden);
  }
  pdl_wait();
  // A token has one block if the output may overwrite an input that the shared gate reads.
  const int step = arguments.blocks_per_token * kSumThreads * kFragmentSize;
#pragma unroll 1
  for (int first = column; first < arguments.hidden; first += step) {
    sum_fragment<Element, kHasShared>(arguments, token, first, slots, shared_weight, [&](int j) {
      return __ldcs(reinterpret_cast<const uint4*>(
          arguments.partials + max(slots.rows[j], 0) * arguments.partial_stride + first));
    });
    if (!kHasShared) break;
  }
}

}  // namespace sluice::device
