#include <numeric>

#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/vectors.hpp"

namespace sluice::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;
using Ints = std::vector<int>;

class Advance : public OnEveryContext {
 protected:
  [[nodiscard]] AdvanceOperands operands_of(const Ints& starts, const Ints& table,
                                            const Ints& lengths, int tokens) const {
    const int64_t sequences = std::ssize(lengths);
    return {device_vector(stream(), starts),
            device_vector(stream(), table).reshape({sequences, std::ssize(table) / sequences}),
            device_vector(stream(), lengths), device_vector(stream(), Ints(tokens, 99)),
            device_vector(stream(), Ints(tokens, 99))};
  }
  [[nodiscard]] Ints fetch(const TensorView& view) const {
    return fetch_vector<int>(stream(), view);
  }
};
SLUICE_ON_EVERY_CONTEXT(Advance);

TEST_P(Advance, PlacesAMixedBatchWithEmptySequencesAndSpareRows) {
  const AdvancePlan plan(stream(), {.page_size = 4});
  const auto operands = operands_of({1, 4, 4, 5, 5}, {7, 2, -1, -1, 5, 0, 9, 9}, {3, 0, 6, 8}, 6);
  plan.execute(stream(), operands);
  EXPECT_THAT(fetch(operands.positions), ElementsAre(0, 3, 4, 5, 6, 0));
  EXPECT_THAT(fetch(operands.slots), ElementsAre(-1, 31, 8, 9, 2, -1));
  EXPECT_THAT(fetch(operands.lengths), ElementsAre(6, 0, 7, 8));
  EXPECT_THAT(plan.status().take_blocking(), IsEmpty());
}

TEST_P(Advance, TakesBackRejectedTokensBeforeItPlacesNewOnes) {
  const AdvancePlan plan(stream(), {.page_size = 4, .poll_faults = true});
  auto operands = operands_of({0, 3, 3, 4}, {7, 2, 1, 3, 5, 0}, {8, 5, 2}, 4);
  operands.rejected = device_vector(stream(), Ints{5, 1, 2});
  plan.execute(stream(), operands);
  EXPECT_THAT(fetch(operands.positions), ElementsAre(3, 4, 5, 0));
  EXPECT_THAT(fetch(operands.slots), ElementsAre(31, 8, 9, 20));
  EXPECT_THAT(fetch(operands.lengths), ElementsAre(6, 4, 1));
  EXPECT_THAT(plan.status().take_blocking(), IsEmpty());

  operands.rejected = device_vector(stream(), Ints{7, -1, 0});
  plan.execute(stream(), operands);
  EXPECT_THAT(fetch(operands.slots), ElementsAre(-1, -1, -1, 21));
  EXPECT_THAT(fetch(operands.lengths), ElementsAre(6, 4, 2));
  EXPECT_THAT(plan.status().take_blocking(), ElementsAre(Fault::SequenceLength));
}

TEST_P(Advance, APageMayBeAnyMultipleOf16) {
  const AdvancePlan plan(stream(), {.page_size = 48, .poll_faults = true});
  constexpr int kLastPage = INT32_MAX / 48;  // Only 32 of its slots are under 2^31.
  const auto operands = operands_of({0, 2, 4}, {7, 2, kLastPage, 0}, {47, 31}, 4);
  plan.execute(stream(), operands);
  EXPECT_THAT(fetch(operands.slots), ElementsAre(7 * 48 + 47, 2 * 48, INT32_MAX, -1));
  EXPECT_THAT(plan.status().take_blocking(), ElementsAre(Fault::PageId));
}

