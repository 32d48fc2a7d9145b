#include <bit>

#include "formats/matrix_parts.hpp"
#include "jit/builtin.hpp"
#include "ops/sample/reference.hpp"
#include "runtime/cuda/launch.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"
#include "sluice/ops/sample.hpp"
#include "weights/dequantizer.hpp"
#include "weights/stored/kernels/pieces.cuh"

namespace sluice {

struct detail::SampleState {
  Stream stream;
  SampleSpec spec;
  CUfunction kernel;  ///< Null on the host context.
  Status status;
};

namespace {

constexpr int64_t kMaxVocabulary = 1 << 22;
constexpr int64_t kMaxRows = 65535;

BuiltinKernel checked_kernel(const SampleSpec& spec) {
  require(spec.vocabulary >= 1 && spec.vocabulary <= kMaxVocabulary,
          "vocabulary: expected 1 to 2^22, got ", spec.vocabulary);
  require(is_plain_dtype(spec.logits), "logits: expected bf16, f16 or f32, got ", spec.logits);
  const int key_bits = spec.logits == DType::F16 ? 24 : bit_width(spec.logits);
  return {"sluice_sample", concat(R"(#include "ops/sample/kernels/sample.cuh"
using namespace sluice::device;
extern "C" __global__ __launch_bounds__(kSampleThreads)
void sluice_sample(const __grid_constant__ SampleArguments arguments) {
  sample<)",
                                  element_type(spec.logits), ", ", key_bits, ">(arguments);\n}\n")};
}

using NamedView = std::pair<const char*, const TensorView&>;

std::array<NamedView, 6> all_of(const SampleOperands& operands) {
  return {{{"logits", operands.logits},
           {"seeds", operands.seeds},
           {"temperature", operands.temperature},
           {"top_k", operands.top_k},
           {"top_p", operands.top_p},
           {"tokens", operands.tokens}}};
}

void check(const SampleSpec& spec, Device device, const SampleOperands& operands) {
  const auto& [logits, seeds, temperature, top_k, top_p, tokens] = operands;
  require(logits.dtype == spec.logits && logits.rank() == 2 && logits.shape[1] == spec.vocabulary,
          "logits: expected ", spec.logits, "[M, ", spec.vocabulary, "], got ", logits);
  require(logits.shape[0] <= kMaxRows, "logits: expected at most ", kMaxRows, " rows, got ",
          logits);
  require_tensor("logits", logits, spec.logits, logits.shape, device);
  const Dims rows{logits.shape[0]};
  require_tensor("tokens", tokens, {DType::I32, DType::U32}, rows, device);
  if (seeds.is_set() || temperature.is_set() || top_k.is_set() || top_p.is_set()) {
    require_tensor("seeds", seeds, {DType::U64, DType::I64}, rows, device);
  }
  if (temperature.is_set()) require_tensor("temperature", temperature, DType::F32, rows, device);
  if (top_k.is_set()) require_tensor("top_k", top_k, {DType::I32, DType::U32}, rows, device);
  if (top_p.is_set()) require_tensor("top_p", top_p, DType::F32, rows, device);

  for (const auto& [name, written] : {NamedView{"tokens", tokens}, {"seeds", seeds}}) {
    require_writable(name, written);
    for (const auto& [other_name, other] : all_of(operands)) {
      if (&other == &written || !written.is_set() || !other.is_set()) continue;
      require_disjoint(name, written, other_name, other);
    }
  }
}

device::SampleArguments arguments_of(const SampleOperands& operands, device::FaultRecord* status) {
  const TensorView& logits = operands.logits;
  return {.logits = static_cast<const uint8_t*>(logits.data),
          .seeds = static_cast<uint64_t*>(operands.seeds.data),
          .temperature = static_cast<const float*>(operands.temperature.data),
          .top_k = static_cast<const int*>(operands.top_k.data),
          .top_p = static_cast<const float*>(operands.top_p.data),
          .tokens = static_cast<int*>(operands.tokens.data),
          .status = status,
          .pitch = byte_size(logits.dtype, logits.shape[0] > 1 ? logits.strides[0] : 0),
          .vocabulary = static_cast<int>(logits.shape[1])};
}

/// As many as have work, while all rows still run at once. More than one needs clusters.
uint32_t blocks_per_row(const Dims& logits, const DeviceProperties& device) {
  if (device.compute_capability < 90) return 1;
  const int64_t with_work = ceil_div(logits[1], device::kSampleThreads * device::kPiece);
  // A cluster lies within one group of multiprocessors, so large ones leave some unused.
  const int64_t idle = device.multiprocessors / logits[0];
  const int64_t fitting = idle > 2 ? idle * 7 / 8 : idle;
  return std::bit_floor<uint32_t>(
      std::clamp<int64_t>(std::min(with_work, fitting), 1, device::kMostBlocksPerRow));
}

}  // namespace

SamplePlan::SamplePlan(const Stream& stream, const SampleSpec& spec)
    : Handle(std::make_shared<detail::SampleState>(
          detail::SampleState{stream, spec, load_builtin(stream, checked_kernel(spec)),
                              Status(stream, "SamplePlan", spec.poll_faults)})) {}

void SamplePlan::precompile(const SampleSpec& spec, const DeviceProperties& device) {
  precompile_builtins({{checked_kernel(spec)}}, device);
}

void SamplePlan::execute(const Stream& stream, const SampleOperands& operands) const {
  const detail::SampleState& state = backend();
  require_plan_stream(state.stream, stream);
  check(state.spec, stream.device(), operands);
  const auto rows = static_cast<int>(operands.logits.shape[0]);
  if (rows == 0) return;
  if (state.kernel == nullptr) {
    return host::enqueue(stream.backend(), state.status, [operands, rows](auto* faults) {
      for (int row = 0; row < rows; ++row) {
        sample_reference(arguments_of(operands, faults), operands.logits.dtype, row);
      }
    });
  }
  cuda::Submission submission(cuda::StreamState::of(stream));
  for (const auto& [name, view] : all_of(operands)) submission.use(view.owner);
  submission.use(state.status.view().owner);
  device::SampleArguments arguments = arguments_of(operands, record_of(state.status));
  const uint32_t blocks =
      blocks_per_row(operands.logits.shape, submission.stream().state().properties());
  cuda::launch_with(submission, state.kernel,
                    {.grid = {blocks, static_cast<uint32_t>(rows)},
                     .block = {device::kSampleThreads},
                     .cluster = {blocks},
                     .dependent = true},
                    arguments);
}

const SampleSpec& SamplePlan::spec() const { return backend().spec; }

const Status& SamplePlan::status() const { return backend().status; }

}  // namespace sluice
