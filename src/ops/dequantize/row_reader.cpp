#include "ops/dequantize/row_reader.hpp"

#include "formats/host_matrix.hpp"
#include "ops/pack/packed_state.hpp"
#include "ops/stored/checks.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"

namespace sluice {
namespace {

void validate(WeightFormat format, DType output) {
  name(format);  // Refuses a value that is no format.
  require(is_plain_dtype(output), "output: expected bf16, f16 or f32, got ", output);
}

void look_up_on_host(const MatrixView& table, const TensorView& ids, const TensorView& output) {
  std::vector<double> values(table.k());
  for (int64_t row = 0; row < ids.shape[0]; ++row) {
    const uint64_t id = ids.dtype == DType::I64 ? static_cast<const uint64_t*>(ids.data)[row]
                                                : static_cast<const uint32_t*>(ids.data)[row];
    if (id < static_cast<uint64_t>(table.n())) {
      dequantize_row(table, static_cast<int64_t>(id), values);
    } else {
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
                        const TensorView& ids, const TensorView& output) const {
  require_plan_stream(stream_, stream);
  require_matrix(operand, source, format_, stream.device());
  const Dims shape{ids.is_set() ? ids.shape[0] : source.n(), source.k()};
  require(output.dtype == output_ && output.shape == shape, "output: expected ", output_, shape,
          ", got ", output);
  require_rows("output", output, stream.device(), byte_size(output_, 1));
  require_writable("output", output);
  for_each_part(source, [&](const char*, const TensorView& part) {
    require_disjoint("output", output, operand, part);
  });
  if (ids.is_set()) require_disjoint("output", output, "ids", ids);
  if (output.size() == 0) return;

  if (dequantizer_) {
    cuda::Submission submission(cuda::StreamState::of(stream));
    dequantizer_->launch(submission, source, output, ids);
  } else if (ids.is_set()) {
    host::enqueue(stream.backend(), [=] { look_up_on_host(source, ids, output); });
  } else {
    host::enqueue(stream.backend(), [=] { dequantize_into(source, output); });
  }
}

}  // namespace sluice
