// The attention kernels that the scheduler chooses for any spec, against the reference.

#include <gmock/gmock.h>

#include <set>

#include "attention/schedule.hpp"
#include "core/fail.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/reference.hpp"
#include "ops/latent_fixture.hpp"
#include "support/settings.hpp"

namespace sluice::attention_tilings_test {
namespace {

using namespace test;

constexpr int kSlices = 32;

/// For each shape of heads that has kernels, padded or not, wide sizes that select it.
std::vector<std::pair<int, int>> head_sizes(const DeviceProperties& device) {
  std::set<std::tuple<int, int, bool>> seen;
  std::vector<std::pair<int, int>> sizes;
  for (int sum = 1024; sum >= 16; sum -= 8) {
    for (int keys = std::max(8, sum - 512); keys <= std::min(512, sum - 8); keys += 8) {
      const AttentionSpec spec{
          .query_heads = 1, .kv_heads = 1, .head_dim = keys, .value_dim = sum - keys};
      const attention::Tiling tiling = attention::choose_schedule(spec, device).decode.tiling;
      if (seen.emplace(tiling.head_dim, tiling.value_dim, tiling.padded).second) {
        // Padding on one side alone would leave the other's untried.
        sizes.emplace_back(keys, sum - keys - (tiling.padded ? 8 : 0));
      }
    }
  }
  return sizes;
}

/// All that selects a kernel, in every combination.
std::vector<AttentionSpec> all_specs(const DeviceProperties& device) {
  std::vector<AttentionSpec> specs;
  AttentionSpec spec{.query_heads = 6, .kv_heads = 2, .max_tokens = 256, .max_context = 1};
  for (const auto& [head_dim, value_dim] : head_sizes(device)) {
    spec.head_dim = head_dim;
    spec.value_dim = value_dim;
    for (const int page_size : {0, 1, 2, 4, 8, 16, 32, 64, 128, 256}) {
      for (int options = 0; options < 16; ++options) {
        AttentionSpec& each = specs.emplace_back(spec);
        each.page_size = page_size;
        each.portable = (options & 1) != 0;
        if ((options & 2) != 0) each.cache = DType::E4M3;
        if ((options & 4) != 0) each.dtype = DType::F16;
        if ((options & 8) != 0) each.soft_cap = 4;
      }
    }
  }
  return specs;
}

/// Gates and chunks meet only the layout of the output and the mask. So each shape of heads, main
/// loop and type of cache has each form of gate, and the other choices are drawn.
std::vector<AttentionSpec> gated_specs(const DeviceProperties& device) {
  std::vector<AttentionSpec> specs;
  Random random(first_seed());
  for (const auto& [head_dim, value_dim] : head_sizes(device)) {
    for (int options = 0; options < 8; ++options) {
      specs.push_back({.query_heads = 6,
                       .kv_heads = 2,
                       .head_dim = head_dim,
                       .max_tokens = 256,
                       .max_context = 1,
                       .page_size = random.pick({0, 1, 16, 128}),
                       .dtype = random.pick({DType::BF16, DType::F16}),
                       .portable = (options & 1) != 0,
                       .value_dim = value_dim,
                       .chunk = random.pick({0, 100, 1088}),
                       .gate = random.pick({OutputGate::Sigmoid, OutputGate::Softplus}),
                       .gate_per_head = (options & 2) != 0});
      if ((options & 4) != 0) specs.back().cache = DType::E4M3;
    }
  }
  return specs;
}

/// Trees meet only the mask, and batch invariance has tilings of its own. So each shape of heads
/// and main loop has both, and the other choices are drawn.
std::vector<AttentionSpec> tree_and_invariant_specs(const DeviceProperties& device) {
  std::vector<AttentionSpec> specs;
  Random random(first_seed());
  for (const auto& [head_dim, value_dim] : head_sizes(device)) {
    for (int options = 0; options < 4; ++options) {
      const bool is_invariant = (options & 2) != 0;
      specs.push_back({.query_heads = 6,
                       .kv_heads = 2,
                       .head_dim = head_dim,
                       .max_tokens = 256,
                       .max_context = 1,
                       .page_size = random.pick({0, 1, 48, 128}),
                       .dtype = random.pick({DType::BF16, DType::F16}),
                       .window = random.pick({0, 0, 5, 300}),
                       .portable = (options & 1) != 0,
                       .value_dim = value_dim,
                       .tree = !is_invariant || random.coin(),
                       .batch_invariant = is_invariant});
      if (random.coin()) specs.back().cache = DType::E4M3;
    }
  }
  return specs;
}

/// On FP8 tensor cores, each layout of pages has its own kernel. Elsewhere, e4m3 queries meet only
/// their loader, so each shape of heads and main loop has them once. The other choices are drawn.
std::vector<AttentionSpec> fp8_query_specs(const DeviceProperties& device) {
  std::vector<AttentionSpec> specs;
  Random random(first_seed());
  const auto add = [&](int head_dim, int value_dim, int page_size, bool portable) {
    const bool tree = random.between(0, 3) == 0;
    specs.push_back({.query_heads = 6,
                     .kv_heads = 2,
                     .head_dim = head_dim / 16 * 16,
                     .max_tokens = 256,
                     .max_context = 1,
                     .page_size = page_size,
                     .dtype = random.pick({DType::BF16, DType::F16}),
                     .cache = DType::E4M3,
                     .window = random.pick({0, 0, 300}),
                     .soft_cap = random.pick({0.F, 0.F, 4.F}),
                     .portable = portable,
                     .value_dim = value_dim,
                     .chunk = tree ? 0 : random.pick({0, 0, 100}),
                     .gate = random.pick({OutputGate::None, OutputGate::Sigmoid}),
                     .tree = tree,
                     .query = DType::E4M3});
  };
  for (const int dim : {128, 256}) {
    for (const int page_size : {0, 0, 16, 16, 32, 64, 128}) add(dim, dim, page_size, false);
  }
  for (const auto& [head_dim, value_dim] : head_sizes(device)) {
    for (const bool portable : {false, true}) {
      add(head_dim, value_dim, random.pick({0, 1, 16}), portable);
      specs.back().batch_invariant = random.between(0, 3) == 0;
    }
  }
  return specs;
}

/// Those whose limits bring in the long prefill, or the verify kernel in place of decode.
std::vector<AttentionSpec> long_specs() {
  std::vector<AttentionSpec> specs;
  Random random(first_seed());
  for (const int head_dim : {80, 96, 128}) {
    for (const int page_size : {0, 16, 32}) {
      for (int options = 0; options < (head_dim == 128 ? 8 : 4); ++options) {
        const bool tree = random.between(0, 2) == 0;
        specs.push_back({.query_heads = 3,
                         .kv_heads = 1,
                         .head_dim = head_dim,
                         .max_tokens = attention::kLongPrefill,
                         .max_context = 1 << 16,
                         .page_size = page_size,
                         .dtype = (options & 1) != 0 ? DType::F16 : DType::BF16,
                         .window = random.pick({0, 300, 300}),
                         .soft_cap = (options & 2) != 0 ? 4.F : 0,
                         .chunk = tree ? 0 : random.pick({0, 0, 1088}),
                         .gate = random.pick({OutputGate::None, OutputGate::Sigmoid}),
                         .tree = tree});
        if ((options & 4) != 0) specs.back().cache = DType::E4M3;
      }
    }
  }
  return specs;
}

/// Those whose decode pairs KV heads, with each layout of pages. The other choices are drawn.
std::vector<AttentionSpec> paired_specs() {
  std::vector<AttentionSpec> specs;
  Random random(first_seed());
  for (const int page_size : {0, 16, 32, 48, 64, 128}) {
    for (const int group : {1, 2, 3, 5, 7, 8, 12, 16}) {
      const bool tree = random.between(0, 3) == 0;
      const int kv_heads = random.pick({2, 6});
      specs.push_back({.query_heads = group * kv_heads,
                       .kv_heads = kv_heads,
                       .head_dim = 64,
                       .max_tokens = 1,
                       .max_context = random.pick({1, 1 << 19}),
                       .page_size = page_size,
                       .dtype = random.pick({DType::BF16, DType::F16}),
                       .cache = DType::E4M3,
                       .window = random.pick({0, 0, 300}),
                       .soft_cap = random.pick({0.F, 4.F}),
                       .chunk = tree ? 0 : random.pick({0, 0, 1088}),
                       .gate = random.pick({OutputGate::None, OutputGate::Sigmoid}),
                       .tree = tree});
      if (random.between(0, 3) == 0) specs.back().query = DType::E4M3;
    }
  }
  return specs;
}

std::vector<SparseAttentionSpec> all_sparse_specs(const DeviceProperties& device) {
  std::vector<SparseAttentionSpec> specs;
  for (const AttentionSpec& each : all_specs(device)) {
    if (each.page_size > 0) continue;
    specs.push_back({each.query_heads, each.kv_heads, each.head_dim, 6, 700, each.dtype, each.cache,
                     each.soft_cap, each.portable, false, each.value_dim});
  }
  return specs;
}

std::vector<LatentAttentionSpec> all_latent_specs() {
  std::vector<LatentAttentionSpec> specs;
  for (const auto& [latent_dim, rotary_dim] : {std::pair{512, 64},
                                               {504, 56},
                                               {512, 0},
                                               {400, 24},
                                               {256, 64},
                                               {200, 64},
                                               {128, 0},
                                               {32, 16}}) {
    for (const int page_size : {1, 16, 32, 128}) {
      for (const DType cache : {DType::BF16, DType::F16, DType::E4M3, DType::U8}) {
        for (int options = 0; options < 8; ++options) {
          const DType dtype = (options & 1) != 0 ? DType::F16 : DType::BF16;
          if (cache == DType::U8 ? dtype != DType::BF16 || latent_dim != 512
                                 : cache != DType::E4M3 && cache != dtype) {
            continue;
          }
          specs.push_back({20, latent_dim, rotary_dim, 0, 1, 400, page_size, dtype, cache, true,
                           (options & 2) != 0, (options & 4) != 0});
        }
      }
    }
  }
  return specs;
}

/// About a tenth of them, with trees or batch invariance.
std::vector<LatentAttentionSpec> tree_and_invariant_latent_specs() {
  std::vector<LatentAttentionSpec> specs;
  Random random(first_seed());
  for (LatentAttentionSpec spec : all_latent_specs()) {
    spec.tree = !spec.sparse && random.coin();
    spec.batch_invariant = !spec.tree || random.coin();
    if (random.between(0, 9) == 0) specs.push_back(spec);
  }
  return specs;
}

/// Each has a kernel that none before it has.
template <class Spec>
std::vector<Spec> specs_to_test(const std::vector<Spec>& all, const DeviceProperties& device) {
  std::set<std::string> seen;
  std::vector<Spec> kept;
  for (const Spec& spec : all) {
    const size_t before = seen.size();
    const attention::Schedule schedule =
        attention::choose_schedule(attention::core_spec(spec), device);
    for (const BuiltinKernel& kernel : attention::kernels(schedule, spec.dtype)) {
      seen.insert(kernel.text);
    }
    if (seen.size() > before) kept.push_back(spec);
  }
  return kept;
}

class EveryAttentionTiling : public WithStream, public testing::WithParamInterface<int> {
  void SetUp() override { open(Device::cuda(0)); }

