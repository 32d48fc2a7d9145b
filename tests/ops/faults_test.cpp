// What only the device can see is raised by default, by every plan and at every chance.

#include <cmath>

#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/vectors.hpp"

namespace sluice::test::faults {
namespace {

using enum DType;
using testing::ElementsAre;

/// A call whose operands hold a bad value. Its operands are all made, so it does not synchronise.
struct BadCall {
  std::function<void(const Stream&)> execute;
  Status status;
};

template <class Plan, class... Operands>
BadCall bad_call(const Plan& plan, const Operands&... operands) {
  return {[=](const Stream& stream) { plan.execute(stream, operands...); }, plan.status()};
}

struct BadCalls {
  const Stream& stream;
  bool polls = false;

  [[nodiscard]] TensorView all(DType dtype, const Dims& shape, double value = 1) const {
    return to_device(stream, filled(dtype, shape, value));
  }
  [[nodiscard]] TensorView ints(const std::vector<int>& values) const {
    return device_vector(stream, values);
  }
  [[nodiscard]] PackedBank bank(int64_t n, Gating gating = Gating::None) const {
    return pack_bank(stream, std::vector(2, MatrixView{.codes = filled(BF16, {n, 64}, 1)}),
                     {.gating = gating});
  }

  /// One sequence, in a table of 8 pages of 16.
  [[nodiscard]] BadCall attention(int queries, int keys, int page) const {
    return bad_call(
        AttentionPlan(stream, {1, 1, 64, 3, 1, 64, 16, BF16, {}, true, 0, 0, false, polls}),
        AttentionOperands{.query = all(BF16, {queries, 1, 64}),
                          .key = all(BF16, {1, 16, 1, 64}),
                          .value = all(BF16, {1, 16, 1, 64}),
                          .output = all(BF16, {queries, 1, 64}),
                          .query_starts = ints({0, queries}),
                          .page_table = ints(std::vector(8, page)).reshape({1, 8}),
                          .key_lengths = ints({keys}),
                          .max_query_length = 1});
  }
  [[nodiscard]] BadCall cache_write(int slot, double value) const {
    return bad_call(CacheWritePlan(stream, {0, 1, 16, BF16, E4M3, 0, false, polls}),
                    CacheWriteOperands{.key = all(BF16, {1, 1, 16}),
                                       .value = all(BF16, {1, 1, 16}, value),
                                       .key_cache = all(E4M3, {4, 1, 16}),
                                       .value_cache = all(E4M3, {4, 1, 16}),
                                       .slots = ints({slot})});
  }
  [[nodiscard]] BadCall page_copy(const std::vector<int>& from, const std::vector<int>& to) const {
    return bad_call(
        PageCopyPlan(stream, {1, 1, 16, BF16, polls}),
        PageCopyOperands{all(BF16, {4, 1, 1, 16}), all(BF16, {4, 1, 1, 16}), ints(from), ints(to)});
  }
  [[nodiscard]] BadCall advance() const {
    return bad_call(
        AdvancePlan(stream, {1, polls}),
        AdvanceOperands{ints({0, 1}), ints({0}).reshape({1, 1}), ints({1}), ints({0}), ints({0})});
  }
  [[nodiscard]] BadCall moe() const {
    const MoeOperands operands{.input = all(BF16, {1, 64}),
                               .ids = ints({2}).reshape({1, 1}),
                               .weights = all(F32, {1, 1}),
                               .gate_up = bank(128, Gating::Halves),
                               .down = bank(64),
                               .output = all(BF16, {1, 64})};
    return bad_call(MoePlan(stream, {.gate_up = operands.gate_up.spec(),
                                     .down = operands.down.spec(),
                                     .top_k = 1,
                                     .max_tokens = 1,
                                     .poll_faults = polls}),
                    operands);
  }
  [[nodiscard]] GroupedOperands grouped() const {
    return {.input = all(BF16, {1, 64}), .bank = bank(64), .output = all(BF16, {1, 64})};
  }
  [[nodiscard]] BadCall indexed() const {
    const GroupedOperands operands = grouped();
    return bad_call(
        IndexedPlan(stream, {.bank = operands.bank.spec(), .max_groups = 1, .poll_faults = polls}),
        ints({2}), operands);
  }
  [[nodiscard]] BadCall variable(int rows, int offset) const {
    const GroupedOperands operands = grouped();
    return bad_call(VariablePlan(stream, {operands.bank.spec(), 1, 1, 1, {}, {}, false, polls}),
                    RowGroups{ints({0}), ints({rows}), ints({offset})}, operands);
  }
  [[nodiscard]] BadCall sample(double logit, double temperature = 1, double top_p = 1) const {
    return bad_call(SamplePlan(stream, {9000, BF16, polls}),
                    SampleOperands{.logits = all(BF16, {1, 9000}, logit),
                                   .seeds = device_vector<int64_t>(stream, {1}),
                                   .temperature = all(F32, {1}, temperature),
                                   .top_p = all(F32, {1}, top_p),
                                   .tokens = ints({0})});
  }
  [[nodiscard]] BadCall embedding(int id, int64_t k) const {
    return bad_call(EmbeddingPlan(stream, {.poll_faults = polls}),
                    EmbeddingOperands{{.codes = all(BF16, {2, k})}, ints({id}), all(BF16, {1, k})});
  }
  [[nodiscard]] BadCall select_rows(int index) const {
    return bad_call(SelectRowsPlan(stream, {I32, polls}),
                    SelectRowsOperands{ints({7, 8}), ints({index}), ints({0})});
  }
  /// With the scale that allocating gives.
  [[nodiscard]] BadCall rms_norm(WeightFormat format, ScaleSpan span) const {
    const RmsNormPlan plan(
        stream, {.k = 64, .max_rows = 1, .format = format, .span = span, .poll_faults = polls});
    return bad_call(plan, RmsNormOperands{.input = all(BF16, {1, 64}),
                                          .quantized_output = plan.allocate_quantized_output(1)});
  }
  [[nodiscard]] BadCall quantize(WeightFormat format, ScaleSpan span) const {
    const QuantizePlan plan(stream, {format, 64, 1, BF16, span, false, {}, true, polls});
    return bad_call(plan, QuantizeOperands{all(BF16, {1, 64}), plan.allocate_output(1)});
  }
};

auto raises(const std::string& plan, Fault fault) {
  return testing::Throws<Error>(testing::AllOf(
      testing::Property(&Error::code, ErrorCode::PlanFault),
      testing::Property(&Error::what,
                        testing::AllOf(testing::StartsWith(plan),
                                       testing::HasSubstr(std::string(name(fault)))))));
}

class Faults : public OnEveryContext {
 protected:
  [[nodiscard]] BadCall bad_index() const { return BadCalls{stream()}.select_rows(2); }
  static auto raises_bad_index() { return raises("SelectRowsPlan", Fault::RowIndex); }
  /// As another library would wait: unseen by Sluice.
  static void let_work_end(const Stream& stream) {
    for (const Event end = stream.record(); !end.is_done();) {
    }
  }
};
SLUICE_ON_EVERY_CONTEXT(Faults);

TEST_P(Faults, EachIsRaisedOnceUnlessItsPlanIsPolled) {
  using enum Fault;
  using enum WeightFormat;
  for (const bool polls : {false, true}) {
    const BadCalls bad{stream(), polls};
    const std::tuple<const char*, Fault, BadCall> cases[] = {
        {"AttentionPlan", SequenceLength, bad.attention(1, 100, 0)},
        {"AttentionPlan", SequenceLength, bad.attention(3, 10, 0)},
        {"AttentionPlan", PageId, bad.attention(1, 10, 1)},
        {"CacheWritePlan", PageId, bad.cache_write(4, 1)},
        {"CacheWritePlan", Saturation, bad.cache_write(0, -468)},
        {"PageCopyPlan", PageId, bad.page_copy({4}, {0})},
        {"PageCopyPlan", PageConflict, bad.page_copy({0, 1}, {1, 2})},
        {"PageCopyPlan", PageConflict, bad.page_copy({0, 1}, {2, 2})},
        {"AdvancePlan", SequenceLength, bad.advance()},
        {"MoePlan", MatrixIndex, bad.moe()},
        {"IndexedPlan", MatrixIndex, bad.indexed()},
        {"VariablePlan", RowCount, bad.variable(2, 0)},
        {"VariablePlan", RowOffset, bad.variable(1, 1)},
        {"SamplePlan", NoDistribution, bad.sample(NAN)},
        {"SamplePlan", NoDistribution, bad.sample(-INFINITY)},
        {"SamplePlan", NoDistribution, bad.sample(0, NAN)},
        {"SamplePlan", NoDistribution, bad.sample(0, 1, NAN)},
        {"EmbeddingPlan", RowIndex, bad.embedding(2, 64)},
        {"EmbeddingPlan", RowIndex, bad.embedding(-2, 3)},
        {"SelectRowsPlan", RowIndex, bad.select_rows(-2)},
        {"RmsNormPlan", Scale, bad.rms_norm(NVFP4, ScaleSpan::Row)},
        {"RmsNormPlan", Scale, bad.rms_norm(FP8, ScaleSpan::Tensor)},
        {"QuantizePlan", Scale, bad.quantize(NVFP4, ScaleSpan::Row)},
        {"QuantizePlan", Scale, bad.quantize(FP8, ScaleSpan::Tensor)}};
    for (const auto& [plan, fault, call] : cases) {
      call.execute(stream());
      if (!polls) {
        EXPECT_THAT([&] { stream().synchronize(); }, raises(plan, fault));
      }
      EXPECT_NO_THROW(context().synchronize()) << plan;
      EXPECT_THAT(call.status.take_blocking(), ElementsAre(fault)) << plan;
    }
  }
}

TEST_P(Faults, PaddingAndValuesAtTheirLimitsAreNone) {
  const BadCalls good{stream()};
  for (const BadCall& call :
       {good.attention(1, 64, 0), good.cache_write(-1, 1000), good.cache_write(3, 464),
        good.page_copy({0, 0, 0, 1, 2}, {1, 1, 2, -1, 2}), good.sample(INFINITY, INFINITY),
        good.embedding(-1, 64), good.embedding(-1, 3), good.select_rows(-1)}) {
    call.execute(stream());
    EXPECT_NO_THROW(stream().synchronize());
  }
}

TEST_P(Faults, EveryWaitRaises) {
  const BadCall call = bad_index();
  const TensorView word = stream().allocate(I32, {1});
  stream().fill(word, 0);
  const PinnedBuffer mailbox = context().allocate_pinned(I32, {1});
  const std::function<void()> waits[] = {[&] { context().synchronize(); },
                                         [&] { stream().record().synchronize(); },
                                         [&] { to_host(stream(), word); },
                                         [&] {
                                           stream().copy(mailbox, word);
                                           std::ignore = mailbox.wait_for<int>();
                                         }};
  for (const auto& wait : waits) {
    call.execute(stream());
    EXPECT_THAT(wait, raises_bad_index());
  }
}

TEST_P(Faults, ALaterCallThatSeesOneRaisesItAndEnqueuesNothing) {
  const BadCall call = bad_index();
  const TensorView rows = device_vector<int>(stream(), {0, 9});
  const SelectRowsPlan other(stream(), {I32});
  const auto overwrite = [&] {
    other.execute(stream(), {rows.slice(0, 0, 1), rows.slice(0, 0, 1), rows.slice(0, 1, 2)});
  };
  const Graph graph = stream().capture(overwrite);
  for (const std::function<void()>& later :
       {std::function<void()>(overwrite), {[&] { graph.launch(stream()); }}}) {
    call.execute(stream());
    let_work_end(stream());
    EXPECT_THAT(later, raises_bad_index());
    EXPECT_THAT(fetch_vector<int>(stream(), rows), ElementsAre(0, 9));
  }
}

TEST_P(Faults, OnlyTheStreamsThatRanThePlanHearIt) {
  const Stream bystander = context().create_stream();
  const Stream replayer = context().create_stream();
  // The graph outlives its plan, which is even made in the capture.
  const SelectRowsOperands operands{device_vector<int>(stream(), {7}),
                                    device_vector<int>(stream(), {1}), stream().allocate(I32, {1})};
  const Graph graph =
      stream().capture([&] { SelectRowsPlan(stream(), {I32}).execute(stream(), operands); });
  for (int replay = 0; replay < 2; ++replay) {
    graph.launch(replayer);
    let_work_end(replayer);
    EXPECT_NO_THROW(bystander.synchronize());
    EXPECT_THAT([&] { replayer.synchronize(); }, raises_bad_index());
  }
}

TEST_P(Faults, OneOutlivesItsPlan) {
  bad_index().execute(stream());
  EXPECT_THAT([&] { stream().synchronize(); }, raises_bad_index());
}

TEST_P(Faults, OneThatWasTakenIsNotRaised) {
  const BadCall call = bad_index();
  call.execute(stream());
  EXPECT_THAT([&] { call.status.check_blocking(); }, refuses("SelectRowsPlan: work was skipped"));
  EXPECT_NO_THROW(context().synchronize());
}

TEST_P(Faults, MorePlansThanAPageOfFlagsKeepTheirsApart) {
  std::vector<SelectRowsPlan> plans;
  while (plans.size() < 600) plans.emplace_back(stream(), SelectRowsSpec{I32});
  const BadCall call = bad_index();
  call.execute(stream());
  EXPECT_THAT([&] { stream().synchronize(); },
              testing::ThrowsMessage<Error>(testing::Not(testing::HasSubstr(";"))));
}

}  // namespace
}  // namespace sluice::test::faults
