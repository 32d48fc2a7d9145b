#include "ops/dequantize/row_reader.hpp"

#include "formats/host_matrix.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"
#include "runtime/vectors.hpp"
#include "weights/pack/packed_state.hpp"
#include "weights/stored/checks.hpp"

namespace sluice {
namespace {

void validate(WeightFormat format, DType output) {
  name(format);  // Refuses a value that is no format.
  require(is_plain_dtype(output), "output: expected bf16, f16 or f32, got ", output);
}

void look_up_on_host(const MatrixView& table, const TensorView& ids, const TensorView& output,
                     device::FaultRecord* status) {
  std::vector<double> values(table.k());
  for (int64_t row = 0; row < ids.shape[0]; ++row) {
    const int id = indices_of(ids)[row];
    if (id >= 0 && id < table.n()) {
      dequantize_row(table, id, values);
    } else {
      if (id != device::Indices::kNone) report(status, device::Fault::RowIndex);
      std::ranges::fill(values, 0);
    }
    encode(output.dtype, values, row_start(output, row));
  }
}

}  // namespace

RowReader::RowReader(const Stream& stream, WeightFormat format, DType output)
    : stream_(stream), format_(format), output_(output) {
  validate(format, output);
  if (stream.device().is_host()) return;
  cuda::ContextState& context = cuda::StreamState::of(stream).state();
  require_supported(context.properties());
  dequantizer_.emplace(context, format, output);
}

void RowReader::precompile(WeightFormat format, DType output, const DeviceProperties& device) {
  validate(format, output);
  precompile_builtins({dequantize_kernels(format, output)}, device);
}

void RowReader::execute(const Stream& stream, const char* operand, const MatrixView& source,
                        const TensorView& output, const std::optional<LookUp>& look_up) const {
  require_plan_stream(stream_, stream);
  require_matrix(operand, source, format_, stream.device());
  const Dims shape{look_up ? look_up->ids.shape[0] : source.n(), source.k()};
  require(output.dtype == output_ && output.shape == shape, "output: expected ", output_, shape,
          ", got ", output);
  require_rows("output", output, stream.device(), byte_size(output_, 1));
  require_writable("output", output);
  for_each_part(source, [&](const char*, const TensorView& part) {
    require_disjoint("output", output, operand, part);
  });
  if (look_up) require_disjoint("output", output, "ids", look_up->ids);
  if (output.size() == 0) return;

  if (dequantizer_) {
    cuda::Submission submission(cuda::StreamState::of(stream));
    dequantizer_->launch(submission, source, output, look_up);
  } else if (look_up) {
    host::enqueue(stream.backend(), look_up->status,
                  [source, ids = look_up->ids, output](auto* faults) {
                    look_up_on_host(source, ids, output, faults);
                  });
  } else {
    host::enqueue(stream.backend(), [=] { dequantize_into(source, output); });
  }
}

}  // namespace sluice
