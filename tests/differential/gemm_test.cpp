// LinearPlan, MatmulPlan, IndexedPlan, VariablePlan and MoePlan.

#include <cmath>

#include "differential/trial.hpp"
#include "formats/matrix_parts.hpp"
#include "ops/attention_fixture.hpp"
#include "ops/bank_fixture.hpp"
#include "ops/linear/spec.hpp"
#include "support/stored_matrices.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice::differential_gemm_test {
namespace {

using namespace test;

WeightSpec random_kind(Trial& trial) {
  const std::vector<WeightSpec>& kinds = all_weight_kinds();
  const auto draw = [&] { return kinds[trial.between(0, std::ssize(kinds) - 1)]; };
  // A second chance for those that have more ways to run than the others.
  const WeightSpec kind = draw();
  return is_plain(kind.format) || takes_quantized_input(kind) ? kind : draw();
}

WeightSpec random_weight(Trial& trial, int64_t most_n) {
  WeightSpec weight = random_kind(trial);
  weight.gating = trial.pick({Gating::None, Gating::None, Gating::Halves, Gating::Interleaved});
  weight.n = round_up(trial.extent(40, most_n), trial.pick({1, 16}));
  weight.k = round_up(trial.extent(200, 3000), trial.coin() ? 32 : k_multiple(weight.format));
  if (weight.gating != Gating::None) weight.n = round_up(weight.n, 2);
  if (weight.gating == Gating::Halves && dequantizer_of(weight).tile.has_block_scales) {
    weight.n = round_up(weight.n, 64);
  }
  return weight;
}

Gate random_gate(Trial& trial, Gating gating) {
  if (gating == Gating::None) return trial.between(0, 3) == 0 ? Gate{GateFunction::ReLU2} : Gate{};
  return {static_cast<GateFunction>(trial.between(0, 3)), trial.pick({1.5F, 7.0F})};
}

DType random_output(Trial& trial, const WeightSpec& weight) {
  return takes_quantized_input(weight) ? trial.float_type()
                                       : trial.pick({weight.activation, DType::F32});
}

int64_t width_of(const WeightSpec& weight) {
  return weight.gating == Gating::None ? weight.n : weight.n / 2;
}

/// Gives linear or grouped operands the GEMM's input, whichever kind it has. Scales that
/// are to start at a later row are swizzled.
template <class Operands>
void scatter_input(Trial& trial, const LinearResult& product, Operands& operands,
                   int64_t first_scale_row = 0) {
  operands.input = trial.scatter(product.input, 16);
  if (product.input.is_set()) return;
  MatrixView input = product.quantized_input;
  if (is_microscaled(input.format) && (first_scale_row > 0 || trial.coin())) {
    Ints rows = count_from(0, input.n());
    rows.insert(rows.begin(), first_scale_row, 0);
    input.scales = swizzle(take_rows(input.scales, rows), 0x7F);
    input.scale_layout = ScaleLayout::Swizzled;
  }
  const int64_t alignment = !is_microscaled(input.format) ? 16
                            : std::is_same_v<Operands, LinearOperands>
                                ? 1
                                : byte_size(code_dtype(input.format), 16);
  operands.quantized_input = trial.scatter(input, alignment);
}

/// Has the plan normalise its input, and returns what the host makes of the rows.
TensorView add_norm(Trial& trial, const TensorView& input, LinearOperands& operands) {
  const RmsNormOperands norm{.input = input,
                             .weight = trial.between(0, 3) > 0
                                           ? trial.normal(input.dtype, {input.shape[1]})
                                           : TensorView{},
                             .output = host_tensor(input.dtype, input.shape),
                             .epsilon = trial.pick({1e-6F, 0.25F}),
                             .weight_offset = trial.pick({0.0F, 1.0F})};
  RmsNormPlan(trial.host, {input.shape[1], input.shape[0], input.dtype}).execute(trial.host, norm);
  operands.norm_weight = trial.shift(norm.weight);
  operands.normalized = trial.blank(input.dtype, input.shape, 16);
  operands.norm_epsilon = norm.epsilon;
  operands.norm_offset = norm.weight_offset;
  return norm.output;
}

TEST_P(DifferentialPaths, Linear) {
  run_trials(40, [](Trial& trial) {
    const WeightSpec shape = random_weight(trial, 1500);
    LinearResult product{.weights = {matrix_for(trial, shape)},
                         .gating = shape.gating,
                         .gate = random_gate(trial, shape.gating)};
    if (!gate_for(shape.gating, product.gate))
      product.soft_cap = trial.pick({0.0F, 0.0F, 0.0F, 30.0F});
    if (shape.n > 256 && shape.gating != Gating::Halves && !shape.act_order && trial.coin()) {
      WeightSpec first = shape;
      first.n = 64 * trial.between(1, 3);
      product.weights = {matrix_for(trial, first),
                         slice_rows(product.weights[0], 0, shape.n - first.n)};
    }
    const PackedWeight weight =
        pack(trial.stream, product.weights, {shape.activation, shape.gating});
    const LinearSpec spec{weight.spec(),
                          trial.extent(9, 600),
                          random_output(trial, shape),
                          gate_for(shape.gating, product.gate),
                          trial.portable,
                          bit_width(shape.activation) == 16 && trial.between(0, 3) == 0,
                          product.soft_cap};
    const auto text = concat(spec.weight, ", max_rows ", spec.max_rows, ", output ",
                             output_type(spec), ", normalizes ", spec.normalizes, ", gate ",
                             static_cast<int>(product.gate.function), ", soft_cap ", spec.soft_cap);
    trial.note(text);
    const LinearPlan plan(trial.stream, spec);

    for (const int64_t rows : {int64_t{1}, trial.between(1, spec.max_rows), spec.max_rows}) {
      trial.note(text, ", ", rows, " rows on ", plan.describe(rows));
      const Dims size{rows, width_of(shape)};
      add_input(trial, product, shape.activation, rows);
      product.bias = trial.maybe(
          trial.normal(trial.coin() ? output_type(spec) : trial.float_type(), {shape.n}));
      product.residual = trial.maybe(trial.normal(output_type(spec), size));
      product.alpha = trial.pick({1.0F, -0.03F});
      product.beta = trial.pick({1.0F, 0.0F, 2.5F});
      // cuBLASLt takes a call only if all of it is aligned.
      const int64_t alignment = trial.pick({1, 16});
      LinearOperands operands{.weight = weight,
                              .bias = trial.shift(product.bias, alignment),
                              .residual = trial.scatter(product.residual, alignment),
                              .output = trial.blank(output_type(spec), size, alignment),
                              .alpha = product.alpha,
                              .beta = product.beta};
      if (product.residual.is_set() && trial.coin()) operands.output = operands.residual;
      scatter_input(trial, product, operands);
      const TensorView normalized =
          spec.normalizes ? add_norm(trial, product.input, operands) : TensorView{};
      plan.execute(trial.stream, operands);

      if (spec.normalizes) {
        product.input = trial.gather(operands.normalized);
        expect_within_a_step(product.input, normalized);
      }
      product.output = trial.gather(operands.output);
      expect_within_bound(product);
    }
  });
}

TEST_P(Differential, Matmul) {
  run_trials(150, [](Trial& trial) {
    const DType input = trial.float_type();
    const DType output = trial.pick({input, DType::F32});
    const int64_t unit = trial.pick({1, 8});
    const MatmulSpec spec{input,
                          output,
                          trial.extent(3, 6),
                          trial.extent(9, 200),
                          round_up(trial.extent(20, 200), unit),
                          round_up(trial.extent(40, 600), unit),
                          trial.coin(),
                          trial.coin()};
    const int64_t batch = trial.between(1, spec.max_batch);
    const int64_t m = trial.between(1, spec.max_rows);
    trial.note(input, " to ", output, ", [batch, M, N, K] ", Dims{batch, m, spec.n, spec.k},
               " of at most ", Dims{spec.max_batch, spec.max_rows}, ", transposed ",
               spec.transpose_a, spec.transpose_b);
    // An operand is a batch, or one matrix that stands for it.
    const auto operand = [&](DType dtype, int64_t rows, int64_t columns) {
      return trial.normal(
          dtype, trial.between(0, 3) == 0 ? Dims{rows, columns} : Dims{batch, rows, columns});
    };
    const int64_t alignment = trial.pick({1, 16});
    const auto stored = [&](const TensorView& view, bool transposes) {
      const int last = view.rank() - 1;
      return trial.scatter(transposes ? contiguous_copy(transposed(view, last - 1, last)) : view,
                           alignment);
    };
    const TensorView a = operand(input, m, spec.k);
    const TensorView weight = operand(input, spec.n, spec.k);
    const TensorView residual = trial.maybe(operand(output, m, spec.n));
    MatmulOperands operands{
        stored(a, spec.transpose_a),        stored(weight, !spec.transpose_b),
        trial.scatter(residual, alignment), trial.blank(output, {batch, m, spec.n}, alignment),
        trial.pick({1.0F, -0.3F}),          trial.pick({1.0F, 0.0F, 2.5F})};
    if (residual.rank() == 3 && trial.coin()) operands.output = operands.residual;
    MatmulPlan(trial.stream, spec).execute(trial.stream, operands);

    const TensorView result = trial.gather(operands.output);
    for (int64_t index = 0; index < batch; ++index) {
      const auto matrix = [&](const TensorView& view) {
        return view.rank() < 3
                   ? view
                   : view.slice(0, index, index + 1).reshape({view.shape[1], view.shape[2]});
      };
      expect_within_bound({.input = matrix(a),
                           .weights = {{parse_weight_format(name(input)), matrix(weight)}},
                           .residual = matrix(residual),
                           .output = matrix(result),
                           .alpha = operands.alpha,
                           .beta = operands.beta});
    }
  });
}

/// A bank, and an input and an output for it.
struct GroupedCase {
  GroupedCase(Trial& trial, const WeightSpec& weight, int64_t matrices, Gate gate)
      : bank(random_bank(trial, weight, matrices)), operands{.bank = bank.pack(trial.stream)} {
    bank.gate = gate;
    bank.alphas = trial.maybe(bank.alphas);
    bank.bias = trial.maybe(bank.bias);
    operands.alphas = trial.shift(bank.alphas);
    operands.bias = trial.shift(bank.bias);
  }

