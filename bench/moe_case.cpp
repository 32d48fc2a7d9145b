#include "moe_case.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "data.hpp"
#include "formats/matrix_parts.hpp"
#include "timing.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice::bench {
namespace {

constexpr int kDistinct = 3;
constexpr float kInnerScale = 0x1p-4F;

int layer_copies(WeightFormat format, const MoeShape& shape) {
  return rotation_count(
      byte_size(code_dtype(format), 3 * shape.experts * shape.hidden * shape.inner));
}

template <class T>
TensorView matrix_on(const Stream& stream, const std::vector<T>& values, int64_t columns) {
  return to_device(stream, host_view(values).reshape({std::ssize(values) / columns, columns}));
}

std::vector<double> row_of(const Stream& stream, const TensorView& matrix, int64_t row) {
  std::vector<double> values(matrix.shape[1]);
  decode(matrix.dtype, to_host(stream, matrix.slice(0, row, row + 1)).data, values);
  return values;
}

}  // namespace

MoeLayers::Banks::Banks(const Stream& stream, WeightFormat format, int64_t experts, int64_t n,
                        int64_t k, const PackOptions& options, int count) {
  const MatrixView tall = random_weight(format, n + kDistinct * kFp8Block, k);
  std::vector<MatrixView> all;
  for (int64_t index = 0; index < kDistinct; ++index) {
    distinct.push_back(slice_rows(tall, index * kFp8Block, index * kFp8Block + n));
    all.push_back(upload(stream, distinct.back()));
  }
  while (std::ssize(all) < experts) all.push_back(all[all.size() % kDistinct]);
  all.resize(experts);
  while (std::ssize(copies) < count) copies.push_back(pack_bank(stream, all, options));
  on_host = pack_bank(Context::host().create_stream(), distinct, options);

  std::vector<double> row(k);
  decode_row(tall, 0, row);
  alphas = stream.allocate(DType::F32, {std::max<int64_t>(experts, kDistinct)});
  stream.fill(alphas, 1 / std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0)));
}

MoeLayers::MoeLayers(const Stream& stream, WeightFormat format, DType activation,
                     const MoeShape& shape)
    : stream_(stream),
      shape_(shape),
      gate_up_(stream, format, shape.experts, 2 * shape.inner, shape.hidden,
               {activation, Gating::Halves}, layer_copies(format, shape)),
      down_(stream, format, shape.experts, shape.hidden, shape.inner, {activation},
            layer_copies(format, shape)) {}

MoeSpec MoeLayers::spec(int64_t max_tokens) const {
  MoeSpec spec{gate_up_.copies[0].spec(), down_.copies[0].spec(), shape_.top_k, max_tokens};
  spec.quantized_input = spec.given_inner_scale = is_w4a8(spec.down.weight);
  return spec;
}

int64_t MoeLayers::expert_bytes() const {
  return stored_bytes(gate_up_.distinct[0]) + stored_bytes(down_.distinct[0]);
}

MoeLayers::Calls MoeLayers::calls(int64_t tokens) const {
  const auto [experts, hidden, inner, top_k] = shape_;
  std::mt19937 random(tokens);
  std::vector<int32_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  std::vector<int32_t> drawn;
  for (int64_t token = 0; token < tokens; ++token) {
    drawn.insert(drawn.end(), order.begin(), order.begin() + top_k);
    std::shuffle(order.begin(), order.end(), random);
  }
  Calls calls{.live_experts = std::ssize(std::set(drawn.begin(), drawn.end()))};

  const TensorView input = random_activations(stream_, DType::BF16, tokens, hidden);
  const TensorView weights =
      matrix_on(stream_, std::vector<float>(drawn.size(), 1.0 / top_k), top_k);
  const TensorView output = stream_.allocate(DType::BF16, input.shape);
  stream_.fill_bytes(output, 0xFF);
  MatrixView quantized;
  if (spec(1).quantized_input) {
    const QuantizePlan plan(stream_,
                            {.format = WeightFormat::FP8, .k = hidden, .max_rows = tokens});
    quantized = plan.allocate_output(tokens);
    plan.execute(stream_, {input, quantized});
  }
  // A few tokens read a small part of a bank, so their routes move through it.
  for (int64_t shift = 0; shift + calls.live_experts <= experts; shift += calls.live_experts) {
    std::vector<int32_t> moved = drawn;
    for (int32_t& id : moved) id = order[(id + shift) % experts];
    const TensorView ids = matrix_on(stream_, moved, top_k);
    for (size_t copy = 0; copy < down_.copies.size(); ++copy) {
      calls.operands.push_back({.input = input,
                                .ids = ids,
                                .weights = weights,
                                .gate_up = gate_up_.copies[copy],
                                .down = down_.copies[copy],
                                .gate_up_alphas = gate_up_.alphas.slice(0, 0, experts),
                                .down_alphas = down_.alphas.slice(0, 0, experts),
                                .output = output,
                                .quantized_input = quantized});
      if (spec(1).given_inner_scale) calls.operands.back().inner_scale = kInnerScale;
    }
  }
  return calls;
}

double MoeLayers::relative_error(const MoeOperands& done) const {
  const Stream host = Context::host().create_stream();
  const PackedBank& gate_up = gate_up_.on_host.value();
  const PackedBank& down = down_.on_host.value();
  const MoePlan reference(host, {.gate_up = gate_up.spec(),
                                 .down = down.spec(),
                                 .top_k = shape_.top_k,
                                 .max_tokens = 1,
                                 .given_inner_scale = done.inner_scale.has_value()});
  double error = 0;
  double norm = 0;
  for (const int64_t token : std::set<int64_t>{0, done.input.shape[0] - 1}) {
    const auto own = [&](const TensorView& view) {
      return to_host(stream_, view.slice(0, token, token + 1));
    };
    const MoeOperands operands{
        .input = own(done.input),
        .ids = own(done.ids),
        .weights = own(done.weights),
        .gate_up = gate_up,
        .down = down,
        .gate_up_alphas = to_host(stream_, gate_up_.alphas.slice(0, 0, kDistinct)),
        .down_alphas = to_host(stream_, down_.alphas.slice(0, 0, kDistinct)),
        .output = own(done.output),
        .inner_scale = done.inner_scale};
    for (int32_t& id : std::span(static_cast<int32_t*>(operands.ids.data), shape_.top_k))
      id %= kDistinct;
    reference.execute(host, operands);
    const std::vector<double> expected = row_of(host, operands.output, 0);
    const std::vector<double> actual = row_of(stream_, done.output, token);
    for (size_t i = 0; i < expected.size(); ++i) {
      error += std::pow(actual[i] - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
  }
  return std::sqrt(error / norm);
}

}  // namespace sluice::bench
