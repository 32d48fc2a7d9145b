#include "core/fail.hpp"
#include "ops/moe/checks.hpp"
#include "ops/moe/launcher.hpp"
#include "ops/moe/reference.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"

namespace sluice {

struct detail::MoeState {
  Stream stream;
  MoeSpec spec;
  Status status;
  MoeWorkspace workspace;
  std::optional<MoeLauncher> launcher{};  ///< None on the host context.
};

namespace {

std::shared_ptr<const detail::MoeState> make_state(const Stream& stream, const MoeSpec& spec) {
  validate(spec);
  require_not_capturing("making a MoePlan", stream);
  auto state = std::make_shared<detail::MoeState>(detail::MoeState{
      stream, spec, Status(stream, "MoePlan", spec.poll_faults), {stream, spec, spec.max_tokens}});
  if (!stream.device().is_host()) state->launcher.emplace(stream, spec);
  return state;
}

}  // namespace

MoePlan::MoePlan(const Stream& stream, const MoeSpec& spec) : Handle(make_state(stream, spec)) {}

void MoePlan::precompile(const MoeSpec& spec, const DeviceProperties& device) {
  validate(spec);
  MoeLauncher::precompile(spec, device);
}

void MoePlan::execute(const Stream& stream, const MoeOperands& operands) const {
  const detail::MoeState& state = backend();
  require_plan_stream(state.stream, stream);
  validate(state.spec, stream.device(), operands);
  if (operands.input.shape[0] == 0) return;
  if (state.launcher) {
    cuda::Submission submission(cuda::StreamState::of(stream));
    state.launcher->launch(submission, operands, state.workspace, state.status);
  } else {
    host::enqueue(stream.backend(), state.status,
                  [spec = state.spec, operands, workspace = state.workspace](auto* faults) {
                    moe_reference(spec, operands, workspace, faults);
                  });
  }
}

const MoeSpec& MoePlan::spec() const { return backend().spec; }

const Status& MoePlan::status() const { return backend().status; }

std::string MoePlan::describe(int64_t tokens) const {
  require(tokens >= 0 && tokens <= spec().max_tokens, "tokens: expected 0 to ", spec().max_tokens,
          ", got ", tokens);
  const std::optional<MoeLauncher>& launcher = backend().launcher;
  if (!launcher) return "fp64 reference";
  const BankGemm* products =
      &launcher->schedule().products[2 * launcher->schedule().range_of(tokens)];
  return concat(gemm::describe(products[0].tiling()), ", then ",
                gemm::describe(products[1].tiling()));
}

}  // namespace sluice
