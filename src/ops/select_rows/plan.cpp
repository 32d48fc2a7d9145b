#include <cstring>

#include "jit/builtin.hpp"
#include "ops/select_rows/kernels/arguments.cuh"
#include "runtime/cuda/launch.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"
#include "sluice/ops/select_rows.hpp"
#include "weights/stored/launch_shape.hpp"

namespace sluice {

struct detail::SelectRowsState {
  Stream stream;
  SelectRowsSpec spec;
  CUfunction kernel;  ///< Null on the host context.
  Status status;
};

namespace {

BuiltinKernel checked_kernel(const SelectRowsSpec& spec) {
  require(bit_width(spec.dtype) % 8 == 0, "dtype: expected elements of whole bytes, got ",
          spec.dtype, "; pass its pairs as u8");
  return {"sluice_select_rows", R"(#include "ops/select_rows/kernels/select_rows.cuh"
using namespace sluice::device;
extern "C" __global__ __launch_bounds__(kSelectRowsThreads)
void sluice_select_rows(const __grid_constant__ SelectRowsArguments arguments) {
  select_rows(arguments);
}
)"};
}

void check(DType dtype, Device device, const SelectRowsOperands& operands) {
  const auto& [input, indices, output, index_offset] = operands;
  require(input.dtype == dtype && (input.rank() == 1 || input.rank() == 2), "input: expected ",
          dtype, "[N, K] or [N], got ", input);
  require(std::ranges::max(input.shape) <= kMaxExtent,
          "input: expected at most 2^30 rows and columns, got ", input);
  require_tensor("input", input, dtype, input.shape, device);
  require(indices.rank() == 1 && indices.shape[0] <= kMaxExtent,
          "indices: expected a vector of at most 2^30, got ", indices);
  require_tensor("indices", indices, {DType::I32, DType::U32}, indices.shape, device);
  Dims shape = input.shape;
  shape[0] = indices.shape[0];
  require_tensor("output", output, dtype, shape, device);
  require_writable("output", output);
  require_disjoint("output", output, "input", input);
  require_disjoint("output", output, "indices", indices);
}

device::SelectRowsArguments arguments_of(const SelectRowsOperands& operands,
                                         device::FaultRecord* status) {
  const auto& [input, indices, output, index_offset] = operands;
  return {.input = static_cast<const uint8_t*>(input.data),
          .indices = static_cast<const uint32_t*>(indices.data),
          .output = static_cast<uint8_t*>(output.data),
          .status = status,
          .input_pitch = byte_size(input.dtype, input.shape[0] > 1 ? input.strides[0] : 0),
          .output_pitch = byte_size(input.dtype, output.shape[0] > 1 ? output.strides[0] : 0),
          .width = byte_size(input.dtype, input.rank() == 2 ? input.shape[1] : 1),
          .input_rows = static_cast<int>(input.shape[0]),
          .output_rows = static_cast<int>(output.shape[0]),
          .index_offset = index_offset,
          .signed_indices = indices.dtype == DType::I32};
}

void select_on_host(const device::SelectRowsArguments& arguments) {
  for (int row = 0; row < arguments.output_rows; ++row) {
    uint8_t* to = arguments.output + row * arguments.output_pitch;
    if (const uint8_t* from = arguments.source(row)) {
      std::memcpy(to, from, arguments.width);
    } else {
      std::memset(to, 0, arguments.width);
    }
  }
}

}  // namespace

SelectRowsPlan::SelectRowsPlan(const Stream& stream, const SelectRowsSpec& spec)
    : Handle(std::make_shared<detail::SelectRowsState>(
          detail::SelectRowsState{stream, spec, load_builtin(stream, checked_kernel(spec)),
                                  Status(stream, "SelectRowsPlan", spec.poll_faults)})) {}

void SelectRowsPlan::precompile(const SelectRowsSpec& spec, const DeviceProperties& device) {
  precompile_builtins({{checked_kernel(spec)}}, device);
}

void SelectRowsPlan::execute(const Stream& stream, const SelectRowsOperands& operands) const {
  const detail::SelectRowsState& state = backend();
  require_plan_stream(state.stream, stream);
  check(state.spec.dtype, stream.device(), operands);
  if (operands.output.size() == 0) return;
  if (state.kernel == nullptr) {
    return host::enqueue(stream.backend(), state.status, [operands](auto* faults) {
      select_on_host(arguments_of(operands, faults));
    });
  }
  cuda::Submission submission(cuda::StreamState::of(stream));
  for (const TensorView* view :
       {&operands.input, &operands.indices, &operands.output, &state.status.view()}) {
    submission.use(view->owner);
  }
  device::SelectRowsArguments arguments = arguments_of(operands, record_of(state.status));
  const int64_t across = ceil_div(arguments.width, device::kSelectedBytes);
  cuda::launch_with(submission, state.kernel,
                    cover_rows(arguments.output_rows, across, device::kSelectRowsThreads),
                    arguments);
}

const SelectRowsSpec& SelectRowsPlan::spec() const { return backend().spec; }

const Status& SelectRowsPlan::status() const { return backend().status; }

}  // namespace sluice
