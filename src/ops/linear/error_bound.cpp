// The bound that docs/linear.md derives.

#include <cmath>
#include <limits>

#include "core/fail.hpp"
#include "formats/host_matrix.hpp"
#include "ops/linear/reference.hpp"
#include "ops/linear/spec.hpp"
#include "runtime/operands.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {
namespace {

using Values = ExactLinear::Values;
using Channel = ExactLinear::Channel;

struct FloatLimits {
  double unit_roundoff;
  double smallest_normal;
  double overflow;  ///< The least magnitude that rounds to infinity.
};

FloatLimits limits(DType dtype) {
  if (dtype == DType::BF16) return {0x1p-8, 0x1p-126, 0x1.FFp127};
  if (dtype == DType::F16) return {0x1p-11, 0x1p-14, 65520};
  if (dtype == DType::E4M3) return {0x1p-4, 0x1p-6, 448};
  return {0x1p-24, 0x1p-126, 0x1.FFFFFFp127};
}

/// Whether dequantising to 16 bits rounds.
bool rounds_scaled_codes(WeightFormat format) {
  switch (scaling(format)) {
    case Scaling::Block:
    case Scaling::Group: return true;
    case Scaling::None:
    case Scaling::Row:
    case Scaling::NV:
    case Scaling::MX: return false;
  }
  __builtin_unreachable();
}

/// The same FP8 matrix with its subnormal codes raised to the smallest normal one.
MatrixView without_subnormals(MatrixView matrix) {
  const TensorView codes = allocate_host_tensor(DType::U8, matrix.codes.shape);
  for (int64_t row = 0; row < matrix.n(); ++row) {
    const uint8_t* first = row_start(matrix.codes, row);
    std::transform(first, first + matrix.k(), row_start(codes, row), [](uint8_t code) {
      return (code & 0x7F) != 0 && (code & 0x78) == 0 ? 0x08 : code;
    });
  }
  matrix.codes = codes;
  return matrix;
}

/// As e4m3, an INT4 code within 8 of its zero point is subnormal. Its scale is at most the least
/// magnitude in any 32 columns of its group.
void raise_small_integers(Values& weights) {
  for (size_t first = 0; first < weights.size(); first += 32) {
    const auto run =
        std::span(weights).subspan(first, std::min<size_t>(32, weights.size() - first));
    double least = std::numeric_limits<double>::infinity();
    for (const double weight : run) least = weight != 0 ? std::min(least, std::abs(weight)) : least;
    for (double& weight : run) weight = weight != 0 ? std::max(std::abs(weight), 8 * least) : 0;
  }
}

/// Bounds the error of alpha * dot product + bias. Tensor cores align a subnormal operand as if it
/// were the smallest normal one, so it counts with that nominal size.
class SumBound {
 public:
  SumBound(const LinearResult& result, const ExactLinear& exact)
      : result_(result),
        format_(result.weights[0].format),
        on_fp8_cores_(!result.input.is_set() && !is_microscaled(result.quantized_input.format)),
        is_w4a8_(on_fp8_cores_ && format_ != result.quantized_input.format),
        operand_(limits(result.input.is_set() ? result.input.dtype : DType::BF16)),
        input_unit_(global_factor(result.quantized_input)),
        inputs_(exact.inputs()) {
    if (on_fp8_cores_) {
      const MatrixView input = without_subnormals(result.quantized_input);
      for (int64_t row = 0; row < input.n(); ++row) decode_row(input, row, inputs_[row]);
    }
    if (on_fp8_cores_ && !is_w4a8_)
      std::ranges::transform(result.weights, std::back_inserter(fp8_weights_), without_subnormals);
    for (Values& row : inputs_) make_nominal(row, input_unit_);
  }

