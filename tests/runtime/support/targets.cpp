#include "runtime/support/targets.hpp"

namespace sluice::test {
namespace {

constexpr const char* kTestKernels = R"(
struct AddArguments { int* output; const int* input; int count; int amount; };
__device__ void add_one(const AddArguments& a) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < a.count) a.output[i] = a.input[i] + a.amount;
}
extern "C" __global__ void add(int* output, const int* input, int count, int amount) {
  add_one({output, input, count, amount});
}
extern "C" __global__ void add_struct(AddArguments arguments) { add_one(arguments); }
extern "C" __global__ void stall() {
  for (const long start = clock64(); clock64() - start < 100'000'000;) {}
})";

template <class T>
T at(void** arguments, int index) {
  return *static_cast<T*>(arguments[index]);
}

void add_on_host(int64_t threads, const AddArguments& arguments) {
  const int64_t count = std::min<int64_t>(threads, arguments.count);
  fake::device().touch(arguments.input, count * sizeof(int));
  fake::device().touch(arguments.output, count * sizeof(int));
  for (int64_t i = 0; i < count; ++i) arguments.output[i] = arguments.input[i] + arguments.amount;
}

}  // namespace

Module load_test_kernels(const Context& context) {
  if (context.properties().name != "Fake GPU") {
    return Compiler::shared().load(context, {.text = kTestKernels});
  }
  // An insertion leaves the twins that other modules use as they are.
  fake::device().kernels.insert({
      {"add",
       {{8, 8, 4, 4},
        [](int64_t threads, void** values) {
          add_on_host(threads, {at<int*>(values, 0), at<int*>(values, 1), at<int>(values, 2),
                                at<int>(values, 3)});
        }}},
      {"add_struct",
       {{sizeof(AddArguments)},
        [](int64_t threads, void** values) { add_on_host(threads, at<AddArguments>(values, 0)); }}},
      {"stall", {{}, [](auto...) {}}},
  });
  return {context, {.image = ".version 9.0"}};
}

Buffer<int> upload(const Stream& stream, const Ints& values) {
  auto buffer = stream.allocate<int>(std::ssize(values));
  stream.copy_blocking(buffer, host_view(values));
  return buffer;
}

Ints download(const Stream& stream, const TensorView& view) {
  Ints values(view.size());
  stream.copy_blocking(host_view(values).reshape(view.shape), view);
  return values;
}

std::string target_name(const testing::TestParamInfo<Target>& info) {
  return std::array{"Host", "Fake", "Gpu"}.at(static_cast<int>(info.param));
}

void OnTarget::SetUp() {
  if (GetParam() == Target::kGpu) {
    if (device_count() == 0) GTEST_SKIP() << "this test needs a GPU";
    stream_ = Context::cuda(0).create_stream();
  } else if (GetParam() == Target::kFake) {
    stream_ = fake_.emplace().context().create_stream();
  }
  if (!is_host()) {
    module_.push_back(load_test_kernels(context()));
    // Loading a kernel may wait for the device, which would undo a stall.
    for (const char* name : {"add", "add_struct", "stall"}) (void)module().function(name);
  }
  bytes_before_ = settled_bytes();
}

void OnTarget::TearDown() {
  const Context used = context();
  module_.clear();
  stream_ = Context::host().create_stream();
  used.synchronize();
  if (!fake_) return;
  EXPECT_THAT(fake_->violations(), testing::IsEmpty());
  if (may_leak) return;
  EXPECT_THAT(fake_->leaks(), testing::IsEmpty());
}

void OnTarget::stall(const Stream& stream) const {
  if (!is_host()) Kernel<>(module(), "stall").launch(stream, {});
}

int64_t OnTarget::settled_bytes() const {
  context().synchronize();
  return context().memory_pool().statistics().used_bytes - bytes_before_;
}

}  // namespace sluice::test
