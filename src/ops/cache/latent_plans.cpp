#include <cstring>

#include "formats/host_matrix.hpp"
#include "ops/attention/latent_cache.hpp"
#include "ops/cache/kernels/absorb_arguments.cuh"
#include "ops/cache/writing.hpp"
#include "ops/head_linear/head_gemm.hpp"
#include "plan/plan.hpp"
#include "weights/dequantizer.hpp"

namespace sluice {
namespace {

using attention::LatentCache;

/// The template arguments of a kernel in latent.cuh.
std::string shape_and_type(const LatentCache& shape, bool interleaved = false) {
  return concat("<LatentShape{", shape.latent_dim, ", ", shape.rotary_dim, ", Latent{",
                static_cast<int>(shape.kind()), "}, ", interleaved, "}, ",
                element_type(shape.dtype), ">");
}

void store_blocks(std::span<const double> values, uint8_t* token) {
  using device::attention::kBlockedLatents, device::attention::kScaleBlock;
  for (size_t first = 0; first < kBlockedLatents; first += kScaleBlock) {
    const float scale = cache::quantize_block(values.subspan(first, kScaleBlock), token + first);
    std::memcpy(token + kBlockedLatents + first / kScaleBlock * 4, &scale, 4);
  }
  encode(DType::BF16, values.subspan(kBlockedLatents),
         token + device::attention::kBlockedRotaryOffset);
}

}  // namespace

template <>
struct Op<LatentWriteSpec> : OpOf<LatentWritePlan> {
  static constexpr const char* kName = "LatentWritePlan";

  static bool absorbs(const Spec& spec) { return spec.plain_dim != 0; }
  static HeadGemm gemm_of(const Spec& spec) {
    return HeadGemm({spec.format, spec.heads, spec.plain_dim, spec.latent_dim, true, spec.head_rows,
                     0, spec.dtype});
  }
  static HeadLinearOperands gemm_operands(const Spec& spec, const Operands& o) {
    return {o.query.slice(2, 0, spec.plain_dim), o.weight,
            o.query_output.slice(2, 0, spec.latent_dim)};
  }

  static void check(const Spec& spec) {
    require_range("heads", spec.heads, absorbs(spec) ? 1 : 0, 1024);
    LatentCache(spec).check();
    name(spec.format);  // Refuses a value that is no format.
    if (absorbs(spec)) {
      attention::require_head_dim("plain_dim", spec.plain_dim);
      return require_range("head_rows", gemm_of(spec).head_rows(), spec.plain_dim, 1 << 16);
    }
    require(!spec.head_rows, "head_rows: expected none with no plain_dim, got ",
            spec.head_rows.value_or(0));
    require(spec.heads == 0 || spec.rotary_dim > 0,
            "heads: expected 0 with no rotary_dim and no plain_dim, got ", spec.heads);
  }
  static Symbols symbols(const Spec& spec) {
    return LatentCache(spec).symbols(
        {{"heads", spec.heads},
         {"RoPE", spec.rotates && spec.rotary_dim > 0},
         {"plain_dim", spec.plain_dim},
         {"query_dim", spec.plain_dim + spec.rotary_dim},
         {"output_dim", (absorbs(spec) ? spec.latent_dim : 0) + spec.rotary_dim},
         {"format", spec.format},
         {"n", spec.heads * gemm_of(spec).head_rows()},
         {"tokens", size_up_to(absorbs(spec) ? 1 << 24 : kMaxExtent - 1)},
         {"positions", AtMost{INT32_MAX}}});
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("latent", o.latent, "dtype[tokens, both_dims]",
              "Each token's latent, then its rotary part, as kv_a_proj_with_mqa gives them.")
            .aligned(),
        reads("query", o.query, "dtype[tokens, heads, query_dim] with heads",
              "plain_dim values, then the rotary part. Without query_output, they are changed in "
              "place.")
            .aligned()
            .written_without(o.query_output),
        writes("query_output", o.query_output, "dtype[tokens, heads, output_dim] with heads | none",
               "The last rotary_dim columns of LatentAttentionPlan's query. With plain_dim it is "
               "all of that query, and must be given apart from this one's.")
            .aligned()
            .may_be("query"),
        writes("cache", o.cache, "cache[pages, page_size, cache_width]", "Under 2^31 slots.")
            .aligned_heads(),
        reads("slots", o.slots, "index[tokens]",
              "page * page_size + place in the page. -1 stores nothing.")
            .reads_i64(),
        reads("cos_sin", o.cos_sin, "f32 or dtype[positions, rotary_dim] with RoPE",
              "A row's cosines, then its sines."),
        reads("positions", o.positions, "index[tokens] with RoPE", "Rows of cos_sin.").reads_i64(),
        reads("norm", o.norm, "f32 or dtype[latent_dim] | none",
              "The weight of an RMS norm of the latent."),
        scalar("epsilon", o.epsilon, "Of that norm.", kFromZero),
        scalar("cache_scale", o.cache_scale,
               "Divides what a cache of e4m3 stores, which saturates. Left out, it is 1, and a "
               "value that saturates is a fault.",
               kScaleRange),
        reads("weight", o.weight, "format[n, latent_dim] with plain_dim",
              "kv_b_proj, as upload() leaves it. n is heads * head_rows.")};
  }
  static void check(const Spec& spec, const Operands& o) {
    LatentCache(spec).require_scale(o.cache_scale.value_or(1));
    if (absorbs(spec)) {
      require(o.query_output.is_set(), "query_output: expected one with plain_dim, got none");
      require(o.query_output.data != o.query.data || o.query.size() == 0,
              "query_output: expected memory of its own with plain_dim, got that of query");
    }
    attention::require_slots("cache", o.cache.shape[0], o.cache.shape[1]);
  }

