#include <cmath>

#include "formats/host_matrix.hpp"
#include "formats/quantized_layout.hpp"
#include "formats/rounding.hpp"
#include "ops/quantize/quantizer.hpp"
#include "runtime/operands.hpp"

namespace sluice {
namespace {

QuantizedLayout layout_of(const QuantizeSpec& spec) {
  return {spec.format, spec.k, spec.span, spec.scale_layout};
}

/// Aligned f32, of the spec's span, each with a place of its own.
void check_float_scales(const QuantizeSpec& spec, const MatrixView& output) {
  const TensorView& scales = output.scales;
  const Dims shape = layout_of(spec).scale_shape(output.n());
  require(scales.dtype == DType::F32 && scales.size() == element_count(shape),
          "scales: expected f32", shape, ", got ", scales);
  require(reinterpret_cast<uintptr_t>(scales.data) % sizeof(float) == 0,
          "scales: expected an address that is a multiple of 4, got ", scales.data);
  const ScaleGrid grid = scale_grid(output);
  const int64_t down = grid.rows > 1 ? grid.row_stride : 1;
  const int64_t across = grid.columns > 1 ? grid.column_stride : 1;
  require(scales.size() == 0 || (down > 0 && across > 0 &&
                                 (down / across >= grid.columns || grid.columns == 1 ||
                                  across / down >= grid.rows || grid.rows == 1)),
          "scales: expected rows or columns that do not overlap, got strides ", scales.strides);
}

void check_parts(const QuantizeSpec& spec, const MatrixView& output) {
  const Device device = output.codes.device;
  require(output.scale_layout == spec.scale_layout, "scale_layout: expected ",
          spec.scale_layout == ScaleLayout::Swizzled ? "swizzled" : "row-major", " as in the spec");
  require_rows("codes", output.codes, device, 1);
  require_writable("codes", output.codes);

  const bool reads_scales = spec.given_scale && spec.format == WeightFormat::FP8;
  if (!is_microscaled(spec.format)) {
    check_float_scales(spec, output);
  } else if (spec.scale_layout == ScaleLayout::RowMajor) {
    require_rows("scales", output.scales, device, 1);
  }
  if (!reads_scales) require_writable("scales", output.scales);

  const TensorView& global = output.global_scale;
  require(global.is_set() == (spec.format == WeightFormat::NVFP4), "global_scale: expected ",
          global.is_set() ? "none" : "one f32", " for ", spec.format, ", got ", global);
  if (!global.is_set()) return;
  require_rows("global_scale", global.reshape({1}), device, sizeof(float));
  if (!spec.given_scale) require_writable("global_scale", global);
}

}  // namespace

void validate(const QuantizeSpec& spec) {
  require_count("k", spec.k, 30);
  require_count("max_rows", spec.max_rows, 30);
  require(spec.max_rows * spec.k <= int64_t{1} << 40,
          "max_rows: expected at most 2^40 values, got ", spec.max_rows, " x ", spec.k);
  require(is_plain_dtype(spec.input), "input: expected bf16, f16 or f32, got ", spec.input);
  layout_of(spec).validate(spec.power_of_two);
  require(!spec.given_scale || layout_of(spec).has_tensor_scale(),
          "given_scale: expected nvfp4, or fp8 with the span Tensor, got ", spec.format);
  const bool shares_scales =
      spec.span == ScaleSpan::Block || (layout_of(spec).has_tensor_scale() && !spec.given_scale);
  require(!spec.batch_invariant || !shares_scales,
          "batch_invariant: expected scales of single rows, or a given_scale, got ", spec.format,
          " with a scale that is computed from several rows");
}

void check_quantized_output(const char* operand, const QuantizeSpec& spec,
                            const MatrixView& output) {
  try {
    check_parts(spec, output);
  } catch (const Error& error) {
    fail(error.code(), operand, ".", error.what());
  }
}

MatrixView allocate_quantized(const Stream& stream, const QuantizeSpec& spec, int64_t rows) {
  require_range("rows", rows, 0, spec.max_rows);
  MatrixView output = layout_of(spec).allocate(
      rows, [&](DType dtype, const Dims& shape) { return stream.allocate(dtype, shape); });
  stream.fill_bytes(output.scales, 0);
  if (output.global_scale.is_set()) stream.fill_bytes(output.global_scale, 0);
  return output;
}

void quantize_on_host(const QuantizeSpec& spec, const TensorView& input, const MatrixView& output,
                      device::FaultRecord* status) {
  if (spec.given_scale) {
    const TensorView& given =
        spec.format == WeightFormat::NVFP4 ? output.global_scale : output.scales;
    const float scale = read_float(DType::F32, given.data);
    if (!(scale > 0 && std::isfinite(scale))) report(status, device::Fault::Scale);
  }
  const bool has_tensor_scale = layout_of(spec).has_tensor_scale();
  if (has_tensor_scale && !spec.given_scale) {
    write_tensor_scale(output, magnitudes(input).largest_finite, spec.power_of_two);
  }
  round_into(input, output, has_tensor_scale, spec.power_of_two);
}

}  // namespace sluice
