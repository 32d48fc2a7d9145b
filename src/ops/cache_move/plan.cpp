#include "plan/plan.hpp"

#include <cstring>

#include "ops/cache/pools.hpp"
#include "ops/cache_move/kernels/move.cuh"
#include "sluice/ops/cache_move.hpp"

namespace sluice {

template <>
struct Op<CacheMoveSpec> : OpOf<CacheMovePlan> {
  using Arguments = device::cache::MoveArguments;
  static constexpr const char* kName = "CacheMovePlan";

  static void check(const Spec& spec) {
    require_range("kv_heads", spec.kv_heads, 0, 1024);
    for (const auto& [name, dim] :
         {std::pair{"head_dim", spec.head_dim}, {"value_dim", attention::value_dim(spec)}}) {
      require(dim >= 8 && dim <= 4096 && dim % 8 == 0, name,
              ": expected a multiple of 8 up to 4096, got ", dim);
    }
    require(spec.kv_heads > 0 || !spec.value_dim, "value_dim: expected none without kv_heads, got ",
            attention::value_dim(spec));
    using enum DType;
    require(spec.cache == BF16 || spec.cache == F16 || spec.cache == E4M3 || spec.cache == U8,
            "cache: expected bf16, f16, e4m3 or u8, got ", spec.cache);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"cache", spec.cache},       {"kv_heads", spec.kv_heads},
            {"head_dim", spec.head_dim}, {"value_dim", attention::value_dim(spec)},
            {"layers", AtMost{65535}},   {"drafts", AtMost{device::cache::kMoveThreads - 1}}};
  }
  static OperandTable table(const Operands& o) {
    return {
        writes("key_cache", o.key_cache,
               "cache[slots, kv_heads, head_dim] with kv_heads | "
               "cache[pages, page_size, kv_heads, head_dim] with kv_heads | "
               "cache[layers, pages, page_size, kv_heads, head_dim] with kv_heads | "
               "cache[pages, page_size, head_dim] without kv_heads | "
               "cache[layers, pages, page_size, head_dim] without kv_heads",
               "Keys, latents, or an indexer's keys. A layer has under 2^31 slots.")
            .aligned_heads(),
        writes("value_cache", o.value_cache,
               "cache[slots, kv_heads, value_dim] with kv_heads | "
               "cache[pages, page_size, kv_heads, value_dim] with kv_heads | "
               "cache[layers, pages, page_size, kv_heads, value_dim] with kv_heads",
               "Of key_cache's rank.")
            .aligned_heads(),
        writes("key_scales", o.key_scales,
               "f32[pages, page_size] without kv_heads | "
               "f32[layers, pages, page_size] without kv_heads | none",
               "An indexer's, with one for each row of key_cache."),
        reads("slots", o.slots, "index[tokens]",
              "Where the step's tokens were written. A sequence's first is its last token before "
              "the drafts. A move from or to -1 is skipped.")
            .reads_i64(),
        reads("path", o.path, "index[sequences, drafts]",
              "The accepted drafts and then -1, as RejectionSamplePlan gives them.")
            .reads_i64(),
        reads("query_starts", o.query_starts, "index[sequences + 1] | none",
              "Left out, the sequences have equal shares of the tokens.")
            .reads_i64()};
  }
  static void check(const Spec& spec, const Operands& o) {
    const int rank = o.key_cache.rank();
    require(!o.value_cache.is_set() || o.value_cache.rank() == rank,
            "value_cache: expected the rank of ", o.key_cache, ", got ", o.value_cache);
    require(!o.key_scales.is_set() || o.key_scales.rank() == rank - 1,
            "key_scales: expected one for each row of ", o.key_cache, ", got ", o.key_scales);
    const Axes axes(spec, o);
    attention::require_slots("key_cache", axes.pages, axes.page_size);
    attention::require_equal_shares("slots", o.slots, o.path.shape[0], o.query_starts, {});
  }

  /// The axes that lead to a slot. A pool with no axis of pages is one page.
  struct Axes {
    Axes(const Spec& spec, const Operands& o)
        : row(o.key_cache.rank() - (spec.kv_heads > 0 ? 3 : 2)),
          layers(row > 1 ? o.key_cache.shape[0] : 1),
          pages(row > 0 ? o.key_cache.shape[row - 1] : 1),
          page_size(o.key_cache.shape[row]) {}

    [[nodiscard]] Arguments::Pool pool_of(const TensorView& view) const {
      if (!view.is_set()) return {};
      const auto pitch = [&](int axis) {
        return axis >= 0 && axis < view.rank() ? pitch_of(view, axis) : 0;
      };
      const int64_t width = view.rank() > row + 1 ? view.shape[view.rank() - 1] : 1;
      return {{static_cast<uint8_t*>(view.data), pitch(row - 1), pitch(row), pitch(row + 1)},
              pitch(row - 2),
              static_cast<uint32_t>(byte_size(view.dtype, width))};
    }

    int row;
    int64_t layers, pages, page_size;
  };

  static Arguments arguments(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const Axes axes(spec, o);
    const int64_t tokens = o.slots.shape[0];
    return {.keys = axes.pool_of(o.key_cache),
            .values = axes.pool_of(o.value_cache),
            .scales = axes.pool_of(o.key_scales),
            .slots = indices_of(o.slots),
            .path = indices_of(o.path),
            .starts = indices_of(o.query_starts),
            .path_stride = o.path.strides[0],
            .drafts = static_cast<int>(o.path.shape[1]),
            .tokens = static_cast<int>(tokens),
            .share = static_cast<int>(tokens / std::max<int64_t>(o.path.shape[0], 1)),
            .slot_count = static_cast<uint32_t>(axes.pages * axes.page_size),
            .page_size = static_cast<uint32_t>(axes.page_size),
            .head_count = static_cast<uint32_t>(std::max<int64_t>(spec.kv_heads, 1)),
            .status = faults};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const Arguments all = arguments(spec, o, faults);
    const int64_t layers = Axes(spec, o).layers;
    for (int sequence = 0; sequence < o.path.shape[0]; ++sequence) {
      std::vector<device::cache::Move> moves(all.drafts);
      for (int step = 0; step < all.drafts; ++step) moves[step] = all.move_of(sequence, step);
      if (!std::ranges::all_of(moves, &device::cache::Move::is_valid)) continue;
      for (const auto& [from, to, is_valid] : moves) {
        for (const Arguments::Pool& pool : {all.keys, all.values, all.scales}) {
          if (from < 0 || pool.head_bytes == 0) continue;
          for (int64_t i = 0; i < layers * all.head_count; ++i) {
            const auto [layer, head] = std::div(i, int64_t{all.head_count});
            std::memmove(all.at(pool, layer, to, head), all.at(pool, layer, from, head),
                         pool.head_bytes);
          }
        }
      }
    }
  }

  static int word_bytes(const Spec& spec) {
    return byte_size(spec.cache, spec.head_dim | attention::value_dim(spec)) % 16 == 0 ? 16 : 8;
  }
  Op(const Spec& spec, KernelList& kernels)
      : kernel(kernels.add(entry_kernel(
            "cache_move", "ops/cache_move/kernels/move.cuh", "cache::MoveArguments",
            "cache::kMoveThreads",
            concat("cache::move_tokens<uint", word_bytes(spec) / 4, ">(arguments)")))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const Arguments all = arguments(spec, o, launches.faults());
    const int64_t words =
        all.head_count * (all.keys.head_bytes + all.values.head_bytes) / word_bytes(spec) +
        (o.key_scales.is_set() ? 1 : 0);
    constexpr int kThreads = device::cache::kMoveThreads;
    LaunchConfig config = pdl_launch({o.path.shape[0], ceil_div(words, kThreads)}, kThreads);
    config.grid.z = static_cast<uint32_t>(Axes(spec, o).layers);
    launches.add(kernel, config, all);
  }

  KernelId kernel;
};

template class Plan<CacheMoveSpec, CacheMoveOperands>;

}  // namespace sluice
