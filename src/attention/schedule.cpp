#include "attention/schedule.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "attention/kernels/arguments.cuh"
#include "core/fail.hpp"
#include "device/wgmma.hpp"
#include "weights/dequantizer.hpp"

namespace sluice::attention {
namespace {

using device::divide_up;
using device::attention::kChunkBytes;

/// What every GPU since sm_80 gives a block.
constexpr int kPortableSharedBytes = 99 << 10;
/// Half of Hopper's 228 KB, less what the driver keeps for each block.
constexpr int kHalfSharedBytes = 113 << 10;
constexpr int kHopperSharedBytes = 227 << 10;

constexpr int kFoldRegisters = 96;

/// The sizes of keys and of values that have kernels, smallest first. Others are padded to one.
constexpr auto kHeadShapes = std::to_array<std::array<int, 2>>(
    {{32, 32}, {64, 64}, {80, 80}, {96, 96}, {128, 128}, {192, 128}, {256, 256}, {512, 512}});

constexpr auto kLatentShapes =
    std::to_array<std::array<int, 2>>({{128, 128}, {320, 256}, {512, 512}, {576, 512}});

/// As many stages as fit, and then a second buffer of queries if that fits too.
Tiling completed(Tiling tiling, int64_t page_size, int shared_bytes, int most_stages) {
  if (tiling.listed) page_size = 1;
  tiling.box_keys = static_cast<int>(
      std::min<int64_t>(page_size & -page_size, tiling.tma ? tiling.keys & -tiling.keys : 1));
  tiling.query_stages = 1;
  tiling.stages = most_stages;
  while (tiling.stages > 1 && tiling.shared_bytes() > shared_bytes) --tiling.stages;
  tiling.query_stages = 2;
  if (tiling.shared_bytes() > shared_bytes) tiling.query_stages = 1;
  return tiling;
}

/// Stream-K's: a column for each pack of heads.
Dim3 decode_grid(int blocks, int packs) {
  return {
      static_cast<uint32_t>(packs),
      static_cast<uint32_t>(std::clamp(blocks / packs, 1, device::attention::kMostDecodeSplits))};
}

/// Enough to repay twice the blocks, which take longer to merge.
bool has_many_keys(const CoreSpec& spec, int sms, int packs) {
  return spec.max_batch * spec.max_context >= int64_t{2048} * sms / packs;
}

Launch decode_launch(const CoreSpec& spec, bool is_hopper, int sms, int packs) {
  Tiling tiling = plain_tiling(spec, is_hopper);
  tiling.decodes = true;
  // Warps that share keys both do Q K^T, which is worth it only to keep a second stage.
  for (tiling.warps_columns = divide_up(tiling.value_dim, 128);; tiling.warps_columns *= 2) {
    tiling.warps_keys = 4 / tiling.warps_columns;
    tiling.keys = 32 * tiling.warps_keys * divide_up(tiling.value_dim, 128) / tiling.chunks(1);
    tiling =
        completed(tiling, spec.page_size, is_hopper ? kHalfSharedBytes : kPortableSharedBytes, 3);
    if (tiling.stages > 1) break;
  }

  // One block can use its SM's share of the bandwidth and a little more. Where that would leave too
  // many idle, some get two. Nor can one widen e4m3 as fast as it comes.
  const bool widens_much = tiling.cache_bytes == 1 && has_many_keys(spec, sms, packs);
  const bool doubles = is_hopper && (widens_much || sms / packs * packs < sms * 7 / 8);
  return {tiling, decode_grid((doubles ? 2 : 1) * sms, packs),
          is_hopper && !doubles ? (tiling.tma ? 11 : 9) * device::kWarpSize : tiling.threads()};
}

/// Registers hold the accumulators of 64 rows of up to 128 values.
std::optional<Launch> verify_launch(Tiling tiling, const CoreSpec& spec, int sms, int packs) {
  if (tiling.value_dim > 128) return {};
  tiling.decodes = true;
  tiling.warps_rows = 4;
  tiling.keys = 128 / tiling.cache_bytes;
  const bool fits_twice = tiling.head_dim <= 128;
  tiling = completed(tiling, spec.page_size, fits_twice ? kHalfSharedBytes : kHopperSharedBytes, 4);
  // A second block fills the first one's waits.
  bool doubles = fits_twice && has_many_keys(spec, sms, packs);
  return Launch{tiling, decode_grid((doubles ? 2 : 1) * sms, packs), tiling.threads()};
}

/// An e4m3 head of 64 is half of a chunk, and too short for TMA. Two of them make one.
std::optional<Launch> paired_decode_launch(const CoreSpec& spec, int sms) {
  Tiling tiling = plain_tiling(spec, true);
  if (tiling.cache_bytes != 1 || tiling.head_dim != 64 || tiling.padded || tiling.invariant ||
      spec.kv_heads % 2 != 0 || spec.query_heads > spec.kv_heads * device::attention::kWarpRows ||
      spec.page_size % 16 != 0)
    return {};
  tiling.tma = tiling.pairs_heads = true;
  return verify_launch(tiling, spec, sms, static_cast<int>(spec.kv_heads / 2));
}

Tiling prefill_tiling(const CoreSpec& spec, bool is_hopper, int shared_bytes) {
  Tiling tiling = plain_tiling(spec, is_hopper);
  const int dim = tiling.head_dim;
  tiling.warpgroups = is_hopper;
  if (tiling.warpgroups) {
    tiling.tma = !tiling.padded && (spec.page_size == 0 || spec.page_size >= 16) &&
                 (tiling.cache_bytes == 2 ? dim >= 64 : dim == 128 || dim == 256);
    // Decode, which must then round alike, is not on FP8 tensor cores.
    if (tiling.fp8_queries && tiling.invariant) tiling.tma = false;
    if (tiling.on_fp8_cores()) {
      tiling.warps_rows = dim == 128 ? 12 : 8;
      tiling.keys = kChunkBytes;
      return completed(tiling, spec.page_size, shared_bytes, dim == 128 ? 4 : 2);
    }
    // At 64, the softmax takes as long as the GEMMs, so it needs a third warpgroup to hide in.
    tiling.warps_rows = dim == 64 && tiling.tma ? 12 : 8;
    tiling.keys = dim == 512 ? 32 : dim == 256 || tiling.invariant ? 64 : 128;
    // Registers hold no more columns. Wider values take a launch for each half.
    tiling.value_dim = std::min(tiling.value_dim, 256);
    return completed(tiling, spec.page_size, shared_bytes, dim <= 64 || tiling.invariant ? 4 : 2);
  }
  tiling.warps_rows = 8 / divide_up(dim, 128);
  tiling.warps_columns = divide_up(dim, 256);
  tiling.keys = 8 * tiling.warps_rows;
  return completed(tiling, spec.page_size, is_hopper ? shared_bytes : kPortableSharedBytes, 4);
}

/// Up to heads of 128, a third warpgroup repays its fewer registers, and so its shorter tiles. With
/// few queries, its taller tiles would leave SMs idle.
std::optional<Launch> long_prefill_launch(const CoreSpec& spec, Launch launch) {
  Tiling& tiling = launch.tiling;
  if (spec.max_tokens < kLongPrefill || !tiling.tma || tiling.cache_bytes == 1 ||
      tiling.invariant || tiling.warps_rows > 8 || tiling.head_dim > 128)
    return {};
  tiling.warps_rows = 12;
  tiling.keys = tiling.head_dim == 128 ? 80 : 96;
  tiling = completed(tiling, spec.page_size, kHopperSharedBytes, tiling.head_dim == 128 ? 3 : 2);
  return Launch{tiling, launch.grid, tiling.threads()};
}

/// It has prefill's tiles of keys, which each warp takes whole. Warps differ only in their columns.
Launch invariant_decode_launch(const CoreSpec& spec, bool is_hopper, int sms, int packs) {
  Tiling tiling = plain_tiling(spec, is_hopper);
  tiling.decodes = true;
  tiling.keys = prefill_tiling(spec, is_hopper, kHopperSharedBytes).keys;
  // Warps repeat each other's softmax, so small tiles go to more blocks of fewer warps.
  int blocks = !is_hopper || tiling.value_dim > 128 ? 1 : tiling.stage_bytes() <= 16 << 10 ? 3 : 2;
  tiling.warps_columns = std::max(std::gcd(tiling.value_dim, blocks == 3 ? 64 : 128) / 32, 1);
  const int shared_bytes =
      is_hopper ? (kHopperSharedBytes + 1024) / blocks - 1024 : kPortableSharedBytes;
  tiling = completed(tiling, spec.page_size, shared_bytes, 4);
  return {tiling, decode_grid(blocks * sms, packs), tiling.threads()};
}

/// All of a latent cache's work is stream-K, with one block on each SM.
Schedule latent_schedule(const CoreSpec& spec, bool is_hopper, int sms) {
  using device::attention::Latent;
  const auto [head_dim, value_dim] = *std::ranges::find_if(kLatentShapes, [&](const auto& shape) {
    return shape[0] >= spec.head_dim && shape[1] >= spec.value_dim;
  });
  const Latent latent = spec.cache == DType::U8     ? Latent::FP8Blocks
                        : spec.cache == DType::E4M3 ? Latent::FP8
                                                    : Latent::Plain;
  const bool padded = head_dim != spec.head_dim || value_dim != spec.value_dim;
  const bool tma =
      is_hopper && latent == Latent::Plain && !padded && !spec.listed && spec.page_size >= 16;
  const Tiling tiling =
      completed({.head_dim = head_dim,
                 .value_dim = value_dim,
                 .padded = padded,
                 .decodes = true,
                 .tma = tma,
                 .warpgroups = is_hopper,
                 .warps_rows = is_hopper ? 4 : 1,
                 .warps_columns = is_hopper ? 2 : 4,
                 .keys = is_hopper ? 64 : 32,
                 .latent = latent,
                 .listed = spec.listed,
                 .tree = spec.tree,
                 .invariant = spec.batch_invariant},
                spec.page_size, is_hopper ? kHopperSharedBytes : kPortableSharedBytes, 4);
  const int heads = static_cast<int>(spec.query_heads);
  const int packs = divide_up(heads, tiling.rows());
  return {.pack = divide_up(heads, packs),
          .packs_per_group = packs,
          .decode = {tiling, decode_grid(sms, packs), tiling.threads()},
          .decode_tokens = tiling.rows() / divide_up(heads, packs)};
}

Schedule plain_schedule(const CoreSpec& spec, bool is_hopper, int sms) {
  const int group = static_cast<int>(spec.query_heads / spec.kv_heads);
  Schedule schedule{.packs_per_group = divide_up(group, device::attention::kWarpRows)};
  schedule.pack = divide_up(group, schedule.packs_per_group);
  const int packs = static_cast<int>(spec.kv_heads) * schedule.packs_per_group;
  schedule.decode =
      (spec.batch_invariant ? invariant_decode_launch : decode_launch)(spec, is_hopper, sms, packs);
  // The verify kernel widens e4m3 with fewer instructions, which repays its later start.
  const Tiling& decode = schedule.decode.tiling;
  if (decode.tma && decode.cache_bytes == 1 && !decode.invariant && has_many_keys(spec, sms, packs))
    schedule.decode =
        verify_launch(plain_tiling(spec, true), spec, sms, packs).value_or(schedule.decode);
  schedule.decode_tokens = schedule.tile_tokens(schedule.decode);
  if (spec.listed) return schedule;
  if (is_hopper) schedule.paired_decode = paired_decode_launch(spec, sms);
  if (spec.batch_invariant) {
    // Prefill cannot split its keys, so decode takes a few tiles of rows.
    schedule.decode_tokens *= 4;
  } else if (is_hopper && !decode.verifies() && spec.max_tokens > schedule.decode_tokens) {
    schedule.verify = verify_launch(plain_tiling(spec, true), spec, sms, packs);
    if (schedule.verify) schedule.decode_tokens = schedule.tile_tokens(*schedule.verify);
  }
  if (spec.max_tokens > schedule.decode_tokens) {
    const Tiling tiling = prefill_tiling(spec, is_hopper, kHopperSharedBytes);
    schedule.prefill = {tiling, {static_cast<uint32_t>(sms)}, tiling.threads()};
    schedule.long_prefill = long_prefill_launch(spec, *schedule.prefill);
  }
  return schedule;
}

BuiltinKernel kernel(const Launch& launch, DType dtype) {
  const Tiling& tiling = launch.tiling;
  const char* kind = launch.folds         ? "fold"
                     : tiling.is_latent() ? "mla"
                     : tiling.verifies()  ? "verify"
                     : tiling.decodes     ? "decode"
                                          : "prefill";
  const std::string name =
      concat("sluice_", tiling.listed ? "sparse_" : "", kind, "_", tiling.head_dim);
  std::string text = "#include \"attention/kernels/attention.cuh\"\n";
  if (tiling.on_fp8_cores()) {
    text += device::Wgmma{DType::E4M3, tiling.keys}.definition();
    text += device::Wgmma{DType::E4M3, tiling.wgmma_columns(), true}.definition();
  } else if (tiling.warpgroups && !launch.folds) {
    text += device::Wgmma{tiling.has_f16_keys() ? DType::F16 : dtype, tiling.keys}.definition();
    text += device::Wgmma{.operand = tiling.widens() ? DType::F16 : dtype,
                          .columns = tiling.wgmma_columns(),
                          .a_in_registers = true,
                          .transposes_b = true}
                .definition();
  }
  for (int rows = 32; tiling.verifies() && rows <= tiling.rows(); rows += 16)
    text += device::Wgmma{tiling.cache_bytes == 1 ? DType::F16 : dtype, rows, true}.definition();
  text += concat("namespace sluice::device::attention {\nconstexpr Tiling kTiling",
                 initializer(tiling), ";\nextern \"C\" __global__ __maxnreg__(",
                 launch.folds ? kFoldRegisters : tiling.registers(), ")\nvoid ", name,
                 "(const __grid_constant__ Arguments arguments) {\n  ",
                 launch.folds ? "FoldKernel" : "Attention", "<kTiling, ", element_type(dtype),
                 tiling.listed ? ", ListMask"
                 : tiling.tree ? ", TreeMask<kTiling.chunk>"
                               : ", WindowMask<kTiling.chunk>",
                 ">::run(arguments);\n}\n}\n");
  return {name, text};
}

}  // namespace

Tiling plain_tiling(const CoreSpec& spec, bool is_hopper) {
  static_assert(static_cast<int>(device::attention::Gate::Softplus) ==
                static_cast<int>(OutputGate::Softplus));
  const int64_t given_value_dim = spec.value_dim.value_or(spec.head_dim);
  const auto [head_dim, value_dim] = *std::ranges::find_if(kHeadShapes, [&](const auto& shape) {
    return shape[0] >= spec.head_dim && shape[1] >= given_value_dim;
  });
  const bool padded = head_dim != spec.head_dim || value_dim != given_value_dim;
  const int bytes = bit_width(spec.cache.value_or(spec.dtype)) / 8;
  return {.head_dim = head_dim,
          .value_dim = value_dim,
          .padded = padded,
          .cache_bytes = bytes,
          .soft_cap = spec.soft_cap != 0,
          .tma = is_hopper && !padded && head_dim * bytes % kChunkBytes == 0 &&
                 (spec.page_size == 0 || spec.page_size >= 16) && !spec.listed,
          .listed = spec.listed,
          .chunk = static_cast<int>(spec.chunk),
          .gate = static_cast<device::attention::Gate>(spec.gate),
          .gate_per_head = spec.gate_per_head,
          .tree = spec.tree,
          .invariant = spec.batch_invariant,
          .fp8_queries = spec.query == DType::E4M3};
}

std::string initializer(const Tiling& t) {
  return concat(
      "{.head_dim = ", t.head_dim, ", .value_dim = ", t.value_dim, ", .padded = ", t.padded,
      ", .cache_bytes = ", t.cache_bytes, ", .soft_cap = ", t.soft_cap,
      ", .box_keys = ", t.box_keys, ", .decodes = ", t.decodes, ", .tma = ", t.tma,
      ", .warpgroups = ", t.warpgroups, ", .warps_rows = ", t.warps_rows,
      ", .warps_keys = ", t.warps_keys, ", .warps_columns = ", t.warps_columns,
      ", .keys = ", t.keys, ", .stages = ", t.stages, ", .query_stages = ", t.query_stages,
      ", .latent = Latent{", static_cast<int>(t.latent), "}, .listed = ", t.listed,
      ", .chunk = ", t.chunk, ", .gate = Gate{", static_cast<int>(t.gate),
      "}, .gate_per_head = ", t.gate_per_head, ", .tree = ", t.tree, ", .invariant = ", t.invariant,
      ", .fp8_queries = ", t.fp8_queries, t.pairs_heads ? ", .pairs_heads = 1}" : "}");
}

Schedule choose_schedule(const CoreSpec& spec, const DeviceProperties& device) {
  const bool is_hopper = device.compute_capability == 90 && !spec.portable;
  const int sms = device.multiprocessors;
  Schedule schedule = (spec.latent ? latent_schedule : plain_schedule)(spec, is_hopper, sms);
  if (spec.batch_invariant) {
    schedule.fold = {schedule.decode.tiling,
                     {static_cast<uint32_t>((spec.latent ? 2 : 1) * sms)},
                     device::attention::kFoldThreads,
                     true};
  }
  return schedule;
}

std::vector<const Launch*> Schedule::launches() const {
  std::vector<const Launch*> all{&decode};
  for (const std::optional<Launch>* launch :
       {&paired_decode, &verify, &fold, &prefill, &long_prefill}) {
    if (launch->has_value()) all.push_back(&launch->value());
  }
  return all;
}

std::vector<BuiltinKernel> kernels(const Schedule& schedule, DType dtype) {
  std::vector<BuiltinKernel> all;
  for (const Launch* launch : schedule.launches()) all.push_back(kernel(*launch, dtype));
  return all;
}

}  // namespace sluice::attention
