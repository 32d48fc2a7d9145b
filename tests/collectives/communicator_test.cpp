#include <future>

#include "support/expect_error.hpp"
#include "support/ranks.hpp"
#include "support/vectors.hpp"

namespace sluice::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using Ints = std::vector<int>;

auto refused(const char* text) { return fails_with(ErrorCode::InvalidArgument, text); }

Ints tabulate(int count, const std::function<int(int)>& value) {
  Ints values(count);
  for (int i = 0; i < count; ++i) values[i] = value(i);
  return values;
}

using RankThreads = OnEveryRank;
SLUICE_ON_EVERY_CONTEXT(RankThreads);

TEST_P(RankThreads, EachPatternMovesItsParts) {
  on_every_rank([](const Stream& stream, const Communicator& group) {
    const int rank = group.rank();
    const int ranks = group.ranks();
    const int size = 2 * ranks;
    const TensorView input =
        device_vector(stream, tabulate(size, [&](int i) { return 100 * rank + i; }));
    const TensorView output = stream.allocate(DType::I32, {size});
    const auto summed = [&](int i) { return 100 * ranks * (ranks - 1) / 2 + ranks * i; };

    group.all_reduce(stream, output, input);
    EXPECT_EQ(fetch_vector<int>(stream, output), tabulate(size, summed));
    group.all_gather(stream, output, input.slice(0, 0, 2));
    EXPECT_EQ(fetch_vector<int>(stream, output),
              tabulate(size, [](int i) { return i / 2 * 100 + i % 2; }));
    group.all_to_all(stream, output, input);
    EXPECT_EQ(fetch_vector<int>(stream, output),
              tabulate(size, [&](int i) { return i / 2 * 100 + 2 * rank + i % 2; }));

    const TensorView own_part = input.slice(0, 2 * rank, 2 * rank + 2);
    group.reduce_scatter(stream, own_part, input);
    EXPECT_THAT(fetch_vector<int>(stream, own_part),
                ElementsAre(summed(2 * rank), summed(2 * rank + 1)));
    group.all_gather(stream, input, own_part);
    EXPECT_EQ(fetch_vector<int>(stream, input), tabulate(size, summed));
  });
}

TEST_P(RankThreads, ReduceFloatsOfEachTypeEachWay) {
  on_every_rank([](const Stream& stream, const Communicator& group) {
    const double last = group.ranks() - 1;
    for (const DType dtype : {DType::BF16, DType::F16, DType::F32}) {
      for (const auto& [reduction, expected] :
           {std::pair{Reduction::Sum, (last + 1) * (last - 1) / 2},
            {Reduction::Max, last - 0.5},
            {Reduction::Min, -0.5}}) {
        const TensorView values = to_device(stream, filled(dtype, {3, 5}, group.rank() - 0.5));
        group.all_reduce(stream, values, values, reduction);
        EXPECT_THAT(values_of(to_host(stream, values)), Each(expected)) << dtype;
      }
    }
  });
}

TEST_P(RankThreads, AGraphReplaysThemAndKeepsTheirOperands) {
  on_every_rank([](const Stream& stream, const Communicator& group) {
    const TensorView values = stream.allocate(DType::I32, {group.ranks()});
    const Graph graph = stream.capture([&] {
      const TensorView reduced = stream.allocate(DType::I32, values.shape);
      const TensorView exchanged = stream.allocate(DType::I32, values.shape);
      const TensorView part = stream.allocate(DType::I32, {1});
      group.all_reduce(stream, reduced, values);
      group.all_to_all(stream, exchanged, reduced);
      group.reduce_scatter(stream, part, exchanged, Reduction::Max);
      stream.fill(values, -1);
      group.all_gather(stream, values, part);
    });
    for (int round = 1; round <= 3; ++round) {
      stream.fill(values, round);
      graph.launch(stream);
      EXPECT_THAT(fetch_vector<int>(stream, values), Each(round * group.ranks()));
    }
  });
}

TEST_P(RankThreads, BadOperandsAreRefusedBeforeAnyRankWaits) {
  on_every_rank([](const Stream& stream, const Communicator& group) {
    if (group.rank() != 0) return;
    const TensorView all = stream.allocate(DType::F32, {4, group.ranks() * 2});
    const TensorView top = all.slice(0, 0, 2);
    const TensorView bytes = stream.allocate(DType::U8, {4});
    EXPECT_THAT([&] { group.all_reduce(stream, all, top); }, refused("output: expected"));
    EXPECT_THAT([&] { group.all_reduce(stream, {}, top); }, refused("output: expected a tensor"));
    EXPECT_THAT([&] { group.all_reduce(stream, bytes, bytes); }, refused("to reduce, got u8[4]"));
    EXPECT_THAT([&] { group.all_gather(stream, all, all.slice(1, 0, 1)); }, refused("contiguous"));
    EXPECT_THAT([&] { group.all_reduce(stream, top, all.slice(0, 1, 3)); }, refused("overlaps"));
    EXPECT_THAT([&] { group.all_to_all(stream, top, top); }, refused("overlaps input"));
  });
}

TEST(HostThreads, RanksThatDisagreeOrGoAreReportedAndNotWaitedFor) {
  const Context host = Context::host();
  const auto as_two_ranks = [&](const std::function<void(const Communicator&)>& body) {
    const CommunicatorId id = Communicator::create_id(host);
    const auto run = [&](int rank) { body(Communicator::connect_blocking(host, {id, rank, 2})); };
    auto other = std::async(std::launch::async, run, 1);
    run(0);
    other.get();
  };
  const auto reduce = [&](const Communicator& group, int64_t count) {
    const TensorView values = filled(DType::F32, {count}, 1);
    group.all_reduce(host.create_stream(), values, values);
  };
  as_two_ranks([&](const Communicator& group) {
    EXPECT_THAT([&] { reduce(group, 2 + group.rank()); },
                refused("of 2 f32 by Sum as on rank 0, got all_reduce of 3 f32 by Sum on rank 1"));
  });
  as_two_ranks([&](const Communicator& group) {
    if (group.rank() == 1) return;
    EXPECT_THAT([&] { reduce(group, 1); }, refused("rank 1 has gone"));
  });
}

TEST(HostThreads, ConnectingChecksItsOptions) {
  const Context host = Context::host();
  const auto connect = [&](const CommunicatorOptions& options) {
    return [=] { Communicator::connect_blocking(host, options); };
  };
  const CommunicatorId id = Communicator::create_id(host);
  EXPECT_THAT(connect({}), refused("id: expected one from create_id"));
  EXPECT_THAT(connect({id, 2, 2}), refused("rank: expected 0 to 1, got 2"));
  connect({id})();
  EXPECT_THAT(connect({id}), refused("id: expected an unused one"));

  const auto twice = connect({Communicator::create_id(host), 0, 2});
  const std::jthread other([&] { EXPECT_THAT(twice, refused("got 0 twice")); });
  EXPECT_THAT(twice, refused("got 0 twice"));
}

}  // namespace
}  // namespace sluice::test
