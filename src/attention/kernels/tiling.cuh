#pragma once

// How a block divides its work. Read by the host and by kernels.

#include "device/integers.cuh"

namespace sluice::device::attention {

/// A row is one query head of one token. A warp has this many.
constexpr int kWarpRows = 16;
/// Rows lie in shared memory as chunks of this many bytes, swizzled.
constexpr int kChunkBytes = 128;

/// How a latent cache holds a token. The loader widens FP8, so its tiles are always of 16 bits.
enum class Latent {
  None,
  Plain,
  FP8,
  FP8Blocks,  ///< 512 e4m3, an f32 scale for each 128, then the rotary part in bf16.
};
constexpr int kBlockedLatents = 512;
constexpr int kScaleBlock = 128;
constexpr int kBlockedRotaryOffset = kBlockedLatents + kBlockedLatents / kScaleBlock * 4;

/// The function of the output gate.
enum class Gate { None, Sigmoid, Softplus };

struct Tiling {
  int head_dim = 0;  ///< Of queries and keys.
  int value_dim = 0;
  /// The operands' heads are narrower than those two, and the loaders add zeros.
  bool padded = false;
  int cache_bytes = 2;  ///< Of an element of keys and values.
  bool soft_cap = false;
  /// Keys that lie together in a page and make one TMA box; 0 if keys are not paged.
  int box_keys = 0;
  /// Sequences with few queries share out their keys. Otherwise blocks take tiles of rows.
  bool decodes = false;
  bool tma = false;         ///< TMA, not cp.async.
  bool warpgroups = false;  ///< wgmma, not mma.sync.
  /// Consumer warps differ in their rows, their share of a tile's keys and their output columns.
  int warps_rows = 1;
  int warps_keys = 1;
  int warps_columns = 1;
  int keys = 0;  ///< In a tile.
  int stages = 0;
  int query_stages = 0;
  /// MLA: a key's leading columns are its value, so a stage is one tile. All work is stream-K.
  Latent latent = Latent::None;
  /// Sparse: each token is a sequence, whose page table lists the slots of single keys.
  bool listed = false;
  int chunk = 0;  ///< Of chunked attention.
  Gate gate = Gate::None;
  bool gate_per_head = false;
  bool tree = false;
  /// Batch invariance: all tilings of a spec do the same arithmetic. See segments.cuh.
  bool invariant = false;
  /// Queries come as e4m3. Unless the tiling is on_fp8_cores(), their loader widens them.
  bool fp8_queries = false;
  /// A work has two neighbouring KV heads, whose 64 bytes each make one chunk. See verify_loop.cuh.
  bool pairs_heads = false;

  static constexpr int kWorkStages = 4;
  static constexpr int kWorkBytes = 64;
  static constexpr int kBarrierBytes = 512;
  /// Added to a side: its tiles as they are stored, before the warps of rewriter.cuh take them.
  static constexpr int kStored = 2;

  [[nodiscard]] constexpr bool on_fp8_cores() const { return fp8_queries && warpgroups && tma; }
  /// wgmma reads keys and values from shared memory, so producers widen e4m3 there to 16 bits.
  [[nodiscard]] constexpr bool widens() const {
    return warpgroups && cache_bytes == 1 && !on_fp8_cores();
  }
  [[nodiscard]] constexpr bool rewrites(int side) const {
    return tma && (widens() || (on_fp8_cores() && side == 1));
  }
  /// The last producer warps. To widen, each of an SM's schedulers has one.
  [[nodiscard]] constexpr int rewriters() const { return widens() ? 4 : 2; }
  /// Batch invariance keeps the type that decode has.
  [[nodiscard]] constexpr bool has_f16_keys() const { return rewrites(0) && !invariant; }
  /// The side that TMA fills.
  [[nodiscard]] constexpr int loaded(int side) const {
    return rewrites(side) ? side + kStored : side;
  }
  [[nodiscard]] constexpr bool is_latent() const { return latent != Latent::None; }
  /// Decode of up to 64 rows, by one warpgroup. See verify_loop.cuh.
  [[nodiscard]] constexpr bool verifies() const {
    return decodes && !is_latent() && warps_rows > 1;
  }
  [[nodiscard]] constexpr bool has_query_map() const {
    return fp8_queries ? on_fp8_cores() : warpgroups || verifies();
  }
  [[nodiscard]] constexpr bool has_census() const { return decodes && !is_latent() && !invariant; }
  [[nodiscard]] constexpr bool gates_each_output() const {
    return gate != Gate::None && !gate_per_head;
  }
  /// One warpgroup does the softmax, and hands its weights to a second, for half of the columns.
  [[nodiscard]] constexpr bool hands_off() const { return is_latent() && warpgroups; }
  /// One warp to a scheduler widens a latent cache at half the rate that wgmma takes it.
  [[nodiscard]] constexpr int producer_warps() const {
    if (is_latent()) return warpgroups && latent != Latent::Plain ? 8 : 4;
    if (rewrites(0)) return 8;
    return moves_registers() ? 4 : 3;
  }
  /// That share a tile of keys, or of values.
  [[nodiscard]] constexpr int loader_warps() const {
    return is_latent() && !tma ? producer_warps() : widens() ? 2 : 1;
  }
  /// Producers other than the lead warp.
  [[nodiscard]] constexpr int followers() const {
    if (rewrites(1)) return 1 + rewriters();
    return !is_latent() ? 1 + loader_warps() : tma ? 1 : producer_warps() - 1;
  }

