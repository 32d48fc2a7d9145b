// These matter most under ThreadSanitizer.

#include <thread>

#include "runtime/support/foreign.hpp"
#include "runtime/support/targets.hpp"

namespace sluice::test {
namespace {

SLUICE_ON_ALL(Threads);
SLUICE_ON_CUDA(CudaThreads);

constexpr int kThreads = 4;
constexpr int kRounds = 25;

void in_parallel(const std::function<void(int thread, int round)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&body, thread] {
      for (int round = 0; round < kRounds; ++round) EXPECT_NO_THROW(body(thread, round));
    });
  }
}

TEST_P(Threads, ShareAStreamAndAPool) {
  in_parallel([&](int thread, int round) {
    const Ints values{thread, round};
    EXPECT_EQ(download(stream(), upload(stream(), values)), values);
  });
  EXPECT_EQ(settled_bytes(), 0);
}

TEST_P(Threads, ShareBuffersAcrossStreamsWhileOthersCapture) {
  const auto shared = upload(stream(), {7});
  const PinnedBuffer pinned = context().allocate_pinned(DType::I32, {kThreads});
  std::atomic<int> releases = 0;
  in_parallel([&](int thread, int /*round*/) {
    const Stream own = context().create_stream();
    const TensorView copy = as_foreign(stream().allocate<int>(1), [&] { ++releases; });
    stream().synchronize();
    own.capture([&] { own.copy(copy, shared); }).launch(own);
    own.copy(pinned.view().slice(0, thread, thread + 1), copy);
    EXPECT_EQ(pinned.wait_for<int>()[thread], 7);
  });
  EXPECT_EQ(settled_bytes(), 4);
  EXPECT_EQ(releases, kThreads * kRounds);
}

TEST_P(Threads, AllocateAndDropOnAStreamThatAnotherIsCapturing) {
  std::vector<TensorView> buffers(kThreads * kRounds);
  for (TensorView& buffer : buffers) buffer = stream().allocate<int>(1);
  in_parallel([&](int thread, int round) {
    const TensorView buffer = std::exchange(buffers[thread * kRounds + round], {});
    if (thread == 0) stream().capture([&] { stream().fill(buffer, 1); }).launch(stream());
    (void)stream().allocate<int>(1);
  });
  EXPECT_EQ(settled_bytes(), 0);
}

TEST_P(CudaThreads, LaunchAndUpdateOneGraph) {
  const auto counts = upload(stream(), {0});
  const AddKernel kernel = add();
  const Graph graph = stream().capture([&] {
    kernel.launch(stream(), {}, counts, counts, 1, 1);
    kernel.launch(stream(), {}, stream().allocate<int>(1), counts, 1, 0);
  });
  in_parallel([&](int /*thread*/, int /*round*/) {
    const Stream own = context().create_stream();
    kernel.update(graph, graph.find_kernel("add", 1), {}, own.allocate<int>(1), counts, 1, 0);
    graph.launch(own);
  });
  EXPECT_EQ(settled_bytes(), 8);
  EXPECT_EQ(download(stream(), counts), Ints{kThreads * kRounds});
}

TEST_P(CudaThreads, ShareAKernelAndAWrappedStream) {
  const ForeignStream foreign(context());
  const AddKernel kernel(load_test_kernels(context()), "add");
  {
    const auto count = upload(stream(), {0});
    in_parallel([&](int /*thread*/, int /*round*/) {
      kernel.launch(context().wrap_stream(foreign.handle()), {}, count, count, 1, 1);
    });
    EXPECT_EQ(download(context().wrap_stream(foreign.handle()), count), Ints{kThreads * kRounds});
  }
  EXPECT_EQ(settled_bytes(), 0);
}

}  // namespace
}  // namespace sluice::test
