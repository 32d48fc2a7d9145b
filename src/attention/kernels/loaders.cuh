#pragma once

// The producers of keys, values and queries.

#include "attention/kernels/output_gate.cuh"
#include "attention/kernels/shared_storage.cuh"
#include "device/faults.cuh"
#include "device/unroll.cuh"
#include "weights/stored/kernels/small_floats.cuh"

namespace sluice::device::attention {

/// Where the table names the page of keys [key, key + count). Null unless one of them is live.
template <bool kListed = false>
const uint32_t* page_entry(const Arguments& arguments, const Work& work, int key, int count) {
  if (key >= work.live.end || key + count <= work.live.begin) return nullptr;
  return arguments.page_table + work.origin * arguments.table_stride +
         (kListed ? key : arguments.page_size.page_of(key));
}

inline uint32_t read_page(const uint32_t* entry) { return entry != nullptr ? *entry : 0; }

/// Of a key in the cache, given its entry of the table. Negative for one that is not to be read.
template <Tiling kTiling>
int64_t offset_of(const Arguments& arguments, const Work& work, const Cache& cache, int key,
                  const uint32_t& entry) {
  if (key < work.live.begin || key >= work.live.end) return -1;
  if constexpr (kTiling.box_keys == 0) return (int64_t{work.origin} + key) * cache.key_pitch;
  if (kTiling.listed && entry == ~0U) return -1;
  const uint32_t page = kTiling.listed ? arguments.page_size.page_of(entry) : entry;
  if (page < arguments.pages) {
    const int place = arguments.page_size.place_of(kTiling.listed ? entry : key);
    return page * cache.page_pitch + place * cache.key_pitch;
  }
  report(arguments.status, Fault::PageId);
  return -1;
}

/// Brings tiles by cp.async, for any page size and head size. Keys that are not live become zeros.
template <Tiling kTiling, int kSide, class Element>
struct PortableLoader {
  using Shared = SharedMemory<kTiling>;
  static constexpr bool kPaged = kTiling.box_keys > 0;
  static constexpr bool kWidens = kTiling.widens();
  static constexpr int kKeys = kTiling.keys / kTiling.loader_warps();
  static constexpr int kRounds = divide_up(kKeys, kWarpSize);
  static constexpr int kColumns = kTiling.dim(kSide) * kTiling.cache_bytes / 16;
  /// So many lanes copy one key together.
  static constexpr int kLanes = kColumns > 4 ? 8 : kColumns;
  static constexpr int kKeysAtOnce = kWarpSize / kLanes;

  const Arguments& arguments;
  int share = 0;  ///< This warp's of a tile.
  typename Shared::template Tiles<kSide> pipeline = Shared::template Tiles<kSide>::start();

  static constexpr int kPrefetchedTiles = 0;
  void prefetch(const Work& /*work*/) {}
  void read_likely_pages() {}

