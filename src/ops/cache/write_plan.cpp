#include <cmath>

#include "core/sizes.hpp"
#include "jit/builtin.hpp"
#include "ops/cache/pools.hpp"
#include "ops/cache/write_reference.hpp"
#include "runtime/cuda/launch.hpp"
#include "runtime/host.hpp"
#include "runtime/vectors.hpp"
#include "weights/dequantizer.hpp"

namespace sluice {

struct detail::CacheWriteState {
  Stream stream;
  CacheWriteSpec spec;
  Status status;
  CUfunction kernel = nullptr;  ///< None on the host context.
};

namespace {

using cache::heads_of;
using cache::pairing_of;

void validate(const CacheWriteSpec& spec) {
  require_range("query_heads", spec.query_heads, 0, 1024);
  cache::require_head_shape(spec.kv_heads, spec.head_dim);
  require_attention_types(spec.dtype, spec.cache);
  const int64_t rotary_dim = spec.rotary_dim.value_or(0);
  require(rotary_dim >= 0 && rotary_dim <= spec.head_dim && rotary_dim % 2 == 0,
          "rotary_dim: expected an even number up to ", spec.head_dim, ", got ", rotary_dim);
}

BuiltinKernel write_kernel(const CacheWriteSpec& spec) {
  const device::cache::Pairing pairing = pairing_of(spec);
  return {"sluice_cache_write",
          concat(R"(#include "ops/cache/kernels/cache.cuh"
namespace sluice::device::cache {
extern "C" __global__ __launch_bounds__(kThreads)
void sluice_cache_write(const __grid_constant__ WriteArguments arguments) {
  write_cache<Pairing{)",
                 pairing.head_dim, ", ", pairing.rotary_dim, ", ", pairing.interleaved, "}, ",
                 element_type(spec.dtype), ", ", element_type(spec.cache.value_or(spec.dtype)),
                 ">(arguments);\n}\n}\n")};
}

std::shared_ptr<const detail::CacheWriteState> make_state(const Stream& stream,
                                                          const CacheWriteSpec& spec) {
  validate(spec);
  require_not_capturing("making a CacheWritePlan", stream);
  auto state = std::make_shared<detail::CacheWriteState>(
      detail::CacheWriteState{stream, spec, Status(stream, "CacheWritePlan", spec.poll_faults)});
  if (stream.device().is_host()) return state;
  cuda::ContextState& context = cuda::StreamState::of(stream).state();
  require_supported(context.properties());
  state->kernel = load_builtins(context, {write_kernel(spec)}).front();
  return state;
}

const TensorView& query_output_of(const CacheWriteOperands& operands) {
  return operands.query_output.is_set() ? operands.query_output : operands.query;
}

template <class Visit>
void for_each_input(const CacheWriteOperands& operands, const Visit& visit) {
  visit("query", operands.query);
  visit("key", operands.key);
  visit("value", operands.value);
  visit("slots", operands.slots);
  visit("positions", operands.positions);
  visit("cos_sin", operands.cos_sin);
  visit("query_norm", operands.query_norm);
  visit("key_norm", operands.key_norm);
}

void check_tokens(const CacheWriteSpec& spec, Device device, const CacheWriteOperands& operands) {
  const auto check = [&](const char* name, const TensorView& view, int64_t heads) {
    require_heads(name, view, spec.dtype, {heads, spec.head_dim}, device);
    require(view.shape[0] == operands.key.shape[0], name, ": expected the ", operands.key.shape[0],
            " tokens of key, got ", view);
  };
  check("key", operands.key, spec.kv_heads);
  check("value", operands.value, spec.kv_heads);
  if (spec.query_heads == 0) {
    require(!query_output_of(operands).is_set() && !operands.query_norm.is_set(),
            "query: expected none, as the spec has no query_heads");
    return;
  }
  check("query", operands.query, spec.query_heads);
  check("query_output", query_output_of(operands), spec.query_heads);
  require_output(operands.query_output.is_set() ? "query_output" : "query",
                 query_output_of(operands));
}

void check_rotary(const CacheWriteSpec& spec, Device device, const CacheWriteOperands& operands) {
  const TensorView& table = operands.cos_sin;
  const int64_t rotary_dim = pairing_of(spec).rotary_dim;
  if (rotary_dim == 0) {
    require(!table.is_set(), "cos_sin: expected none, as rotary_dim is 0, got ", table);
    require(!operands.positions.is_set(), "positions: expected none, as rotary_dim is 0");
    return;
  }
  require(table.rank() == 2 && table.shape[0] < int64_t{1} << 31,
          "cos_sin: expected f32[positions, ", rotary_dim, "], got ",
          table.is_set() ? concat(table) : "none");
  require_tensor("cos_sin", table, {DType::F32, spec.dtype}, {table.shape[0], rotary_dim}, device);
  cache::require_indices("positions", operands.positions, operands.key.shape[0], device);
}

void check_overlaps(const CacheWriteOperands& operands) {
  const TensorView& queries = query_output_of(operands);
  const char* queries_name = operands.query_output.is_set() ? "query_output" : "query";
  const bool in_place =
      queries.data == operands.query.data && queries.strides == operands.query.strides;
  for_each_input(operands, [&](const char* name, const TensorView& input) {
    require_disjoint("key_cache", operands.key_cache, name, input);
    require_disjoint("value_cache", operands.value_cache, name, input);
    if (!queries.is_set() || (in_place && &input == &operands.query)) return;
    require_disjoint(queries_name, queries, name, input);
  });
  require_disjoint("key_cache", operands.key_cache, "query_output", operands.query_output);
  require_disjoint("value_cache", operands.value_cache, "query_output", operands.query_output);
}

int64_t slot_count(const TensorView& pool) {
  return checked_mul(pool.shape[0], pool.rank() == 4 ? pool.shape[1] : 1);
}

void validate(const CacheWriteSpec& spec, Device device, const CacheWriteOperands& operands) {
  check_tokens(spec, device, operands);
  const TensorView& pool = operands.key_cache;
  cache::require_pools(pool, operands.value_cache, spec.cache.value_or(spec.dtype),
                       pool.rank() == 4 ? Dims{pool.shape[1], spec.kv_heads, spec.head_dim}
                                        : Dims{spec.kv_heads, spec.head_dim},
                       device);
  require(slot_count(pool) < int64_t{1} << 31, "key_cache: expected under 2^31 slots, got ", pool);
  cache::require_indices("slots", operands.slots, operands.key.shape[0], device);
  check_rotary(spec, device, operands);
  for (const auto& [name, norm] :
       {std::pair{"query_norm", &operands.query_norm}, {"key_norm", &operands.key_norm}}) {
    if (norm->is_set())
      require_tensor(name, *norm, {DType::F32, spec.dtype}, {spec.head_dim}, device);
  }
  require(operands.epsilon >= 0 && std::isfinite(operands.epsilon),
          "epsilon: expected a finite value of 0 or more, got ", operands.epsilon);
  require_scale("key_scale", operands.key_scale.value_or(1));
  require_scale("value_scale", operands.value_scale.value_or(1));
  check_overlaps(operands);
}

device::cache::WriteArguments arguments_for(const detail::CacheWriteState& state,
                                            const CacheWriteOperands& operands) {
  const auto part = [](const TensorView& input, const TensorView& output, const TensorView& norm,
                       std::optional<float> scale) {
    return device::cache::Part{
        heads_of(input),        heads_of(output),      norm.data,
        float_type(norm.dtype), 1 / scale.value_or(1), !scale && output.dtype == DType::E4M3};
  };
  const TensorView& pool = operands.key_cache;
  const TensorView& table = operands.cos_sin;
  return {.parts = {part(operands.query, query_output_of(operands), operands.query_norm, 1),
                    part(operands.key, pool, operands.key_norm, operands.key_scale),
                    part(operands.value, operands.value_cache, {}, operands.value_scale)},
          .slots = indices_of(operands.slots),
          .positions = indices_of(operands.positions),
          .cos_sin = table.data,
          .cos_sin_stride = table.is_set() ? table.strides[0] : 0,
          .cos_sin_type = float_type(table.dtype),
          .position_count = static_cast<uint32_t>(table.is_set() ? table.shape[0] : 0),
          .slot_count = static_cast<uint32_t>(slot_count(pool)),
          .page_size = static_cast<uint32_t>(pool.shape[pool.rank() - 3]),
          .query_heads = static_cast<int>(state.spec.query_heads),
          .kv_heads = static_cast<int>(state.spec.kv_heads),
          .epsilon = operands.epsilon,
          .status = record_of(state.status)};
}

}  // namespace

CacheWritePlan::CacheWritePlan(const Stream& stream, const CacheWriteSpec& spec)
    : Handle(make_state(stream, spec)) {}

void CacheWritePlan::precompile(const CacheWriteSpec& spec, const DeviceProperties& device) {
  validate(spec);
  precompile_builtins({{write_kernel(spec)}}, device);
}

void CacheWritePlan::execute(const Stream& stream, const CacheWriteOperands& operands) const {
  const detail::CacheWriteState& state = backend();
  const CacheWriteSpec& spec = state.spec;
  require_plan_stream(state.stream, stream);
  validate(spec, stream.device(), operands);
  const int64_t tokens = operands.key.shape[0];
  if (tokens == 0) return;
  device::cache::WriteArguments arguments = arguments_for(state, operands);
  if (stream.device().is_host()) {
    host::enqueue(stream.backend(), state.status, [spec, operands, arguments](auto*) {
      cache::write_reference(spec, operands, arguments);
    });
    return;
  }

  cuda::Submission submission(cuda::StreamState::of(stream));
  for_each_input(operands,
                 [&](const char*, const TensorView& input) { submission.use(input.owner); });
  for (const TensorView* view :
       {&operands.query_output, &operands.key_cache, &operands.value_cache, &state.status.view()}) {
    submission.use(view->owner);
  }
  const int64_t threads = (spec.query_heads + 2 * spec.kv_heads) * pairing_of(spec).lanes();
  cuda::launch_with(submission, state.kernel,
                    {.grid = {static_cast<uint32_t>(tokens),
                              static_cast<uint32_t>(ceil_div(threads, device::cache::kThreads))},
                     .block = {device::cache::kThreads},
                     .dependent = true},
                    arguments);
}

const CacheWriteSpec& CacheWritePlan::spec() const { return backend().spec; }

const Status& CacheWritePlan::status() const { return backend().status; }

}  // namespace sluice
