#pragma once

// What the kernels with every option take. Read by the host and by kernels.

#include "device/vectors.cuh"
#include "ops/sample/kernels/arguments.cuh"

namespace sluice::device {

constexpr int kMostTopLogprobs = 20;
constexpr int kMostBiases = kSampleThreads;
constexpr int kMostDrafts = 255;
constexpr int kDrawSharedBytes = 76 << 10;

/// An operand whose first axis is the sequence. Null if it was left out.
struct Strided {
  uint8_t* data;
  int64_t pitches[2];  ///< In bytes.
  bool wide;           ///< Its indices have 64 bits.

  explicit operator bool() const { return data != nullptr; }

  template <class T>
  [[nodiscard]] T* at(int sequence, int position = 0) const {
    return reinterpret_cast<T*>(data + sequence * pitches[0] + position * pitches[1]);
  }
  [[nodiscard]] int index(int sequence, int position = 0) const {
    return Indices{at<int>(sequence, position), wide}[0];
  }
  /// Does nothing to an operand that was left out.
  void set_index(int value, int sequence, int position = 0, int column = 0) const {
    if (data == nullptr) return;
    if (wide) {
      at<int64_t>(sequence, position)[column] = value;
    } else {
      at<int>(sequence, position)[column] = value;
    }
  }
};

/// A row of SamplePlan or LogprobsPlan is a sequence with no drafts.
struct DrawArguments {
  SampleArguments plain;  ///< But for its logits and tokens.
  Strided logits;
  const float* min_p;
  const float* repetition_penalty;
  const float* frequency_penalty;
  const float* presence_penalty;
  Strided token_counts;
  Strided count_slots;
  Strided bias_tokens;
  Strided bias_values;
  Strided token_mask;
  Strided draft_tokens;
  Strided draft_parents;
  Strided draft_probabilities;

  Strided tokens;
  Strided logprobs;
  Strided top_tokens;
  Strided top_logprobs;
  Strided probabilities;
  Strided rejected;
  Strided path;
  Strided last_tokens;

  float* edited;  ///< Workspace: a row of logits for each sequence.
  int edited_stride;
  int sequences;
  int slots;
  int biases;
  int drafts;
  int top;
  bool processed_logprobs;
};

/// One sequence's parameters besides its SampleRule. One that has no meaning is left neutral.
struct RowOptions {
  RowOptions(const DrawArguments& arguments, int sequence) {
    constexpr float kMost = 0x1.FFFFFEp127f;
    const auto read = [&](const float* values, float neutral) {
      return values != nullptr ? values[sequence] : neutral;
    };
    const auto checked = [&](float value, float least, float neutral) {
      const bool is_valid = value >= least && value <= kMost;
      has_fault |= !is_valid;
      return is_valid ? value : neutral;
    };
    // Four loads in flight, before any is needed.
    min_p = read(arguments.min_p, 0);
    repetition = read(arguments.repetition_penalty, 1);
    frequency = read(arguments.frequency_penalty, 0);
    presence = read(arguments.presence_penalty, 0);
    min_p = checked(min_p, -kMost, 0);
    repetition = checked(repetition, 0x1p-126f, 1);
    frequency = checked(frequency, -kMost, 0);
    presence = checked(presence, -kMost, 0);
  }

  [[nodiscard]] bool penalizes() const {
    return repetition != 1 || frequency != 0 || presence != 0;
  }

  float min_p;
  float repetition;
  float frequency;
  float presence;
  bool has_fault = false;
};

/// Drafts that were sampled are judged with other noise than a SamplePlan takes from the same seed.
constexpr uint64_t kResidualSalt = 0xD1B54A32D192ED03;
constexpr uint64_t kAcceptanceSalt = 0x8CB92BA72F3D8DD7;

/// The parent of the drafts that follow the last token directly, and of those that are left out.
constexpr int kRoot = -1;
constexpr int kNoParent = -2;

/// One of a sequence's drafts. Padding, and any that has a fault, has no parent.
struct Draft {
  static Draft read(const DrawArguments& arguments, int sequence, int index, bool is_greedy) {
    const int token = arguments.draft_tokens.index(sequence, index);
    const int parent =
        arguments.draft_parents ? arguments.draft_parents.index(sequence, index) : index - 1;
    const Draft none{-1, kNoParent, 1};
    if (token == -1) return none;
    if (token < 0 || token >= arguments.plain.vocabulary || parent < kRoot || parent >= index) {
      report(arguments.plain.status, Fault::RowIndex);
      return none;
    }
    if (is_greedy || !arguments.draft_probabilities) return {token, parent, 1};
    const float probability = arguments.draft_probabilities.at<float>(sequence, index)[token];
    if (probability > 0 && probability < 2) return {token, parent, probability};
    report(arguments.plain.status, Fault::NoDistribution);
    return none;
  }

  int token;
  int parent;
  float probability;
};

}  // namespace sluice::device
