#pragma once

#include "ops/cache/kernels/head.cuh"

namespace sluice::device::cache {

/// `index` counts a token's queries, then its keys, then the slices of its values. Where norms span
/// heads, all threads call `row_scale` once their loads are in flight.
template <Pairing kPairing, Norms kNorms, class Element, class Stored, class ScaleOfRow>
__forceinline__ void write_head(const WriteArguments& arguments, int index,
                                const ScaleOfRow& row_scale) {
  constexpr int kSlices = kPairing.value_slices();
  const int token = blockIdx.x;
  const int after_queries = index - arguments.query_heads;
  const int kind = after_queries < 0 ? kQuery : after_queries < arguments.kv_heads ? kKey : kValue;
  const int within = kind == kQuery ? index : after_queries - (kind - 1) * arguments.kv_heads;
  Head<kPairing, kNorms, Element> head(arguments, kind, kind == kValue ? within / kSlices : within,
                                       after_queries < (1 + kSlices) * arguments.kv_heads,
                                       kind == kValue ? within % kSlices * kPairing.head_dim : 0);
  pdl_launch_dependents();
  const auto read_position = [&] {
    return kPairing.rotary_dim > 0 ? LateIndex(arguments.positions, token) : LateIndex();
  };
  // Read before the wait it is only a guess, but a good one: its angles can then be read beside it.
  const int guess = read_position().value();
  head.locate(token, guess);
  head.prefetch();
  pdl_wait();

  const LateIndex late_slot(arguments.slots, token);
  const LateIndex position = read_position();
  head.load();
  if (position.value() != guess) head.locate(token, position.value()), head.load();
  head.transform(row_scale());
  const int slot = late_slot.value();
  if (kPairing.rotary_dim > 0 && index == 0) (void)arguments.can_rotate(position.value(), slot);
  if (kind != kQuery) return head.template store_in_cache<Stored>(slot);
  uint8_t* output = arguments.parts[kQuery].output.at(0, token, within);
  head.template store<Element>([&](int value) { return output + 2 * value; });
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
