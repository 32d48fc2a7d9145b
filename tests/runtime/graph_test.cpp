#include <thread>

#include "runtime/support/foreign.hpp"
#include "runtime/support/targets.hpp"

namespace sluice::test {
namespace {

SLUICE_ON_ALL(Graphs);
SLUICE_ON_CUDA(CudaGraphs);

constexpr ErrorCode kInvalidCapture = ErrorCode::InvalidCapture;
constexpr std::array kModes{CaptureMode::ThreadLocal, CaptureMode::Global, CaptureMode::Relaxed};

TEST_P(Graphs, RecordWithoutRunningInEveryMode) {
  for (const CaptureMode mode : kModes) {
    const auto buffer = upload(stream(), {0});
    const Graph graph = stream().capture([&] { stream().fill(buffer, 4); }, {.mode = mode});
    EXPECT_EQ(download(stream(), buffer), Ints{0});
    graph.launch(stream());
    EXPECT_EQ(download(stream(), buffer), Ints{4});
  }
}

TEST_P(Graphs, AnEmptyCaptureIsAnError) {
  EXPECT_THAT([&] { (void)stream().capture([] {}); }, fails_with(ErrorCode::EmptyGraph, "work"));
  EXPECT_FALSE(stream().is_capturing());
}

TEST_P(Graphs, AnExceptionPassesOnAndLeavesTheStreamUsable) {
  const auto buffer = upload(stream(), {1});
  const auto failing = [&] {
    stream().fill(buffer, 2);
    throw std::logic_error("mine");
  };
  EXPECT_THROW((void)stream().capture(failing), std::logic_error);
  EXPECT_EQ(download(stream(), buffer), Ints{1});
  stream().capture([&] { stream().fill(buffer, 3); }).launch(stream());
  EXPECT_EQ(download(stream(), buffer), Ints{3});
}

TEST_P(Graphs, ACaptureInTwoStepsEndsOnce) {
  const auto buffer = upload(stream(), {1});
  Capture capture = stream().begin_capture();
  EXPECT_TRUE(stream().is_capturing());
  stream().fill(buffer, 2);
  capture.finish().launch(stream());
  EXPECT_THAT([&] { (void)capture.finish(); }, fails_with(kInvalidCapture, "already ended"));
  EXPECT_EQ(download(stream(), buffer), Ints{2});
}

TEST_P(Graphs, AnotherThreadMayFinishOnlyARelaxedCapture) {
  const auto buffer = upload(stream(), {1});
  Capture strict = stream().begin_capture();
  stream().fill(buffer, 2);
  std::thread([&] {
    EXPECT_THAT([&] { (void)strict.finish(); }, fails_with(kInvalidCapture, "thread"));
  }).join();
  strict.finish().launch(stream());
  EXPECT_EQ(download(stream(), buffer), Ints{2});

  Capture relaxed = stream().begin_capture({.mode = CaptureMode::Relaxed});
  stream().fill(buffer, 3);
  std::thread([&] { relaxed.finish().launch(stream()); }).join();
  EXPECT_EQ(download(stream(), buffer), Ints{3});
}

TEST_P(Graphs, WhatCannotBeCapturedIsRefusedWithoutBreakingTheCapture) {
  const auto buffer = upload(stream(), {1});
  const Graph earlier = stream().capture([&] { stream().fill(buffer, 2); });
  const Graph graph = stream().capture([&] {
    stream().fill(buffer, 3);
    EXPECT_THAT([&] { stream().synchronize(); }, fails_with(kInvalidCapture, "synchronize"));
    EXPECT_THAT([&] { download(stream(), buffer); }, fails_with(kInvalidCapture, "copy_blocking"));
    EXPECT_THAT([&] { earlier.launch(stream()); }, fails_with(kInvalidCapture, "graph launch"));
    EXPECT_THAT([&] { (void)stream().begin_capture(); }, fails_with(kInvalidCapture, "second"));
    EXPECT_THAT([&] { stream().record().synchronize(); }, fails_with(kInvalidCapture, "event"));
    if (is_host()) return;
    EXPECT_THAT([&] { context().synchronize(); }, fails_with(kInvalidCapture, "synchronize"));
  });
  graph.launch(stream());
  EXPECT_EQ(download(stream(), buffer), Ints{3});
}

TEST_P(Graphs, ASecondStreamJoinsThroughEvents) {
  const Stream side = context().create_stream();
  const auto buffer = upload(stream(), {0, 0});
  const Graph graph = stream().capture([&] {
    side.wait(stream().record());
    side.fill(buffer.slice(0, 1), 6);
    stream().wait(side.record());
    stream().copy(buffer.slice(1, 2), buffer.slice(0, 1));
  });
  EXPECT_FALSE(side.is_capturing());
  graph.launch(side);
  EXPECT_EQ(download(side, buffer), (Ints{6, 6}));
}

TEST_P(Graphs, KeepTheirBuffersAndThenGiveThemBack) {
  const auto result = upload(stream(), {0, 0});
  {
    const Graph graph = [&] {
      const auto source = upload(stream(), {1, 2});
      return stream().capture([&] { stream().copy(result, source); });
    }();
    const auto other = upload(stream(), {9, 9});
    const Stream side = context().create_stream();
    stall(side);
    graph.launch(side);
  }
  const auto later = upload(stream(), {8, 8});
  EXPECT_EQ(settled_bytes(), 16);
  EXPECT_EQ(download(stream(), result), (Ints{1, 2}));
}

// On the fake driver these are the context's first allocations.
TEST_P(Graphs, MemoryMayComeAndGoDuringACapture) {
  for (const CaptureMode mode : kModes) {
    TensorView result;
    const auto body = [&] {
      result = stream().allocate<int>(2);
      const auto scratch = stream().allocate<int>(2);
      (void)stream().allocate<int>(100);
      (void)context().allocate_pinned(DType::U8, {1});
      stream().fill(scratch, 5);
      stream().copy(result, scratch);
    };
    const Graph graph = stream().capture(body, {.mode = mode});
    EXPECT_EQ(settled_bytes(), 16);
    graph.launch(stream());
    graph.launch(stream());
    EXPECT_EQ(download(stream(), result), (Ints{5, 5}));
  }
  EXPECT_EQ(settled_bytes(), 0);
}

TEST_P(Graphs, ABufferDroppedDuringACaptureWaitsForEarlierWork) {
  const auto result = upload(stream(), {0, 0});
  TensorView source = upload(stream(), {1, 2});
  stall(stream());
  stream().copy(result, source);
  const Graph graph = stream().capture([&] {
    source = {};
    stream().fill(stream().allocate<int>(2), 7);
  });
  const Stream other = context().create_stream();
  const auto next = upload(other, {8, 8});
  EXPECT_EQ(download(stream(), result), (Ints{1, 2}));
  EXPECT_EQ(settled_bytes(), 24);
}

TEST_P(Graphs, APinnedViewWaitsForEachLaunch) {
  const PinnedBuffer pinned = context().allocate_pinned(DType::I32, {1});
  const auto buffer = stream().allocate<int>(1);
  const Graph graph = stream().capture([&] { stream().copy(pinned, buffer); });
  for (const int value : {1, 2}) {
    stall(stream());
    stream().fill(buffer, value);
    graph.launch(stream());
    EXPECT_EQ(pinned.wait_for<int>()[0], value);
  }
}

TEST_P(CudaGraphs, KeepAModuleThatWasLoadedAndDroppedInTheCapture) {
  const auto buffer = upload(stream(), {1});
  const Graph graph = stream().capture([&] {
    AddKernel(load_test_kernels(context()), "add").launch(stream(), {}, buffer, buffer, 1, 1);
  });
  context().synchronize();
  graph.launch(stream());
  EXPECT_EQ(download(stream(), buffer), Ints{2});
}

TEST_P(CudaGraphs, WaitForABufferThatAnotherStreamHasYetToAllocate) {
  const Stream other = context().create_stream();
  {
    const auto earlier = other.allocate<int>(1);
    stall(other);
    other.fill(earlier, 1);
  }
  const auto buffer = other.allocate<int>(1);
  stream().capture([&] { stream().fill(buffer, 2); }).launch(stream());
  stream().synchronize();
  EXPECT_EQ(download(other, buffer), Ints{2});
}

TEST_P(CudaGraphs, TheModeSaysWhoseUnsafeCallsBreakACapture) {
  const auto buffer = stream().allocate<int>(1);
  const Stream idle = context().create_stream();
  const auto unsafe_call = [&] {
    const cuda::CurrentContext scope(raw_context(context()));
    cuda::driver().cuStreamSynchronize(static_cast<CUstream>(idle.native_handle()));
  };
  const auto survives = [&](CaptureMode mode, const std::function<void()>& disturb) {
    Capture capture = stream().begin_capture({.mode = mode});
    stream().fill(buffer, 1);
    disturb();
    try {
      (void)capture.finish();
      return true;
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), kInvalidCapture);
      return false;
    }
  };
  const auto elsewhere = [&] { std::thread(unsafe_call).join(); };
  EXPECT_FALSE(survives(CaptureMode::Global, elsewhere));
  EXPECT_FALSE(survives(CaptureMode::ThreadLocal, unsafe_call));
  EXPECT_TRUE(survives(CaptureMode::ThreadLocal, elsewhere));
  EXPECT_TRUE(survives(CaptureMode::Relaxed, unsafe_call));
  EXPECT_TRUE(survives(CaptureMode::Global, [&] { upload(idle, {1}); }));
}