  static device::cache::WriteArguments arguments(const Spec& spec, const Operands& o,
                                                 device::FaultRecord* faults) {
    const auto rotary_parts = [&](const TensorView& queries) {
      device::cache::Heads heads = cache::heads_of(queries);
      if (absorbs(spec)) heads.data += byte_size(spec.dtype, queries.shape[2] - spec.rotary_dim);
      return heads;
    };
    const TensorView& rotated = o.query_output.is_set() ? o.query_output : o.query;
    return cache::write_arguments(
        o,
        {cache::part_of(rotary_parts(o.query), rotary_parts(rotated), spec.dtype, {}, 1),
         cache::part_of(cache::one_head_of(o.latent), cache::one_head_of(o.cache), o.cache.dtype,
                        o.norm, o.cache_scale)},
        o.cache.shape[0] * o.cache.shape[1], o.cache.shape[1], spec.heads, 1, faults);
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const device::cache::WriteArguments all = arguments(spec, o, faults);
    const auto& [queries, tokens, unused] = all.parts;
    if (absorbs(spec)) gemm_of(spec).reference(gemm_operands(spec, o));
    for (int64_t token = 0; token < o.latent.shape[0]; ++token) {
      const cache::Values cos_sin = cache::angles_of(all, o.cos_sin, token);
      for (int64_t head = 0; head < spec.heads; ++head) {
        cache::Values query =
            cache::read(spec.dtype, queries.input.at(0, token, head), spec.rotary_dim);
        cache::rotate(query, cos_sin, spec.interleaved);
        encode(spec.dtype, query, queries.output.at(0, token, head));
      }
      const int slot = all.slots[token];
      if (!device::cache::is_in_cache(slot, all.slot_count, faults)) continue;
      cache::Values values = cache::read(spec.dtype, row_start(o.latent, token), o.latent.shape[1]);
      cache::normalize(std::span(values).first(spec.latent_dim), o.norm, o.epsilon);
      cache::rotate(std::span(values).subspan(spec.latent_dim), cos_sin, spec.interleaved);
      if (o.cache.dtype == DType::U8) {
        store_blocks(values, tokens.output.at(slot / all.page_size, slot % all.page_size, 0));
      } else {
        cache::store(all, tokens, o.cache.dtype, slot, 0, values, o.cache_scale);
      }
    }
  }

  static BuiltinKernel kernel_of(const Spec& spec) {
    const std::string writer = "LatentWriter" + shape_and_type(LatentCache(spec), spec.interleaved);
    if (!absorbs(spec)) {
      return entry_kernel("latent_write", "ops/cache/kernels/latent.cuh", "cache::WriteArguments",
                          "cache::kThreads",
                          concat("using namespace cache;\n  ", writer, "{arguments}.run()"));
    }
    const HeadGemm gemm = gemm_of(spec);
    return entry_kernel("latent_write_absorb", "ops/cache/kernels/absorb.cuh",
                        "cache::AbsorbArguments", gemm.launch_bounds(),
                        concat("using namespace cache;\n  write_and_absorb<", writer, ", ",
                               gemm.type(), ">(arguments)"));
  }

  Op(const Spec& spec, KernelList& kernels) : kernel(kernels.add(kernel_of(spec))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    using device::cache::kThreads;
    const int64_t tokens = o.latent.shape[0];
    const int64_t token_blocks = 1 + ceil_div(spec.heads * spec.rotary_dim / 8, kThreads);
    const device::cache::WriteArguments write = arguments(spec, o, launches.faults());
    if (!absorbs(spec))
      return launches.add(kernel, pdl_launch({tokens, token_blocks}, kThreads), write);
    const HeadGemm gemm = gemm_of(spec);
    const device::cache::AbsorbArguments all{
        gemm.arguments(gemm_operands(spec, o), launches.device()), write,
        static_cast<uint32_t>(gemm.columns()), static_cast<uint32_t>(token_blocks)};
    const int64_t rows = ceil_div(tokens, all.gemm.block_tokens);
    launches.add(
        kernel,
        pdl_launch({gemm.columns() + ceil_div(tokens * token_blocks, rows), rows}, kThreads), all);
  }

