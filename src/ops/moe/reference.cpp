#include "ops/linear/reference.hpp"

#include <numeric>

#include "formats/host_matrix.hpp"
#include "formats/rounding.hpp"
#include "ops/grouped/grouped_op.hpp"
#include "ops/moe/kernels/fp4_step.cuh"
#include "ops/moe/workspace.hpp"
#include "runtime/vectors.hpp"

namespace sluice {
namespace {

int* words(const TensorView& view) { return static_cast<int*>(view.data); }

/// Returns the number of rows.
int bucket(const MoeSpec& spec, const TensorView& ids, const MoeWorkspace& workspace,
           device::FaultRecord* status) {
  std::vector<std::vector<int>> buckets(spec.down.matrices);
  for (int slot = 0; slot < ids.size(); ++slot) {
    const int id = indices_of(ids)[slot];
    words(workspace.places)[slot] = -1;
    if (id >= 0 && id < std::ssize(buckets)) {
      buckets[id].push_back(slot);
    } else if (id != device::Indices::kNone) {
      report(status, device::Fault::MatrixIndex);
    }
  }
  int row = 0;
  for (size_t expert = 0; expert < buckets.size(); ++expert) {
    words(workspace.offsets)[expert] = row;
    words(workspace.rows)[expert] = static_cast<int>(buckets[expert].size());
    for (const int slot : buckets[expert]) {
      words(workspace.sources)[row] = static_cast<int>(slot / spec.top_k);
      words(workspace.places)[slot] = row++;
    }
  }
  return row;
}

/// The exact values of rows on NVFP4's grid.
TensorView rounded_to_fp4(const TensorView& input, float global) {
  constexpr int kBlock = 16;
  TensorView rounded = allocate_host_tensor(DType::F64, input.shape);
  for (int64_t row = 0; row < input.shape[0]; ++row) {
    const std::span values(reinterpret_cast<double*>(row_start(rounded, row)), input.shape[1]);
    decode(input.dtype, row_start(input, row), values);
    for (size_t first = 0; first < values.size(); first += kBlock) {
      const std::span block = values.subspan(first, kBlock);
      float largest = 0;
      for (const double value : block) {
        if (std::isnan(value) || std::abs(value) > largest) largest = std::abs(value);
      }
      const float scale = device::unbounded_fp4_scale(largest, global);
      for (double& value : block) value = std::isnan(scale) ? 0 : float(value) / (scale * global);
      std::array<uint8_t, kBlock / 2> codes{};
      encode(DType::E2M1, block, codes.data());
      decode(DType::E2M1, codes.data(), block);
      for (double& value : block) value *= double{scale} * global;
    }
  }
  return rounded;
}

GroupedOperands with_rounded_input(GroupedOperands operands, const MatrixView& room, int64_t rows) {
  if (!room.codes.is_set()) return operands;
  const TensorView input = operands.input.slice(0, 0, rows);
  if (const TensorView& global = operands.quantized_input.global_scale; global.is_set()) {
    operands.input = rounded_to_fp4(input, read_float(DType::F32, global.data));
    return operands;
  }
  operands.quantized_input = slice_rows(room, 0, rows);
  round_into(input, operands.quantized_input, false, false);
  operands.input = {};
  return operands;
}

double shared_weight(const MoeOperands& operands, int64_t token) {
  if (!operands.shared_gate.is_set()) return 1;
  const ExactLinear::Values input = exact_row(operands.input, {}, token);
  ExactLinear::Values gate(input.size());
  decode(operands.shared_gate.dtype, operands.shared_gate.data, gate);
  return 1 / (1 + std::exp(-std::inner_product(input.begin(), input.end(), gate.begin(), 0.0)));
}

void sum_slots(const MoeOperands& operands, const MoeWorkspace& workspace) {
  const TensorView& output = operands.output;
  const int64_t top_k = operands.ids.shape[1];
  for (int64_t token = 0; token < output.shape[0]; ++token) {
    ExactLinear::Values sums(output.shape[1]);
    if (operands.residual.is_set()) sums = exact_row(operands.residual, {}, token);
    for (int64_t choice = 0; choice < top_k; ++choice) {
      const int row = words(workspace.places)[token * top_k + choice];
      if (row < 0) continue;
      const double weight = read_element(operands.weights, token, choice);
      const ExactLinear::Values partial = exact_row(workspace.partials, {}, row);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * partial[i];
    }
    if (operands.shared_output.is_set()) {
      const double weight = shared_weight(operands, token);
      const ExactLinear::Values shared = exact_row(operands.shared_output, {}, token);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * shared[i];
    }
    encode(output.dtype, sums, row_start(output, token));
  }
}

}  // namespace

void moe_reference(const MoeSpec& spec, const MoeOperands& operands, const MoeWorkspace& workspace,
                   device::FaultRecord* status) {
  const int rows = bucket(spec, operands.ids, workspace, status);
  grouped_reference(workspace.sorted_routes(operands, status, true),
                    with_rounded_input(workspace.gate_up(operands), workspace.quantized_input,
                                       operands.output.shape[0]),
                    spec.gate);
  grouped_reference(workspace.sorted_routes(operands, status, false),
                    with_rounded_input(workspace.down(operands), workspace.quantized_inner, rows),
                    {});
  sum_slots(operands, workspace);
}

}  // namespace sluice
