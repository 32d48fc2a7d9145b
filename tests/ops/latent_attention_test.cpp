// LatentAttentionPlan and SparseAttentionPlan.

#include <cmath>
#include <cstring>

#include "attention/schedule.hpp"
#include "core/fail.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/latent_decode.hpp"
#include "ops/latent_fixture.hpp"
#include "support/cards.hpp"
#include "support/expect_error.hpp"

namespace sluice::latent_attention_test {
namespace {

using namespace test;
using enum DType;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

class LatentAttention : public AttentionTest {
 protected:
  [[nodiscard]] bool is_host() const { return GetParam() == AttentionPath::Host; }

  template <class Case>
  std::vector<Fault> faults_of(Case& given) const {
    using Plan = std::conditional_t<std::is_same_v<Case, LatentCase>, LatentAttentionPlan,
                                    SparseAttentionPlan>;
    given.spec.portable = GetParam() == AttentionPath::GpuPortable;
    std::vector<Fault> faults = run_plan<Plan>(stream(), given.spec, given.operands);
    EXPECT_LE(given.share_of_bound(), 1) << text_of(attention::core_spec(given.spec));
    return faults;
  }
  void expect_right(auto given) const { EXPECT_THAT(faults_of(given), IsEmpty()); }

  /// Of a decode. Only a whole Hopper chip is sure to choose that kernel.
  void expect_kernel(LatentCase given, const std::string& kernel) const {
    given.operands.max_query_length = 1;
    std::string launched;
    const std::function<void(const LaunchRecord&)> note = [&](const LaunchRecord& record) {
      launched += record.kernel;
    };
    launch_observer = &note;
    expect_right(given);
    launch_observer = nullptr;
    const DeviceProperties device = stream().context().properties();
    if (device.compute_capability != 90 || device.multiprocessors != 132) return;
    EXPECT_THAT(launched, testing::HasSubstr(kernel));
  }

