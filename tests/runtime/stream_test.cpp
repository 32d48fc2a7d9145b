#include <thread>

#include "runtime/support/foreign.hpp"
#include "runtime/support/targets.hpp"

namespace sluice::test {
namespace {

SLUICE_ON_ALL(Streams);
SLUICE_ON_CUDA(CudaStreams);

TEST_P(Streams, CopiesOfAHandleAreOneStream) {
  const Stream copy = stream();
  EXPECT_EQ(copy, stream());
  EXPECT_NE(context().create_stream(), stream());
  EXPECT_EQ(stream().context(), context());
}

TEST_P(Streams, AnEventOrdersTwoStreams) {
  const Stream other = context().create_stream();
  const auto buffer = upload(stream(), {0, 0});
  stall(stream());
  stream().fill(buffer, 7);
  other.wait(stream().record());
  EXPECT_EQ(download(other, buffer), (Ints{7, 7}));
}

TEST_P(Streams, TimingNeedsTwoTimedEvents) {
  const Event untimed = stream().record();
  const Event start = stream().record({.timing = true});
  stall(stream());
  const Event end = stream().record({.timing = true});
  end.synchronize();
  EXPECT_TRUE(start.is_done());
  EXPECT_GT(end.seconds_since(start), 0);
  EXPECT_THAT([&] { (void)end.seconds_since(untimed); }, fails_with(kInvalidArgument, "timing"));
}

TEST_P(Streams, ReportFreeMemory) {
  EXPECT_GT(context().free_memory_bytes(), 0);
  EXPECT_LE(context().free_memory_bytes(), context().properties().memory_bytes);
}

TEST_P(CudaStreams, AnEventIsNotDoneBeforeItsWork) {
  const Event start = stream().record({.timing = true});
  stall(stream());
  const Event end = stream().record({.timing = true});
  EXPECT_FALSE(end.is_done());
  EXPECT_THAT([&] { (void)end.seconds_since(start); }, fails_with(kInvalidArgument, "done"));
  stream().synchronize();
  EXPECT_TRUE(end.is_done());
}

TEST_P(CudaStreams, PriorityIsClampedToTheDevicesRange) {
  EXPECT_EQ(stream().priority(), 0);
  EXPECT_EQ(context().create_stream({.priority = -1}).priority(), -1);
  EXPECT_THAT(context().create_stream({.priority = -1000}).priority(),
              testing::AllOf(testing::Lt(0), testing::Gt(-1000)));
}

TEST_P(CudaStreams, DevicesAreEnumerated) {
  const int ordinal = context().device().ordinal;
  EXPECT_GT(device_count(), ordinal);
  EXPECT_EQ(device_properties(ordinal), context().properties());
  EXPECT_GE(context().properties().multiprocessors, 1);
  EXPECT_THAT(driver_version(), testing::MatchesRegex("1[3-9]\\.[0-9]+"));
  for (const int bad : {-1, device_count()}) {
    EXPECT_THAT([&] { Context::cuda(bad); }, fails_with(kInvalidArgument, "device: expected 0 to"));
  }
}

TEST_P(CudaStreams, AnyThreadMayCallAndKeepsItsOwnContext) {
  std::thread([&] {
    EXPECT_EQ(download(stream(), upload(stream(), {4, 2})), (Ints{4, 2}));
    CUcontext current = nullptr;
    SLUICE_CU(cuCtxGetCurrent, &current);
    EXPECT_EQ(current, nullptr);
  }).join();
}

TEST_P(CudaStreams, AWrappedStreamHoldsItsOwnerForItsBuffers) {
  auto foreign = std::make_shared<ForeignStream>(context());
  const std::weak_ptr<ForeignStream> watch = foreign;
  {
    std::optional<Stream> wrapped = context().wrap_stream(foreign->handle(), make_owner(foreign));
    EXPECT_EQ(wrapped->native_handle(), foreign->handle());
    EXPECT_EQ(context().wrap_stream(foreign->handle()), *wrapped);
    const auto buffer = upload(*wrapped, {1, 2});
    foreign.reset();
    wrapped.reset();
    EXPECT_FALSE(watch.expired());
    EXPECT_EQ(download(stream(), buffer), (Ints{1, 2}));
  }
  context().synchronize();
  EXPECT_TRUE(watch.expired());
}

TEST_P(CudaStreams, WrappingOurOwnHandleKeepsTheStreamAlive) {
  const Stream wrapped = [&] {
    const Stream own = context().create_stream();
    return context().wrap_stream(own.native_handle());
  }();
  EXPECT_EQ(download(wrapped, upload(wrapped, {3})), Ints{3});
}

TEST_P(CudaStreams, TheLegacyDefaultStreamWorksButCannotCapture) {
  const Stream legacy = context().wrap_stream(nullptr);
  EXPECT_EQ(context().wrap_stream(CU_STREAM_LEGACY), legacy);
  const auto buffer = upload(legacy, {1, 2});
  add().launch(legacy, kOneWarp, buffer, buffer, 2, 10);
  stream()
      .capture([&] { add().launch(stream(), kOneWarp, buffer, buffer, 2, 100); })
      .launch(legacy);
  EXPECT_EQ(download(legacy, buffer), (Ints{111, 112}));
  EXPECT_THAT([&] { (void)legacy.begin_capture(); },
              fails_with(ErrorCode::InvalidCapture, "legacy"));
  EXPECT_THAT([&] { (void)context().wrap_stream(CU_STREAM_PER_THREAD); },
              fails_with(ErrorCode::Unsupported, "per-thread"));
}

TEST_P(CudaStreams, SubmitKeepsOperandsAliveForForeignWork) {
  const auto result = upload(stream(), {0, 0});
  bool released = false;
  stall(stream());
  {
    const auto filled = stream().allocate<int>(2);
    stream().fill(filled, 5);
    const std::array operands{result.view(), as_foreign(filled, [&] { released = true; })};
    stream().submit(operands, [&] {
      SLUICE_CU(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(result.data()),
                reinterpret_cast<CUdeviceptr>(filled.data()), 8,
                static_cast<CUstream>(stream().native_handle()));
    });
  }
  EXPECT_FALSE(released);
  EXPECT_EQ(download(stream(), result), (Ints{5, 5}));
  EXPECT_TRUE(released);
}

TEST(TwoDevices, EachRefusesWhatBelongsToTheOther) {
  const FakeDriver driver;
  const Stream here = driver.context(0).create_stream();
  const Stream there = driver.context(1).create_stream();
  const auto buffer = there.allocate<int>(1);
  const Graph graph = there.capture([&] { there.fill(buffer, 1); });
  const AddKernel add(load_test_kernels(here.context()), "add");
  const auto mismatch = [](const char* text) {
    return fails_with(ErrorCode::ContextMismatch, text);
  };

  EXPECT_THAT([&] { here.fill(buffer, 1); }, mismatch("destination"));
  EXPECT_THAT([&] { download(here, buffer); }, mismatch("source"));
  EXPECT_THAT([&] { graph.launch(here); }, mismatch("stream"));
  EXPECT_THAT([&] { add.launch(there, {}, buffer, buffer, 1, 1); }, mismatch("stream"));
  EXPECT_THAT([&] { add.launch(here, {}, buffer, buffer, 1, 1); }, mismatch("argument 0"));
  EXPECT_THAT([&] { (void)here.context().wrap_stream(there.native_handle()); }, mismatch("handle"));
  EXPECT_THAT([&] { (void)here.context().wrap_memory(buffer.data(), DType::I32, {1}); },
              mismatch("data"));
  EXPECT_THAT([&] { (void)here.allocate(DType::U8, {1}, there.context().memory_pool()); },
              mismatch("pool"));
  EXPECT_THAT([&] { here.wait(Context::host().create_stream().record()); }, mismatch("event"));
}

TEST(ShortLivedStreams, ALongLivedBufferDoesNotKeepThem) {
  const FakeDriver driver;
  const auto buffer = driver.context().create_stream().allocate<int>(1);
  for (int i = 0; i < 50; ++i) {
    const Stream stream = driver.context().create_stream();
    stream.fill(buffer, i);
    stream.synchronize();
  }
  EXPECT_LE(std::ranges::count(driver.leaks(), "stream"), 2);
}

TEST(HostContext, HasNoForeignStreamsOrKernels) {
  EXPECT_THAT([] { (void)Context::host().wrap_stream(nullptr); },
              fails_with(ErrorCode::Unsupported, "host"));
  EXPECT_THAT([] { (void)Compiler().load(Context::host(), {}); },
              fails_with(ErrorCode::Unsupported, "no kernels"));
}

}  // namespace
}  // namespace sluice::test
