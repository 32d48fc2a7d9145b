#include "plan/plan.hpp"

#include "ops/quantize/quantizer.hpp"
#include "ops/rms_norm/kernels/arguments.cuh"
#include "ops/rms_norm/rms_norm.hpp"

namespace sluice {

template <>
struct Op<RmsNormSpec> : OpOf<RmsNormPlan> {
  static constexpr const char* kName = "RmsNormPlan";

  static void check(const Spec& spec) {
    require_range("k", spec.k, 1, device::kMostNormWidth);
    require_count("max_rows", spec.max_rows, 30);
    require_plain_dtype(spec.dtype);
    const DType weight = spec.weight.value_or(spec.dtype);
    require(is_plain_dtype(weight), "weight: expected bf16, f16 or f32, got ", weight);
    if (spec.format) {
      require(spec.span != ScaleSpan::Block, "span: expected Row or Tensor, got Block");
      validate(quantizer_of(spec));
    } else {
      require(spec.span == ScaleSpan::Row && !spec.power_of_two &&
                  spec.scale_layout == ScaleLayout::RowMajor,
              "format: expected one beside span, power_of_two or scale_layout, got none");
    }
  }
  static Symbols symbols(const Spec& spec) {
    return {{"dtype", spec.dtype},
            {"weight", spec.weight.value_or(spec.dtype)},
            {"format", quantizer_of(spec).format},
            {"a format", spec.format.has_value()},
            {"sandwich", spec.sandwich},
            {"k", spec.k},
            {"rows", size_up_to(spec.max_rows)}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("input", o.input, "dtype[rows, k]", "Rows are faster on 16-byte boundaries."),
        reads("residual", o.residual, "dtype[rows, k] | none", ""),
        reads("weight", o.weight, "weight[k] | none", "Left out, it is all ones."),
        writes("sum", o.sum, "dtype[rows, k] | none",
               "input + residual. In a sandwich, (norm(input) + residual) * sum_scale.")
            .may_be("input")
            .may_be("residual"),
        writes("output", o.output, "dtype[rows, k] | none with a format | none with sandwich", "")
            .may_be("input")
            .may_be("residual"),
        writes("quantized_output", o.quantized_output, "format[rows, k] with a format",
               "The bits that a QuantizePlan would make of the output."),
        scalar("epsilon", o.epsilon, "", kFromZero),
        scalar("weight_offset", o.weight_offset, "Added to each weight: 1 for Gemma 3.", kFinite),
        reads("input_weight", o.input_weight, "weight[k] with sandwich | none",
              "Of the input's own norm. Left out, it is all ones."),
        scalar("sum_scale", o.sum_scale, "Multiplies a sandwich's sum: Gemma 4's layer_scalar.",
               kFinite)};
  }
  static void check(const Spec& spec, const Operands& o) {
    require(spec.sandwich || o.sum_scale == 1, "sum_scale: expected 1 without sandwich, got ",
            o.sum_scale);
    require(spec.format || o.output.is_set() || o.sum.is_set(), "output: expected ", o.input,
            " unless there is a sum, got none");
    if (spec.format)
      check_quantized_output("quantized_output", quantizer_of(spec), o.quantized_output);
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    rms_norm_reference(spec, o, faults);
  }

  Op(const Spec& spec, KernelList& kernels) : kernel(kernels.add(rms_norm_kernel(spec))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    launch_rms_norm(launches, kernel, spec, o);
  }

  KernelId kernel;
};

template class Plan<RmsNormSpec, RmsNormOperands>;

MatrixView RmsNormPlan::allocate_quantized_output(int64_t rows) const {
  require(spec().format.has_value(), "format: expected one in the spec, got none");
  return allocate_quantized(backend().home(), quantizer_of(spec()), rows);
}

}  // namespace sluice