  KernelId kernel;
};

template <>
struct Op<LatentGatherSpec> : OpOf<LatentGatherPlan> {
  static constexpr const char* kName = "LatentGatherPlan";

  static void check(const Spec& spec) {
    LatentCache(spec).check();
    attention::require_page_size(spec.page_size);
  }
  static Symbols symbols(const Spec& spec) {
    return LatentCache(spec).symbols({{"page_size", spec.page_size},
                                      {"keys", size_up_to(kMaxExtent - 1)},
                                      {"sequences", AtMost{1 << 16}},
                                      {"heads", AtMost{1024}}});
  }
  static OperandTable table(const Operands& o) {
    return {reads("cache", o.cache, "cache[pages, page_size, cache_width]", "").aligned_heads(),
            reads("page_table", o.page_table, "index[sequences, most_pages]",
                  "Each sequence's pages, in order."),
            reads("key_starts", o.key_starts, "index[sequences + 1]",
                  "The rows that each sequence fills. Other rows are left as they are."),
            reads("first_keys", o.first_keys, "index[sequences] | none",
                  "The key that goes to each sequence's first row. Left out, it is 0."),
            writes("latent", o.latent, "dtype[keys, latent_dim]", "").aligned(),
            writes("rotary", o.rotary,
                   "dtype[keys, rotary_dim] with rotary_dim | "
                   "dtype[keys, heads, rotary_dim] with rotary_dim",
                   "With an axis of heads, each gets a copy: the last columns of expanded keys.")
                .aligned(),
            scalar("cache_scale", o.cache_scale, "Multiplies a cache of e4m3.", kScaleRange)};
  }
  static void check(const Spec& spec, const Operands& o) {
    LatentCache(spec).require_scale(o.cache_scale);
  }

  static device::cache::GatherArguments arguments(const Spec& spec, const Operands& o,
                                                  device::FaultRecord* faults) {
    const bool has_heads = o.rotary.rank() != 2;
    return {.cache = cache::one_head_of(o.cache),
            .latents = cache::one_head_of(o.latent),
            .rotaries = has_heads ? cache::heads_of(o.rotary) : cache::one_head_of(o.rotary),
            .page_table = static_cast<const uint32_t*>(o.page_table.data),
            .table_stride = o.page_table.strides[0],
            .key_starts = static_cast<const uint32_t*>(o.key_starts.data),
            .first_keys = static_cast<const uint32_t*>(o.first_keys.data),
            .sequences = static_cast<int>(o.page_table.shape[0]),
            .keys = static_cast<uint32_t>(o.latent.shape[0]),
            .pages = static_cast<uint32_t>(o.cache.shape[0]),
            .table_width = static_cast<uint32_t>(o.page_table.shape[1]),
            .page_size = device::attention::PageSize::of(spec.page_size),
            .rotary_copies = static_cast<int>(has_heads ? o.rotary.shape[1] : 1),
            .scale = o.cache_scale,
            .status = faults};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const device::cache::GatherArguments all = arguments(spec, o, faults);
    all.check_starts(0, 1);
    for (uint32_t row = 0; row < all.keys; ++row) {
      if (!all.is_gathered(row)) continue;
      cache::Values values(spec.latent_dim + spec.rotary_dim);
      if (const uint8_t* token = all.source(row))
        attention::decode_latent(o.cache.dtype, token, values);
      for (double& value : values) value = static_cast<float>(value * o.cache_scale);
      encode(spec.dtype, std::span(values).first(spec.latent_dim), all.latents.at(0, row, 0));
      for (int copy = 0; copy < all.rotary_copies; ++copy)
        encode(spec.dtype, std::span(values).subspan(spec.latent_dim),
               all.rotaries.at(0, row, copy));
    }
  }

  Op(const Spec& spec, KernelList& kernels)
      : kernel(
            kernels.add(entry_kernel("latent_gather", "ops/cache/kernels/latent.cuh",
                                     "cache::GatherArguments", "cache::kThreads",
                                     concat("using namespace cache;\n  gather_latents",
                                            shape_and_type(LatentCache(spec)), "(arguments)")))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const int64_t blocks = ceil_div(o.latent.shape[0], device::cache::kThreads / device::kWarpSize);
    launches.add(kernel, pdl_launch({blocks}, device::cache::kThreads),
                 arguments(spec, o, launches.faults()));
  }

  KernelId kernel;
};

template class Plan<LatentWriteSpec, LatentWriteOperands>;
template class Plan<LatentGatherSpec, LatentGatherOperands>;

}  // namespace sluice
