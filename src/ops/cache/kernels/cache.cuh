#pragma once

#include "device/copy.cuh"
#include "device/unroll.cuh"
#include "device/warp.cuh"
#include "ops/cache/kernels/elements.cuh"

namespace sluice::device::cache {

/// A row of the grid has one token, and a few lanes have each of its heads.
template <Pairing kPairing, class Element, class Stored>
__forceinline__ void write_cache(const WriteArguments& arguments) {
  constexpr int kRun = kPairing.run();
  constexpr int kLanes = kPairing.lanes();
  constexpr int kPairs = kPairing.head_dim / 2;
  constexpr int kPasses = divide_up(kPairs, kLanes * kRun);
  constexpr int kSlices = kPairing.value_slices();
  const int token = blockIdx.x;
  const int index = (blockIdx.y * kThreads + threadIdx.x) / kLanes;
  const int after_queries = index - arguments.query_heads;
  const int kind = after_queries < 0 ? 0 : after_queries < arguments.kv_heads ? 1 : 2;
  const int within = kind == 0 ? index : after_queries - (kind - 1) * arguments.kv_heads;
  const int head = kind == 2 ? within / kSlices : within;
  const int first_value = kind == 2 ? within % kSlices * kPairing.head_dim : 0;
  const Part& part = arguments.parts[kind];
  const auto pair_of = [](int pass) -> int {
    return (pass * kLanes + threadIdx.x % kLanes) * kRun;
  };
  const auto has = [&](int pass) {
    return after_queries < (1 + kSlices) * arguments.kv_heads && pair_of(pass) < kPairs;
  };
  const auto is_in_head = [&](int start) {
    return kPairing.value_dim == kPairing.head_dim || kind < 2 || start < kPairing.value_dim;
  };
  pdl_launch_dependents();
  if (part.norm != nullptr && has(0)) {
    prefetch_to_l2(static_cast<const uint8_t*>(part.norm) +
                   2 * pair_of(0) * (part.norm_type == FloatType::F32 ? 4 : 2));
  }
  // Read before the wait it is only a guess, but a good one: its angles can then be read beside it.
  const uint32_t guess = kPairing.rotary_dim > 0 ? arguments.positions[token] : 0;
  pdl_wait();

  Angle angles[kPasses][kRun];
  const auto read_angles = [&](uint32_t position) SLUICE_INLINE {
    if (kind == 2 || position >= arguments.position_count) return;
#pragma unroll
    for (int i = 0; i < kPasses * kRun; ++i) {
      const int pair = pair_of(i / kRun);
      if (kPairing.has_rope(pair))
        angles[i / kRun][i % kRun] = Angle::of(arguments, kPairing, position, pair + i % kRun);
    }
  };
  const int slot = arguments.slots[token];
  const int position = kPairing.rotary_dim > 0 ? arguments.positions[token] : 0;
  Values<Element, kRun> inputs[kPasses][2] = {};
  uint32_t weights[kPasses][2 * kRun] = {};
#pragma unroll
  for (int i = 0; i < 2 * kPasses; ++i) {
    if (!has(i / 2)) continue;
    const int start = first_value + kPairing.start(pair_of(i / 2), i % 2);
    if (!is_in_head(start)) continue;
    inputs[i / 2][i % 2] =
        *reinterpret_cast<const Values<Element, kRun>*>(part.input.at(0, token, head) + 2 * start);
    if (part.norm == nullptr) continue;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      weights[i / 2][i % 2 * kRun + j] = load_float_bits(part.norm, part.norm_type, start + j);
    }
  }
  read_angles(guess);
  if (position != guess) read_angles(position);
  float values[kPasses][2 * kRun];
#pragma unroll
  for (int i = 0; i < kPasses * 2 * kRun; ++i) {
    const int pass = i / (2 * kRun);
    values[pass][i % (2 * kRun)] = Element::to_float(inputs[pass][i / kRun % 2].bits[i % kRun]);
  }
  // Of the head once it is multiplied by `unit`.
  const auto mean_square = [&](float unit) SLUICE_INLINE {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPasses * 2 * kRun; ++i) {
      float& value = values[i / (2 * kRun)][i % (2 * kRun)];
      value *= unit;
      squares = fmaf(value, value, squares);
    }
    return sum_over_lanes<kLanes>(squares) * (1.0f / kPairing.head_dim) +
           arguments.epsilon * unit * unit;
  };
  float mean = mean_square(1);
  const bool is_out_of_range = part.norm != nullptr && (mean > 0x1p100f || mean < 0x1p-100f);
  if (__any_sync(kAllLanes, is_out_of_range)) {
    mean = mean_square(!is_out_of_range ? 1 : mean > 1 ? 0x1p-80f : 0x1p90f);
  }
  const float inverse_rms = rsqrtf(mean);
  const bool rotates = kPairing.rotary_dim > 0 && kind < 2 && arguments.can_rotate(position, slot);
  if (kind > 0 && !is_in_cache(slot, arguments.slot_count, arguments.status)) return;

#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (!has(pass)) continue;
    float* own = values[pass];
    const int pair = pair_of(pass);
#pragma unroll
    for (int i = 0; part.norm != nullptr && i < 2 * kRun; ++i) {
      own[i] *= inverse_rms * float_from_bits(weights[pass][i], part.norm_type);
    }
    if (rotates && kPairing.has_rope(pair)) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        angles[pass][i].rotate(own[kPairing.interleaved ? 2 * i : i],
                               own[kPairing.interleaved ? 2 * i + 1 : kRun + i]);
      }
    }
    if constexpr (sizeof(typename Stored::Storage) == 1) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) largest = fmaxf(largest, fabsf(own[i]));
      if (part.must_fit && largest > kMostThatFits) report(arguments.status, Fault::Saturation);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int start = first_value + kPairing.start(pair, half);
      if (!is_in_head(start)) continue;
      if (kind == 0) {
        store_values<Element, kRun>(part.output.at(0, token, head), start, own + half * kRun, 1);
      } else {
        store_values<Stored, kRun>(slot_address(arguments, part.output, slot, head), start,
                                   own + half * kRun, part.factor);
      }
    }
  }
}

/// A row of the grid has one pair of pages.
template <class Word>
void copy_pages(const CopyArguments& arguments) {
  pdl_launch_and_wait();
  const int source = arguments.sources[blockIdx.x];
  const int destination = arguments.destinations[blockIdx.x];
  if (!arguments.copies(source, destination)) return;
  if (blockIdx.y == 0) arguments.find_conflict(source, destination, threadIdx.x, kThreads);
  const uint32_t columns = max(arguments.head_bytes[0], arguments.head_bytes[1]) / sizeof(Word);
  const uint32_t count = arguments.page_size * arguments.kv_heads * columns;
  for (uint32_t i = blockIdx.y * kThreads + threadIdx.x; i < count; i += gridDim.y * kThreads) {
    const auto word = [&](int pool, int page) {
      const uint32_t head = i / columns;
      return reinterpret_cast<Word*>(arguments.pools[pool].at(page, head / arguments.kv_heads,
                                                              head % arguments.kv_heads)) +
             i % columns;
    };
    const auto has = [&](int pool) {
      return i % columns * sizeof(Word) < arguments.head_bytes[pool];
    };
    const Word keys = has(0) ? *word(0, source) : Word{};
    const Word values = has(1) ? *word(1, source) : Word{};
    if (has(0)) *word(0, destination) = keys;
    if (has(1)) *word(1, destination) = values;
  }
}

}  // namespace sluice::device::cache