  void load(const Work& work) {
    const Cache& cache = arguments.caches[kSide];
    const int lane = lane_index();
    int first_key = work.first_key + share * kKeys;
    uint32_t pages[kRounds];
    const auto look_up = [&] {
#pragma unroll
      for (int round = 0; kPaged && round < kRounds; ++round) {
        pages[round] = read_page(
            page_entry<kTiling.listed>(arguments, work, first_key + round * kWarpSize + lane, 1));
      }
    };
    look_up();
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile) {
      int64_t offsets[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        offsets[round] =
            key_offset(work, cache, first_key + round * kWarpSize + lane, pages[round]);
      }
      first_key += kTiling.keys;
      look_up();
      pipeline.wait_until_empty();
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        copy_keys(cache.data + work.kv_head * cache.head_pitch, offsets[round], round * kWarpSize);
      }
      if constexpr (kWidens) {
        cp_async_wait_all();
        widen();
        pipeline.push();
      } else {
        cp_async_arrive(pipeline.full());
        pipeline.advance();
      }
    }
  }

  int64_t key_offset(const Work& work, const Cache& cache, int key, const uint32_t& entry) const {
    return offset_of<kTiling>(arguments, work, cache, key, entry);
  }

  /// Each lane has the offset of one key.
  void copy_keys(const uint8_t* head, int64_t offset, int first_row) const {
    const int lane = lane_index();
    const auto own = reinterpret_cast<uint64_t>(head + max(offset, int64_t{0}));
    const uint32_t live = __ballot_sync(kAllLanes, offset >= 0) >> lane / kLanes;
#pragma unroll
    for (int first = 0; first < min(kWarpSize, kKeys - first_row); first += kKeysAtOnce) {
      const auto* source =
          reinterpret_cast<const uint8_t*>(__shfl_sync(kAllLanes, own, first + lane / kLanes));
#pragma unroll
      for (int first_column = 0; first_column < kColumns; first_column += kLanes) {
        const int column = first_column + lane % kLanes;
        if (kColumns % kLanes != 0 && column >= kColumns) continue;
        copy_column(place_of(first_row + first, first_column), source, column, live >> first & 1);
      }
    }
  }

  void copy_column(uint32_t place, const uint8_t* key, int column, bool is_live) const {
    if constexpr (!kTiling.padded) {
      cp_async<16>(place, key + 16 * column, is_live ? 16 : 0);
    } else {
      // A head is a multiple of 8 elements, and is aligned only to those.
      constexpr int kBytes = 8 * kTiling.cache_bytes;
#pragma unroll
      for (int byte = 0; byte < 16; byte += kBytes) {
        const int offset = 16 * column + byte;
        const bool exists = offset < arguments.dims[kSide] * kTiling.cache_bytes;
        cp_async<kBytes>(place + byte, key + (exists ? offset : 0), is_live && exists ? kBytes : 0);
      }
    }
  }

  static uint32_t tile_offset(uint32_t key, uint32_t column) {
    return Shared::template tile_offset<kSide>(key, column);
  }

  /// Of this lane's 16 bytes among those from that row and column on. Bytes to be widened land in
  /// one half of their own room: the odd one for lanes 4 to 7 of a key, so that all banks are used.
  [[nodiscard]] uint32_t place_of(uint32_t first_row, uint32_t first_column) const {
    const uint32_t lane = lane_index();
    const uint32_t column = kWidens ? lane % kLanes * 2 + lane % kLanes / 4 : lane % kLanes;
    // In two terms, of which the first is the same for most calls and the second a constant.
    return pipeline.buffer() + tile_offset(share * kKeys + first_row % 8 + lane / kLanes, column) +
           tile_offset(first_row / 8 * 8, first_column << kWidens);
  }

  /// Each lane rewrites what it copied.
  void widen() const {
    constexpr int kBatch = 2;
    const int within = lane_index() % kLanes;
    const bool is_odd = within >= 4;
#pragma unroll 1
    for (int column = 0; column + within < kColumns; column += kLanes) {
#pragma unroll 1
      for (int first = 0; first < kKeys; first += kBatch * kKeysAtOnce) {
        const auto place = [&](int i) {
          return place_of(i * kKeysAtOnce, 0) + tile_offset(first / 8 * 8, 2 * column);
        };
        uint4 codes[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) codes[i] = *shared_pointer<uint4>(place(i));
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const auto [x, y, z, w] = codes[i];
          *shared_pointer<uint4>(place(i)) = widened(is_odd ? z : x, is_odd ? w : y);
          *shared_pointer<uint4>(place(i) ^ 16) = widened(is_odd ? x : z, is_odd ? y : w);
        }
      }
    }
  }

  static uint4 widened(uint32_t first, uint32_t second) {
    return widen_e4m3_words<Choose<kSide == 0, Element, F16>>(first, second);
  }
};

/// Brings tiles by TMA. Keys that are not live hold anything, except in values for wgmma, which
/// cannot mask its operand.
template <Tiling kTiling, int kSide>
struct TmaLoader {
  using Shared = SharedMemory<kTiling>;
  static constexpr int kTarget = kTiling.loaded(kSide);
  static constexpr int kBoxKeys = kTiling.box_keys;
  static constexpr int kTileBytes = kTiling.tile_bytes(kTarget);
  static constexpr int kPrefetchedTiles = 2;

  const Arguments& arguments;
  typename Shared::template Tiles<kTarget> pipeline = Shared::template Tiles<kTarget>::start();
  uint32_t landings = 0;
  uint64_t policy = cache_policy(kTiling.decodes && arguments.packs_per_group == 1);
  /// This lane's first entry of the page table, if the work is what prefetch() was given.
  const uint32_t* likely_entry = nullptr;
  uint32_t likely_page = 0;

