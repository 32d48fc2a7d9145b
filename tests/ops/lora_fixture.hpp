#pragma once

// Random calls of the LoRA plans on the host, and the checks of their results.

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "ops/gate/gating.hpp"
#include "ops/lora/error_bound.hpp"
#include "ops/lora/pool.hpp"
#include "support/vectors.hpp"

namespace sluice::test {

/// Each token's slot and each slot's rank. With no ranks, the slots have the pool's.
struct LoraBatch {
  std::vector<int> adapters;
  int64_t slots;
  std::vector<int> ranks{};

  /// Runs of up to `longest` tokens share a slot, or have none.
  static LoraBatch random(Random& random, int64_t tokens, int64_t slots, int64_t longest) {
    LoraBatch batch{{}, slots};
    while (std::ssize(batch.adapters) < tokens) {
      const int slot = static_cast<int>(random.between(-1, slots - 1));
      batch.adapters.insert(batch.adapters.end(), random.between(1, longest), slot);
    }
    batch.adapters.resize(tokens);
    return batch;
  }
  void vary_ranks(Random& random, int64_t most) {
    for (int64_t slot = 0; slot < slots; ++slot)
      ranks.push_back(static_cast<int>(slot == 0 ? most : 8 * random.between(0, most / 8)));
  }

  [[nodiscard]] int64_t slot_rank(int64_t slot, int64_t most) const {
    if (slot < 0 || slot >= slots) return 0;
    const int64_t rank = ranks.empty() ? most : ranks[slot];
    return rank <= most && rank % 8 == 0 ? std::max<int64_t>(rank, 0) : 0;
  }
  static TensorView tensor(const std::vector<int>& values) {
    return values.empty() ? TensorView{} : device_vector(Context::host().create_stream(), values);
  }
};

/// Normal values, and NaN wherever a plan must not read.
template <class IsUsed>
TensorView normal_where(Random& random, DType dtype, const Dims& shape, double spread,
                        IsUsed is_used) {
  const Values pattern = values_of(random.normal(dtype, {4099}));
  return generate(dtype, shape, [&](int64_t i) {
    return is_used(i) ? spread * pattern[(i + i / 4099 * (i / 4099)) % 4099] : NAN;
  });
}

inline TensorView normal_rows(Random& random, DType dtype, int64_t rows, int64_t width) {
  return normal_where(random, dtype, {rows, width}, 1, [](int64_t) { return true; });
}

/// What a shrink leaves unwritten keeps this value.
constexpr double kUnshrunk = 77;

inline LoraShrinkOperands random_shrink(Random& random, const LoraShrinkSpec& spec,
                                        const LoraBatch& batch) {
  const int64_t tokens = std::ssize(batch.adapters);
  return {normal_rows(random, spec.dtype, tokens, spec.k),
          normal_where(random, spec.dtype, {batch.slots, spec.parts, spec.rank, spec.k}, 0.125,
                       [&](int64_t i) {
                         const int64_t row = i / spec.k;
                         return row % spec.rank <
                                batch.slot_rank(row / spec.rank / spec.parts, spec.rank);
                       }),
          generate(DType::F32, {batch.slots}, [](int64_t slot) { return 1.5 - 0.2 * slot; }),
          LoraBatch::tensor(batch.adapters),
          LoraBatch::tensor(batch.ranks),
          filled(spec.dtype, {tokens, spec.parts, spec.rank}, kUnshrunk)};
}

inline LoraExpandOperands random_expand(Random& random, const LoraExpandSpec& spec,
                                        const LoraBatch& batch) {
  const int64_t tokens = std::ssize(batch.adapters), parts = std::ssize(spec.widths);
  const int64_t n = std::reduce(spec.widths.begin(), spec.widths.end()), rank = spec.rank;
  return {normal_where(random, spec.dtype, {tokens, parts, rank}, 1,
                       [&](int64_t i) {
                         return i % rank < batch.slot_rank(batch.adapters[i / rank / parts], rank);
                       }),
          normal_where(random, spec.dtype, {batch.slots, n, rank}, 0.25,
                       [&](int64_t i) { return i % rank < batch.slot_rank(i / rank / n, rank); }),
          LoraBatch::tensor(batch.adapters),
          LoraBatch::tensor(batch.ranks),
          normal_rows(random, spec.dtype, tokens, n),
          filled(spec.dtype, {tokens, n / RowGate{spec.gate, spec.interleaved}.inputs()}, NAN)};
}

inline std::string describe_case(const LoraBatch& batch) {
  return concat(batch.adapters.size(), " tokens with the slots ",
                testing::PrintToString(batch.adapters), " of ", batch.slots, ", ranks ",
                testing::PrintToString(batch.ranks));
}
inline std::string describe_case(const LoraShrinkSpec& spec) {
  return concat("shrink in ", spec.dtype, ", k ", spec.k, ", rank ", spec.rank, ", parts ",
                spec.parts, ", portable ", spec.portable);
}
inline std::string describe_case(const LoraExpandSpec& spec) {
  return concat("expand in ", spec.dtype, ", widths ", testing::PrintToString(spec.widths),
                ", rank ", spec.rank, ", gate ", spec.gate ? int(spec.gate->function) : -1,
                ", interleaved ", spec.interleaved);
}

/// `output` is a contiguous host tensor.
template <class Spec>
void expect_within_lora_bound(const LinearError& error, const Spec& spec, const LoraBatch& batch,
                              const TensorView& output) {
  const int64_t token = error.worst_row;
  EXPECT_TRUE(error.is_within_bound())
      << "token " << token << " (slot " << batch.adapters[token] << "), column "
      << error.worst_column << " is "
      << values_of(output.slice(0, token, token + 1))[error.worst_column] << ", off by "
      << error.worst_share_of_bound << " bounds: " << describe_case(spec) << ", "
      << describe_case(batch);
}

inline void expect_shrunk(const LoraShrinkSpec& spec, const LoraBatch& batch,
                          const LoraShrinkOperands& host) {
  expect_within_lora_bound(lora::check_shrink(spec, host), spec, batch, host.output);
  const Values values = values_of(host.output);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t token = i / spec.rank / spec.parts;
    if (i % spec.rank < batch.slot_rank(batch.adapters[token], spec.rank)) continue;
    ASSERT_EQ(values[i], kUnshrunk) << "token " << token << ", column " << i % spec.rank << ": "
                                    << describe_case(spec) << ", " << describe_case(batch);
  }
}

