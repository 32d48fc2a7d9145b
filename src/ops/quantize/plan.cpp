#include <optional>

#include "formats/matrix_parts.hpp"
#include "formats/quantized_layout.hpp"
#include "formats/rounding.hpp"
#include "ops/pack/packed_state.hpp"
#include "ops/quantize/quantizer.hpp"
#include "ops/stored/checks.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"

namespace sluice {

struct detail::QuantizeState {
  Stream stream;
  QuantizeSpec spec;
  std::optional<Quantizer> quantizer{};  ///< None on the host context.
};

namespace {

QuantizedLayout layout_of(const QuantizeSpec& spec) {
  return {spec.format, spec.k, spec.span, spec.scale_layout};
}

void validate(const QuantizeSpec& spec) {
  require(spec.k >= 1 && spec.k <= kMaxExtent, "k: expected 1 to 2^30, got ", spec.k);
  require(spec.max_rows >= 1 && spec.max_rows <= kMaxExtent, "max_rows: expected 1 to 2^30, got ",
          spec.max_rows);
  require(spec.max_rows * spec.k <= int64_t{1} << 40,
          "max_rows: expected at most 2^40 values, got ", spec.max_rows, " x ", spec.k);
  require(is_plain_dtype(spec.input), "input: expected bf16, f16 or f32, got ", spec.input);
  layout_of(spec).validate(spec.power_of_two);
  require(!spec.given_scale || layout_of(spec).has_tensor_scale(),
          "given_scale: expected nvfp4, or fp8 with the span Tensor, got ", spec.format);
}

std::shared_ptr<const detail::QuantizeState> make_state(const Stream& stream,
                                                        const QuantizeSpec& spec) {
  validate(spec);
  require_not_capturing("making a QuantizePlan", stream);
  auto state = std::make_shared<detail::QuantizeState>(detail::QuantizeState{stream, spec});
  if (stream.device().is_host()) return state;
  require_supported(cuda::StreamState::of(stream).state().properties());
  state->quantizer.emplace(stream, spec);
  return state;
}

/// Aligned f32, of the spec's span, each with a place of its own.
void check_float_scales(const QuantizeSpec& spec, const MatrixView& output) {
  const TensorView& scales = output.scales;
  const Dims shape = layout_of(spec).scale_shape(output.n());
  require(scales.dtype == DType::F32 && scales.size() == element_count(shape),
          "output.scales: expected f32", shape, ", got ", scales);
  require(reinterpret_cast<uintptr_t>(scales.data) % sizeof(float) == 0,
          "output.scales: expected an address that is a multiple of 4, got ", scales.data);
  const ScaleGrid grid = scale_grid(output);
  const int64_t down = grid.rows > 1 ? grid.row_stride : 1;
  const int64_t across = grid.columns > 1 ? grid.column_stride : 1;
  require(scales.size() == 0 || (down > 0 && across > 0 &&
                                 (down / across >= grid.columns || grid.columns == 1 ||
                                  across / down >= grid.rows || grid.rows == 1)),
          "output.scales: expected rows or columns that do not overlap, got strides ",
          scales.strides);
}

void check_output(const QuantizeSpec& spec, Device device, const TensorView& input,
                  const MatrixView& output) {
  require_matrix("output", output, spec.format, device);
  const Dims shape{output.n(), output.k()};
  require(shape == input.shape, "output: expected shape ", input.shape, ", got ", shape);
  require(output.scale_layout == spec.scale_layout, "output.scale_layout: expected ",
          spec.scale_layout == ScaleLayout::Swizzled ? "swizzled" : "row-major", " as in the spec");
  require_rows("output.codes", output.codes, device, 1);
  require_writable("output.codes", output.codes);
  require_disjoint("output.codes", output.codes, "input", input);

  const bool reads_scales = spec.given_scale && spec.format == WeightFormat::FP8;
  if (!is_microscaled(spec.format)) {
    check_float_scales(spec, output);
  } else if (spec.scale_layout == ScaleLayout::RowMajor) {
    require_rows("output.scales", output.scales, device, 1);
  }
  if (!reads_scales) require_writable("output.scales", output.scales);
  require_disjoint("output.scales", output.scales, "input", input);
  require_disjoint("output.scales", output.scales, "output.codes", output.codes);

  const TensorView& global = output.global_scale;
  require(global.is_set() == (spec.format == WeightFormat::NVFP4), "output.global_scale: expected ",
          global.is_set() ? "none" : "one f32", " for ", spec.format, ", got ", global);
  if (!global.is_set()) return;
  require_rows("output.global_scale", global.reshape({1}), device, sizeof(float));
  if (!spec.given_scale) require_writable("output.global_scale", global);
  require_disjoint("output.global_scale", global, "input", input);
  require_disjoint("output.global_scale", global, "output.codes", output.codes);
  require_disjoint("output.global_scale", global, "output.scales", output.scales);
}

void quantize_on_host(const QuantizeSpec& spec, const TensorView& input, const MatrixView& output) {
  const bool has_tensor_scale = layout_of(spec).has_tensor_scale();
  if (has_tensor_scale && !spec.given_scale) {
    write_tensor_scale(output, magnitudes(input).largest_finite, spec.power_of_two);
  }
  round_into(input, output, has_tensor_scale, spec.power_of_two);
}

}  // namespace

QuantizePlan::QuantizePlan(const Stream& stream, const QuantizeSpec& spec)
    : Handle(make_state(stream, spec)) {}

void QuantizePlan::precompile(const QuantizeSpec& spec, const DeviceProperties& device) {
  validate(spec);
  precompile_builtins({quantize_kernels(spec)}, device);
}

MatrixView QuantizePlan::allocate_output(int64_t rows) const {
  const Stream& stream = backend().stream;
  require(rows >= 0 && rows <= spec().max_rows, "rows: expected 0 to ", spec().max_rows, ", got ",
          rows);
  MatrixView output = layout_of(spec()).allocate(
      rows, [&](DType dtype, const Dims& shape) { return stream.allocate(dtype, shape); });
  stream.fill_bytes(output.scales, 0);
  if (output.global_scale.is_set()) stream.fill_bytes(output.global_scale, 0);
  return output;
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
  check_output(spec, stream.device(), input, output);
  if (input.shape[0] == 0) return;

  if (state.quantizer) {
    cuda::Submission submission(cuda::StreamState::of(stream));
    state.quantizer->launch(submission, input, output);
  } else {
    host::enqueue(stream.backend(),
                  [spec, operands] { quantize_on_host(spec, operands.input, operands.output); });
  }
}

const QuantizeSpec& QuantizePlan::spec() const { return backend().spec; }

}  // namespace sluice