  /// Asks L2 for the keys and values of the first tiles.
  void prefetch(const Work& work) {
    constexpr int kKeys = kBoxKeys > 0 ? kBoxKeys : kTiling.keys;
    const int key = work.first_key + lane_index() * kKeys;
    if constexpr (kBoxKeys > 0) likely_entry = page_entry(arguments, work, key, kBoxKeys);
    if (lane_index() * kKeys >= min(work.tiles, kPrefetchedTiles) * kTiling.keys ||
        key >= work.live.end)
      return;
    const uint32_t page = read_page(likely_entry);
#pragma unroll
    for (int which = 0; which < (kTiling.is_latent() ? 1 : 2); ++which) {
      const TensorMap& map = arguments.cache_maps[which];
      if constexpr (kBoxKeys == 0) {
        tma_prefetch(map, head_of(work, which), work.origin + key, 0);
      } else if (page < arguments.pages) {
        tma_prefetch(map, {head_of(work, which), 0, 0, group_of(key), static_cast<int>(page)});
      }
    }
  }

  /// After the wait, beside the lengths, which it would otherwise have to follow.
  void read_likely_pages() { likely_page = read_page(likely_entry); }

  /// The maps count 8-byte words, and reach a head along their innermost axis.
  [[nodiscard]] int head_of(const Work& work, int which) const {
    return static_cast<int>(work.kv_head * arguments.caches[which].head_pitch / 8);
  }
  [[nodiscard]] int group_of(int key) const { return arguments.page_size.place_of(key) >> 3; }

  void load(const Work& work) {
    const TensorMap& map = arguments.cache_maps[kSide];
    const int head = head_of(work, kSide);
    if constexpr (kBoxKeys == 0) {
#pragma unroll 1
      for (int tile = 0; tile < work.tiles; ++tile) {
        const int key = work.first_key + tile * kTiling.keys;
        fill(work, key, kTileBytes, [&](Barrier barrier) {
          if (!elect_one_lane()) return;
          tma_load(pipeline.buffer(), map, head, work.origin + key, 0, barrier, policy);
        });
      }
    } else {
      load_pages(work, map, head);
    }
  }

  /// Each lane looks up and copies one box of the next few tiles.
  void load_pages(const Work& work, const TensorMap& map, int head) {
    constexpr int kBoxes = kTiling.keys / kBoxKeys;
    constexpr int kBoxBytes = kTileBytes / kBoxes;
    constexpr int kTilesAtOnce = kWarpSize / kBoxes;
    const int lane = lane_index();
    int key = work.first_key + lane * kBoxKeys;
    const uint32_t* entry = page_entry(arguments, work, key, kBoxKeys);
    uint32_t next_page = entry == likely_entry ? likely_page : read_page(entry);
#pragma unroll 1
    for (int first = 0; first < work.tiles; first += kTilesAtOnce) {
      const uint32_t page = next_page;
      const bool is_live = key < work.live.end && key + kBoxKeys > work.live.begin;
      const int group = group_of(key);
      key += kTilesAtOnce * kTiling.keys;
      next_page = read_page(page_entry(arguments, work, key, kBoxKeys));
#pragma unroll 1
      for (int tile = 0; tile < min(kTilesAtOnce, work.tiles - first); ++tile) {
        const bool copies = is_live && lane / kBoxes == tile;
        const int bytes = __popc(__ballot_sync(kAllLanes, copies)) * kBoxBytes;
        fill(work, work.first_key + (first + tile) * kTiling.keys, bytes, [&](Barrier barrier) {
          if (!copies) return;
          // A page outside the pool arrives as zeros.
          tma_load(pipeline.buffer() + lane % kBoxes * kBoxBytes, map,
                   {head, 0, 0, group,
                    static_cast<int>(page < arguments.pages ? page : arguments.pages + 1)},
                   barrier, policy);
        });
      }
      if (is_live && page >= arguments.pages) report(arguments.status, Fault::PageId);
    }
  }

