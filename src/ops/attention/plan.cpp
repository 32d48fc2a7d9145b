#include "attention/source.hpp"
#include "core/fail.hpp"
#include "ops/attention/checks.hpp"
#include "ops/attention/launcher.hpp"
#include "ops/attention/reference.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"

namespace sluice {

struct detail::AttentionState {
  Stream stream;
  AttentionSpec spec;
  Status status;
  std::optional<attention::Launcher> launcher{};  ///< None on the host context.
};

namespace {

std::shared_ptr<const detail::AttentionState> make_state(const Stream& stream,
                                                         const AttentionSpec& spec) {
  attention::validate(spec);
  require_not_capturing("making an AttentionPlan", stream);
  const std::string name = concat("AttentionPlan (max_context ", spec.max_context, ")");
  auto state = std::make_shared<detail::AttentionState>(
      detail::AttentionState{stream, spec, Status(stream, name, spec.poll_faults)});
  if (!stream.device().is_host()) state->launcher.emplace(stream, spec);
  return state;
}

}  // namespace

AttentionPlan::AttentionPlan(const Stream& stream, const AttentionSpec& spec)
    : Handle(make_state(stream, spec)) {}

void AttentionPlan::precompile(const AttentionSpec& spec, const DeviceProperties& device) {
  attention::validate(spec);
  require_supported(device);
  precompile_builtins({attention::kernels(attention::choose_schedule(spec, device), spec.dtype)},
                      device);
}

void AttentionPlan::execute(const Stream& stream, const AttentionOperands& operands) const {
  const detail::AttentionState& state = backend();
  require_plan_stream(state.stream, stream);
  attention::validate(state.spec, stream.device(), operands);
  if (operands.query.shape[0] == 0 || attention::batch_of(state.spec, operands).size == 0) return;

  if (state.launcher) {
    cuda::Submission submission(cuda::StreamState::of(stream));
    state.launcher->launch(submission, operands, state.status);
  } else {
    host::enqueue(stream.backend(), state.status, [spec = state.spec, operands](auto* faults) {
      attention::reference(spec, operands, faults);
    });
  }
}

const AttentionSpec& AttentionPlan::spec() const { return backend().spec; }

const Status& AttentionPlan::status() const { return backend().status; }

}  // namespace sluice
