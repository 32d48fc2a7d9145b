#include "formats/matrix_parts.hpp"
#include "jit/builtin.hpp"
#include "ops/routing/kernels/arguments.cuh"
#include "ops/routing/reference.hpp"
#include "runtime/cuda/launch.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"
#include "runtime/vectors.hpp"
#include "weights/dequantizer.hpp"

namespace sluice {

struct detail::RoutingState {
  Stream stream;
  RoutingSpec spec;
  CUfunction kernel;  ///< Null on the host context.
};

namespace {

constexpr int64_t kMaxTokens = int64_t{1} << 25;

static_assert(static_cast<int>(device::Scoring::Sigmoid) == static_cast<int>(Scoring::Sigmoid));

void validate(const RoutingSpec& spec) {
  require(spec.experts >= 1 && spec.experts <= 1024, "experts: expected 1 to 1024, got ",
          spec.experts);
  require(spec.scoring <= Scoring::Sigmoid, "scoring: expected a Scoring, got the value ",
          static_cast<int>(spec.scoring));
  require(spec.groups >= 1 && spec.groups <= 32 && spec.experts % spec.groups == 0,
          "groups: expected 1 to 32 that divide ", spec.experts, " experts, got ", spec.groups);
  require(spec.top_groups >= 1 && spec.top_groups <= spec.groups, "top_groups: expected 1 to ",
          spec.groups, ", got ", spec.top_groups);
  const int64_t most = std::min<int64_t>(spec.experts / spec.groups * spec.top_groups, 32);
  require(spec.top_k >= 1 && spec.top_k <= most, "top_k: expected 1 to ", most, ", got ",
          spec.top_k);
  require(is_plain_dtype(spec.logits), "logits: expected bf16, f16 or f32, got ", spec.logits);
}

void validate(const RoutingSpec& spec, Device device, const RoutingOperands& operands) {
  const auto& [logits, bias, ids, weights, scale] = operands;
  require(logits.dtype == spec.logits && logits.rank() == 2 && logits.shape[1] == spec.experts,
          "logits: expected ", spec.logits, "[tokens, ", spec.experts, "], got ", logits);
  require(logits.shape[0] <= kMaxTokens, "logits: expected at most 2^25 tokens, got ", logits);
  require_rows("logits", logits, device, byte_size(logits.dtype, 1));
  if (bias.is_set()) {
    require_contiguous("selection_bias", bias, {DType::BF16, DType::F16, DType::F32},
                       {spec.experts}, device);
  }
  const Dims slots{logits.shape[0], spec.top_k};
  require_contiguous("ids", ids, {DType::I32, DType::U32}, slots, device);
  require_contiguous("weights", weights, {DType::F32}, slots, device);
  for (const auto& [name, output] : {std::pair{"ids", &ids}, {"weights", &weights}}) {
    require_writable(name, *output);
    require_disjoint(name, *output, "logits", logits);
    if (bias.is_set()) require_disjoint(name, *output, "selection_bias", bias);
  }
  require_disjoint("ids", ids, "weights", weights);
}

BuiltinKernel checked_kernel(const RoutingSpec& spec) {
  validate(spec);
  return {"sluice_route",
          concat(R"(#include "ops/routing/kernels/route.cuh"
using namespace sluice::device;
extern "C" __global__ __launch_bounds__(kRoutingWarps * kWarpSize)
void sluice_route(const __grid_constant__ RoutingArguments arguments) {
  route<RoutingRule{)",
                 spec.experts, ", ", spec.top_k, ", ", spec.groups, ", ", spec.top_groups,
                 ", Scoring(", static_cast<int>(spec.scoring), "), ", spec.renormalize, "}, ",
                 element_type(spec.logits), ">(arguments);\n}\n")};
}

}  // namespace

RoutingPlan::RoutingPlan(const Stream& stream, const RoutingSpec& spec)
    : Handle(std::make_shared<detail::RoutingState>(
          detail::RoutingState{stream, spec, load_builtin(stream, checked_kernel(spec))})) {}

void RoutingPlan::precompile(const RoutingSpec& spec, const DeviceProperties& device) {
  precompile_builtins({{checked_kernel(spec)}}, device);
}

void RoutingPlan::execute(const Stream& stream, const RoutingOperands& operands) const {
  const detail::RoutingState& state = backend();
  require_plan_stream(state.stream, stream);
  validate(state.spec, stream.device(), operands);
  const auto& [logits, bias, ids, weights, scale] = operands;
  if (logits.shape[0] == 0) return;
  if (state.kernel == nullptr) {
    host::enqueue(stream.backend(),
                  [spec = state.spec, operands] { routing_reference(spec, operands); });
    return;
  }
  cuda::Submission submission(cuda::StreamState::of(stream));
  for (const TensorView* view : {&logits, &bias, &ids, &weights}) submission.use(view->owner);
  device::RoutingArguments arguments{.logits = logits.data,
                                     .selection_bias = bias.data,
                                     .ids = static_cast<int*>(ids.data),
                                     .weights = static_cast<float*>(weights.data),
                                     .logit_stride = logits.strides[0],
                                     .tokens = static_cast<int>(logits.shape[0]),
                                     .scale = scale,
                                     .bias_type = float_type(bias.dtype)};
  cuda::launch_with(
      submission, state.kernel,
      {.grid = {static_cast<uint32_t>(ceil_div(arguments.tokens, device::kRoutingWarps))},
       .block = {device::kRoutingWarps * device::kWarpSize},
       .dependent = true},
      arguments);
}

const RoutingSpec& RoutingPlan::spec() const { return backend().spec; }

}  // namespace sluice