TEST_P(Advance, DraftsOfATreeTakeSlotsInOrderAndPositionsByDepth) {
  const AdvancePlan plan(stream(), {.page_size = 16, .poll_faults = true});
  // A whole tree, a part of one, and a prompt that is longer than any.
  auto operands = operands_of({0, 4, 7, 12}, {0, 1, 2}, {5, 1, 0}, 12);
  operands.draft_parents =
      device_vector(stream(), Ints{-1, -1, 1, -1, -1, 99, -1, -1, -1}).reshape({3, 3});
  plan.execute(stream(), operands);
  EXPECT_THAT(fetch(operands.positions), ElementsAre(5, 6, 6, 7, 1, 2, 2, 0, 1, 2, 3, 4));
  EXPECT_THAT(fetch(operands.slots), ElementsAre(5, 6, 7, 8, 17, 18, 19, 32, 33, 34, 35, 36));
  EXPECT_THAT(plan.status().take_blocking(), IsEmpty());

  operands = operands_of({0, 4}, {0}, {0}, 4);
  operands.draft_parents = device_vector(stream(), Ints{-2, 1, 1}).reshape({1, 3});
  plan.execute(stream(), operands);
  EXPECT_THAT(fetch(operands.positions), ElementsAre(0, 1, 1, 2));
  EXPECT_THAT(plan.status().take_blocking(), ElementsAre(Fault::RowIndex));
}

TEST_P(Advance, AReplayedGraphGoesOnUntilTheTableIsFull) {
  constexpr int kSequences = 700;
  Ints starts(kSequences + 1);
  Ints table(2 * kSequences);
  std::iota(starts.begin(), starts.end(), 0);
  std::iota(table.begin(), table.end(), 0);
  const AdvancePlan plan(stream(), {.page_size = 2, .poll_faults = true});
  const auto operands = operands_of(starts, table, Ints(kSequences), kSequences);
  const Graph graph = stream().capture([&] { plan.execute(stream(), operands); });
  for (int position = 0; position < 4; ++position) {
    graph.launch(stream());
    Ints slots(kSequences);
    for (int i = 0; i < kSequences; ++i) slots[i] = 4 * i + position;
    EXPECT_EQ(fetch(operands.slots), slots);
    EXPECT_THAT(fetch(operands.positions), Each(position));
  }
  EXPECT_THAT(plan.status().take_blocking(), IsEmpty());
  graph.launch(stream());
  EXPECT_THAT(fetch(operands.slots), Each(-1));
  EXPECT_THAT(fetch(operands.lengths), Each(4));
  EXPECT_THAT(plan.status().take_blocking(), ElementsAre(Fault::SequenceLength));
}

TEST_P(Advance, BadValuesAreSkippedAndReported) {
  const AdvancePlan plan(stream(), {.page_size = 4, .poll_faults = true});
  const auto expect = [&](const AdvanceOperands& operands, const Ints& slots, const Ints& lengths,
                          Fault fault) {
    plan.execute(stream(), operands);
    EXPECT_EQ(fetch(operands.slots), slots);
    EXPECT_EQ(fetch(operands.lengths), lengths);
    EXPECT_THAT(plan.status().take_blocking(), ElementsAre(fault));
  };
  for (const Ints& starts : {Ints{0, 2, 1}, {0, 1, 3}, {-1, 1, 2}}) {
    expect(operands_of(starts, {0, 1}, {1, 1}, 2), {-1, -1}, {1, 1}, Fault::SequenceLength);
  }
  expect(operands_of({0, 1, 2}, {0, 1}, {-1, 1}, 2), {-1, 5}, {-1, 2}, Fault::SequenceLength);
  for (const int page : {-1, 1 << 29}) {
    expect(operands_of({0, 1, 2}, {page, 1}, {1, 1}, 2), {-1, 5}, {2, 2}, Fault::PageId);
  }
}

TEST_P(Advance, RefusesWhatBreaksItsContract) {
  const auto refused = [](const char* text) {
    return fails_with(ErrorCode::InvalidArgument, text);
  };
  EXPECT_THAT([&] { AdvancePlan(stream(), {12}); }, refused("page_size: expected"));
  const AdvancePlan plan(stream(), {4});
  AdvanceOperands operands = operands_of({0, 1}, {0, 1}, {0, 0}, 2);
  const auto run = [&] { plan.execute(stream(), operands); };
  EXPECT_THAT(run, refused("query_starts: expected i32, u32 or i64[3], got i32[2]"));
  operands = operands_of({0, 1, 2}, {0, 1}, {0, 0}, 2);
  operands.slots = operands.lengths;
  EXPECT_THAT(run, refused("slots: expected memory of its own, got memory that overlaps lengths"));
}

}  // namespace
}  // namespace sluice::test