  [[nodiscard]] constexpr int rows() const { return kWarpRows * warps_rows; }
  /// A row group is the warps that have the same rows.
  [[nodiscard]] constexpr int row_group_warps() const { return warps_keys * warps_columns; }
  [[nodiscard]] constexpr int consumer_warps() const { return warps_rows * row_group_warps(); }
  [[nodiscard]] constexpr int consumer_threads() const { return kWarpSize * consumer_warps(); }
  /// Producers are a whole warpgroup, which hands most of its registers to the consumers.
  [[nodiscard]] constexpr bool moves_registers() const {
    return warpgroups || verifies() || (decodes && tma && !invariant);
  }
  [[nodiscard]] constexpr int threads() const {
    return kWarpSize * (consumer_warps() + producer_warps());
  }
  /// At launch. Decode leaves room for the next kernel, with its padding warps.
  [[nodiscard]] constexpr int registers() const {
    if (verifies() && head_dim > 128) return 144;  // Its block is alone on an SM.
    if (decodes && !is_latent()) return moves_registers() && !verifies() ? 96 : 128;
    const int warps_per_scheduler = divide_up(threads(), 4 * kWarpSize);
    return warps_per_scheduler > 2 ? 512 / warps_per_scheduler / 8 * 8 : 255;
  }
  [[nodiscard]] constexpr int producer_registers() const {
    if (rewrites(0)) return 40;
    if (is_latent()) return producer_warps() > 4 ? 64 : 120;
    return consumer_warps() > 8 ? 32 : warpgroups && value_dim > 128 ? 40 : 56;
  }
  [[nodiscard]] constexpr int consumer_registers() const {
    return registers() +
           (registers() - producer_registers()) * producer_warps() / consumer_warps() / 8 * 8;
  }
  /// Of one wgmma of P V, which ptxas wants to fit in the registers at launch.
  [[nodiscard]] constexpr int wgmma_columns() const {
    const int columns = value_dim / warps_columns;
    if (on_fp8_cores()) return 128;  // They are summed beside the accumulators.
    return producer_warps() > 4 && columns > 128 ? 128 : columns;
  }
  /// Of a row group's split-KV workspace. In decode, each unit has its row's statistics.
  [[nodiscard]] constexpr int slot_floats() const {
    if (hands_off()) return kWarpRows * (value_dim / 2 + 8);
    if (verifies()) return kWarpRows * value_dim * 9 / 8;
    return kWarpRows * value_dim * (decodes ? 3 : 2) / 2;
  }

  /// Of a row that a spread segment leaves. Its statistics have a sector of their own.
  [[nodiscard]] constexpr int spread_floats() const { return value_dim + 8; }
  /// A block's total of its segments is in shared memory if there is room, and else in global.
  [[nodiscard]] constexpr int total_floats() const { return invariant ? rows() * value_dim : 0; }
  [[nodiscard]] constexpr bool has_shared_total() const {
    return invariant && !is_latent() && value_dim <= 128 && (decodes || warpgroups);
  }

  [[nodiscard]] constexpr int query_chunks() const {
    return divide_up((on_fp8_cores() ? 1 : 2) * head_dim, kChunkBytes);
  }
  /// Side 0 is the keys, and side 1 the values.
  [[nodiscard]] constexpr int dim(int side) const {
    return side % kStored == 0 ? head_dim : value_dim;
  }
  [[nodiscard]] constexpr int chunks(int side) const {
    const int bytes = widens() && side < kStored ? 2 : cache_bytes;
    return divide_up(bytes * dim(is_latent() ? 0 : side), kChunkBytes);
  }
  /// TMA must not read past a head that ends inside its second chunk. So that chunk starts so many
  /// bytes early.
  [[nodiscard]] constexpr int chunk_overlap() const {
    return tma && cache_bytes == 2 ? chunks(0) * kChunkBytes - 2 * head_dim : 0;
  }
  [[nodiscard]] constexpr int query_bytes() const { return rows() * query_chunks() * kChunkBytes; }
  [[nodiscard]] constexpr int tile_bytes(int side) const {
    return is_latent() && side == 1 ? 0 : keys * chunks(side) * kChunkBytes;
  }
  [[nodiscard]] constexpr int stage_bytes() const { return tile_bytes(0) + tile_bytes(1); }
  [[nodiscard]] constexpr int stored_stages() const {
    return on_fp8_cores() && head_dim <= 128 ? 2 : 1;
  }
  [[nodiscard]] constexpr int stored_bytes(int side) const {
    return rewrites(side) ? stored_stages() * tile_bytes(side + kStored) : 0;
  }
  /// A tile's weights, then each row's statistics.
  [[nodiscard]] constexpr int handoff_bytes() const {
    return hands_off() ? rows() * (2 * keys + 8) : 0;
  }
  /// The weights of 64 keys and five floats for each row, or the total of some segments.
  [[nodiscard]] constexpr int scratch_bytes() const {
    return verifies() ? rows() * (kChunkBytes + 20) : has_shared_total() ? total_floats() * 4 : 0;
  }
  [[nodiscard]] constexpr int census_bytes() const { return has_census() ? 2 * kWarpSize * 4 : 0; }
  /// Holds a SharedStorage.
  [[nodiscard]] constexpr int shared_bytes() const {
    return query_stages * query_bytes() + stages * stage_bytes() + stored_bytes(0) +
           stored_bytes(1) + handoff_bytes() + scratch_bytes() + warps_keys * kWarpRows * 8 +
           census_bytes() + kWorkStages * kWorkBytes + kBarrierBytes;
  }

  bool operator==(const Tiling&) const = default;
};

}  // namespace sluice::device::attention
