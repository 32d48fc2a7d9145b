#include <bit>

#include "core/sizes.hpp"
#include "jit/builtin.hpp"
#include "ops/advance/kernels/advance.cuh"
#include "runtime/cuda/launch.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"
#include "sluice/ops/advance.hpp"

namespace sluice {

struct detail::AdvanceState {
  Stream stream;
  AdvanceSpec spec;
  CUfunction kernel;  ///< Null on the host context.
  Status status;
};

namespace {

BuiltinKernel checked_kernel(const AdvanceSpec& spec) {
  require(std::has_single_bit<uint64_t>(spec.page_size) && spec.page_size >= 1 &&
              spec.page_size <= 1 << 20,
          "page_size: expected a power of two up to 2^20, got ", spec.page_size);
  return {"sluice_advance", R"(#include "ops/advance/kernels/advance.cuh"
using namespace sluice::device;
extern "C" __global__ __launch_bounds__(kAdvanceThreads)
void sluice_advance(const __grid_constant__ Advance advance) { advance.run(); }
)"};
}

/// Those that are written come last.
std::array<std::pair<const char*, const TensorView&>, 5> all_of(const AdvanceOperands& operands) {
  return {{{"query_starts", operands.query_starts},
           {"page_table", operands.page_table},
           {"lengths", operands.lengths},
           {"positions", operands.positions},
           {"slots", operands.slots}}};
}

void check(Device device, const AdvanceOperands& operands) {
  const auto& [query_starts, page_table, lengths, positions, slots] = operands;
  require(page_table.rank() == 2 && std::ranges::max(page_table.shape) <= kMaxExtent,
          "page_table: expected [sequences, pages], each at most 2^30, got ", page_table);
  require(positions.rank() == 1 && positions.shape[0] <= kMaxExtent,
          "positions: expected a vector of at most 2^30, got ", positions);
  const int64_t sequences = page_table.shape[0];
  const Dims shapes[] = {
      {sequences + 1}, page_table.shape, {sequences}, positions.shape, positions.shape};
  const auto all = all_of(operands);
  for (size_t index = 0; index < all.size(); ++index) {
    const auto& [name, view] = all[index];
    require_tensor(name, view, {DType::I32, DType::U32}, shapes[index], device);
    if (&view == &query_starts || &view == &page_table) continue;
    require_writable(name, view);
    for (const auto& [other_name, other] : std::span(all).first(index)) {
      require_disjoint(name, view, other_name, other);
    }
  }
}

device::Advance work_of(const AdvanceSpec& spec, const Status& status,
                        const AdvanceOperands& operands) {
  const TensorView& table = operands.page_table;
  return {.starts = static_cast<const uint32_t*>(operands.query_starts.data),
          .page_table = static_cast<const uint32_t*>(table.data),
          .lengths = static_cast<uint32_t*>(operands.lengths.data),
          .positions = static_cast<uint32_t*>(operands.positions.data),
          .slots = static_cast<int*>(operands.slots.data),
          .status = record_of(status),
          .table_stride = table.strides[0],
          .capacity =
              static_cast<uint32_t>(std::min<int64_t>(table.shape[1] * spec.page_size, INT32_MAX)),
          .sequences = static_cast<int>(table.shape[0]),
          .tokens = static_cast<int>(operands.positions.shape[0]),
          .page_shift = std::countr_zero<uint64_t>(spec.page_size)};
}

}  // namespace

AdvancePlan::AdvancePlan(const Stream& stream, const AdvanceSpec& spec)
    : Handle(std::make_shared<detail::AdvanceState>(
          detail::AdvanceState{stream, spec, load_builtin(stream, checked_kernel(spec)),
                               Status(stream, "AdvancePlan", spec.poll_faults)})) {}

void AdvancePlan::precompile(const AdvanceSpec& spec, const DeviceProperties& device) {
  precompile_builtins({{checked_kernel(spec)}}, device);
}

void AdvancePlan::execute(const Stream& stream, const AdvanceOperands& operands) const {
  const detail::AdvanceState& state = backend();
  require_plan_stream(state.stream, stream);
  check(stream.device(), operands);
  device::Advance work = work_of(state.spec, state.status, operands);
  if (state.kernel == nullptr) {
    return host::enqueue(stream.backend(), state.status,
                         [work, held = operands](auto*) { work.run(); });
  }
  cuda::Submission submission(cuda::StreamState::of(stream));
  submission.use(state.status.view().owner);
  for (const auto& [name, view] : all_of(operands)) submission.use(view.owner);
  cuda::launch_with(submission, state.kernel,
                    {.block = {device::kAdvanceThreads}, .dependent = true}, work);
}

const AdvanceSpec& AdvancePlan::spec() const { return backend().spec; }

const Status& AdvancePlan::status() const { return backend().status; }

}  // namespace sluice
