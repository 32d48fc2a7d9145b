#include "ops/linear/library_path.hpp"

#include "core/sizes.hpp"
#include "ops/linear/checks.hpp"
#include "ops/pack/packed_state.hpp"

namespace sluice {

LibraryPath::LibraryPath(const Stream& stream, const LinearSpec& spec, int64_t above)
    : multiplier_(stream), above_(above) {
  const WeightSpec& weight = spec.weight;
  const matmul::Decoder decoder = decoder_of(weight);
  const bool is_fp8 = decoder.operand == DType::E4M3;
  const float* somewhere = multiplier_.placeholder();
  for (const bool has_bias : {false, true}) {
    for (const bool by_row : {false, true}) {
      if (by_row && !is_fp8) continue;
      // cuBLASLt would read that bias as bf16.
      if (has_bias && is_fp8 && output_type(spec) == DType::F32) continue;
      const lt::Matrix input{.data = somewhere,
                             .dtype = decoder.operand,
                             .stride = round_up(weight.k, decoder.chunk_values()),
                             .scales = is_fp8 ? somewhere : nullptr,
                             .scale_mode = by_row ? lt::ScaleMode::Vector : lt::ScaleMode::Scalar};
      lt::Product product{.m = spec.max_rows,
                          .n = weight.n,
                          .k = weight.k,
                          .left = input,
                          .right = input,
                          .output = {somewhere, output_type(spec), round_up(weight.n, 8)},
                          .bias = has_bias ? somewhere : nullptr};
      product.right.transposed = true;
      tables_[has_bias][by_row] = {multiplier_, product, above};
    }
  }
}

bool LibraryPath::serves(int64_t rows) const {
  return rows > above_ && tables_[0][0].find(rows) != nullptr;
}

bool LibraryPath::launch(cuda::Submission& submission, const LinearOperands& operands) const {
  const TensorView& input = input_rows(operands);
  if (input.shape[0] <= above_) return false;
  const detail::PackedState& weight = operands.weight.backend();
  const DType type = weight.spec.activation;
  const auto matrix = [](const TensorView& view) {
    return lt::Matrix{view.data, view.dtype, view.strides[0]};
  };
  lt::Product product{
      .m = input.shape[0],
      .n = weight.spec.n,
      .k = weight.spec.k,
      .left = {input.data, type, input.strides[0]},
      .right = {.data = weight.packed.data,
                .dtype = type,
                .stride = weight.packed.plain_pitch() * 8 / bit_width(type),
                .transposed = true},
      .residual = adds_residual(operands) ? matrix(operands.residual) : lt::Matrix{},
      .output = matrix(operands.output),
      .bias = operands.bias.data,
      .alpha = operands.alpha,
      .beta = operands.beta};
  bool by_row = false;
  if (type == DType::E4M3) {
    // cuBLASLt takes one scale on each side, or consecutive ones for the rows of both.
    const TensorView& scales = operands.quantized_input.scales;
    by_row = scales.size() > 1;
    if (by_row ? scales.strides[0] != 1 : !weight.has_one_factor) return false;
    product.left.scales = static_cast<const float*>(scales.data);
    product.right.scales = weight.packed.factors;
    product.left.scale_mode = product.right.scale_mode =
        by_row ? lt::ScaleMode::Vector : lt::ScaleMode::Scalar;
  } else if (!weight.has_unit_factor) {
    return false;
  }
  const bool has_bias = operands.bias.is_set();
  if (product.alignment() < 16 || (has_bias && operands.bias.dtype != operands.output.dtype))
    return false;
  const lt::Algorithm* algorithm = tables_[has_bias][by_row].find(product.m);
  return algorithm != nullptr && multiplier_.launch(submission, product, *algorithm);
}

}  // namespace sluice
