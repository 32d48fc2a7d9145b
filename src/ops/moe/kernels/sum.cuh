#pragma once

// Weighs and adds a token's partial results, in the order of its slots.

#include "device/sync.cuh"
#include "ops/moe/kernels/arguments.cuh"
#include "ops/stored/kernels/pieces.cuh"

namespace sluice::device {

/// A thread takes one piece of a row. The partial results' rows are padded to whole pieces.
template <class Element, int kTopK>
void sum_slots(const SumArguments& arguments) {
  constexpr int kDepth = kTopK < 8 ? kTopK : 8;
  const int token = blockIdx.x / arguments.blocks_per_token;
  const int column = (blockIdx.x % arguments.blocks_per_token * kSumThreads + threadIdx.x) * kPiece;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (column >= arguments.hidden) return;
  const int count = min(arguments.hidden - column, kPiece);
  const bool is_whole = arguments.aligned && count == kPiece;

  Piece<16> residual = {};
  if (arguments.residual != nullptr) {
    const uint16_t* source = arguments.residual + token * arguments.residual_stride + column;
    if (is_whole) residual = *reinterpret_cast<const Piece<16>*>(source);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (!is_whole && i < count) residual.words[i / 2] |= uint32_t{source[i]} << i % 2 * 16;
    }
  }

  float sums[kPiece] = {};
#pragma unroll 1
  for (int first = 0; first < kTopK; first += kDepth) {
    int rows[kDepth];
    uint32_t ids[kDepth], weights[kDepth];
    uint4 partials[kDepth];
#pragma unroll
    for (int j = 0; j < kDepth; ++j) {
      const int slot = token * kTopK + min(first + j, kTopK - 1);
      rows[j] = arguments.places != nullptr ? arguments.places[slot] : slot;
      ids[j] = arguments.ids[slot];
      weights[j] = load_float_bits(arguments.weights, arguments.weight_type, slot);
    }
#pragma unroll
    for (int j = 0; j < kDepth; ++j) {
      partials[j] = __ldcs(reinterpret_cast<const uint4*>(
          arguments.partials + max(rows[j], 0) * arguments.partial_stride + column));
    }
#pragma unroll
    for (int j = 0; j < kDepth; ++j) {
      const bool counts = ids[j] < arguments.experts && first + j < kTopK;
      const float weight = float_from_bits(weights[j], arguments.weight_type);
      const Piece<16> values{partials[j].x, partials[j].y, partials[j].z, partials[j].w};
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        sums[i] = counts ? fmaf(weight, Element::to_float(values.at(i)), sums[i]) : sums[i];
      }
    }
  }

  Piece<16> result;
#pragma unroll
  for (int i = 0; i < kPiece; i += 2) {
    result.words[i / 2] = Element::pair(sums[i] + Element::to_float(residual.at(i)),
                                        sums[i + 1] + Element::to_float(residual.at(i + 1)));
  }
  uint16_t* target = arguments.output + token * arguments.output_stride + column;
  if (is_whole) *reinterpret_cast<Piece<16>*>(target) = result;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    if (!is_whole && i < count) target[i] = result.at(i);
  }
}

}  // namespace sluice::device
