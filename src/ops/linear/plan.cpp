#include <algorithm>

#include "core/fail.hpp"
#include "formats/matrix_parts.hpp"
#include "gemm/gemm.hpp"
#include "gemm/tilings.hpp"
#include "ops/linear/checks.hpp"
#include "ops/linear/input_scales.hpp"
#include "ops/linear/library_path.hpp"
#include "ops/linear/normalizer.hpp"
#include "ops/linear/reference.hpp"
#include "ops/linear/schedule.hpp"
#include "ops/linear/staging.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {

struct detail::LinearState {
  Stream stream;
  LinearSpec spec;
  std::optional<Normalizer> normalizer{};
  // All empty on the host context.
  std::vector<RowRange> ranges{};
  std::vector<gemm::Gemm> products{};
  std::optional<Staging> staging{};
  std::optional<LibraryPath> library{};

  [[nodiscard]] const gemm::Gemm& gemm_for(int64_t rows) const {
    const auto serves = [&](const RowRange& range) { return rows <= range.most_rows; };
    return products[std::find_if(ranges.begin(), ranges.end(), serves) - ranges.begin()];
  }
};

namespace {

std::shared_ptr<const detail::LinearState> make_state(const Stream& stream,
                                                      const LinearSpec& spec) {
  validate(spec);
  auto state = std::make_shared<detail::LinearState>(detail::LinearState{stream, spec});
  if (spec.normalizes) state->normalizer.emplace(stream, spec);
  if (stream.device().is_host()) return state;
  cuda::ContextState& context = cuda::StreamState::of(stream).state();
  require_supported(context.properties());
  const Schedule schedule = choose_schedule(spec, context.properties());
  if (!Staging::kernels(spec.weight).empty()) state->staging.emplace(stream, spec);
  if (schedule.most_own_rows < spec.max_rows)
    state->library.emplace(stream, spec, schedule.most_own_rows);
  state->ranges = schedule.ranges;
  const auto functions = load_builtins(context, gemm_kernels(spec, schedule));
  for (size_t index = 0; index < functions.size(); ++index) {
    state->products.emplace_back(context, state->ranges[index].tiling, functions[index],
                                 spec.weight.n, dequantizer_of(spec.weight).chunks(spec.weight.k));
  }
  return state;
}

gemm::GemmCall call_of(const LinearSpec& spec, const TensorView& input,
                       const LinearOperands& operands) {
  gemm::GemmCall call{.weight = operands.weight.backend().packed,
                      .input = input,
                      .output = operands.output,
                      .bias = operands.bias.is_set() ? &operands.bias : nullptr,
                      .residual = adds_residual(operands) ? &operands.residual : nullptr,
                      .bias_in_halves = spec.weight.gating == Gating::Halves,
                      .alpha = operands.alpha,
                      .beta = operands.beta,
                      .gate_limit = spec.gate.value_or(Gate{}).limit};
  if (!operands.input.is_set()) add_input_scales(call, operands.quantized_input);
  return call;
}

void use_operands(cuda::Submission& submission, const LinearOperands& operands) {
  submission.use(operands.weight.backend().owner);
  for (const TensorView* view : {&operands.input, &operands.bias, &operands.residual,
                                 &operands.output, &operands.norm_weight, &operands.normalized}) {
    submission.use(view->owner);
  }
  for_each_part(operands.quantized_input, [&](const char*, const TensorView& part) {
    if (!part.device.is_host()) submission.use(part.owner);
  });
}

/// For checked operands that need no norm, or have been through it.
void multiply(const detail::LinearState& state, const Stream& stream,
              const LinearOperands& operands) {
  if (stream.device().is_host()) {
    const LinearResult result{operands.input,
                              operands.quantized_input,
                              operands.weight.backend().plain[0],
                              state.spec.weight.gating,
                              state.spec.gate.value_or(Gate{}),
                              operands.bias,
                              operands.residual,
                              operands.output,
                              operands.alpha,
                              operands.beta};
    host::enqueue(stream.backend(), [result] { ExactLinear(result).write_output(); });
    return;
  }
  cuda::Submission submission(cuda::StreamState::of(stream));
  use_operands(submission, operands);
  const auto launch = [&](const TensorView& input) {
    state.gemm_for(input.shape[0]).launch(submission, call_of(state.spec, input, operands));
  };
  if (state.staging) {
    launch(state.staging->launch(submission, operands));
  } else if (!state.library || !state.library->launch(submission, operands)) {
    launch(input_rows(operands));
  }
}

}  // namespace

