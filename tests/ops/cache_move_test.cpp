#include "support/contexts.hpp"
#include "support/expect_error.hpp"
#include "support/vectors.hpp"

namespace sluice::cache_move_test {
namespace {

using namespace test;
using testing::ElementsAre;
using testing::IsEmpty;
using Ints = std::vector<int>;

class CacheMove : public OnEveryContext {
 protected:
  static constexpr int kSlots = 8;

  /// Moves within a latent cache whose every token holds its slot. Returns where each came from.
  Values origins_after(const Ints& slots, const Ints& paths, const Ints& starts = {}) {
    plan_.emplace(stream(), CacheMoveSpec{.head_dim = 8, .poll_faults = true});
    const TensorView cache =
        to_device(stream(), generate(DType::BF16, {2, 4, 8}, [](int64_t i) { return i / 8; }));
    plan_->execute(
        stream(),
        {.key_cache = cache,
         .slots = device_vector(stream(), slots),
         .path = device_vector(stream(), paths).reshape({2, std::ssize(paths) / 2}),
         .query_starts = starts.empty() ? TensorView{} : device_vector(stream(), starts)});
    return values_of(to_host(stream(), cache.reshape({kSlots, 8}).slice(1, 7, 8)));
  }
  auto faults() { return plan_.value().status().take_blocking(); }

  const Ints in_order{0, 1, 2, 3, 4, 5, 6, 7};

 private:
  std::optional<CacheMovePlan> plan_;
};
SLUICE_ON_EVERY_CONTEXT(CacheMove);

TEST_P(CacheMove, ADraftMayMoveToWhereAnotherAcceptedOneWas) {
  EXPECT_THAT(origins_after(in_order, {1, 2, -1, 0, 2, -1}), ElementsAre(0, 2, 3, 3, 4, 5, 7, 7));
  EXPECT_THAT(faults(), IsEmpty());
}

TEST_P(CacheMove, ABadPathLeavesItsSequenceAndMovesTheOthers) {
  for (const Ints& bad : {Ints{3, -1, -1},
                          {1, 3, -1},
                          {2, 1, -1},
                          {1, 1, -1},
                          {-1, 2, -1},
                          {1, -2, -1},
                          {1, INT32_MAX, -1}}) {
    Ints paths = bad;
    paths.insert(paths.end(), {2, -1, -1});
    EXPECT_THAT(origins_after(in_order, paths), ElementsAre(0, 1, 2, 3, 4, 7, 6, 7));
    EXPECT_THAT(faults(), ElementsAre(Fault::RowIndex));
  }
}

TEST_P(CacheMove, BadStartsAndSlotsStayInBounds) {
  for (const Ints& starts : {Ints{-1, 4, 8}, {5, 4, 8}, {INT32_MIN, 4, 8}}) {
    EXPECT_THAT(origins_after(in_order, {1, 2}, starts), ElementsAre(0, 1, 2, 3, 4, 7, 6, 7));
    EXPECT_THAT(faults(), ElementsAre(Fault::SequenceLength));
  }
  EXPECT_THAT(origins_after(in_order, {1, 2}, {0, 4, 9}), ElementsAre(0, 2, 2, 3, 4, 5, 6, 7));
  EXPECT_THAT(faults(), ElementsAre(Fault::SequenceLength));
  for (const int slot : {-1, -2, kSlots}) {
    EXPECT_THAT(origins_after({0, slot, 2, 3, 4, 5, 6, slot}, {1, 2, 1, 2}),
                ElementsAre(0, 1, 3, 3, 4, 6, 6, 7));
    EXPECT_EQ(faults(), std::vector<Fault>(slot == -1 ? 0 : 1, Fault::PageId));
  }
}

TEST_P(CacheMove, RefusesWhatBreaksItsContract) {
  EXPECT_THAT([&] { CacheMovePlan(stream(), {2, 12}); }, refuses("head_dim: expected a multiple"));
  EXPECT_THAT([&] { CacheMovePlan(stream(), {2, 8, DType::F32}); }, refuses("cache: expected"));
  EXPECT_THAT(
      [&] {
        CacheMovePlan(stream(), {0, 8, DType::BF16, 8});
      },
      refuses("value_dim: expected none without kv_heads"));
  const auto pool = [&](const Dims& shape) { return stream().allocate(DType::BF16, shape); };
  CacheMoveOperands operands{pool({2, 4, 1, 8}),
                             pool({8, 1, 8}),
                             {},
                             stream().allocate<int>(5),
                             stream().allocate(DType::I32, {2, 1})};
  const auto run = [&] { CacheMovePlan(stream(), {1, 8}).execute(stream(), operands); };
  EXPECT_THAT(run, refuses("value_cache: expected the rank of bf16[2, 4, 1, 8]"));
  operands.value_cache = pool({2, 4, 1, 8});
  EXPECT_THAT(run, refuses("slots: expected a multiple of the 2 sequences"));
}

TEST(CacheMoveKernel, CompilesForEveryArchitecture) {
  for (const int architecture : {80, 90, 120}) {
    const CacheMoveSpec spec{2, 72, architecture == 90 ? DType::BF16 : DType::E4M3};
    EXPECT_NO_THROW(CacheMovePlan::precompile(spec, {"a card", architecture, 100}));
  }
}

}  // namespace
}  // namespace sluice::cache_move_test
