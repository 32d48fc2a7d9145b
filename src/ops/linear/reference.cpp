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

}  // namespace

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
      value += residual(row, column);
      encode(result_.output.dtype, {&value, 1}, element(result_.output, row, column));
    }
  });
}

}  // namespace sluice
