#include "ops/moe/reference.hpp"

#include "formats/host_matrix.hpp"
#include "formats/rounding.hpp"
#include "ops/grouped/reference.hpp"
#include "ops/linear/reference.hpp"
#include "runtime/vectors.hpp"

namespace sluice {
namespace {

int* words(const TensorView& view) { return static_cast<int*>(view.data); }

/// Returns the number of rows.
int bucket(const MoeSpec& spec, const TensorView& ids, const MoeWorkspace& workspace,
           const Status& status) {
  std::vector<std::vector<int>> buckets(spec.down.matrices);
  for (int slot = 0; slot < ids.size(); ++slot) {
    const int id = indices_of(ids)[slot];
    words(workspace.places)[slot] = -1;
    if (id >= 0 && id < std::ssize(buckets)) {
      buckets[id].push_back(slot);
    } else if (id != device::Indices::kNone) {
      report(static_cast<uint32_t*>(status.view().data), device::Fault::MatrixIndex);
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

GroupedOperands with_rounded_input(GroupedOperands product, const MatrixView& room, int64_t rows) {
  if (!room.codes.is_set()) return product;
  product.quantized_input = quantized_rows(room, product, rows);
  round_into(product.input.slice(0, 0, rows), product.quantized_input, room.global_scale.is_set(),
             false);
  product.input = {};
  return product;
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
    encode(output.dtype, sums, row_start(output, token));
  }
}

}  // namespace

void moe_reference(const MoeSpec& spec, const MoeOperands& operands, const MoeWorkspace& workspace,
                   const Status& status) {
  const int rows = bucket(spec, operands.ids, workspace, status);
  grouped_reference(workspace.sorted_routes(operands, status, true),
                    with_rounded_input(workspace.gate_up(operands), workspace.quantized_input,
                                       operands.input.shape[0]),
                    spec.gate);
  grouped_reference(workspace.sorted_routes(operands, status, false),
                    with_rounded_input(workspace.down(operands), workspace.quantized_inner, rows),
                    {});
  sum_slots(operands, workspace);
}

}  // namespace sluice