  template <class Copy>
  void fill(const Work& work, int first_key, int bytes, const Copy& copy) {
    const int begin = max(work.live.begin - first_key, 0);
    const int end = min(work.live.end - first_key, kTiling.keys);
    const bool clears =
        kTiling.warpgroups && (kSide == 1 || kTiling.is_latent()) && end - begin < kTiling.keys;
    const Barrier barrier = clears ? Shared::landing() : pipeline.full();
    pipeline.wait_until_empty();
    // A warp may release a stage with its ldmatrix still queued, and TMA would overtake that.
    if constexpr (!kTiling.warpgroups) fence_proxy_async();
    if (lane_index() == 0) barrier.arrive_expecting(bytes);
    __syncwarp();
    copy(barrier);
    if (!clears) {
      pipeline.advance();
      return;
    }
    barrier.wait(landings++ % 2);
    clear(0, begin);
    clear(end, kTiling.keys);
    fence_proxy_async();
    pipeline.push_once();
  }

  void clear(int begin, int end) const {
    constexpr int kColumns = 8 * kTiling.chunks(kTarget);
#pragma unroll 2
    for (uint32_t i = begin * kColumns + lane_index(); i < end * kColumns; i += kWarpSize) {
      *shared_pointer<uint4>(pipeline.buffer() + Shared::template tile_offset<kTarget>(
                                                     i / kColumns, i % kColumns)) = {};
    }
  }
};

/// Rows that are not in the work hold anything.
template <Tiling kTiling, class Element>
void load_queries(const Arguments& arguments, const Work& work,
                  typename SharedMemory<kTiling>::Queries& pipeline) {
  using Shared = SharedMemory<kTiling>;
  const int lane = lane_index();
  if (arguments.sinks != nullptr && lane < work.heads) {
    prefetch_to_l1(static_cast<const uint8_t*>(arguments.sinks) +
                   (work.first_head + lane) * (arguments.sinks_are_f32 ? 4 : 2));
  }
  if (kTiling.tree && work.tree.token >= 0 && 2 * lane < arguments.trees.drafts) {
    prefetch_to_l1(arguments.trees.parents + work.tree.sequence * arguments.trees.stride +
                   2 * lane);
  }
  pipeline.wait_until_empty();
  if constexpr (kTiling.has_query_map()) {
    if (elect_one_lane()) {
      pipeline.full().arrive_expecting(arguments.tile_tokens * arguments.pack *
                                       kTiling.query_chunks() * kChunkBytes);
#pragma unroll
      for (int chunk = 0; chunk < kTiling.query_chunks(); ++chunk) {
        tma_load(pipeline.buffer() + chunk * Shared::kQueryChunkPitch, arguments.query_map,
                 chunk * kChunkBytes / 2, work.first_head, work.first_token, pipeline.full(),
                 cache_policy(true));
      }
    }
    pipeline.advance();
  } else {
    constexpr int kBytes = kTiling.fp8_queries ? 8 : 16;  // Of 8 values.
    const auto for_each_column = [&](const auto& visit) SLUICE_INLINE {
#pragma unroll 1
      for (int index = lane / 8; index < work.tokens * arguments.pack; index += kWarpSize / 8) {
        const Row row(arguments, index);
        if (!row.is_in(work)) continue;
        const uint16_t* source = arguments.query +
                                 (work.first_token + row.token) * arguments.query_stride +
                                 (work.first_head + row.head) * arguments.query_head_stride;
#pragma unroll
        for (int chunk = 0; chunk < kTiling.query_chunks(); ++chunk) {
          const int column = 8 * chunk + lane % 8;
          if (column < kTiling.head_dim / 8)
            visit(pipeline.buffer() + Shared::query_offset(index, column), source, column);
        }
      }
    };
    for_each_column([&](uint32_t place, const uint16_t* source, int column) SLUICE_INLINE {
      const bool exists = !kTiling.padded || 8 * column < arguments.dims[0];
      cp_async<kBytes>(place, source + (exists ? kBytes / 2 * column : 0), exists ? kBytes : 0);
    });
    cp_async_wait_all();
    if constexpr (kTiling.fp8_queries) {
      for_each_column([](uint32_t place, const uint16_t*, int) {
        const uint2 codes = *shared_pointer<uint2>(place);
        *shared_pointer<uint4>(place) = widen_e4m3_words<Element>(codes.x, codes.y);
      });
      if constexpr (kTiling.warpgroups) fence_proxy_async();
    }
    pipeline.push();
  }
  if constexpr (kTiling.gate != Gate::None) prefetch_gates<kTiling>(arguments, work);
}

}  // namespace sluice::device::attention
