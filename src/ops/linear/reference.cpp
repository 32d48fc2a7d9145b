#include "ops/linear/reference.hpp"

#include <cmath>
#include <numbers>
#include <numeric>

#include "formats/host_matrix.hpp"
#include "ops/linear/spec.hpp"
#include "weights/packed.cuh"

namespace sluice {
namespace {

void* element(const TensorView& matrix, int64_t row, int64_t column) {
  return row_start(matrix, row) + byte_size(matrix.dtype, column);
}

double times_sigmoid(double value, double argument) { return value / (1 + std::exp(-argument)); }

/// NVFP4 for FP8 inputs: a code times its block scale keeps four bits.
void fold_scales(const MatrixView& matrix, ExactLinear::Values& weights) {
  const double global = global_factor(matrix);
  for (double& weight : weights) {
    if (!std::isnormal(weight)) continue;
    int exponent = 0;
    // The float has the product exactly, without the error of this division.
    const float fraction = std::frexp(static_cast<float>(weight / global), &exponent);
    weight = std::ldexp(std::nearbyint(16 * fraction), exponent - 4) * global;
  }
}

}  // namespace

double global_factor(const MatrixView& matrix) {
  if (!matrix.global_scale.is_set()) return 1;
  const double value = std::abs(read_float(DType::F32, matrix.global_scale.data));
  return matrix.global_scale_rule == GlobalScaleRule::Divide ? 1 / value : value;
}

double read_element(const TensorView& matrix, int64_t row, int64_t column) {
  return read_float(matrix.dtype, element(matrix, row, column));
}

ExactLinear::Values exact_row(const TensorView& input, const MatrixView& quantized_input,
                              int64_t row) {
  ExactLinear::Values values(input.is_set() ? input.shape[1] : quantized_input.k());
  if (input.is_set()) {
    decode(input.dtype, row_start(input, row), values);
  } else {
    decode_row(quantized_input, row, values);
  }
  return values;
}

ExactLinear::ExactLinear(const LinearResult& result) : ExactLinear(result, {}) {
  for (int64_t row = 0; row < result.output.shape[0]; ++row) {
    inputs_.push_back(exact_row(result.input, result.quantized_input, row));
  }
}

ExactLinear::ExactLinear(const LinearResult& result, std::vector<Values> inputs)
    : result_(result),
      inputs_(std::move(inputs)),
      biases_(result.output.shape[1] * (result.gating == Gating::None ? 1 : 2)) {
  if (result.bias.is_set()) decode(result.bias.dtype, result.bias.data, biases_);
}

void ExactLinear::for_each_column(
    const std::function<void(int64_t, const std::vector<Channel>&)>& visit) const {
  const std::vector<MatrixView>& weights = result_.weights;
  const int n = static_cast<int>(biases_.size());
  const int width = result_.gating == Gating::None ? 1 : 2;
  const bool folds = weights[0].format == WeightFormat::NVFP4 && !result_.input.is_set() &&
                     result_.quantized_input.format == WeightFormat::FP8;
#pragma omp parallel
  {
    std::vector<Channel> channels(width, {.weights = Values(weights[0].k())});
#pragma omp for
    for (int column = 0; column < n / width; ++column) {
      for (int index = 0; index < width; ++index) {
        Channel& channel = channels[index];
        channel.row =
            device::source_row(column * width + index, n, result_.gating == Gating::Halves);
        channel.bias = biases_[channel.row];
        for (channel.matrix = 0; channel.row >= weights[channel.matrix].n(); ++channel.matrix) {
          channel.row -= weights[channel.matrix].n();
        }
        decode_row(weights[channel.matrix], channel.row, channel.weights);
        if (folds) fold_scales(weights[channel.matrix], channel.weights);
      }
      visit(column, channels);
    }
  }
}

double ExactLinear::linear(int64_t row, const Channel& channel) const {
  const Values& input = inputs_[row];
  return result_.alpha *
             std::inner_product(input.begin(), input.end(), channel.weights.begin(), 0.0) +
         channel.bias;
}

double ExactLinear::activation(double gate) const {
  using std::numbers::pi;
  switch (result_.gate.function) {
    case GateFunction::SwiGLU: return times_sigmoid(gate, gate);
    case GateFunction::GeGLU: return gate * std::erfc(-gate / std::numbers::sqrt2) / 2;
    case GateFunction::GeGLUTanh:
      return times_sigmoid(gate, std::sqrt(8 / pi) * gate * (1 + 0.044715 * gate * gate));
    default:
      gate = std::min<double>(gate, result_.gate.limit);
      return times_sigmoid(gate, 1.702 * gate);
  }
}

double ExactLinear::partner(double up) const {
  if (result_.gate.function != GateFunction::ClampedSwiGLU) return up;
  return std::clamp<double>(up, -result_.gate.limit, result_.gate.limit) + 1;
}

double ExactLinear::ungated(double value) const {
  if (result_.gate.function == GateFunction::ReLU2) return value < 0 ? 0 : value * value;
  const double cap = result_.soft_cap;
  return cap != 0 ? cap * std::tanh(value / cap) : value;
}

double ExactLinear::residual(int64_t row, int64_t column) const {
  return adds_residual(result_) ? result_.beta * read_element(result_.residual, row, column) : 0;
}

void ExactLinear::write_output() const {
  for_each_column([&](int64_t column, const auto& channels) {
    for (int64_t row = 0; row < result_.output.shape[0]; ++row) {
      double value = linear(row, channels[0]);
      value = channels.size() == 2 ? activation(value) * partner(linear(row, channels[1]))
                                   : ungated(value);
      value = (value + residual(row, column)) / result_.output_scale;
      if (result_.output.dtype == DType::E4M3 && std::isinf(value)) value = NAN;
      encode(result_.output.dtype, {&value, 1}, element(result_.output, row, column));
    }
  });
}

}  // namespace sluice
