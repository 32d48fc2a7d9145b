#include "runtime/support/targets.hpp"

namespace sluice::test {
namespace {

SLUICE_ON_CUDA(Kernels);

template <class K, class... Arguments>
constexpr bool kAccepts = requires(K kernel, Stream stream, Arguments... arguments) {
  kernel.launch(stream, {}, arguments...);
};

static_assert(kAccepts<Kernel<float*, int64_t>, Buffer<float>, int>);
static_assert(kAccepts<Kernel<const void*, const float*>, Buffer<int>, std::nullptr_t>);
static_assert(kAccepts<Kernel<BFloat16*, TensorMap>, TensorView, TensorMap>);
static_assert(!kAccepts<Kernel<float*>, Buffer<int>>);
static_assert(!kAccepts<Kernel<float*>, const float*>);
static_assert(!kAccepts<Kernel<float*>, int>);
static_assert(!kAccepts<Kernel<int>, int64_t>);
static_assert(!kAccepts<Kernel<float>, double>);
static_assert(!kAccepts<Kernel<bool>, float*>);
static_assert(!kAccepts<Kernel<int, int>, int>);

TEST_P(Kernels, TakeBuffersViewsAndPointers) {
  const auto buffer = upload(stream(), {1, 2, 3});
  add().launch(stream(), {.grid = {3}}, buffer, buffer.view(), 3, 10);
  add().launch(stream(), kOneWarp, buffer.data(), buffer.slice(2, 3), 1, int16_t{100});
  add().launch(stream(), kOneWarp, nullptr, TensorView{}, 0, 0);
  EXPECT_EQ(download(stream(), buffer), (Ints{113, 12, 13}));
}

TEST_P(Kernels, TheSignatureIsCheckedAgainstTheBinary) {
  EXPECT_THAT(add().properties().parameter_sizes, testing::ElementsAre(8, 8, 4, 4));
  EXPECT_THAT(([&] { Kernel<int*, const int*, int>(module(), "add"); }),
              fails_with(kInvalidArgument, "add: expected 4 arguments, got 3"));
  EXPECT_THAT(([&] { Kernel<int*, const int*, int64_t, int>(module(), "add"); }),
              fails_with(kInvalidArgument, "argument 2: expected 4 bytes, got 8"));
  EXPECT_THAT([&] { (void)module().function("mul"); },
              fails_with(ErrorCode::MissingKernel, "no kernel 'mul'"));
}

TEST_P(Kernels, AnUntypedLaunchChecksEachSize) {
  const auto buffer = upload(stream(), {1});
  const Function function = module().function("add");
  const int one = 1;
  const int64_t wide = 1;
  std::vector arguments{Argument::pointer(buffer), Argument::pointer(buffer), Argument::value(one),
                        Argument::value(one)};
  function.launch(stream(), {}, arguments);
  arguments[3] = Argument::value(wide);
  EXPECT_THAT([&] { function.launch(stream(), {}, arguments); },
              fails_with(kInvalidArgument, "argument 3: expected 4 bytes, got 8"));
  EXPECT_EQ(download(stream(), buffer), Ints{2});
}

TEST_P(Kernels, ViewsAreCheckedAtLaunch) {
  const auto buffer = upload(stream(), {1, 2});
  const auto write_to = [&](const TensorView& output) {
    return [&, output] { add().launch(stream(), {}, output, buffer, 1, 1); };
  };
  TensorView constant = buffer;
  constant.read_only = true;
  TensorView misaligned = buffer;
  misaligned.data = buffer.reinterpret<uint8_t>().data() + 1;
  Ints pageable{0};
  EXPECT_THAT(write_to(buffer.reinterpret<float>()),
              fails_with(kInvalidArgument, "argument 0: expected i32, got f32[2]"));
  EXPECT_THAT(write_to(constant), fails_with(kInvalidArgument, "read-only"));
  EXPECT_THAT(write_to(misaligned), fails_with(kInvalidArgument, "multiple of 4"));
  EXPECT_THAT(write_to(host_view(pageable)), fails_with(ErrorCode::ContextMismatch, "or pinned"));
  EXPECT_EQ(download(stream(), buffer), (Ints{1, 2}));
}

TEST_P(Kernels, LaunchSizesAreCheckedAndAnEmptyGridIsNoWork) {
  const auto buffer = upload(stream(), {1});
  const auto launch = [&](const LaunchConfig& config) {
    return [&, config] { add().launch(stream(), config, buffer, buffer, 1, 1); };
  };
  const auto refuses = [](const char* text) { return fails_with(kInvalidArgument, text); };
  launch({.grid = {0}})();
  EXPECT_THAT(launch({.grid = {1, 65536}}), refuses("grid: expected at most"));
  EXPECT_THAT(launch({.block = {0}}), refuses("block: expected 1 to 1024"));
  EXPECT_THAT(launch({.block = {1U << 31, 1U << 31, 4}}), refuses("block"));
  EXPECT_THAT(launch({.block = {1, 1, 65}}), refuses("along z"));
  EXPECT_THAT(launch({.shared_bytes = 1 << 20}), refuses("shared_bytes: expected at most"));
  EXPECT_THAT(launch({.grid = {3}, .cluster = {2}}), refuses("whole clusters"));
  EXPECT_THAT(launch({.cluster = {0}}), refuses("cluster: expected 1 to 16"));
  EXPECT_EQ(download(stream(), buffer), Ints{1});
}

TEST_P(Kernels, AStructKeepsTheMemoryThatItNamesAlive) {
  const Stream other = context().create_stream();
  const auto output = other.allocate<int>(2);
  {
    const auto input = upload(stream(), {1, 2});
    stall(other);
    Kernel<AddArguments>(module(), "add_struct")
        .launch(other, kOneWarp, {{output.data(), input.data(), 2, 5}, {output, input}});
  }
  const auto next = upload(stream(), {0, 0});
  EXPECT_EQ(download(other, output), (Ints{6, 7}));
}

TEST_P(Kernels, AModuleMayBeDroppedWhileItsKernelWaits) {
  const auto buffer = upload(stream(), {1});
  {
    const AddKernel own(load_test_kernels(context()), "add");
    stall(stream());
    own.launch(stream(), {}, buffer, buffer, 1, 1);
  }
  context().create_stream().synchronize();
  EXPECT_EQ(download(stream(), buffer), Ints{2});
}

TEST(BeforeHopper, ClustersAndTensorMapsAreUnsupported) {
  const FakeDriver driver(80);
  const Stream stream = driver.context().create_stream();
  const Kernel<> kernel(load_test_kernels(driver.context()), "stall");
  kernel.launch(stream, {.dependent = true});
  EXPECT_THAT([&] { kernel.launch(stream, {.grid = {2}, .cluster = {2}}); },
              fails_with(ErrorCode::Unsupported, "got sm_80"));
  EXPECT_THAT([&] { TensorMap(stream.allocate<int>(4), {.box = {4}}); },
              fails_with(ErrorCode::Unsupported, "got sm_80"));
}

TEST_P(Kernels, ATensorMapRefusesWhatTheHardwareCannotDo) {
  const TensorView matrix = stream().allocate(DType::BF16, {64, 128});
  const auto map = [](const TensorView& tensor, const TensorMapOptions& options) {
    return [=] { TensorMap(tensor, options); };
  };
  const auto refuses = [](const char* text) { return fails_with(kInvalidArgument, text); };
  EXPECT_THAT(map(matrix, {.box = {8}}), refuses("a side for each axis"));
  EXPECT_THAT(map(matrix, {.box = {257, 8}}), refuses("1 to 256"));
  EXPECT_THAT(map(matrix, {.box = {8, 4}}), refuses("multiple of 16 bytes, got 8"));
  EXPECT_THAT(map(matrix, {{8, 64}, Swizzle::Bytes64}), refuses("at most 64 bytes"));
  EXPECT_THAT(map(matrix.slice(1, 1, 9), {.box = {8, 8}}), refuses("an address"));
  EXPECT_THAT(map(matrix.slice(0, 0, 0), {.box = {8, 8}}), refuses("extents"));
  EXPECT_THAT(map(matrix.reshape({2048, 4}), {.box = {8, 8}}), refuses("strides"));
}

}  // namespace
}  // namespace sluice::test
