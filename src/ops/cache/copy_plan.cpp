#include <cstring>

#include "core/sizes.hpp"
#include "jit/builtin.hpp"
#include "ops/cache/pools.hpp"
#include "runtime/cuda/launch.hpp"
#include "runtime/host.hpp"
#include "runtime/vectors.hpp"
#include "sluice/ops/cache.hpp"

namespace sluice {

struct detail::PageCopyState {
  Stream stream;
  PageCopySpec spec;
  Status status;
  CUfunction kernel = nullptr;  ///< None on the host context.
};

namespace {

using device::cache::CopyArguments;

void validate(const PageCopySpec& spec) {
  cache::require_head_shape(spec.kv_heads, spec.head_dim);
  require_range("page_size", spec.page_size, 1, (int64_t{1} << 33) / spec.kv_heads / spec.head_dim);
  require(spec.cache == DType::BF16 || spec.cache == DType::F16 || spec.cache == DType::E4M3,
          "cache: expected bf16, f16 or e4m3, got ", spec.cache);
}

BuiltinKernel copy_kernel() {
  return {"sluice_page_copy", R"(#include "ops/cache/kernels/cache.cuh"
using namespace sluice::device::cache;
extern "C" __global__ void sluice_page_copy(const __grid_constant__ CopyArguments arguments) {
  copy_pages(arguments);
})"};
}

std::shared_ptr<const detail::PageCopyState> make_state(const Stream& stream,
                                                        const PageCopySpec& spec) {
  validate(spec);
  require_not_capturing("making a PageCopyPlan", stream);
  auto state = std::make_shared<detail::PageCopyState>(
      detail::PageCopyState{stream, spec, Status(stream, "PageCopyPlan", spec.poll_faults)});
  if (stream.device().is_host()) return state;
  cuda::ContextState& context = cuda::StreamState::of(stream).state();
  require_supported(context.properties());
  state->kernel = load_builtins(context, {copy_kernel()}).front();
  return state;
}

void validate(const PageCopySpec& spec, Device device, const PageCopyOperands& operands) {
  const auto& [keys, values, sources, destinations] = operands;
  cache::require_pools(keys, values, spec.cache, {spec.page_size, spec.kv_heads, spec.head_dim},
                       device);
  require(sources.rank() == 1 && sources.shape[0] < 1 << 30,
          "sources: expected i32[copies], under 2^30, got ",
          sources.is_set() ? concat(sources) : "none");
  for (const auto& [name, pages] :
       {std::pair{"sources", &sources}, {"destinations", &destinations}}) {
    cache::require_indices(name, *pages, sources.shape[0], device);
    require_disjoint("key_cache", keys, name, *pages);
    require_disjoint("value_cache", values, name, *pages);
  }
}

void copy_on_host(const CopyArguments& arguments) {
  for (int copy = 0; copy < arguments.count; ++copy) {
    const int source = arguments.sources[copy];
    const int destination = arguments.destinations[copy];
    if (!arguments.copies(source, destination)) continue;
    arguments.find_conflict(source, destination, 0, 1);
    for (const device::cache::Heads& pool : arguments.pools) {
      for (uint32_t row = 0; row < arguments.page_size; ++row) {
        for (uint32_t head = 0; head < arguments.kv_heads; ++head) {
          std::memcpy(pool.at(destination, row, head), pool.at(source, row, head),
                      arguments.head_bytes);
        }
      }
    }
  }
}

}  // namespace

PageCopyPlan::PageCopyPlan(const Stream& stream, const PageCopySpec& spec)
    : Handle(make_state(stream, spec)) {}

void PageCopyPlan::precompile(const PageCopySpec& spec, const DeviceProperties& device) {
  validate(spec);
  precompile_builtins({{copy_kernel()}}, device);
}

void PageCopyPlan::execute(const Stream& stream, const PageCopyOperands& operands) const {
  const detail::PageCopyState& state = backend();
  const PageCopySpec& spec = state.spec;
  const auto& [keys, values, sources, destinations] = operands;
  require_plan_stream(state.stream, stream);
  validate(spec, stream.device(), operands);
  const int64_t copies = sources.shape[0];
  if (copies == 0) return;
  CopyArguments arguments{.pools = {cache::heads_of(keys), cache::heads_of(values)},
                          .sources = indices_of(sources),
                          .destinations = indices_of(destinations),
                          .count = static_cast<int>(copies),
                          .pages = static_cast<uint32_t>(keys.shape[0]),
                          .page_size = static_cast<uint32_t>(spec.page_size),
                          .kv_heads = static_cast<uint32_t>(spec.kv_heads),
                          .head_bytes = static_cast<uint32_t>(byte_size(spec.cache, spec.head_dim)),
                          .status = record_of(state.status)};
  if (stream.device().is_host()) {
    host::enqueue(stream.backend(), state.status,
                  [arguments, held = operands](auto*) { copy_on_host(arguments); });
    return;
  }

  cuda::Submission submission(cuda::StreamState::of(stream));
  for (const TensorView* view : {&keys, &values, &sources, &destinations, &state.status.view()}) {
    submission.use(view->owner);
  }
  const int64_t words = spec.page_size * spec.kv_heads * arguments.head_bytes / 16;
  const int64_t blocks = std::min<int64_t>(ceil_div(words, device::cache::kThreads), 1024);
  cuda::launch_with(submission, state.kernel,
                    {.grid = {static_cast<uint32_t>(copies), static_cast<uint32_t>(blocks)},
                     .block = {device::cache::kThreads},
                     .dependent = true},
                    arguments);
}

const PageCopySpec& PageCopyPlan::spec() const { return backend().spec; }

const Status& PageCopyPlan::status() const { return backend().status; }

}  // namespace sluice