 protected:
  /// Visits this slice's specs, each with a seed. Neighbours share kernels, so it is a run of them.
  void for_own(const auto& all, const auto& visit) const {
    const auto specs = specs_to_test(all, context().properties());
    ASSERT_GT(std::ssize(specs), kSlices);
    const size_t end = specs.size() * (GetParam() + 1) / kSlices;
    for (size_t index = specs.size() * GetParam() / kSlices; index < end; ++index)
      visit(specs[index], first_seed() + index);
  }

  /// The second call has so few queries that only the decode kernel runs.
  void expect_within_bound(const AttentionSpec& spec, uint64_t seed) const {
    expect_within_bound(
        {spec,
         {{1, 700}, {150, 150}, {0, 0}, {2, 17}, {23, 1100}, {1, 129}, {12, 300}, {21, 90}},
         seed});
    const std::vector<Lengths> few{{1, 700}, {0, 0}, {2, 17}, {1, 129}};
    expect_within_bound({spec, few, seed});
    if (!attention::choose_schedule(spec, context().properties()).paired_decode) return;
    // Every other head of a cache cannot be paired.
    AttentionSpec wider = spec;
    wider.query_heads *= 2;
    wider.kv_heads *= 2;
    AttentionCase apart(wider, few, seed);
    apart.spec.kv_heads = spec.kv_heads;
    apart.spec.query_heads = spec.query_heads;
    AttentionOperands& o = apart.operands;
    for (TensorView* view : {&o.query, &o.key, &o.value, &o.output, &o.lse, &o.gate}) {
      if (!view->is_set()) continue;
      const int heads = std::max(view->rank() - 2, 1);
      view->shape[heads] /= 2;
      view->strides[heads] *= view == &o.key || view == &o.value ? 2 : 1;
    }
    expect_within_bound(apart);
  }

