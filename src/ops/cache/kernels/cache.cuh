#pragma once

#include "device/copy.cuh"
#include "device/unroll.cuh"
#include "device/warp.cuh"
#include "ops/cache/kernels/elements.cuh"
#include "ops/cache/kernels/row_norm.cuh"

namespace sluice::device::cache {

struct Norms {
  bool span_heads;
  bool of_values;
};

/// A few lanes take each head. `index` counts a token's queries, then its keys, then the slices of
/// its values. Where norms span heads, all threads call `row_scale` once their loads are in flight.
template <Pairing kPairing, Norms kNorms, class Element, class Stored, class ScaleOfRow>
__forceinline__ void write_head(const WriteArguments& arguments, int index,
                                const ScaleOfRow& row_scale) {
  constexpr int kRun = kPairing.run();
  constexpr int kLanes = kPairing.lanes();
  constexpr int kPairs = kPairing.head_dim / 2;
  constexpr int kPasses = divide_up(kPairs, kLanes * kRun);
  constexpr int kSlices = kPairing.value_slices();
  const int token = blockIdx.x;
  const int after_queries = index - arguments.query_heads;
  const int kind = after_queries < 0 ? 0 : after_queries < arguments.kv_heads ? 1 : 2;
  const int within = kind == 0 ? index : after_queries - (kind - 1) * arguments.kv_heads;
  const int head = kind == 2 ? within / kSlices : within;
  const int first_value = kind == 2 ? within % kSlices * kPairing.head_dim : 0;
  const Part& part = arguments.parts[kind];
  const int first_weight = kNorms.span_heads ? head * kPairing.head_dim : 0;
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
                   (first_weight + 2 * pair_of(0)) * (part.norm_type == FloatType::F32 ? 4 : 2));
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
      weights[i / 2][i % 2 * kRun + j] =
          load_float_bits(part.norm, part.norm_type, first_weight + start + j);
    }
  }
  read_angles(guess);
  if (position != guess) read_angles(position);
  const RowScale row = row_scale();
  float values[kPasses][2 * kRun];
#pragma unroll
  for (int i = 0; i < kPasses * 2 * kRun; ++i) {
    const int pass = i / (2 * kRun);
    values[pass][i % (2 * kRun)] = Element::to_float(inputs[pass][i / kRun % 2].bits[i % kRun]);
  }
  const bool is_normed_value = kNorms.of_values && kind == 2;
  // Of the head once it is multiplied by `unit`.
  const auto mean_square = [&](float unit) SLUICE_INLINE {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPasses * 2 * kRun; ++i) {
      float& value = values[i / (2 * kRun)][i % (2 * kRun)];
      value *= unit;
      squares = fmaf(value, value, squares);
    }
    return sum_over_lanes<kLanes>(squares) *
               (is_normed_value ? 1.0f / kPairing.value_dim : 1.0f / kPairing.head_dim) +
           arguments.epsilon * unit * unit;
  };
  float mean = mean_square(1);
  const bool is_out_of_range = ((!kNorms.span_heads && part.norm != nullptr) || is_normed_value) &&
                               (mean > 0x1p100f || mean < 0x1p-100f);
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
      if constexpr (kNorms.span_heads) own[i] *= row.unit;
      own[i] *= (kNorms.span_heads ? row.factor : inverse_rms) *
                float_from_bits(weights[pass][i], part.norm_type);
    }
#pragma unroll
    for (int i = 0; is_normed_value && i < 2 * kRun; ++i) own[i] *= inverse_rms;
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

/// A row of the grid has one token. Where norms span heads, its three blocks have the queries, the
/// keys and the values: no block then reads what another may change in place.
template <Pairing kPairing, Norms kNorms, class Element, class Stored>
__forceinline__ void write_cache(const WriteArguments& arguments) {
  constexpr int kLanes = kPairing.lanes();
  if constexpr (!kNorms.span_heads) {
    write_head<kPairing, kNorms, Element, Stored>(
        arguments, (blockIdx.y * kThreads + threadIdx.x) / kLanes, [] { return RowScale{}; });
  } else {
    const int kind = blockIdx.y;
    const int kv_heads = arguments.kv_heads;
    const int begin = kind == 0 ? 0 : arguments.query_heads + (kind - 1) * kv_heads;
    const int count =
        kind == 0 ? arguments.query_heads : kv_heads * (kind == 1 ? 1 : kPairing.value_slices());
    const int past_all = arguments.query_heads + (1 + kPairing.value_slices()) * kv_heads;
    const Part& part = arguments.parts[kind];
    RowScale scale;
    // Even a block with no heads goes round once, for its PDL wait.
#pragma unroll 1
    for (int first = 0; first == 0 || first < count; first += blockDim.x / kLanes) {
      const int own = first + threadIdx.x / kLanes;
      const auto row_scale = [&]() SLUICE_INLINE {
        if (first == 0 && part.norm != nullptr) {
          scale = measure_row<kPairing.head_dim, Element>(part.input, blockIdx.x, count,
                                                          arguments.epsilon);
        }
        return scale;
      };
      write_head<kPairing, kNorms, Element, Stored>(arguments, own < count ? begin + own : past_all,
                                                    row_scale);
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
