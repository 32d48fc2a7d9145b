#pragma once

#include <cmath>

#include "ops/bank_fixture.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice::test {

constexpr int kExperts = 12;
constexpr int kTopK = 3;
/// A few roundings to bf16, of 2^-9 each.
constexpr double kTypicalError = 0.01;

/// A layer on the host.
struct Layer {
  TestBank gate_up;
  TestBank down;
  Gate gate{};
  float input_scale = 0.01;
  std::optional<float> inner_scale;

  Layer(Random& random, Pairing pairing, int64_t experts = kExperts, int64_t hidden = 224,
        int64_t inner = 160)
      : gate_up(random_bank(random, pairing, experts, 2 * inner, hidden, Gating::Halves)),
        down(random_bank(random, pairing, experts, hidden, inner)) {}

  [[nodiscard]] DType dtype() const {
    return down.activation == DType::F16 ? DType::F16 : DType::BF16;
  }

  /// Through a QuantizePlan if the bank wants that, and a LinearPlan.
  [[nodiscard]] TensorView multiply(const TestBank& bank, int expert,
                                    const TensorView& input) const {
    LinearResult product = bank.product(expert);
    if (&bank == &gate_up) product.gate = gate;
    if (&bank == &gate_up && inner_scale) product.output_scale = *inner_scale;
    if (input.dtype == DType::E4M3) {
      product.quantized_input = {WeightFormat::FP8, input,
                                 filled(DType::F32, {1}, inner_scale.value_or(1))};
    } else if (bit_width(bank.activation) > 8) {
      product.input = input;
    } else {
      const Stream host = Context::host().create_stream();
      const bool is_fp4 = bank.activation == DType::E2M1;
      const QuantizePlan plan(host, {.format = input_format({.format = bank.matrices[0].format,
                                                             .activation = bank.activation}),
                                     .k = input.shape[1],
                                     .max_rows = input.shape[0],
                                     .given_scale = is_fp4});
      MatrixView& rounded = product.quantized_input = plan.allocate_output(input.shape[0]);
      rounded.global_scale_rule = GlobalScaleRule::Multiply;
      if (is_fp4) host.fill(rounded.global_scale, input_scale);
      plan.execute(host, {input, rounded});
    }
    return reference_output(product, &bank == &gate_up && inner_scale ? DType::E4M3 : dtype());
  }

  /// One expert after another.
  [[nodiscard]] Values expected(const TensorView& input, const Ints& ids,
                                const Values& weights) const {
    const int64_t hidden = input.shape[1];
    const int64_t top_k = std::ssize(ids) / input.shape[0];
    Values output(input.size());
    for (int expert = 0; expert < std::ssize(down.matrices); ++expert) {
      Ints slots, tokens;
      for (int slot = 0; slot < std::ssize(ids); ++slot) {
        if (ids[slot] != expert) continue;
        slots.push_back(slot);
        tokens.push_back(static_cast<int32_t>(slot / top_k));
      }
      if (slots.empty()) continue;
      const Values rows =
          values_of(multiply(down, expert, multiply(gate_up, expert, take_rows(input, tokens))));
      for (int64_t i = 0; i < std::ssize(rows); ++i) {
        output[tokens[i / hidden] * hidden + i % hidden] += weights[slots[i / hidden]] * rows[i];
      }
    }
    return output;
  }

  /// The most that a token's error can be of its norm. Where a sum differs in its last bit, a code
  /// of a quantised inner row may move by a step: an eighth of the value in FP8, and half in FP4.
  [[nodiscard]] double worst_error() const {
    return down.activation == DType::E2M1   ? 0.5
           : down.activation == DType::E4M3 ? 0.125
                                            : kTypicalError;
  }

