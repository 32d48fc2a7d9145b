#pragma once

// Layers that keep a state of fixed size for each sequence, in a pool of slots. docs/recurrent.md
// has the formulas, the rules for slots and the error bound.

#include <optional>

#include "sluice/ops/plan.hpp"

namespace sluice {

enum class Recurrence : uint8_t {
  GatedDelta,  ///< The gated delta rule, with one decay for each head.
  Kda,         ///< The same with one for each key channel.
  Mamba2,      ///< Its keys, queries and values are B, C and x, and its key heads are groups.
};

/// What follows the recurrence, with its output o, the gate z and the weight w.
enum class GatedNorm : uint8_t {
  Off,
  ThenSilu,     ///< w rms(o) silu(z), over each head.
  ThenSigmoid,  ///< w rms(o) sigmoid(z), over each head.
  AfterSilu,    ///< w rms(o silu(z)), over all the heads of a key head.
};

struct RecurrentSpec {
  Recurrence rule = Recurrence::GatedDelta;
  int64_t heads = 0;  ///< Of values: a multiple of key_heads.
  int64_t key_heads = 0;
  int64_t key_dim = 128;    ///< A multiple of 8, up to 128, or 256 for Mamba2.
  int64_t value_dim = 128;  ///< A multiple of 8, up to 256, or 128 if key_dim is over 128.
  int64_t max_tokens = 0;   ///< The most tokens in a call.
  int64_t max_batch = 1;    ///< The most sequences in a call, up to 4096.
  /// From 2 to 8 for a causal convolution and a SiLU on the input, or 0 for none.
  int64_t conv_width = 0;
  GatedNorm norm = GatedNorm::Off;
  /// `decay` and `beta` are the log decay and the step themselves, and not their projections.
  bool activated = false;
  DType dtype = DType::BF16;  ///< bf16 or f16.
  DType state = DType::F32;   ///< f32 or bf16.
  /// Uses only the kernels that run on every GPU.
  bool portable = false;
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  /// The width of the input, which is q, k and v side by side, or Mamba2's x, B and C.
  [[nodiscard]] int64_t channels() const { return 2 * key_heads * key_dim + heads * value_dim; }

  bool operator==(const RecurrentSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct RecurrentOperands {
  TensorView input{};
  TensorView decay{};
  TensorView beta{};
  TensorView a_log{};
  TensorView dt_bias{};
  TensorView skip{};
  TensorView conv_weight{};
  TensorView conv_bias{};
  TensorView gate{};
  TensorView norm_weight{};
  TensorView state{};
  TensorView conv_state{};
  TensorView output{};
  TensorView slots{};
  TensorView initial_slots{};
  TensorView snapshot_slots{};
  TensorView query_starts{};
  std::optional<float> scale{};
  float beta_scale = 1;
  std::optional<float> decay_bound{};
  float min_step = 0;
  std::optional<float> max_step{};
  float epsilon = 1e-6F;
  std::optional<int64_t> max_query_length{};
};

/// A gated delta net, KDA or Mamba2 between its projections: the convolution, the gates, the
/// recurrence and the gated norm. It takes prefill, continued prefill, decode or a mixture. With up
/// to 8 tokens for each sequence, it is one kernel.
///
/// Faults. SequenceLength, StateSlot and SlotConflict: that sequence, or that snapshot, was
/// skipped.
class RecurrentPlan : public Plan<RecurrentSpec, RecurrentOperands> {
 public:
  using Plan::Plan;
};

struct CausalConvSpec {
  int64_t channels = 0;  ///< A multiple of 8.
  int64_t width = 0;     ///< From 2 to 8.
  bool silu = false;
  DType dtype = DType::BF16;  ///< bf16 or f16.
  /// Leaves faults to status(). By default they are thrown.
  bool poll_faults = false;

  bool operator==(const CausalConvSpec&) const = default;
};

/// docs/reference.md has their types, shapes and meanings.
struct CausalConvOperands {
  TensorView input{};
  TensorView input_gate{};
  TensorView output_gate{};
  TensorView weight{};
  TensorView bias{};
  TensorView state{};
  TensorView output{};
  TensorView slots{};
  TensorView initial_slots{};
  TensorView snapshot_slots{};
  TensorView query_starts{};
};

/// The short causal convolution of each channel on its own, in one kernel. With both gates it is
/// LFM's mixer. Its slots and faults are as in RecurrentPlan.
class CausalConvPlan : public Plan<CausalConvSpec, CausalConvOperands> {
 public:
  using Plan::Plan;
};

}  // namespace sluice