LinearPlan::LinearPlan(const Stream& stream, const LinearSpec& spec)
    : Handle(make_state(stream, spec)) {}

void LinearPlan::precompile(const LinearSpec& spec, const DeviceProperties& device) {
  validate(spec);
  require_supported(device);
  if (spec.normalizes) Normalizer::precompile(spec, device);
  precompile_builtins(
      {gemm_kernels(spec, choose_schedule(spec, device)), Staging::kernels(spec.weight),
       LibraryPath::kernels(spec.weight), pack_kernels(spec.weight)},
      device);
}

void LinearPlan::execute(const Stream& stream, const LinearOperands& operands) const {
  const detail::LinearState& state = backend();
  require_plan_stream(state.stream, stream);
  validate(state.spec, stream.device(), operands);
  if (operands.output.shape[0] == 0) return;
  if (!state.normalizer) return multiply(state, stream, operands);
  if (const auto& fused = state.normalizer->fused(); fused && Normalizer::can_fuse(operands)) {
    cuda::Submission submission(cuda::StreamState::of(stream));
    use_operands(submission, operands);
    gemm::GemmCall call = call_of(state.spec, operands.input, operands);
    call.norm = Normalizer::fused_arguments(operands);
    return fused->launch(submission, call);
  }
  LinearOperands rest = operands;
  rest.input = state.normalizer->execute(stream, operands);
  multiply(state, stream, rest);
}

const LinearSpec& LinearPlan::spec() const { return backend().spec; }

std::string LinearPlan::describe(int64_t rows) const {
  require(rows >= 0 && rows <= spec().max_rows, "rows: expected 0 to ", spec().max_rows, ", got ",
          rows);
  const detail::LinearState& state = backend();
  if (state.products.empty()) return "fp64 reference";
  std::string own = gemm::describe(state.gemm_for(rows).tiling);
  if (state.normalizer && state.normalizer->fused() && rows == 1) {
    return concat(gemm::describe(state.normalizer->fused()->tiling), " (", own,
                  " without an aligned norm_weight)");
  }
  if (!state.library || !state.library->serves(rows)) return own;
  // The kernel for a contiguous output comes first.
  return byte_size(output_type(spec()), spec().weight.n) % 16 == 0
             ? concat("cuBLASLt (", own, " for operands that it cannot take)")
             : concat(own, " (cuBLASLt may take an output with rows padded to 16 bytes)");
}

void execute_with_tiling(const Stream& stream, const LinearSpec& spec, const device::Tiling& tiling,
                         int multiprocessors, const LinearOperands& operands) {
  validate(spec);
  validate(spec, stream.device(), operands);
  gemm::Gemm product(cuda::StreamState::of(stream).state(), tiling,
                     load_builtin(stream, gemm::gemm_kernel(tiling, gemm_types(spec))),
                     spec.weight.n, dequantizer_of(spec.weight).chunks(spec.weight.k));
  product.multiprocessors = multiprocessors;
  std::optional<Staging> staging;
  if (!Staging::kernels(spec.weight).empty()) staging.emplace(stream, spec);

  cuda::Submission submission(cuda::StreamState::of(stream));
  use_operands(submission, operands);
  const TensorView input = staging ? staging->launch(submission, operands) : input_rows(operands);
  gemm::GemmCall call = call_of(spec, input, operands);
  if (spec.normalizes) call.norm = Normalizer::fused_arguments(operands);
  product.launch(submission, call);
}

}  // namespace sluice
