#include "runtime/support/fake_driver.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

namespace sluice::test {
namespace {

struct State {
  fake::Device device;
  std::recursive_mutex mutex;
  int64_t calls = 0;
  int64_t failing_call = 0;
  CUresult failure = CUDA_SUCCESS;
  CUresult sticky_failure = CUDA_SUCCESS;
  std::string failed_name;
  int failed_frees = 0;
};

State* state = nullptr;

bool has_any(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return name.find(part) != name.npos; });
}

/// Invalidates the captures that forbid this thread's unsafe calls.
bool breaks_a_capture() {
  bool broken = false;
  for (const auto& capture : state->device.captures) {
    const bool applies = capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
                         (capture->mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL &&
                          capture->thread == std::this_thread::get_id());
    if (!applies || fake::this_thread().mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    capture->valid = false;
    broken = true;
  }
  return broken;
}

CUresult refusal(std::string_view name) {
  if (name.starts_with("cuGetError")) return CUDA_SUCCESS;
  if (++state->calls == state->failing_call) {
    state->failed_name = name;
    return state->failure;
  }
  if (has_any(name, {"Current", "cuDevice", "cuDriver", "cuThread"})) return CUDA_SUCCESS;
  if (state->sticky_failure != CUDA_SUCCESS) return state->sticky_failure;
  if (fake::this_thread().context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  const bool unsafe = has_any(name, {"Alloc", "Free", "Query", "Synchronize", "Load", "Unload"});
  return unsafe && breaks_a_capture() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

template <class Call, class... Arguments>
CUresult intercept(std::string_view name, Call call, Arguments... arguments) {
  if (call == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  const std::lock_guard lock(state->mutex);
  if (fake::this_thread().in_callback) state->device.violations.emplace_back("a callback's call");
  const bool was_inside = std::exchange(fake::this_thread().in_driver, true);
  CUresult status = refusal(name);
  if (status == CUDA_SUCCESS) {
    status = call(arguments...);
  } else if (has_any(name, {"Destroy", "Unload", "Release", "FreeHost", "EndCapture"})) {
    call(arguments...);  // No caller could recover from these, so they only report the failure.
  } else if (name == "cuMemFreeAsync") {
    ++state->failed_frees;
  }
  fake::this_thread().in_driver = was_inside;
  return status;
}

const cuda::Driver& table() {
  static const cuda::Driver instance = [] {
    cuda::Driver all;
#define SLUICE_INTERCEPT(name, version) \
  all.name = [](auto... arguments) { return intercept(#name, fake::calls().name, arguments...); };
    SLUICE_DRIVER_FUNCTIONS(SLUICE_INTERCEPT)
#undef SLUICE_INTERCEPT
    return all;
  }();
  return instance;
}

}  // namespace

fake::Device& fake::device() { return state->device; }

FakeDriver::FakeDriver(int compute_capability) {
  static int next_ordinal = 100;
  state = new State;
  state->device.ordinal = std::exchange(next_ordinal, next_ordinal + 2);
  state->device.compute_capability = compute_capability;
  fake::this_thread() = {};
  cuda::substitute_driver(&table());
}

FakeDriver::~FakeDriver() {
  cuda::substitute_driver(nullptr);
  for (const auto& queue : state->device.queues) queue->waiting.clear();
  delete std::exchange(state, nullptr);
}

Context FakeDriver::context(int index) const {
  return Context::cuda(state->device.ordinal + index);
}

void FakeDriver::fail_call(int64_t number, CUresult status) {
  state->failing_call = number;
  state->failure = status;
}

void FakeDriver::fail_from_now_on(CUresult status) { state->sticky_failure = status; }

int64_t FakeDriver::call_count() const { return state->calls; }

std::string FakeDriver::failed_call() const { return state->failed_name; }

std::vector<std::string> FakeDriver::violations() const { return state->device.violations; }

std::vector<std::string> FakeDriver::leaks() const {
  const int contexts = state->device.retained_contexts;
  std::map<std::string, int> counts{
      {"stream", -contexts}, {"pool", -contexts}, {"device memory", -state->failed_frees}};
  for (const auto& [handle, object] : state->device.objects) ++counts[object.second];
  for (const auto& [address, block] : state->device.blocks) {
    if (!block.given_back) ++counts[block.pool ? "device memory" : "pinned memory"];
  }
  counts["context"] = -counts["pool"];
  std::vector<std::string> leaks;
  for (const auto& [kind, count] : counts) leaks.insert(leaks.end(), std::max(count, 0), kind);
  return leaks;
}

}  // namespace sluice::test
