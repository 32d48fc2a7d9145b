#pragma once

#include "attention/kernels/sequences.cuh"
#include "sluice/ops/attention.hpp"

namespace sluice::attention {

void validate(const AttentionSpec& spec);
void validate(const AttentionSpec& spec, Device device, const AttentionOperands& operands);

/// The sequences of valid operands.
device::attention::Batch batch_of(const AttentionSpec& spec, const AttentionOperands& operands);

/// What a product of a query and a stored key is multiplied by.
double logit_scale(const AttentionSpec& spec, const AttentionOperands& operands);

/// Calls `visit(name, view)` for each operand that is only read.
template <class Operands, class Visit>
void for_each_input(Operands& operands, const Visit& visit) {
  visit("query", operands.query);
  visit("key", operands.key);
  visit("value", operands.value);
  visit("query_starts", operands.query_starts);
  visit("key_starts", operands.key_starts);
  visit("page_table", operands.page_table);
  visit("key_lengths", operands.key_lengths);
  visit("sinks", operands.sinks);
}

}  // namespace sluice::attention
