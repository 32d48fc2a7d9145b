// Memory that passes between Sluice and another library, in stream order.

#include "runtime/support/foreign.hpp"
#include "runtime/support/targets.hpp"

namespace sluice::test {
namespace {

SLUICE_ON_CUDA(Lending);

TensorView lent_by(const Stream& lender, TensorView view, Reuse reuse, bool& is_released) {
  view = as_foreign(view, [&is_released] { is_released = true; });
  view.owner = lender.lend(view.owner, reuse);
  return view;
}

TEST_P(Lending, WorkOnAnotherStreamTakesItsPlaceInTheLendersOrder) {
  const Stream other = context().create_stream();
  for (const Reuse reuse : {Reuse::InStreamOrder, Reuse::AfterRelease}) {
    const Buffer<int> memory = upload(stream(), {0});
    bool is_released = false;
    stall(stream());
    stream().fill(memory, 1);
    stall(other);
    stall(other);
    {
      const TensorView view = lent_by(stream(), memory, reuse, is_released);
      add().launch(other, kOneWarp, view, view, 1, 2);
    }
    EXPECT_EQ(is_released, reuse == Reuse::InStreamOrder);
    EXPECT_EQ(download(stream(), memory), Ints{3});
    context().synchronize();
    EXPECT_TRUE(is_released);
  }
}

TEST_P(Lending, AGraphHoldsTheMemoryAndFirstWaitsForItsLender) {
  const Stream other = context().create_stream();
  const Buffer<int> memory = upload(stream(), {0});
  bool is_released = false;
  stall(stream());
  stream().fill(memory, 1);
  {
    const Graph graph = other.capture([&] {
      const TensorView view = lent_by(stream(), memory, Reuse::InStreamOrder, is_released);
      add().launch(other, kOneWarp, view, view, 1, 2);
    });
    graph.launch(other);
    EXPECT_EQ(download(other, memory), Ints{3});
    EXPECT_FALSE(is_released);
  }
  context().synchronize();
  EXPECT_TRUE(is_released);
}

TEST_P(Lending, AForeignGraphHoldsAllButItsOwnMemory) {
  const Buffer<int> memory = upload(stream(), {0});
  static std::array<bool, 2> is_released;  // The driver may let go of the graph after the test.
  is_released = {};
  const TensorView older = lent_by(stream(), memory, Reuse::InStreamOrder, is_released[0]);
  std::weak_ptr<Owner> watch = older.owner;
  const ForeignGraph graph(stream(), [&] {
    stream().fill(older, 1);
    stream().fill(lent_by(stream(), memory, Reuse::InStreamOrder, is_released[1]), 2);
  });
  EXPECT_EQ(watch.use_count(), 2);
  EXPECT_TRUE(is_released[1]);
}

TEST_P(Lending, AStreamCanWaitForAllWhoUseABuffer) {
  const Stream guest = context().create_stream();
  const Stream reader = context().create_stream();
  const Buffer<int> memory = upload(stream(), {0});
  TensorView unowned = memory;
  unowned.owner.reset();
  const Graph graph = stream().capture([&] { stream().fill(memory, 3); });
  const Stream replayer = context().create_stream();
  const std::tuple<const Stream&, TensorView, std::function<void()>> writers[] = {
      {stream(), memory, [&] { stream().fill(memory, 1); }},
      {guest, memory, [&] { guest.fill(memory, 2); }},
      {replayer, memory, [&] { graph.launch(replayer); }},
      {guest, unowned, [&] { guest.fill(unowned, 4); }}};
  int value = 0;
  for (const auto& [writer, view, write] : writers) {
    stall(writer);
    write();
    reader.wait_for_users(view);
    EXPECT_EQ(download(reader, unowned), Ints{++value});
  }
}

TEST_P(Lending, APinnedBufferWaitsForAForeignGraphsLaunch) {
  const Buffer<int> memory = upload(stream(), {0});
  const PinnedBuffer mailbox = context().allocate_pinned(DType::I32, {1});
  const ForeignGraph graph(stream(), [&] { stream().copy(mailbox, memory); });
  for (const int value : {1, 2}) {
    stall(stream());
    stream().fill(memory, value);
    graph.launch(stream());
    EXPECT_EQ(mailbox.wait_for<int>()[0], value);
  }
}

}  // namespace
}  // namespace sluice::test
