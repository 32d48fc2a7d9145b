#pragma once

// What fills and rearranges the cache that an AttentionPlan reads.

#include <optional>

#include "sluice/runtime/device.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice {

namespace detail {
struct CacheWriteState;
struct PageCopyState;
}  // namespace detail

struct CacheWriteSpec {
  int64_t query_heads = 0;  ///< 0 if there are no queries.
  int64_t kv_heads = 0;
  int64_t head_dim = 0;       ///< A multiple of 16, up to 512.
  DType dtype = DType::BF16;  ///< bf16 or f16.
  /// Of the cache: e4m3, or by default `dtype`.
  std::optional<DType> cache{};
  /// How many leading values of a head are rotated: even, and by default all. It may be 0.
  std::optional<int64_t> rotary_dim{};
  /// Value 2i turns with 2i + 1. Otherwise value i turns with i + rotary_dim / 2.
  bool interleaved = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const CacheWriteSpec&) const = default;
};

/// A head's values are consecutive, and start on a 16-byte boundary.
struct CacheWriteOperands {
  TensorView query{};  ///< [tokens, query_heads, head_dim]
  TensorView key{};    ///< [tokens, kv_heads, head_dim]
  TensorView value{};
  /// As query. Without it, the queries are changed in place.
  TensorView query_output{};
  /// [slots, kv_heads, head_dim], or pools [pages, page size, kv_heads, head_dim].
  TensorView key_cache{};
  TensorView value_cache{};
  /// i32, u32 or i64 [tokens]: page * page size + place in the page. -1 stores nothing.
  TensorView slots{};
  /// i32, u32 or i64 [tokens]: rows of cos_sin. Both are given unless rotary_dim is 0.
  TensorView positions{};
  /// [positions, rotary_dim] in f32 or `dtype`: a row's cosines, then its sines.
  TensorView cos_sin{};
  /// [head_dim] in f32 or `dtype`: weights of an RMS norm of each head, before it turns. Optional.
  TensorView query_norm{};
  TensorView key_norm{};
  float epsilon = 1e-6F;
  /// What keys and values are divided by when they are stored. E4M3 saturates. Left out, each is 1,
  /// and a value that saturates is a fault.
  std::optional<float> key_scale{};
  std::optional<float> value_scale{};
};

/// Normalises and rotates queries and keys, and stores keys and values, in one kernel.
class CacheWritePlan : public detail::Handle<const detail::CacheWriteState> {
 public:
  /// Checks the spec, and compiles or loads its kernel. It cannot be captured.
  CacheWritePlan(const Stream& stream, const CacheWriteSpec& spec);

  /// Fills the compiler's cache for that device. It needs no GPU.
  static void precompile(const CacheWriteSpec& spec, const DeviceProperties& device);

  /// Checks the operands and enqueues; never allocates, compiles or waits. `stream` is the plan's
  /// own, or a capturing stream of the same context.
  void execute(const Stream& stream, const CacheWriteOperands& operands) const;

  [[nodiscard]] const CacheWriteSpec& spec() const;

  /// PageId: a slot was outside the cache, and was skipped. SequenceLength: a position was outside
  /// cos_sin, and its token was not rotated. That is no fault in a token whose slot is -1.
  /// Saturation: see key_scale.
  [[nodiscard]] const Status& status() const;
};

struct PageCopySpec {
  int64_t page_size = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;       ///< A multiple of 16, up to 512.
  DType cache = DType::BF16;  ///< bf16, f16 or e4m3.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const PageCopySpec&) const = default;
};

struct PageCopyOperands {
  TensorView key_cache{};  ///< [pages, page_size, kv_heads, head_dim]
  TensorView value_cache{};
  /// i32, u32 or i64 [copies]. A pair with a -1 is skipped. Copies run at once, so no page may be
  /// the destination of one pair and also appear in another.
  TensorView sources{};
  TensorView destinations{};
};

/// Copies whole pages within a cache, as when sequences part after a shared prefix.
class PageCopyPlan : public detail::Handle<const detail::PageCopyState> {
 public:
  PageCopyPlan(const Stream& stream, const PageCopySpec& spec);
  static void precompile(const PageCopySpec& spec, const DeviceProperties& device);
  void execute(const Stream& stream, const PageCopyOperands& operands) const;
  [[nodiscard]] const PageCopySpec& spec() const;

  /// PageId: a page was outside the pools, and its pair was skipped. PageConflict: a destination
  /// was also in another pair, and pages may hold parts of either.
  [[nodiscard]] const Status& status() const;
};

}  // namespace sluice
