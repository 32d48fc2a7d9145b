// What an operand table promises, for every row of every plan's.

#include <cmath>
#include <set>

#include "plan/samples.hpp"
#include "runtime/support/foreign.hpp"
#include "support/vectors.hpp"

namespace sluice::test {
namespace {

using Kind = OperandInfo::Kind;

SLUICE_ON_TARGETS(Contract, Target::kHost, Target::kGpu);
SLUICE_ON_ALL(Ownership);

TEST_P(Contract, TheSamplesHaveEveryOperandOfEveryPlan) {
  std::set<std::string> all, given, plans;
  for (const Sample& sample : all_samples(stream(), GetParam())) {
    plans.insert(sample.plan_name);
    EXPECT_EQ(sample.description == "fp64 reference", is_host()) << sample.description;
    for (const OperandInfo& row : *sample.table) {
      if (row.kind <= Kind::Matrix) all.insert(sample.plan_name + row.name);
    }
    sample.for_each_view(sample.operands, [&](const OperandInfo& row, const TensorView&) {
      given.insert(sample.plan_name + row.name);
    });
  }
  EXPECT_EQ(given, all);
  EXPECT_EQ(plans.size(), 33);
}

TEST_P(Contract, EachKindOfBadOperandIsRefusedByNameAndNothingIsWritten) {
  for (const Sample& sample : all_samples(stream(), GetParam())) {
    const auto before = sample.outputs(stream(), sample.operands);
    const auto expect_refused = [&](const OperandInfo& row, const char* mistake,
                                    const std::function<void(void*)>& spoil,
                                    ErrorCode code = kInvalidArgument) {
      const Sample::Operands bad = sample.copy();
      spoil(bad.get());
      EXPECT_THAT([&] { sample.execute(stream(), bad); },
                  testing::AllOf(fails_with(code, row.name), fails_with(code, ": expected ")))
          << sample.plan_name << " with " << mistake;
    };
    for (const OperandInfo& row : *sample.table) {
      if (row.kind == Kind::Weight)
        expect_refused(row, "none",
                       [&](void* bad) { row.in<PackedWeight>(bad) = PackedWeight(nullptr); });
      if (row.kind == Kind::Bank)
        expect_refused(row, "none",
                       [&](void* bad) { row.in<PackedBank>(bad) = PackedBank(nullptr); });
      if (row.form != "any number") {
        if (row.kind == Kind::Float)
          expect_refused(row, "NaN", [&](void* bad) { row.in<float>(bad) = NAN; });
        if (row.kind == Kind::MaybeFloat)
          expect_refused(row, "NaN", [&](void* bad) { row.in<std::optional<float>>(bad) = NAN; });
      }
      if (row.kind > Kind::Matrix) continue;
      const auto view_in = [&](void* operands) -> TensorView& {
        return row.kind == Kind::Matrix ? row.in<MatrixView>(operands).codes
                                        : row.in<TensorView>(operands);
      };
      const TensorView good = view_in(sample.operands.get());
      if (!good.is_set()) continue;
      const auto with = [&](const char* mistake, const std::function<void(TensorView&)>& spoil,
                            ErrorCode code = kInvalidArgument) {
        expect_refused(
            row, mistake, [&](void* bad) { spoil(view_in(bad)); }, code);
      };
      with("another type", [](TensorView& view) { view.dtype = DType::E5M2; });
      with("a null pointer", [](TensorView& view) { view.data = nullptr; });
      with("no strides", [](TensorView& view) { view.strides = {}; });
      with("a negative extent", [](TensorView& view) { view.shape[0] = -1; });
      with(
          "another device", [](TensorView& view) { view.device = Device::cuda(7); },
          ErrorCode::ContextMismatch);
      if (row.is_required) with("none", [](TensorView& view) { view = {}; });
      if (row.is_written) with("read-only memory", [](TensorView& view) { view.read_only = true; });
      if (good.size() > 1)
        with("gaps in a row", [](TensorView& view) { view.strides[view.rank() - 1] = 2; });
      if (good.shape[0] > 1)
        with("a negative stride", [](TensorView& view) { view.strides[0] = -16; });
      if (row.kind == Kind::Matrix) continue;
      with("a misaligned address",
           [](TensorView& view) { view.data = static_cast<char*>(view.data) + 1; });
      if (row.form.find("...") == std::string::npos) {
        with("six axes", [](TensorView& view) {
          view = view.reshape({1, 1, 1, 1, 1, view.size()});
        });
      }
    }
    EXPECT_EQ(sample.outputs(stream(), sample.operands), before) << sample.plan_name;
  }
}

TEST_P(Contract, AnOutputOverlapsAnotherOperandOnlyWhereItsHelpSaysSo) {
  for (const Sample& sample : all_samples(stream(), GetParam())) {
    sample.for_each_view(sample.operands, [&](const OperandInfo& written,
                                              const TensorView& output) {
      if (!written.is_written || written.kind == Kind::Matrix) return;
      sample.for_each_view(sample.operands, [&](const OperandInfo& row, const TensorView& other) {
        if (&row == &written) return;
        const Sample::Operands moved = sample.copy();
        written.in<TensorView>(moved.get()).data = other.data;
        const size_t twins = written.help.find("It may be");
        if (twins != std::string::npos && output.shape == other.shape &&
            written.help.find(" " + row.name + " ", twins) != std::string::npos) {
          EXPECT_NO_THROW(sample.execute(stream(), moved)) << sample.plan_name << " " << row.name;
        } else {
          EXPECT_THAT([&] { sample.execute(stream(), moved); },
                      refuses("expected memory of its own"))
              << sample.plan_name << " " << written.name << " " << output << " on " << row.name;
        }
      });
    });
  }
}

TEST_P(Contract, IndicesOf64BitsGiveTheSameResults) {
  for (const Sample& sample : all_samples(stream(), GetParam())) {
    const Sample::Operands narrow = sample.with_own_outputs(stream());
    const Sample::Operands wide = sample.with_own_outputs(stream());
    const auto convert = [&]<class From, class To>(From, To) {
      sample.for_each_view(wide, [&](const OperandInfo& row, TensorView& view) {
        if (!row.form.starts_with("index")) return;
        const std::vector<From> values = fetch_vector<From>(stream(), view);
        view = device_vector(stream(), std::vector<To>(values.begin(), values.end()))
                   .reshape(view.shape);
      });
    };
    convert(int32_t{}, int64_t{});
    sample.execute(stream(), narrow);
    stream().capture([&] { sample.execute(stream(), wide); }).launch(stream());
    convert(int64_t{}, int32_t{});
    EXPECT_EQ(sample.outputs(stream(), wide), sample.outputs(stream(), narrow)) << sample.plan_name;
  }
}

TEST_P(Contract, AnIndexPast32BitsIsAFaultAndIsLeftAsItWas) {
  using Longs = std::vector<int64_t>;
  constexpr int64_t kHuge = (int64_t{1} << 32) + 1;
  const AdvancePlan plan(stream(), {.page_size = 4, .poll_faults = true});
  const auto longs = [&](const Longs& values) { return device_vector(stream(), values); };
  const AdvanceOperands operands{longs({0, 1, 2, 3}),
                                 longs({5, -7, kHuge, -7, 6, -7}).reshape({3, 2}).slice(1, 0, 1),
                                 longs({1, 0, kHuge}), longs({9, 9, 9}), longs({kHuge, 9, 9})};
  plan.execute(stream(), operands);
  EXPECT_EQ(fetch_vector<int64_t>(stream(), operands.slots), (Longs{21, -1, -1}));
  EXPECT_EQ(fetch_vector<int64_t>(stream(), operands.lengths), (Longs{2, 1, kHuge}));
  EXPECT_THAT(plan.status().take_blocking(),
              testing::ElementsAre(Fault::PageId, Fault::SequenceLength));
}

TEST_P(Ownership, AGraphKeepsEveryOperandAliveAndThenLetsGo) {
  may_leak = true;
  for (const Sample& sample : all_samples(stream(), GetParam())) {
    const auto held = std::make_shared<int>(0);
    Sample::Operands operands = sample.copy();
    sample.for_each_view(operands, [&](const OperandInfo&, TensorView& view) {
      ++*held;
      view = as_foreign(view, [held] { --*held; });
    });
    const int all = *held;
    std::optional graph = stream().capture([&] { sample.execute(stream(), operands); });
    operands.reset();
    context().synchronize();
    EXPECT_EQ(*held, all) << sample.plan_name;
    graph->launch(stream());
    graph.reset();
    context().synchronize();
    EXPECT_EQ(*held, 0) << sample.plan_name;
  }
}

}  // namespace
}  // namespace sluice::test