inline void expect_expanded(const LoraExpandSpec& spec, const LoraBatch& batch,
                            const LoraExpandOperands& host) {
  expect_within_lora_bound(lora::check_expand(spec, host), spec, batch, host.output);
}

/// A GatePlan is an expand with no adapters, in any type and of any width.
inline void expect_gated(const GateSpec& spec, const GateOperands& host) {
  const int64_t n = host.input.shape[1];
  const MatrixView zeros{.format = WeightFormat::F32, .codes = filled(DType::F32, {n, 1}, 0)};
  for (int64_t row = 0; row < host.input.shape[0]; ++row) {
    const LinearError error = check_linear({.input = filled(DType::F32, {1, 1}, 0),
                                            .weights = {zeros},
                                            .gating = RowGate{spec.gate, spec.interleaved}.gating(),
                                            .gate = spec.gate,
                                            .bias = host.input.slice(0, row, row + 1).reshape({n}),
                                            .output = host.output.slice(0, row, row + 1)});
    ASSERT_TRUE(error.is_within_bound())
        << "[" << row << ", " << error.worst_column << "] of " << host.output << " is off by "
        << error.worst_share_of_bound << " bounds: gate " << int(spec.gate.function)
        << ", interleaved " << spec.interleaved;
  }
}

/// Every function, in each layout that it has. The limit is low enough to clamp.
inline std::vector<RowGate> all_row_gates() {
  using enum GateFunction;
  std::vector<RowGate> gates{{Gate{ReLU2}, false}};
  for (const GateFunction function : {SwiGLU, GeGLU, GeGLUTanh, ClampedSwiGLU}) {
    for (const bool interleaved : {false, true})
      gates.push_back({Gate{function, 1.25F}, interleaved});
  }
  return gates;
}

/// The same operands, with each tensor copied by `move`.
template <class Plan, class Move>
typename Plan::Operands with_moved_tensors(typename Plan::Operands operands, const Move& move) {
  for (const OperandInfo& row : Plan::operands()) {
    if (auto& view = row.in<TensorView>(&operands); view.is_set()) view = move(view);
  }
  return operands;
}

template <class Plan>
typename Plan::Operands tensors_on(const Stream& stream, const typename Plan::Operands& host) {
  return with_moved_tensors<Plan>(host, [&](const auto& view) { return to_device(stream, view); });
}

/// Runs a plan on copies of host operands, and returns those with its output.
template <class Plan>
typename Plan::Operands run_on_copies(const Stream& stream, const Plan& plan,
                                      typename Plan::Operands host) {
  const auto operands = tensors_on<Plan>(stream, host);
  plan.execute(stream, operands);
  host.output = to_host(stream, operands.output);
  return host;
}

}  // namespace sluice::test