  [[nodiscard]] MoeOperands operands(const Stream& stream) const {
    MoeOperands operands{.gate_up = gate_up.pack(stream),
                         .down = down.pack(stream),
                         .gate_up_alphas = optional_to_device(stream, gate_up.alphas),
                         .down_alphas = optional_to_device(stream, down.alphas),
                         .gate_up_bias = optional_to_device(stream, gate_up.bias),
                         .down_bias = optional_to_device(stream, down.bias)};
    if (down.activation == DType::E2M1) {
      operands.gate_up_input_scale = operands.down_input_scale =
          to_device(stream, filled(DType::F32, {1}, input_scale));
    }
    return operands;
  }
};

/// Skewed routes send nearly all to two experts, even twice for one token.
inline Ints random_ids(Random& random, int64_t slots, int experts, bool skewed) {
  Ints ids(slots);
  for (int32_t& id : ids) {
    id =
        static_cast<int32_t>(skewed && random.between(0, 19) > 0 ? random.pick({1, 1, experts - 1})
                                                                 : random.between(-1, experts - 1));
  }
  return ids;
}

/// Every token is within `worst`, and of many tokens half are within the typical error.
inline void expect_tokens_near(const Values& actual, const Values& expected, int64_t hidden,
                               double worst) {
  ASSERT_EQ(actual.size(), expected.size());
  const int64_t tokens = std::ssize(actual) / hidden;
  int64_t typical = 0;
  for (int64_t token = 0; token < tokens; ++token) {
    double error = 0;
    double norm = 0;
    for (int64_t i = token * hidden; i < (token + 1) * hidden; ++i) {
      error = std::hypot(error, actual[i] - expected[i]);
      norm = std::hypot(norm, expected[i]);
    }
    ASSERT_LE(error, worst * norm) << "token " << token << " of " << tokens;
    typical += error <= kTypicalError * norm ? 1 : 0;
  }
  if (tokens >= 16) {
    EXPECT_GE(2 * typical, tokens);
  }
}

class Moe : public OnEveryPath {
 protected:
  [[nodiscard]] MoePlan moe_plan(const MoeOperands& operands, int64_t top_k, int64_t max_tokens,
                                 Gate gate = {}) const {
    return {stream(),
            {.gate_up = operands.gate_up.spec(),
             .down = operands.down.spec(),
             .top_k = top_k,
             .max_tokens = max_tokens,
             .gate = gate,
             .portable = GetParam().portable}};
  }

  /// Gives the operands a random input and weights, and returns the output that they should give.
  Values route(Random& random, const Layer& layer, const Ints& ids, int64_t top_k,
               MoeOperands& operands) const {
    const int64_t tokens = std::ssize(ids) / top_k;
    const TensorView input = random.normal(layer.dtype(), {tokens, layer.down.matrices[0].n()});
    const TensorView weights = generate(random.pick({DType::F32, DType::BF16}), {tokens, top_k},
                                        [&](int64_t) { return random.between(1, 16) / 16.0; });
    const std::vector<int64_t> wide(ids.begin(), ids.end());
    operands.input = padded_to_device(stream(), input);
    operands.ids = to_device(
        stream(), (random.coin() ? host_view(ids) : host_view(wide)).reshape(weights.shape));
    operands.weights = to_device(stream(), weights);
    operands.output = stream().allocate(input.dtype, input.shape);
    stream().fill_bytes(operands.output, 0xFF);
    return layer.expected(input, ids, values_of(weights));
  }

  void expect_output(const MoeOperands& operands, const Values& expected,
                     const Layer& layer) const {
    expect_tokens_near(values_of(to_host(stream(), operands.output)), expected,
                       operands.output.shape[1], layer.worst_error());
  }

  void expect_right(Random& random, const Layer& layer, const Ints& ids, int64_t top_k) const {
    MoeOperands operands = layer.operands(stream());
    const Values expected = route(random, layer, ids, top_k, operands);
    moe_plan(operands, top_k, operands.input.shape[0], layer.gate).execute(stream(), operands);
    expect_output(operands, expected, layer);
  }
};

}  // namespace sluice::test