  [[nodiscard]] LatentAttentionOperands copy_of(LatentAttentionOperands operands) const {
    for (TensorView* view : {&operands.query, &operands.cache, &operands.output, &operands.lse,
                             &operands.page_table, &operands.key_lengths, &operands.query_starts}) {
      *view = to_device(stream(), *view);
    }
    return operands;
  }
};
SLUICE_ON_EVERY_ATTENTION_PATH(LatentAttention);

TEST_P(LatentAttention, TheValueIsTheLatentOfTheKey) {
  // The rotary parts alone tell two keys apart, with logits of 2 and 0.
  LatentCase given({.heads = 16, .page_size = 16}, {{1, 2}});
  const auto token = [&](int key) {
    return given.operands.cache.reshape({given.operands.cache.size() / 576, 576})
        .slice(0, 16 * ints_in(given.operands.page_table)[0] + key,
               16 * ints_in(given.operands.page_table)[0] + key + 1);
  };
  encode(BF16, Values(576, 1), token(0).data);
  encode(BF16, Values(576, 0), token(1).data);
  given.operands.query = generate(BF16, {1, 16, 576}, [](int64_t i) { return i % 576 >= 512; });
  given.operands.scale = 2.0F / 64;
  EXPECT_THAT(faults_of(given), IsEmpty());
  EXPECT_THAT(values_of(given.operands.output), Each(testing::DoubleNear(0.8808, 0x1p-8)));
  EXPECT_THAT(values_of(given.operands.lse),
              Each(testing::DoubleNear(std::log1p(std::exp(2)), 1e-5)));
}

TEST_P(LatentAttention, EveryCacheServesAMixedBatch) {
  for (const DType cache : {BF16, E4M3, U8}) {
    expect_right(LatentCase({.heads = 16, .page_size = 64, .cache = cache},
                            {{1, is_host() ? 70 : 700}, {5, 5}, {0, 9}, {2, 0}, {3, 2}, {2, 129}}));
  }
}

TEST_P(LatentAttention, AnyNumberOfHeads) {
  for (const int heads : {1, 20, 64, 65, 128}) {
    const int64_t keys = is_host() ? 20 : 450;
    expect_right(LatentCase({.heads = heads, .page_size = 16}, {{1, keys}, {4, keys / 2}}));
  }
}

TEST_P(LatentAttention, WorkIsSplitInEveryWay) {
  if (is_host()) GTEST_SKIP() << "only a GPU splits its work";
  const LatentAttentionSpec spec{.heads = 72, .latent_dim = 128, .rotary_dim = 0, .page_size = 32};
  // Among all blocks; among a few for each sequence; not at all; and by slices that end anywhere.
  expect_right(LatentCase(spec, {{1, 20000}}));
  for (const int batch : {5, 32, 64, 100})
    expect_right(LatentCase(spec, std::vector<Lengths>(batch, {1, 1000})));
  std::vector<Lengths> skewed;
  for (int rank = 1; rank <= 40; ++rank) skewed.push_back({rank % 3, 9000 / rank});
  expect_right(LatentCase(spec, skewed));
  expect_right(LatentCase(spec, {{300, 300}, {70, 900}}));
}

TEST_P(LatentAttention, OneGraphServesAllLengths) {
  LatentCase given(
      {.heads = 16, .page_size = 16, .portable = GetParam() == AttentionPath::GpuPortable},
      {{1, 300}, {1, 200}});
  const LatentAttentionOperands operands = copy_of(given.operands);
  const LatentAttentionPlan plan(stream(), given.spec);
  const Graph graph = stream().capture([&] { plan.execute(stream(), operands); });
  for (const auto& lengths : {std::vector<int64_t>{300, 200}, {1, 0}, {65, 200}}) {
    given.operands.key_lengths = integers(lengths);
    stream().copy_blocking(operands.key_lengths, given.operands.key_lengths);
    graph.launch(stream());
    given.operands.output = to_host(stream(), operands.output);
    given.operands.lse = to_host(stream(), operands.lse);
    EXPECT_LE(given.share_of_bound(), 1) << lengths[0];
  }
}

TEST_P(LatentAttention, ShortDecodeTakesEveryLengthOnEveryClusterSize) {
  if (GetParam() != AttentionPath::Gpu) GTEST_SKIP() << "only Hopper has clusters";
  for (const int keys : {1, 16, 17, 255, 257, 1032, 2033, 2048})
    expect_kernel(LatentCase({.heads = 16, .page_size = 16}, {{1, keys}}), "mla_cluster");
  for (const auto& [batch, most_keys] : {std::pair{7, 2048}, {15, 1024}, {30, 512}}) {
    std::vector<Lengths> lengths(batch);
    for (int i = 0; i < batch; ++i) lengths[i] = {i % 5 != 3, i == 2 ? 0 : most_keys >> i % 8};
    expect_kernel(LatentCase({.heads = 8, .page_size = 64}, lengths), "mla_cluster");
    ++lengths[0].keys;
    expect_kernel(LatentCase({.heads = 8, .page_size = 64}, lengths), "mla_576");
  }
}

TEST_P(LatentAttention, ShortDecodeTakesEveryShapeAndOption) {
  if (GetParam() != AttentionPath::Gpu) GTEST_SKIP() << "only Hopper has clusters";
  for (const LatentAttentionSpec& spec :
       {LatentAttentionSpec{.heads = 1, .page_size = 16, .causal = false},
        {.heads = 20, .page_size = 48, .dtype = F16},
        {.heads = 33, .rotary_dim = 0, .page_size = 128},
        {.heads = 120, .page_size = 32}}) {
    LatentCase given(spec, {{1, 77}, {1, 500}});
    given.operands.query_starts = {};
    given.operands.sinks = generate(F32, {spec.heads}, [](int64_t head) { return head % 7 - 1; });
    expect_kernel(given, "mla_cluster");
  }
}

TEST_P(LatentAttention, ShortDecodeReportsBadPagesAndLengths) {
  LatentCase page({.heads = 8, .page_size = 16}, {{1, 400}, {1, 40}});
  page.operands.max_query_length = 1;
  LatentCase length = page;
  page.operands.page_table = to_host(Context::host().create_stream(), page.operands.page_table);
  ints_in(page.operands.page_table)[19] = 1 << 30;
  EXPECT_THAT(faults_of(page), ElementsAre(Fault::PageId));
  length.operands.key_lengths = integers({401, -1});
  EXPECT_THAT(faults_of(length), ElementsAre(Fault::SequenceLength));
  EXPECT_THAT(values_of(length.operands.output), Each(0));
}

TEST_P(LatentAttention, ShortDecodeTakesNothingFromAWrongGuess) {
  LatentCase given(
      {.heads = 16, .page_size = 16, .portable = GetParam() == AttentionPath::GpuPortable},
      {{1, is_host() ? 70 : 700}, {1, 30}});
  given.operands.max_query_length = 1;
  const LatentAttentionPlan plan(stream(), given.spec);
  for (const auto member :
       {&LatentAttentionOperands::page_table, &LatentAttentionOperands::key_lengths,
        &LatentAttentionOperands::query_starts}) {
    const LatentAttentionOperands operands = copy_of(given.operands);
    run_after_late_write(stream(), operands.*member, [&] { plan.execute(stream(), operands); });
    LatentCase result = given;
    result.operands.output = to_host(stream(), operands.output);
    result.operands.lse = to_host(stream(), operands.lse);
    EXPECT_LE(result.share_of_bound(), 1);
  }
}

TEST_P(LatentAttention, BlockScalesNeedNotBePowersOfTwo) {
  LatentCase given({.heads = 4, .page_size = 16, .cache = U8}, {{1, 100}});
  auto* bytes = static_cast<uint8_t*>(given.operands.cache.data);
  for (int64_t slot = 0; slot < given.operands.cache.size() / 656; ++slot)
    encode(F32, Values{0.3, 1.1, 0.77, 0.011}, bytes + 656 * slot + 512);
  given.operands.scale = 0.01F;
  expect_right(given);
}

TEST_P(LatentAttention, BadPagesAndLengthsAreFaults) {
  for (const DType cache : {BF16, U8}) {
    const LatentAttentionSpec spec{.heads = 8, .page_size = 16, .cache = cache};
    LatentCase page(spec, {{1, 100}, {2, 40}}), length = page;
    page.operands.page_table = to_host(Context::host().create_stream(), page.operands.page_table);
    ints_in(page.operands.page_table)[2] = 1 << 30;
    EXPECT_THAT(faults_of(page), ElementsAre(Fault::PageId));
    length.operands.key_lengths = integers({101, -1});
    EXPECT_THAT(faults_of(length), ElementsAre(Fault::SequenceLength));
    EXPECT_THAT(values_of(length.operands.output), Each(0));
  }
}

TEST_P(LatentAttention, ListsOfSlots) {
  for (const DType cache : {BF16, E4M3, U8}) {
    LatentCase given({.heads = is_host() ? 2 : 128,
                      .max_context = 300,
                      .page_size = 64,
                      .cache = cache,
                      .sparse = true},
                     {{6, 400}});
    EXPECT_THAT(faults_of(given), IsEmpty());
    EXPECT_THAT(values_of(given.operands.output.slice(0, 4, 5)), Each(0));
    EXPECT_THAT(values_of(given.operands.lse.slice(0, 4, 5)), Each(-INFINITY));
  }
  expect_right(
      SparseCase({.query_heads = 20, .kv_heads = 1, .head_dim = 256, .max_context = 300}, 16, 6));
  expect_right(SparseCase({8, 2, 128, 0, 70, BF16, E4M3}, 0, is_host() ? 6 : 500));
}

TEST_P(LatentAttention, BadSlotsAreFaultsUnlessTheyArePastTheirList) {
  const auto try_bad_lists = [&](auto given) {
    for (const int bad : {-2, 1 << 30, INT32_MIN}) {
      ints_in(given.operands.slots)[90] = bad;
      given.operands.list_lengths = {};
      EXPECT_THAT(faults_of(given), ElementsAre(Fault::PageId));
      given.operands.list_lengths = integers({90, 0});
      EXPECT_THAT(faults_of(given), IsEmpty());
    }
    given.operands.list_lengths = integers({101, 100});
    EXPECT_THAT(faults_of(given), ElementsAre(Fault::SequenceLength));
  };
  try_bad_lists(
      LatentCase({.heads = 4, .max_context = 100, .page_size = 4, .sparse = true}, {{2, 50}}));
  try_bad_lists(
      SparseCase({.query_heads = 4, .kv_heads = 2, .head_dim = 64, .max_context = 100}, 4, 2));
}

TEST(LatentChecks, BadSpecsAndOperandsAreRefusedByName) {
  const Stream host = Context::host().create_stream();
  const LatentCase good({.heads = 2, .page_size = 16}, {{1, 5}});
  const auto with = [&](const std::function<void(LatentCase&)>& spoil) {
    return [&host, &good, spoil] {
      LatentCase bad = good;
      spoil(bad);
      LatentAttentionPlan(host, bad.spec).execute(host, bad.operands);
    };
  };
  EXPECT_THAT(with([](auto& c) { c.spec.latent_dim = 520; }), refuses("latent_dim: expected"));
  EXPECT_THAT(with([](auto& c) { c.spec.rotary_dim = 4; }), refuses("rotary_dim: expected"));
  EXPECT_THAT(with([](auto& c) { c.spec.page_size = 0; }), refuses("page_size: expected a power"));
  EXPECT_THAT(with([](auto& c) { c.spec.cache = U8, c.spec.dtype = F16; }),
              refuses("u8 only for bf16"));
  EXPECT_THAT(with([](auto& c) { c.spec.cache = U8; }),
              refuses("cache: expected u8[pages, 16, 656]"));
  EXPECT_THAT(with([](auto& c) { c.spec.max_tokens = c.spec.max_context = 1 << 20; }),
              refuses("max_context: expected"));
  EXPECT_THAT(with([](auto& c) { c.spec.sparse = true; }),
              refuses("page_table: expected none with sparse"));
  EXPECT_THAT(with([](auto& c) { c.operands.scale = {}; }), refuses("scale: expected the model's"));
  EXPECT_THAT(with([](auto& c) { c.operands.cache_scale = 2; }),
              refuses("cache_scale: expected 1"));

  SparseCase odd({.query_heads = 1, .kv_heads = 1, .head_dim = 8, .max_context = 4}, 4, 1);
  odd.operands.key = odd.operands.key.slice(1, 0, 3);
  odd.operands.value = odd.operands.value.slice(1, 0, 3);
  EXPECT_THAT([&] { SparseAttentionPlan(host, odd.spec).execute(host, odd.operands); },
              refuses("key: expected a page size that is a power of two"));
}

using LatentKernels = OnEveryCard;
SLUICE_ON_EVERY_CARD(LatentKernels);

TEST_P(LatentKernels, CompileWithNoWarning) {
  const DeviceProperties& device = GetParam();
  const auto expect_clean = [&](const auto& spec) {
    expect_clean_builds(
        attention::kernels(attention::choose_schedule(attention::core_spec(spec), device),
                           spec.dtype),
        device);
  };
  expect_clean(LatentAttentionSpec{.heads = 128, .page_size = 64});
  expect_clean(LatentAttentionSpec{.heads = 128, .page_size = 64, .sparse = true});
  expect_clean(LatentAttentionSpec{.heads = 128, .page_size = 64, .cache = U8, .sparse = true});
  expect_clean(LatentAttentionSpec{.heads = 16, .page_size = 16, .cache = E4M3});
  expect_clean(SparseAttentionSpec{.query_heads = 8, .kv_heads = 2, .head_dim = 128});
  KernelList short_decodes(device);
  for (const int rotary_dim : {0, 64}) {
    const LatentAttentionSpec spec{.heads = 16, .rotary_dim = rotary_dim, .page_size = 64};
    (void)attention::LatentDecode::if_possible(attention::core_spec(spec), short_decodes);
  }
  EXPECT_EQ(short_decodes.own.size(), device.compute_capability == 90 ? 2 : 0);
  expect_clean_builds(short_decodes.own, device);
  EXPECT_NO_THROW(LatentWritePlan::precompile({.heads = 16, .cache = U8}, device));
  EXPECT_NO_THROW(LatentWritePlan::precompile({.heads = 16, .plain_dim = 128}, device));
  EXPECT_NO_THROW(LatentGatherPlan::precompile({.page_size = 64, .cache = U8}, device));
  EXPECT_NO_THROW(HeadLinearPlan::precompile({WeightFormat::FP8Block, 16, 128, 512, true}, device));
  EXPECT_NO_THROW(IndexerWritePlan::precompile({64}, device));
  EXPECT_NO_THROW(IndexerScoresPlan::precompile({64, 128, 64}, device));
  EXPECT_NO_THROW(TopKPlan::precompile({2048, 1, 1 << 20}, device));
}

}  // namespace
}  // namespace sluice::latent_attention_test
