#pragma once

// The whole layer for a short sequence. A block has one head, whose state it keeps in registers
// from its one read to its one write.
//
// The heads of a key head share the convolution's state for queries and keys, and may share a
// norm. Each block counts itself in, and the last one does what is shared.

#include "device/copy.cuh"
#include "device/grid_sync.cuh"
#include "ops/recurrent/kernels/conv.cuh"
#include "ops/recurrent/kernels/norm.cuh"
#include "ops/recurrent/kernels/state_rows.cuh"

namespace sluice::device::recurrent {

template <Shape kShape, class Element, class State>
class Step {
 public:
  explicit Step(const Arguments& arguments) : arguments_(arguments), batch_(arguments.batch) {}

  __forceinline__ void run() {
    pdl_launch_dependents();
    prefetch();
    pdl_wait();
    sequence_ = batch_[index_];
    const bool is_short = sequence_.uses_slots() && sequence_.tokens <= kMostSteps;
    // The reads start before the checks end, so they trust no slot.
    const bool has_state = is_short && batch_.has(sequence_.initial);
    state_.load(arguments_, sequence_.initial, head_, has_state);
    const bool is_live = batch_.is_live(index_, sequence_, by_thread(), head_ == 0);
    if (is_short) {
      stage_gates();
      stage_inputs(has_state);
    }
    if (__syncthreads_or(!is_live)) return write_zeros();
    if (!is_short) return;

    uint32_t arrivals = kShape.group - 1;
    if (kShares && !kSharesNorm && threadIdx.x == 0) arrivals = atomicInc(counter(), arrivals);
    step_through();
    if constexpr (kSharesNorm) {
      __syncthreads();
      if (threadIdx.x == 0 && !arrives_last(counter(), kShape.group)) arrivals = 0;
    }
    state_.store(arguments_, sequence_.slot, head_);
    const bool is_last = __syncthreads_or(threadIdx.x == 0 && arrivals == kShape.group - 1);
    if (is_last || !kSharesNorm) normalize();
    save_windows(is_last);
  }

 private:
  static constexpr int kKeys = kShape.key_dim;
  static constexpr int kChannels = 2 * kKeys + kShape.value_dim;
  static constexpr int kHistory = kShape.conv_width > 0 ? kShape.conv_width - 1 : 0;
  static constexpr bool kSharesNorm = kShape.group > 1 && kShape.norm == Norm::AfterSilu;
  static constexpr bool kShares = kShape.group > 1 && kHistory > 0;
  /// Later blocks start after the kernel before has ended.
  static constexpr int kPrefetchingBlocks = 400;

  struct Shared {
    StagedToken<kShape> tokens[kMostSteps];
    /// The convolution's old state and then the new inputs, in pairs of channels.
    uint32_t inputs[kHistory + kMostSteps][kChannels / 2];
    int snapshots[kMostSteps];
  };
  static Shared& shared() {
    __shared__ Shared storage;
    return storage;
  }

  static Share by_thread() { return {static_cast<int>(threadIdx.x), kStepThreads}; }
  [[nodiscard]] uint32_t* counter() const {
    return arguments_.counters + (index_ * arguments_.heads + head_) / kShape.group;
  }
  /// The input's column for one of the head's queries, keys and then values.
  [[nodiscard]] int column_of(int channel) const {
    const int key_head = head_ / kShape.group * kKeys;
    return channel + (channel < kKeys ? arguments_.first_query + key_head
                      : channel < 2 * kKeys
                          ? arguments_.first_key + key_head - kKeys
                          : arguments_.first_value + head_ * kShape.value_dim - 2 * kKeys);
  }

  /// The slot is only a guess before the wait.
  __forceinline__ void prefetch() const {
    if (index_ * arguments_.heads >= kPrefetchingBlocks) return;
    const int slot = __ldcg(batch_.initial_slots + index_);
    const auto ask = [](const Floats& values, int row, int column) {
      if (values.data != nullptr) prefetch_to_l2(values.address(row, column));
    };
    const int own = 8 * threadIdx.x;
    ask(arguments_.gates.a_log, 0, head_);
    ask(arguments_.gates.dt_bias, 0, kShape.is_kda() ? head_ * kKeys + own % kKeys : head_);
    ask(arguments_.skip, 0, head_);
    const int first_weight = kShape.norm == Norm::AfterSilu ? head_ * kShape.value_dim : 0;
    if (own < kShape.value_dim) ask(arguments_.norm_weight, 0, first_weight + own);
    if (kHistory > 0 && own < kChannels) {
      ask(arguments_.conv.weight, column_of(own), 0);
      ask(arguments_.conv.weight, column_of(own) + 4, 0);
      ask(arguments_.conv.bias, 0, column_of(own));
      for (int age = 0; age < kHistory && batch_.has(slot); ++age)
        prefetch_to_l2(arguments_.conv.state(slot).at(age, column_of(own)));
    }
    if (batch_.has(slot)) state_.prefetch(arguments_, slot, head_);
  }

