#include <locale>

#include "fields.hpp"
#include "gil.hpp"
#include "sluice/formats/numbers.hpp"
#include "sluice/formats/quantize.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice::python {
namespace {

TensorView allocate_on_host(DType dtype, const Dims& shape) {
  return Context::host().create_stream().allocate(dtype, shape);
}

std::span<double> doubles(const TensorView& view) {
  const Buffer<double> values(view);
  return {values.data(), static_cast<size_t>(values.size())};
}

TensorView contiguous_on_host(const Tensor& tensor, const char* operand) {
  TensorView view = view_of(tensor, operand);
  if (!view.device.is_host() || !view.is_contiguous()) {
    refuse(operand, ": expected a contiguous tensor on the host, got strides ", view.strides,
           " on ", view.device);
  }
  return view;
}

/// "NVFP4" for nvfp4, and "FP8Block" for fp8-block.
std::string enumerator(WeightFormat format) {
  std::string text(name(format));
  const size_t dash = std::min(text.find('-'), text.size());
  text.erase(dash, 1);
  for (size_t i = 0; i <= dash && i < text.size(); ++i)
    text[i] = std::toupper(text[i], std::locale::classic());
  return text;
}

void bind_numbers(nb::module_& module) {
  module.def(
      "decode",
      [](const Tensor& elements) {
        const TensorView source = contiguous_on_host(elements, "elements");
        const WithoutGil unlocked;
        TensorView values = allocate_on_host(DType::F64, source.shape);
        decode(source.dtype, source.data, doubles(values));
        return values;
      },
      "elements"_a, "The exact values of a floating-point host tensor, as f64.");
  module.def(
      "encode",
      [](DType dtype, const Tensor& values) {
        const TensorView source = contiguous_on_host(values, "values");
        if (source.dtype != DType::F64) refuse("values: expected f64, got ", source);
        const WithoutGil unlocked;
        TensorView elements = allocate_on_host(dtype, source.shape);
        encode(dtype, doubles(source), elements.data);
        return elements;
      },
      "dtype"_a, "values"_a, "An f64 host tensor, rounded once to nearest, ties to even.");
}

void bind_quantizers(nb::module_& module) {
  module.def("largest_magnitude", largest_magnitude, "plain"_a, Blocking());
  def_enum<ScaleSpan>(module, "ScaleSpan", {"Row", "Block", "Tensor"});
  Fields(defaulted("largest_magnitude", &QuantizeOptions::largest_magnitude),
         defaulted("span", &QuantizeOptions::span),
         defaulted("power_of_two", &QuantizeOptions::power_of_two),
         defaulted("scale_dtype", &QuantizeOptions::scale_dtype),
         defaulted("scale_layout", &QuantizeOptions::scale_layout))
      .def(
          module, "quantize",
          +[](const QuantizeOptions& options, const MatrixView& plain, WeightFormat format) {
            const WithoutGil unlocked;
            return quantize(plain, format, options);
          },
          "Rounds a bf16, f16 or f32 host matrix to a smaller format.", "plain"_a, "format"_a);
  module.def("dequantize", dequantize, "matrix"_a, "dtype"_a, Blocking(),
             "The values of any host matrix, as a new bf16, f16 or f32 tensor [N, K].");
  module.def(
      "decode_row",
      [](const MatrixView& matrix, int64_t row) {
        TensorView values = allocate_on_host(DType::F64, {matrix.k()});
        decode_row(matrix, row, doubles(values));
        return values;
      },
      "matrix"_a, "row"_a, "The exact values of one row of a host matrix, as f64.");
}

}  // namespace

void bind_matrices(nb::module_& module) {
  nb::enum_<WeightFormat> formats(module, "WeightFormat");
  for (const WeightFormat format : weight_formats())
    formats.value(enumerator(format).c_str(), format);
  module.def("is_plain", is_plain, "format"_a, "True for the formats that have no scales.");
  module.def("parse_weight_format", parse_weight_format, "text"_a);
  module.def("scale_block", scale_block, "format"_a,
             "How many values of a row share a scale, if the format fixes that.");

  def_enum<GlobalScaleRule>(module, "GlobalScaleRule", {"Multiply", "Divide"});
  def_enum<ScaleLayout>(module, "ScaleLayout", {"RowMajor", "Swizzled"});
  def_enum<Int4Layout>(module, "Int4Layout", {"CompressedTensors", "AWQ", "GPTQ", "GPTQv2"});

  Fields(required("format", &MatrixView::format), required("codes", &MatrixView::codes),
         defaulted("scales", &MatrixView::scales),
         defaulted("global_scale", &MatrixView::global_scale),
         defaulted("global_scale_rule", &MatrixView::global_scale_rule),
         defaulted("scale_layout", &MatrixView::scale_layout),
         defaulted("zeros", &MatrixView::zeros), defaulted("group_index", &MatrixView::group_index),
         defaulted("group_size", &MatrixView::group_size),
         defaulted("int4_layout", &MatrixView::int4_layout))
      .def_class<validate>(module, "MatrixView",
                           "A weight W[N, K] as checkpoints lay it out, on any device.")
      .def("n", &MatrixView::n)
      .def("k", &MatrixView::k);
  module.def("slice_rows", slice_rows, "matrix"_a, "begin"_a, "end"_a,
             "Rows [begin, end), sharing the matrix's memory.");
  module.def("slice_columns", slice_columns, "matrix"_a, "begin"_a, "end"_a,
             "Columns [begin, end), sharing the matrix's memory.");

  bind_numbers(module);
  bind_quantizers(module);
}

}  // namespace sluice::python