  /// For each row of the input.
  [[nodiscard]] Values of(const Channel& channel) const {
    Values weights = channel.weights;
    if (!fp8_weights_.empty()) decode_row(fp8_weights_[channel.matrix], channel.row, weights);
    if (is_w4a8_ && has_groups(format_)) raise_small_integers(weights);
    double largest = 0;
    for (const double weight : weights) largest = std::max(largest, std::abs(weight));
    const double unit = weight_unit(result_.weights[channel.matrix], largest);
    make_nominal(weights, unit);

    const bool rounds_weights = !on_fp8_cores_ && rounds_scaled_codes(format_);
    const double per_term = on_fp8_cores_    ? (is_w4a8_ && !has_groups(format_) ? 2 : 1) * 0x1.1p-6
                            : rounds_weights ? 2.01 * operand_.unit_roundoff
                                             : 0;
    const double per_input = rounds_weights ? 0x1p-20 * largest : 0;
    const double alpha = std::abs(result_.alpha);
    const double underflow =
        0x1p-126 * std::max(alpha * (unit * input_unit_ + (on_fp8_cores_ ? 0x1p18 : 0)), 0x1p-23);
    Values bounds;
    for (const Values& input : inputs_) {
      double terms = 0;
      double inputs = 0;
      for (size_t k = 0; k < input.size(); ++k) {
        terms += input[k] * weights[k];
        inputs += input[k];
      }
      bounds.push_back(static_cast<double>(input.size() + 64) *
                           (0x1p-23 * (alpha * terms + std::abs(channel.bias)) + underflow) +
                       alpha * (per_term * terms + per_input * inputs));
    }
    return bounds;
  }

 private:
  /// The weight that the tensor cores see as 1, or more.
  [[nodiscard]] double weight_unit(const MatrixView& matrix, double largest) const {
    const bool is_absolute = is_plain(format_) || scaling(format_) == Scaling::NV;
    return format_traits(format_).unit * (is_absolute ? global_factor(matrix) : largest);
  }

  void make_nominal(Values& values, double unit) const {
    for (double& value : values) {
      if (value != 0) value = std::max(std::abs(value), operand_.smallest_normal * unit);
    }
  }

  const LinearResult& result_;
  WeightFormat format_;
  bool on_fp8_cores_;
  bool is_w4a8_;
  FloatLimits operand_;
  double input_unit_;
  std::vector<Values> inputs_;
  std::vector<MatrixView> fp8_weights_;
};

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

void require_host_floats(const char* operand, const TensorView& view, const Dims& shape,
                         bool or_e4m3 = false) {
  require(
      view.shape == shape && (is_plain_dtype(view.dtype) || (or_e4m3 && view.dtype == DType::E4M3)),
      operand, ": expected ", or_e4m3 ? "e4m3, " : "", "bf16, f16 or f32", shape, ", got ", view);
  require_rows(operand, view, Device::host(), 1);
}

void validate(const LinearResult& result) {
  require(!result.weights.empty(), "weights: expected at least one matrix, got none");
  const MatrixView& first = result.weights[0];
  int64_t n = 0;
  const auto require_host = [&](const char* operand, const MatrixView& matrix,
                                WeightFormat format) {
    validate(matrix);
    for_each_part(matrix, [&](const char*, const TensorView& part) {
      require_device(operand, part.device, Device::host());
    });
    require(matrix.format == format && matrix.k() == first.k(), operand, ": expected ", format,
            " with K ", first.k(), ", got ", matrix.format, " with K ", matrix.k());
  };
  for (const MatrixView& matrix : result.weights) {
    require_host("weights", matrix, first.format);
    n += matrix.n();
  }
  require(n <= kMaxExtent && (result.gating == Gating::None || n % 2 == 0),
          "weights: expected at most 2^30 rows, in pairs if they are gated, got ", n);
  require_epilogue(result.gating, result.gate, result.soft_cap);
  const int64_t rows = input_rows(result).shape[0];
  if (result.input.is_set() || !result.quantized_input.codes.is_set()) {
    require_host_floats("input", result.input, {rows, first.k()});
  } else {
    const MatrixView& input = result.quantized_input;
    require(!is_plain(first.format), "quantized_input: expected quantised weights beside it, got ",
            first.format);
    const bool is_own = input.format != WeightFormat::FP8 && !has_groups(first.format);
    require_host(
        "quantized_input", input,
        is_own ? first.format : input_format({.format = first.format, .activation = DType::E4M3}));
  }
  require_host_floats("output", result.output, {rows, result.gating == Gating::None ? n : n / 2},
                      true);
  require(result.output.dtype == DType::E4M3 ? result.output_scale > 0 : result.output_scale == 1,
          "output_scale: expected 1, or any positive number for e4m3, got ", result.output_scale);
  if (result.bias.is_set()) require_host_floats("bias", result.bias, {n});
  if (result.residual.is_set())
    require_host_floats("residual", result.residual, result.output.shape);
}

}  // namespace