  void add_rows(Trial& trial, int64_t inputs, int64_t outputs, DType output,
                int64_t first_scale_row = 0) {
    source.weights = bank.matrices;
    add_input(trial, source, bank.activation, inputs);
    scatter_input(trial, source, operands, first_scale_row);
    operands.output = trial.blank(output, {outputs, width_of(operands.bank.spec().weight)});
  }

  void expect(const Trial& trial, const std::vector<ExpectedGroup>& groups) const {
    expect_groups(trial.stream, bank, source, operands.output, groups);
  }

  TestBank bank;
  GroupedOperands operands;
  LinearResult source;
};

TEST_P(DifferentialPaths, Indexed) {
  run_trials(20, [](Trial& trial) {
    const WeightSpec weight = random_weight(trial, 500);
    const int64_t matrices = trial.between(1, 4);
    GroupedCase given(trial, weight, matrices, random_gate(trial, weight.gating));
    const DType output = random_output(trial, weight);
    const auto input = static_cast<IndexedInput>(trial.between(0, 2));
    const IndexedSpec spec{given.operands.bank.spec(),
                           trial.extent(6, 40),
                           trial.extent(5, 150),
                           input,
                           input == IndexedInput::Gathered ? trial.between(1, 8) : 1,
                           output,
                           gate_for(weight.gating, given.bank.gate),
                           trial.portable};
    const auto text =
        concat(spec.bank, ", at most ", spec.max_groups, " groups of ", spec.max_group_rows,
               ", input ", static_cast<int>(input), ", top_k ", spec.top_k, ", output ", output);
    trial.note(text);
    const IndexedPlan plan(trial.stream, spec);

    for (const int64_t height : {trial.between(1, spec.max_group_rows), spec.max_group_rows}) {
      std::vector<int64_t> indices(trial.between(1, spec.max_groups));
      trial.note(text, ", ", indices.size(), " groups of ", height);
      const int64_t rows = std::ssize(indices) * height;
      const int64_t inputs = input == IndexedInput::Broadcast ? height : ceil_div(rows, spec.top_k);
      std::vector<ExpectedGroup> groups;
      for (int32_t first = 0; int64_t & index : indices) {
        index = trial.between(-1, matrices - 1);
        Ints sources = count_from(first, height);
        for (int32_t& row : sources) row = row / spec.top_k % inputs;
        if (index >= 0) groups.push_back({static_cast<int32_t>(index), first, sources});
        first += height;
      }
      given.add_rows(trial, inputs, rows, output);
      plan.execute(trial.stream, trial.shift(index_tensor(trial.index_type(), indices)),
                   given.operands);
      given.expect(trial, groups);
    }
  });
}

TEST_P(DifferentialPaths, Variable) {
  run_trials(20, [](Trial& trial) {
    WeightSpec weight = random_weight(trial, 500);
    const int64_t matrices = trial.between(1, 4);
    const int64_t most_rows = trial.extent(6, 300);
    const int64_t count = trial.extent(6, 8 + 400 / most_rows);
    std::vector<int64_t> indices(count), rows(count), offsets(count);
    std::vector<ExpectedGroup> groups;
    int64_t height = 0;
    for (const int64_t group : permutation(trial, count)) {
      indices[group] = trial.between(-1, matrices - 1);
      rows[group] = trial.pick(
          {int64_t{0}, trial.between(1, most_rows), trial.between(1, most_rows), most_rows});
      offsets[group] = height + trial.pick({0, 0, 1, 5});
      height = offsets[group] + rows[group];
      if (indices[group] < 0) continue;
      groups.push_back({static_cast<int32_t>(indices[group]), static_cast<int32_t>(offsets[group]),
                        count_from(offsets[group], rows[group])});
    }
    height += trial.between(height > 0 ? 0 : 1, 2);

    const DType output = random_output(trial, weight);
    const Gate gate = random_gate(trial, weight.gating);
    // Both banks of a pair need the same spec, and a single group is in no order.
    weight.act_order = weight.act_order && weight.k > weight.group_size + 8;
    const int64_t first_scale_row = takes_microscaled_input(weight) ? trial.pick({0, 5, 128}) : 0;
    std::vector<GroupedCase> sides;
    for (int64_t side = trial.between(1, 2); side > 0; --side) {
      sides.emplace_back(trial, weight, matrices, gate)
          .add_rows(trial, height, height, output, first_scale_row);
    }
    const VariableSpec spec{sides[0].operands.bank.spec(),
                            count + trial.pick({0, 30}),
                            most_rows,
                            std::max(height, most_rows) + trial.pick({0, 100}),
                            output,
                            gate_for(weight.gating, gate),
                            trial.portable};
    trial.note(sides.size(), " of ", spec.bank, ", at most ", spec.max_groups, " groups of ",
               most_rows, " in ", spec.max_rows, " rows, output ", output);
    const auto words = [&](const std::vector<int64_t>& values) {
      return trial.shift(index_tensor(trial.pick({DType::I32, DType::U32}), values));
    };
    RowGroups routes{trial.shift(index_tensor(trial.index_type(), indices)), words(rows),
                     words(offsets)};
    for (int64_t& offset : offsets) offset += first_scale_row;
    if (first_scale_row > 0) routes.scale_offsets = words(offsets);
    const VariablePlan plan(trial.stream, spec);
    if (sides.size() == 1) {
      plan.execute(trial.stream, routes, sides[0].operands);
    } else {
      plan.execute_pair(trial.stream, routes, sides[0].operands, sides[1].operands);
    }
    for (const GroupedCase& side : sides) side.expect(trial, groups);
  });
}

/// A bank of a layer whose rows have this type.
TestBank random_experts(Trial& trial, DType dtype, int64_t experts, const Dims& shape,
                        Gating gating) {
  WeightSpec weight = random_kind(trial);
  while (!takes_quantized_input(weight) && weight.activation != dtype) weight = random_kind(trial);
  weight.n = shape[0];
  weight.k = shape[1];
  weight.gating = gating;
  TestBank bank = random_bank(trial, weight, experts);
  bank.bias = trial.maybe(bank.bias);
  return bank;
}

/// The most that a token's error can be of its norm: a few roundings to 16 bits. But where a sum
/// differs in its last bit, a code of a quantised inner row may move by an eighth in FP8, and by
/// half in FP4.
double worst_error(const TestBank& down) {
  return down.activation == DType::E2M1 ? 0.5 : down.activation == DType::E4M3 ? 0.125 : 0.01;
}

TEST_P(DifferentialPaths, Moe) {
  run_trials(12, [](Trial& trial) {
    const DType dtype = trial.pick({DType::BF16, DType::F16});
    const int64_t experts = trial.extent(2, 20);
    const int64_t hidden = 96 + 32 * trial.extent(1, 12);
    const int64_t inner = 96 + 32 * trial.extent(1, 8);
    const Gating gating = trial.pick({Gating::None, Gating::Halves, Gating::Interleaved});
    const bool is_gated = gating != Gating::None;
    const Gate gate = is_gated ? random_gate(trial, gating) : Gate{GateFunction::ReLU2};
    const TestBank gate_up =
        random_experts(trial, dtype, experts, {is_gated ? 2 * inner : inner, hidden}, gating);
    const TestBank down = random_experts(trial, dtype, experts, {hidden, inner}, Gating::None);
    const auto input_scale = [](const TestBank& bank) {
      return bank.activation == DType::E2M1 ? filled(DType::F32, {1}, 0.02) : TensorView{};
    };
    MoeOperands reference{.gate_up = gate_up.pack(trial.host),
                          .down = down.pack(trial.host),
                          .gate_up_alphas = gate_up.alphas,
                          .down_alphas = down.alphas,
                          .gate_up_bias = gate_up.bias,
                          .down_bias = down.bias,
                          .gate_up_input_scale = input_scale(gate_up),
                          .down_input_scale = input_scale(down)};
    MoeOperands operands{.gate_up = gate_up.pack(trial.stream), .down = down.pack(trial.stream)};
    for (const auto term : {&MoeOperands::gate_up_alphas, &MoeOperands::down_alphas,
                            &MoeOperands::gate_up_bias, &MoeOperands::down_bias,
                            &MoeOperands::gate_up_input_scale, &MoeOperands::down_input_scale}) {
      operands.*term = trial.shift(reference.*term);
    }
    const MoeSpec spec{operands.gate_up.spec(),
                       operands.down.spec(),
                       trial.extent(3, 10),
                       trial.extent(3, 400),
                       gate,
                       dtype,
                       trial.portable,
                       false,
                       trial.coin()};
    const auto text =
        concat(spec.gate_up, ", then ", spec.down, ", top_k ", spec.top_k, ", max_tokens ",
               spec.max_tokens, ", ", dtype, ", shared_expert ", spec.shared_expert);
    trial.note(text);
    const MoePlan plan(trial.stream, spec);

    for (const int64_t tokens :
         {trial.between(1, std::min<int64_t>(spec.max_tokens, 16)), spec.max_tokens}) {
      trial.note(text, ", ", tokens, " tokens on ", plan.describe(tokens));
      const Dims slots{tokens, spec.top_k};
      std::vector<int64_t> ids(tokens * spec.top_k);
      for (int64_t& id : ids) id = trial.between(-1, experts - 1);
      reference.input = trial.normal(dtype, {tokens, hidden});
      reference.ids = index_tensor(trial.index_type(), ids).reshape(slots);
      reference.weights =
          generate(trial.float_type(), slots, [&](int64_t) { return trial.between(1, 16) / 16.0; });
      reference.residual = trial.maybe(trial.normal(dtype, {tokens, hidden}));
      reference.output = host_tensor(dtype, {tokens, hidden});
      if (spec.shared_expert) {
        reference.shared_output = trial.normal(dtype, {tokens, hidden});
        reference.shared_gate = trial.maybe(
            generate(dtype, {hidden}, [&](int64_t) { return trial.between(-8, 8) / 64.0; }));
      }
      MoePlan(trial.host, spec).execute(trial.host, reference);

      operands.input = trial.scatter(reference.input, 16);
      operands.ids = trial.shift(reference.ids);
      operands.weights = trial.shift(reference.weights);
      operands.residual = trial.scatter(reference.residual);
      operands.shared_output = trial.scatter(reference.shared_output);
      operands.shared_gate = trial.shift(reference.shared_gate, 16);
      operands.output =
          trial.pick({operands.shared_output, operands.input, operands.residual, TensorView{}});
      if (!operands.output.is_set()) operands.output = trial.blank(dtype, {tokens, hidden});
      plan.execute(trial.stream, operands);

      const Values actual = values_of(trial.gather(operands.output));
      const Values expected = values_of(reference.output);
      for (int64_t token = 0; token < tokens; ++token) {
        double error = 0;
        double norm = 0;
        for (int64_t i = token * hidden; i < (token + 1) * hidden; ++i) {
          error = std::hypot(error, actual[i] - expected[i]);
          norm = std::hypot(norm, expected[i]);
        }
        ASSERT_LE(error, worst_error(down) * norm) << "token " << token;
      }
    }
  });
}

}  // namespace
}  // namespace sluice::differential_gemm_test
