#include "ops/linear/reference.hpp"

#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "core/fail.hpp"
#include "runtime/operands.hpp"
#include "sluice/formats/numbers.hpp"

namespace sluice {
namespace {

using Values = std::vector<double>;

void* element(const TensorView& matrix, int64_t row, int64_t column) {
  return static_cast<std::byte*>(matrix.data) +
         byte_size(matrix.dtype, row * matrix.strides[0] + column);
}

double read(DType dtype, const void* address) {
  double value = 0;
  decode(dtype, address, {&value, 1});
  return value;
}

/// Calls visit(column, weights, bias, inputs) for each output channel, from several threads.
template <class Visitor>
void for_each_channel(const LinearResult& result, Visitor visit) {
  std::vector<Values> inputs(result.input.shape[0], Values(result.weight.k()));
  for (int64_t row = 0; row < std::ssize(inputs); ++row) {
    decode(result.input.dtype, element(result.input, row, 0), inputs[row]);
  }
  Values biases(result.weight.n());
  if (result.bias.is_set()) decode(result.bias.dtype, result.bias.data, biases);
#pragma omp parallel
  {
    Values weights(result.weight.k());
#pragma omp for
    for (int64_t column = 0; column < result.weight.n(); ++column) {
      decode_row(result.weight, column, weights);
      visit(column, weights, biases[column], inputs);
    }
  }
}

double exact_output(const Values& inputs, const Values& weights, double bias) {
  return std::inner_product(inputs.begin(), inputs.end(), weights.begin(), 0.0) + bias;
}

struct FloatLimits {
  double unit_roundoff;
  double smallest_normal;
  double overflow;  ///< The least magnitude that rounds to infinity.
};

FloatLimits limits(DType dtype) {
  if (dtype == DType::BF16) return {0x1p-8, 0x1p-126, 0x1.FFp127};
  if (dtype == DType::F16) return {0x1p-11, 0x1p-14, 65520};
  return {0x1p-24, 0x1p-126, 0x1.FFFFFFp127};
}

/// The weight that the tensor cores see as 1, or more.
double weight_unit(const MatrixView& weight, const Values& weights) {
  if (weight.format != WeightFormat::NVFP4) {
    return std::accumulate(weights.begin(), weights.end(), 0.0, [](double most, double value) {
      return std::max(most, std::abs(value));
    });
  }
  const double global =
      weight.global_scale.is_set() ? std::abs(read(DType::F32, weight.global_scale.data)) : 1;
  return 0x1p7 * (weight.global_scale_rule == GlobalScaleRule::Divide ? 1 / global : global);
}

/// The bound on the error of an output before it is rounded to its type.
double summation_bound(const Values& inputs, const Values& weights, double bias, double unit,
                       double smallest_normal) {
  // Tensor cores align a subnormal operand as if it were the smallest normal one.
  const auto nominal = [](double value, double least) {
    return value == 0 ? 0 : std::max(std::abs(value), least);
  };
  double magnitude = std::abs(bias);
  for (size_t i = 0; i < inputs.size(); ++i) {
    magnitude += nominal(inputs[i], smallest_normal) * nominal(weights[i], smallest_normal * unit);
  }
  return static_cast<double>(inputs.size() + 64) * (0x1p-23 * magnitude + 0x1p-126 * unit);
}

double share_of_bound(double actual, double exact, double summation, const FloatLimits& type) {
  constexpr double kWrong = std::numeric_limits<double>::infinity();
  if (std::isnan(exact) || std::isnan(actual))
    return std::isnan(exact) == std::isnan(actual) ? 0 : kWrong;
  if (actual == exact) return 0;
  if (std::isinf(exact)) return kWrong;
  if (std::isinf(actual))
    return std::copysign(1, actual) * exact + summation >= type.overflow ? 0 : kWrong;
  const double rounding =
      type.unit_roundoff * std::max(std::abs(exact) + summation, type.smallest_normal);
  return std::abs(actual - exact) / (summation + rounding);
}

void require_host_floats(const char* operand, const TensorView& view, const Dims& shape) {
  require(view.shape == shape &&
              (view.dtype == DType::BF16 || view.dtype == DType::F16 || view.dtype == DType::F32),
          operand, ": expected bf16, f16 or f32", shape, ", got ", view);
  require_rows(operand, view, Device::host(), 1);
}

}  // namespace

void linear_reference(const LinearResult& result) {
  for_each_channel(
      result, [&](int64_t column, const Values& weights, double bias, const auto& inputs) {
        for (int64_t row = 0; row < std::ssize(inputs); ++row) {
          const double exact = exact_output(inputs[row], weights, bias);
          encode(result.output.dtype, {&exact, 1}, element(result.output, row, column));
        }
      });
}

LinearError check_linear(const LinearResult& result) {
  const MatrixView& weight = result.weight;
  validate(weight);
  for (const TensorView* part : {&weight.codes, &weight.scales, &weight.global_scale}) {
    require_device("weight", part->device, Device::host());
  }
  require_host_floats("input", result.input, {result.input.shape[0], weight.k()});
  require_host_floats("output", result.output, {result.input.shape[0], weight.n()});
  if (result.bias.is_set()) require_host_floats("bias", result.bias, {weight.n()});

  struct Channel {
    double worst = 0;
    int64_t worst_row = 0;
    double squared_error = 0;
    double squared_exact = 0;
  };
  std::vector<Channel> channels(weight.n());
  for_each_channel(result, [&](int64_t column, const Values& weights, double bias,
                               const auto& inputs) {
    Channel& channel = channels[column];
    const double unit = weight_unit(weight, weights);
    for (int64_t row = 0; row < std::ssize(inputs); ++row) {
      const double exact = exact_output(inputs[row], weights, bias);
      const double actual = read(result.output.dtype, element(result.output, row, column));
      const double summation = summation_bound(inputs[row], weights, bias, unit,
                                               limits(result.input.dtype).smallest_normal);
      const double share = share_of_bound(actual, exact, summation, limits(result.output.dtype));
      if (share > channel.worst) {
        channel.worst = share;
        channel.worst_row = row;
      }
      if (std::isfinite(actual - exact)) {
        channel.squared_error += (actual - exact) * (actual - exact);
        channel.squared_exact += exact * exact;
      }
    }
  });

  LinearError error;
  Channel total;
  for (int64_t column = 0; column < weight.n(); ++column) {
    const Channel& channel = channels[column];
    if (channel.worst > error.worst_share_of_bound)
      error = {channel.worst, channel.worst_row, column};
    total.squared_error += channel.squared_error;
    total.squared_exact += channel.squared_exact;
  }
  if (total.squared_error > 0)
    error.relative_norm = std::sqrt(total.squared_error / total.squared_exact);
  return error;
}

}  // namespace sluice