  void expect_within_bound(const LatentAttentionSpec& spec, uint64_t seed) const {
    LatentCase given(spec, {{1, 700}, {7, 70}, {0, 0}, {2, 17}}, seed);
    EXPECT_TRUE(run_plan<LatentAttentionPlan>(stream(), given.spec, given.operands).empty());
    EXPECT_LE(given.share_of_bound(), 1) << text_of(given.spec);
  }

  void expect_within_bound(AttentionCase given) const {
    const AttentionOperands operands = given.on(stream());
    AttentionPlan(stream(), given.spec).execute(stream(), operands);
    given.operands.output = with_strides_on_host(stream(), operands.output);
    given.operands.lse = with_strides_on_host(stream(), operands.lse);
    SCOPED_TRACE(text_of(given.spec));
    AttentionTest::expect_within_bound(given);
  }
};
INSTANTIATE_TEST_SUITE_P(, EveryAttentionTiling, testing::Range(0, kSlices),
                         [](const auto& info) { return concat("Gpu", info.param); });

TEST_P(EveryAttentionTiling, DecodeAndPrefillStayWithinTheBound) {
  static const std::vector<AttentionSpec> all = all_specs(context().properties());
  for_own(all, [&](const AttentionSpec& spec, uint64_t seed) { expect_within_bound(spec, seed); });
}

TEST_P(EveryAttentionTiling, GatesAndChunksStayWithinTheBound) {
  static const std::vector<AttentionSpec> all = gated_specs(context().properties());
  for_own(all, [&](const AttentionSpec& spec, uint64_t seed) { expect_within_bound(spec, seed); });
}

TEST_P(EveryAttentionTiling, LongPrefillsAndLargeFp8CachesStayWithinTheBound) {
  static const std::vector<AttentionSpec> all = long_specs();
  for_own(all, [&](const AttentionSpec& spec, uint64_t seed) {
    const Lengths longest = spec.cache ? Lengths{1, 5000} : Lengths{2050, 2100};
    expect_within_bound({spec, {{1, 700}, longest, {0, 0}, {2, 17}, {23, 3100}, {70, 90}}, seed});
  });
}

TEST_P(EveryAttentionTiling, PairedHeadsStayWithinTheBound) {
  static const std::vector<AttentionSpec> all = paired_specs();
  for_own(all, [&](const AttentionSpec& spec, uint64_t seed) {
    const int64_t most = device::attention::kWarpRows * spec.kv_heads / spec.query_heads;
    std::vector<Lengths> lengths{{1, 700}, {most, 3000}, {0, 0}, {1, 0}, {most, 17}, {1, 129}};
    lengths.resize(seed % 2 == 0 ? 6 : 40, {1, 40});
    AttentionCase given(spec, lengths, seed);
    given.operands.max_query_length = most;
    ASSERT_THAT(AttentionPlan(stream(), given.spec).describe(most),
                testing::HasSubstr("side by side"));
    expect_within_bound(given);
  });
}

TEST_P(EveryAttentionTiling, Fp8QueriesStayWithinTheBound) {
  static const std::vector<AttentionSpec> all = fp8_query_specs(context().properties());
  for_own(all, [&](const AttentionSpec& spec, uint64_t seed) { expect_within_bound(spec, seed); });
}

TEST_P(EveryAttentionTiling, LatentsStayWithinTheBound) {
  for_own(all_latent_specs(),
          [&](const auto& spec, uint64_t seed) { expect_within_bound(spec, seed); });
}

TEST_P(EveryAttentionTiling, TreesAndBatchInvarianceStayWithinTheBound) {
  static const std::vector<AttentionSpec> all = tree_and_invariant_specs(context().properties());
  const auto check = [&](const auto& spec, uint64_t seed) { expect_within_bound(spec, seed); };
  for_own(all, check);
  for_own(tree_and_invariant_latent_specs(), check);
}

TEST_P(EveryAttentionTiling, ListsStayWithinTheBound) {
  static const std::vector<SparseAttentionSpec> all = all_sparse_specs(context().properties());
  for_own(all, [&](const SparseAttentionSpec& spec, uint64_t seed) {
    SparseCase given(spec, seed % 2 == 0 ? 0 : 16, spec.max_tokens, seed);
    EXPECT_TRUE(run_plan<SparseAttentionPlan>(stream(), given.spec, given.operands).empty());
    EXPECT_LE(given.share_of_bound(), 1) << text_of(attention::core_spec(spec));
  });
}

}  // namespace
}  // namespace sluice::attention_tilings_test