TEST_P(CudaGraphs, AForeignGraphKeepsWhatItUsesUntilItIsGone) {
  const ForeignStream foreign(context());
  const Stream side = context().wrap_stream(foreign.handle());
  const auto result = upload(stream(), {0, 0});
  std::atomic<std::thread::id> released_on;
  {
    TensorView input =
        as_foreign(upload(stream(), {1, 2}), [&] { released_on = std::this_thread::get_id(); });
    (void)context().allocate_pinned(DType::U8, {1});
    load_test_kernels(context());
    const ForeignGraph graph(side, [&] {
      (void)context().allocate_pinned(DType::U8, {1});  // Releases the two above.
      const auto scratch = side.allocate<int>(2);
      const AddKernel own(load_test_kernels(context()), "add");
      own.launch(side, kOneWarp, scratch, std::exchange(input, {}), 2, 10);
      side.copy(result, scratch);
    });
    EXPECT_EQ(settled_bytes(), 24);
    const auto other = upload(stream(), {9, 9});
    stall(stream());
    graph.launch(stream());
  }
  EXPECT_EQ(download(stream(), result), (Ints{11, 12}));
  // The driver reports a graph's end on a thread of its own, some time later.
  for (int attempt = 0; attempt < 1000 && settled_bytes() > 8; ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  EXPECT_EQ(settled_bytes(), 8);
  EXPECT_EQ(released_on, std::this_thread::get_id());
}

}  // namespace
}  // namespace sluice::test