LinearError check_linear(const LinearResult& result) {
  validate(result);
  const ExactLinear exact(result);
  const SumBound sum_bound(result, exact);
  struct Column {
    double worst = 0;
    int64_t worst_row = 0;
    double squared_error = 0;
    double squared_exact = 0;
  };
  std::vector<Column> columns(result.output.shape[1]);
  exact.for_each_column([&](int64_t index, const std::vector<Channel>& channels) {
    Column& column = columns[index];
    const Values bounds = sum_bound.of(channels[0]);
    const Values up_bounds = channels.size() == 2 ? sum_bound.of(channels[1]) : Values{};
    for (int64_t row = 0; row < std::ssize(bounds); ++row) {
      double value = exact.linear(row, channels[0]);
      double bound = bounds[row];
      if (channels.size() == 2) {
        // No activation is steeper than 1.13, and each is computed to 2^-20 of its argument.
        const double gate = exact.activation(value);
        const double up = exact.partner(exact.linear(row, channels[1]));
        bound = (1.13 * bound + 0x1p-20 * std::abs(value)) * (std::abs(up) + up_bounds[row]) +
                std::abs(gate) * up_bounds[row];
        value = gate * up;
      } else if (result.gate.function == GateFunction::ReLU2) {
        // It is steepest at the top of the sum's range.
        const double top = std::max(value + bound, 0.0);
        bound = top > 0 ? (2 * bound + 0x1p-23 * top) * top + 0x1p-126 : 0;
        value = exact.ungated(value);
      } else if (result.soft_cap != 0) {
        value = exact.ungated(value);
        bound += 0x1p-20 * (std::abs(value) + bound) + 0x1p-126 * result.soft_cap;
      }
      const double residual = exact.residual(row, index);
      bound += 0x1p-22 * std::abs(residual);
      value += residual;
      if (result.output.dtype == DType::E4M3) {
        bound = (bound + 0x1p-22 * std::abs(value)) / result.output_scale;
        value = std::isinf(value) ? NAN : std::clamp(value / result.output_scale, -448.0, 448.0);
      }

      const double actual = read_element(result.output, row, index);
      const double share = share_of_bound(actual, value, bound, limits(result.output.dtype));
      if (share > column.worst) {
        column.worst = share;
        column.worst_row = row;
      }
      if (std::isfinite(actual - value)) {
        column.squared_error += (actual - value) * (actual - value);
        column.squared_exact += value * value;
      }
    }
  });

  LinearError error;
  Column total;
  for (int64_t index = 0; index < std::ssize(columns); ++index) {
    const Column& column = columns[index];
    if (column.worst > error.worst_share_of_bound) error = {column.worst, column.worst_row, index};
    total.squared_error += column.squared_error;
    total.squared_exact += column.squared_exact;
  }
  if (total.squared_error > 0)
    error.relative_norm = std::sqrt(total.squared_error / total.squared_exact);
  return error;
}

}  // namespace sluice
