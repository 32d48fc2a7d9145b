#include "ops/lora/error_bound.hpp"

#include "formats/host_matrix.hpp"
#include "ops/gate/gating.hpp"
#include "ops/lora/pool.hpp"

namespace sluice::lora {
namespace {

MatrixView plain_matrix(const TensorView& codes) {
  return {.format = codes.dtype == DType::BF16 ? WeightFormat::BF16 : WeightFormat::F16,
          .codes = codes};
}

TensorView host_zeros(DType dtype, const Dims& shape) {
  TensorView zeros = allocate_host_tensor(dtype, shape);
  std::memset(zeros.data, 0, zeros.size_bytes());
  return zeros;
}

void keep_worst(LinearError& worst, const LinearError& error, int64_t token, int64_t first_column) {
  if (error.worst_share_of_bound > worst.worst_share_of_bound)
    worst = {error.worst_share_of_bound, token, first_column + error.worst_column};
}

}  // namespace

LinearError check_shrink(const LoraShrinkSpec& spec, const LoraShrinkOperands& o) {
  const auto assignment = assignment_of(o.adapters, o.ranks, o.a.shape[0], spec.rank, nullptr);
  LinearError worst;
  for (int64_t token = 0; token < assignment.tokens; ++token) {
    const auto [slot, rank] = adapter_of(assignment, token);
    for (int64_t part = 0; rank > 0 && part < spec.parts; ++part) {
      const TensorView a{
          run_at(o.a, {slot, part}), spec.dtype, {rank, spec.k}, {o.a.strides[2], 1}};
      const LinearError error = check_linear(
          {.input = o.input.slice(0, token, token + 1),
           .weights = {plain_matrix(a)},
           .output = TensorView::contiguous(run_at(o.output, {token, part}), spec.dtype, {1, rank}),
           .alpha = static_cast<const float*>(o.scales.data)[slot]});
      keep_worst(worst, error, token, part * spec.rank);
    }
  }
  return worst;
}

LinearError check_expand(const LoraExpandSpec& spec, const LoraExpandOperands& o) {
  const auto assignment = assignment_of(o.adapters, o.ranks, o.b.shape[0], spec.rank, nullptr);
  const int64_t parts = std::ssize(spec.widths), n = o.base.shape[1];
  LinearError worst;
  for (int64_t token = 0; token < assignment.tokens; ++token) {
    // The parts' matrices lie along the diagonal of one weight, and the base is its bias.
    const auto [slot, rank] = adapter_of(assignment, token);
    const int64_t k = std::max<int64_t>(parts * rank, 1);
    const TensorView input = host_zeros(spec.dtype, {1, k});
    const TensorView weight = host_zeros(spec.dtype, {n, k});
    const int64_t bytes = byte_size(spec.dtype, rank);
    for (int64_t part = 0, column = 0; rank > 0 && part < parts; ++part) {
      std::memcpy(run_at(input, {0, part * rank}), run_at(o.input, {token, part}), bytes);
      for (const int64_t end = column + spec.widths[part]; column < end; ++column)
        std::memcpy(run_at(weight, {column, part * rank}), run_at(o.b, {slot, column}), bytes);
    }
    LinearResult product;
    product.input = input;
    product.weights = {plain_matrix(weight)};
    product.gating = RowGate{spec.gate, spec.interleaved}.gating();
    product.gate = spec.gate.value_or(Gate{});
    product.bias = TensorView::contiguous(run_at(o.base, {token}), spec.dtype, {n});
    product.output = o.output.slice(0, token, token + 1);
    const LinearError error = check_linear(product);
    keep_worst(worst, error, token, 0);
  }
  return worst;
}

}  // namespace sluice::lora
