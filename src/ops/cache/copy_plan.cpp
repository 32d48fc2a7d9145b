#include <cstring>
#include "ops/cache/pools.hpp"
#include "plan/plan.hpp"
#include "runtime/vectors.hpp"
#include "sluice/ops/cache.hpp"

namespace sluice {

template <>
struct Op<PageCopySpec> : OpOf<PageCopyPlan> {
  static constexpr const char* kName = "PageCopyPlan";

  static void check(const Spec& spec) {
    cache::require_head_shape(spec);
    require_range(
        "page_size", spec.page_size, 1,
        (int64_t{1} << 33) / spec.kv_heads / std::max(spec.head_dim, attention::value_dim(spec)));
    require(spec.cache == DType::BF16 || spec.cache == DType::F16 || spec.cache == DType::E4M3,
            "cache: expected bf16, f16 or e4m3, got ", spec.cache);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"cache", spec.cache},
            {"page_size", spec.page_size},
            {"kv_heads", spec.kv_heads},
            {"head_dim", spec.head_dim},
            {"value_dim", attention::value_dim(spec)},
            {"copies", size_up_to(kMaxExtent - 1)}};
  }
  static OperandTable table(const Operands& o) {
    return {
        writes("key_cache", o.key_cache, "cache[pages, page_size, kv_heads, head_dim]", "")
            .aligned_heads(),
        writes("value_cache", o.value_cache, "cache[pages, page_size, kv_heads, value_dim]", "")
            .aligned_heads(),
        reads("sources", o.sources, "index[copies]", "A pair with a -1 is skipped.").reads_i64(),
        reads("destinations", o.destinations, "index[copies]",
              "Copies run at once, so no destination may appear in another pair.")
            .reads_i64()};
  }

  static device::cache::CopyArguments arguments(const Spec& spec, const Operands& o,
                                                device::FaultRecord* faults) {
    return {
        .pools = {cache::heads_of(o.key_cache), cache::heads_of(o.value_cache)},
        .sources = indices_of(o.sources),
        .destinations = indices_of(o.destinations),
        .count = static_cast<int>(o.sources.shape[0]),
        .pages = static_cast<uint32_t>(o.key_cache.shape[0]),
        .page_size = static_cast<uint32_t>(spec.page_size),
        .kv_heads = static_cast<uint32_t>(spec.kv_heads),
        .head_bytes = {static_cast<uint32_t>(byte_size(spec.cache, spec.head_dim)),
                       static_cast<uint32_t>(byte_size(spec.cache, attention::value_dim(spec)))},
        .status = faults};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const device::cache::CopyArguments all = arguments(spec, o, faults);
    for (int copy = 0; copy < all.count; ++copy) {
      const int source = all.sources[copy];
      const int destination = all.destinations[copy];
      if (!all.copies(source, destination)) continue;
      all.find_conflict(source, destination, 0, 1);
      for (int side = 0; side < 2; ++side) {
        const device::cache::Heads& pool = all.pools[side];
        for (uint32_t row = 0; row < all.page_size; ++row) {
          for (uint32_t head = 0; head < all.kv_heads; ++head) {
            std::memcpy(pool.at(destination, row, head), pool.at(source, row, head),
                        all.head_bytes[side]);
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
            "page_copy", "ops/cache/kernels/cache.cuh", "cache::CopyArguments", "",
            concat("cache::copy_pages<uint", word_bytes(spec) / 4, ">(arguments)")))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const device::cache::CopyArguments all = arguments(spec, o, launches.faults());
    const int64_t words =
        spec.page_size * spec.kv_heads * std::ranges::max(all.head_bytes) / word_bytes(spec);
    const int64_t blocks = std::min<int64_t>(ceil_div(words, device::cache::kThreads), 1024);
    launches.add(kernel, pdl_launch({all.count, blocks}, device::cache::kThreads), all);
  }

  KernelId kernel;
};

template class Plan<PageCopySpec, PageCopyOperands>;

}  // namespace sluice