  /// By the last threads, since the first have the inputs.
  __forceinline__ void stage_gates() const {
    constexpr int kDecays = StagedToken<kShape>::kDecays;
    for (int at = kStepThreads - 1 - threadIdx.x; at < sequence_.tokens * kDecays;
         at += kStepThreads) {
      const Gate<kShape> gate(arguments_.gates, head_, at % kDecays);
      const int token = sequence_.first + at / kDecays;
      const uint32_t loaded = gate.load(token);
      const float beta = gate.beta(token, loaded);
      StagedToken<kShape>& staged = shared().tokens[at / kDecays];
      staged.losses[at % kDecays] = expm1f(gate.log_decay(loaded));
      if (at % kDecays == 0) staged.beta = beta, staged.skip = arguments_.skip[head_];
    }
  }

  __forceinline__ void stage_inputs(bool has_state) const {
    const auto word = [](const uint16_t* at) { return *reinterpret_cast<const uint32_t*>(at); };
#pragma unroll 1
    for (int pair = threadIdx.x; pair < kChannels / 2; pair += kStepThreads) {
      const int column = column_of(2 * pair);
      uint32_t window[kHistory + 1];
#pragma unroll
      for (int age = 0; age < kHistory; ++age)
        window[age] =
            has_state ? word(arguments_.conv.state(sequence_.initial).at(age, column)) : 0;
      uint32_t next = word(arguments_.input.at(sequence_.first, column));
      Filter<kShape.conv_width> filter;
      filter.load(arguments_.conv, column);
#pragma unroll
      for (int age = 0; age < kHistory; ++age) shared().inputs[age][pair] = window[age];
#pragma unroll 1
      for (int i = 0; i < sequence_.tokens; ++i) {
        shared().inputs[kHistory + i][pair] = window[kHistory] = next;
        if (i + 1 < sequence_.tokens)
          next = word(arguments_.input.at(sequence_.first + i + 1, column));
        reinterpret_cast<float2*>(shared().tokens[i].channels)[pair] =
            filter.template apply<Element, true>(window);
#pragma unroll
        for (int age = 0; age < kHistory; ++age) window[age] = window[age + 1];
      }
    }
  }

  __forceinline__ void step_through() {
    using Output = Choose<kShape.norm == Norm::Off, Element, BF16>;
#pragma unroll 1
    for (int i = 0; i < sequence_.tokens; ++i) {
      const int token = sequence_.first + i;
      uint16_t* const output = arguments_.output.at(token, head_ * kShape.value_dim);
      state_.advance(shared().tokens[i], arguments_.scale,
                     [&](int row, float value) { output[row] = Output::from_float(value); });
      if (batch_.snapshot_slots == nullptr) continue;
      int slot = batch_.snapshot_slots[token];
      if (slot != kNoSlot &&
          __syncthreads_or(!batch_.may_snapshot(index_, token, by_thread(), head_ == 0)))
        slot = kNoSlot;
      if (slot != kNoSlot) state_.store(arguments_, slot, head_);
      if (threadIdx.x == 0) shared().snapshots[i] = slot;
    }
  }

  __forceinline__ void normalize() const {
    if constexpr (kShape.norm != Norm::Off) {
      using Row = NormRow<kShape, Element>;
#pragma unroll 1
      for (int first = 0; first < sequence_.tokens; first += Row::kRowsAtOnce) {
        const int i = first + threadIdx.x / Row::kLanes;
        const bool is_idle_warp =
            first + threadIdx.x / kWarpSize * kWarpSize / Row::kLanes >= sequence_.tokens;
        if (Row::kLanes <= kWarpSize && is_idle_warp) return;
        Row row;
        row.load(arguments_, sequence_.first + i, head_ * kShape.value_dim / Row::kWidth,
                 i < sequence_.tokens);
        row.finish(arguments_);
      }
    }
  }

  __forceinline__ void save_windows(bool with_keys) const {
    for (int pair = (with_keys ? 0 : kKeys) + kStepThreads - 1 - threadIdx.x;
         kHistory > 0 && pair < kChannels / 2; pair += kStepThreads) {
      const auto save = [&](int slot, int tokens) {
#pragma unroll
        for (int age = 0; age < kHistory; ++age) {
          *reinterpret_cast<uint32_t*>(arguments_.conv.state(slot).at(age, column_of(2 * pair))) =
              shared().inputs[tokens + age][pair];
        }
      };
      save(sequence_.slot, sequence_.tokens);
#pragma unroll 1
      for (int i = 0; batch_.snapshot_slots != nullptr && i < sequence_.tokens; ++i)
        if (shared().snapshots[i] != kNoSlot) save(shared().snapshots[i], i + 1);
    }
  }

  void write_zeros() const {
    constexpr int kVectors = kShape.value_dim / 8;
    for (int at = threadIdx.x; at < sequence_.tokens * kVectors; at += kStepThreads) {
      *reinterpret_cast<uint4*>(arguments_.output.at(
          sequence_.first + at / kVectors, head_ * kShape.value_dim + at % kVectors * 8)) = {};
    }
  }

  const Arguments& arguments_;
  const Batch& batch_;
  int head_ = blockIdx.x;
  int index_ = blockIdx.y;
  Sequence sequence_;
  StateRows<kShape, State> state_;
};

}  // namespace sluice::device::recurrent
