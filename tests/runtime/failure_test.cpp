#include "runtime/library.hpp"
#include "runtime/support/foreign.hpp"
#include "runtime/support/targets.hpp"

namespace sluice::test {
namespace {

/// Uses every kind of resource, and drops each with work in flight.
Ints use_everything(const Context& context) {
  const Stream stream = context.create_stream();
  const Stream side = context.create_stream({.priority = -1});
  const AddKernel add(load_test_kernels(context), "add");
  const MemoryPool pool = context.create_memory_pool();
  const PinnedBuffer pinned = context.allocate_pinned(DType::I32, {2});
  const TensorView sums = stream.allocate(DType::I32, {2}, pool);
  std::ranges::fill(pinned.wait_for<int>(), 1);
  stream.copy(sums, pinned);
  side.wait(stream.record());
  add.launch(side, kOneWarp, sums, as_foreign(sums, [] {}), 2, 1);
  stream.wait(side.record());
  {
    const Graph graph = stream.capture([&] {
      const auto scratch = stream.allocate<int>(2);
      add.launch(stream, kOneWarp, scratch, sums, 2, 10);
      stream.copy(sums, scratch);
    });
    graph.launch(stream);
    add.update(graph, graph.find_kernel("add"), kOneWarp, stream.allocate<int>(2), sums, 2, 0);
    graph.launch(stream);
  }
  const Stream legacy = context.wrap_stream(nullptr);
  legacy.wait(stream.record());
  ForeignGraph(side, [&] { add.launch(side, kOneWarp, sums, sums, 2, 100); }).launch(legacy);
  pool.trim();
  legacy.copy(pinned, sums);
  const auto result = pinned.wait_for<int>();
  return {result.begin(), result.end()};
}

class FailingDriver : public testing::TestWithParam<CUresult> {};
INSTANTIATE_TEST_SUITE_P(, FailingDriver,
                         testing::Values(CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN));

TEST_P(FailingDriver, EachCallInTurnLeaksNothingAndGivesNoWrongResult) {
  int errors = 0;
  for (int64_t call = 1;; ++call) {
    FakeDriver driver;
    driver.fail_call(call, GetParam());
    try {
      EXPECT_EQ(use_everything(driver.context()), (Ints{112, 112})) << driver.failed_call();
    } catch (const Error&) {
      ++errors;
    }
    driver.fail_call(0, CUDA_SUCCESS);
    driver.context().synchronize();
    ASSERT_THAT(driver.violations(), testing::IsEmpty()) << call << ": " << driver.failed_call();
    ASSERT_THAT(driver.leaks(), testing::IsEmpty()) << call << ": " << driver.failed_call();
    if (driver.failed_call().empty()) break;
  }
  EXPECT_GT(errors, 100);
}

TEST(DriverErrors, EachKindHasItsCodeAndAdvice) {
  for (const auto& [status, code, advice] :
       {std::tuple{CUDA_ERROR_OUT_OF_MEMORY, ErrorCode::OutOfMemory, "ask for less"},
        {CUDA_ERROR_ILLEGAL_ADDRESS, ErrorCode::DeviceFatal, "restart the process"},
        {CUDA_ERROR_UNSUPPORTED_PTX_VERSION, ErrorCode::DriverTooOld, "update the NVIDIA driver"},
        {CUDA_ERROR_UNKNOWN, ErrorCode::Driver, "cuStreamCreateWithPriority failed"}}) {
    FakeDriver driver;
    const Context context = driver.context();
    driver.fail_from_now_on(status);
    EXPECT_THAT([&] { (void)context.create_stream(); }, fails_with(code, advice));
  }
}

TEST(DriverErrors, EverythingCanBeDroppedAfterAFault) {
  FakeDriver driver;
  const Stream stream = driver.context().create_stream();
  const auto buffer = stream.allocate<int>(1);
  const AddKernel add(load_test_kernels(driver.context()), "add");
  const Graph graph = stream.capture([&] { add.launch(stream, {}, buffer, buffer, 1, 1); });
  graph.launch(stream);
  driver.fail_from_now_on(CUDA_ERROR_LAUNCH_FAILED);
  EXPECT_THAT([&] { graph.launch(stream); }, fails_with(ErrorCode::DeviceFatal, "restart"));
  EXPECT_THAT([&] { stream.synchronize(); }, fails_with(ErrorCode::DeviceFatal, "restart"));
}

TEST(DriverErrors, AMissingLibrarySaysWhatToInstall) {
  EXPECT_THAT([] { Library("libsluice-absent.so", ErrorCode::NoDriver, "install it"); },
              fails_with(ErrorCode::NoDriver, "install it (libsluice-absent.so"));
}

TEST(DriverErrors, AnOldDriverIsNamed) {
  const auto reports_12_8 = [](int* version) {
    *version = 12080;
    return CUDA_SUCCESS;
  };
  EXPECT_THAT([&] { cuda::require_version(reports_12_8); },
              fails_with(ErrorCode::DriverTooOld, "supports CUDA 12.8"));
  EXPECT_THAT([] { cuda::bind_driver([](auto...) { return CUDA_SUCCESS; }); },
              fails_with(ErrorCode::DriverTooOld, "580 or newer"));
}

TEST(DriverErrors, ADriverWithNoGpuIsNoDriver) {
  const auto find = [](const char* name, void** address, auto...) {
    const PFN_cuInit_v2000 init = [](unsigned) { return CUDA_ERROR_NO_DEVICE; };
    *address = std::string_view(name) == "cuInit"
                   ? reinterpret_cast<void*>(init)
                   : reinterpret_cast<void*>(fake::calls().cuGetErrorName);
    return CUDA_SUCCESS;
  };
  EXPECT_THAT([&] { cuda::bind_driver(find); }, fails_with(ErrorCode::NoDriver, "nvidia-smi"));
}

}  // namespace
}  // namespace sluice::test
