#include <optional>

#include "core/fail.hpp"
#include "ops/quantize/output.hpp"
#include "ops/quantize/quantizer.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"

namespace sluice {

struct detail::QuantizeState {
  Stream stream;
  QuantizeSpec spec;
  Status status;
  std::optional<Quantizer> quantizer{};  ///< None on the host context.
};

namespace {

std::shared_ptr<const detail::QuantizeState> make_state(const Stream& stream,
                                                        const QuantizeSpec& spec) {
  validate(spec);
  require_not_capturing("making a QuantizePlan", stream);
  auto state = std::make_shared<detail::QuantizeState>(
      detail::QuantizeState{stream, spec, {stream, "QuantizePlan", spec.poll_faults}});
  if (stream.device().is_host()) return state;
  require_supported(cuda::StreamState::of(stream).state().properties());
  state->quantizer.emplace(stream, spec);
  return state;
}

}  // namespace

QuantizePlan::QuantizePlan(const Stream& stream, const QuantizeSpec& spec)
    : Handle(make_state(stream, spec)) {}

void QuantizePlan::precompile(const QuantizeSpec& spec, const DeviceProperties& device) {
  validate(spec);
  precompile_builtins({quantize_kernels(spec)}, device);
}

MatrixView QuantizePlan::allocate_output(int64_t rows) const {
  return allocate_quantized(backend().stream, spec(), rows);
}

void QuantizePlan::execute(const Stream& stream, const QuantizeOperands& operands) const {
  const detail::QuantizeState& state = backend();
  const QuantizeSpec& spec = state.spec;
  const auto& [input, output] = operands;
  require_plan_stream(state.stream, stream);
  require(input.dtype == spec.input && input.rank() == 2 && input.shape[1] == spec.k,
          "input: expected ", spec.input, "[M, ", spec.k, "], got ", input);
  require(input.shape[0] <= spec.max_rows, "input: expected at most ", spec.max_rows, " rows, got ",
          input);
  require_rows("input", input, stream.device(), byte_size(input.dtype, 1));
  check_quantized_output("output", spec, input, output);
  if (input.shape[0] == 0) return;

  if (state.quantizer) {
    cuda::Submission submission(cuda::StreamState::of(stream));
    state.quantizer->launch(submission, input, output, state.status);
  } else {
    host::enqueue(stream.backend(), state.status, [spec, operands](auto* faults) {
      quantize_on_host(spec, operands.input, operands.output, faults);
    });
  }
}

const QuantizeSpec& QuantizePlan::spec() const { return backend().spec; }

const Status& QuantizePlan::status() const { return backend().status; }

}  // namespace sluice
