#pragma once

// The whole layer for a short sequence. A block has one head, whose state it reads once and
// writes once.
//
// The heads of a key head share the convolution's state for queries and keys, and may share a
// norm. Each block counts itself in, and the last one does what is shared.
//
// With kSplit, for batches that leave SMs idle, a head has a cluster with a block for each round of
// its state. The others send their outputs to the first, which does all that follows.

#include "device/copy.cuh"
#include "device/grid_sync.cuh"
#include "ops/recurrent/kernels/conv.cuh"
#include "ops/recurrent/kernels/norm.cuh"
#include "ops/recurrent/kernels/state_rows.cuh"

namespace sluice::device::recurrent {

template <Shape kShape, class Element, class State, bool kTma, bool kSplit>
class Step {
 public:
  explicit Step(const Arguments& arguments) : arguments_(arguments), batch_(arguments.batch) {}

  __forceinline__ void run() {
    if (!kSplit) pdl_launch_dependents();
    Round::set_up();
    if (kGathers && threadIdx.x == 0) gathered().init(1), fence_barrier_init();
    if (index_ * arguments_.heads < arguments_.wave) prefetch_weights(), prefetch_state();
    pdl_wait();
    // Any sooner, the next GEMM's early loads would delay the state of a small batch.
    if (kSplit) pdl_launch_dependents();
    sequence_ = batch_[index_];
    const bool is_short = sequence_.uses_slots() && sequence_.tokens <= kMostSteps;
    // The reads start before the checks end, so they trust no slot.
    if (is_short) request(first_round());
    const bool is_live = batch_.is_live(index_, sequence_, by_thread(), head_ == 0);
    if (is_short) stage();
    if (__syncthreads_or(!is_live)) {
      if (is_short) Round::wait(0);
      return write_zeros();
    }
    if (!is_short) return;
    // Past this, all of the cluster's blocks have read the convolution's state.
    if constexpr (kSplit) arrive_at_cluster(), wait_for_cluster();
    if (batch_.snapshot_slots != nullptr) check_snapshots();

    uint32_t arrivals = kShape.group - 1;
    if (kShares && !kSharesNorm && threadIdx.x == 0 && first_round() == 0)
      arrivals = atomicInc(counter(), arrivals);
    step_through();
    if constexpr (kGathers) gather_outputs();
    if (first_round() > 0) return;
    if constexpr (kSharesNorm) {
      __syncthreads();
      if (threadIdx.x == 0 && !arrives_last(counter(), kShape.group)) arrivals = 0;
      state_.store(arguments_, sequence_.slot, head_);  // The count would have waited for it.
    }
    const bool is_last = __syncthreads_or(threadIdx.x == 0 && arrivals == kShape.group - 1);
    if constexpr (kSharesNorm) {
      if (is_last) normalize_group();
    } else if constexpr (kShape.norm != Norm::Off) {
      normalize_head();
    }
    save_windows(is_last);
  }

 private:
  static constexpr int kKeys = kShape.key_dim;
  static constexpr int kChannels = 2 * kKeys + kShape.value_dim;
  static constexpr int kHistory = kShape.conv_width > 0 ? kShape.conv_width - 1 : 0;
  static constexpr bool kSharesNorm = kShape.norm == Norm::AfterSilu;
  static constexpr bool kShares = kShape.group > 1 && kHistory > 0;
  static constexpr bool kGathers = kSplit && kShape.norm != Norm::Off;
  static_assert(!kSplit || !kSharesNorm);
  static constexpr int kDecays = StagedToken<kShape>::kDecays;

  using Round = StateRows<kShape, State, kTma>;
  using Columns = NormColumns<kShape, Element>;

  struct Shared {
    StagedToken<kShape> tokens[kMostSteps];
    alignas(16) uint16_t outputs[kMostSteps][kShape.value_dim];  ///< For a norm of the head alone.
    /// The convolution's old state and then the new inputs, in pairs of channels.
    uint32_t inputs[kHistory + kMostSteps][kChannels / 2];
    int snapshots[kMostSteps];
    uint64_t gathered;
  };
  static Shared& shared() {
    __shared__ Shared storage;
    return storage;
  }

  static Barrier gathered() { return {shared_address(&shared().gathered)}; }
  static int first_round() { return kSplit ? blockIdx.x % kShape.rounds() : 0; }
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

  __forceinline__ void prefetch_weights() const {
    const auto ask = [](const Floats& values, int row, int column) {
      if (values.data != nullptr) prefetch_to_l2(values.address(row, column));
    };
    const int own = 8 * threadIdx.x;
    if (own >= kChannels) return;
    ask(arguments_.gates.a_log, 0, head_);
    ask(arguments_.gates.dt_bias, 0, head_ * kDecays + own % kDecays);
    ask(arguments_.skip, 0, head_);
    const int first_weight = kShape.norm == Norm::AfterSilu ? head_ * kShape.value_dim : 0;
    ask(arguments_.norm_weight, 0, first_weight + own % kShape.value_dim);
    ask(arguments_.conv.weight, column_of(own), 0);
    ask(arguments_.conv.weight, column_of(own) + 4, 0);
    ask(arguments_.conv.bias, 0, column_of(own));
  }

  /// Before the wait, the slot is only a guess.
  __forceinline__ void prefetch_state() const {
    const int slot = __ldcg(batch_.initial_slots + index_);
    if (!batch_.has(slot)) return;
    constexpr int kSectors = divide_up(kChannels, 16);
    const int at = kStepThreads - 1 - threadIdx.x;
    if (at < kHistory * kSectors)
      prefetch_to_l2(arguments_.conv.state(slot).at(at / kSectors, column_of(at % kSectors * 16)));
    Round::prefetch(arguments_, slot, head_, first_round(), kSplit ? 1 : kShape.rounds());
  }

  /// A pair of the head's channels, on its way through the convolution.
  struct Pair {
    int column;
    uint32_t window[kHistory + 1];
    Filter<kShape.conv_width> filter;
  };
  static uint32_t word(const uint16_t* at) { return *reinterpret_cast<const uint32_t*>(at); }

  __forceinline__ void request(int round) const {
    Round::request(arguments_, sequence_.initial, head_, round, batch_.has(sequence_.initial));
  }

  /// All loads start before any is used. The first threads have the inputs, and the last the gates.
  __forceinline__ void stage() const {
    const bool has_state = batch_.has(sequence_.initial);
    Pair pairs[divide_up(kChannels / 2, kStepThreads)];
    const auto for_own_pairs = [&](const auto& visit) {
      int at = threadIdx.x;
#pragma unroll
      for (Pair& pair : pairs) {
        if (at < kChannels / 2) visit(pair, at);
        at += kStepThreads;
      }
    };
    for_own_pairs([&](Pair& pair, int at) SLUICE_INLINE {
      pair.column = column_of(2 * at);
#pragma unroll
      for (int age = 0; age < kHistory; ++age) {
        pair.window[age] =
            has_state ? word(arguments_.conv.state(sequence_.initial).at(age, pair.column)) : 0;
      }
      pair.window[kHistory] = word(arguments_.input.at(sequence_.first, pair.column));
      pair.filter.load(arguments_.conv, pair.column);
    });
    const auto gate_at = [&](int at) {
      return Gate<kShape>::load(arguments_.gates, sequence_.first + at / kDecays, head_,
                                at % kDecays);
    };
    int at = kStepThreads - 1 - threadIdx.x;
    const int gates = sequence_.tokens * kDecays;
    const Gate<kShape> gate = gate_at(min(at, gates - 1));
    if (kShape.norm != Norm::Off && !kSharesNorm && 16 * threadIdx.x < kShape.value_dim) {
      // The norm's loads would otherwise wait behind the state's stores.
      prefetch_to_l1(
          arguments_.gate.at(sequence_.first, head_ * kShape.value_dim + 16 * threadIdx.x));
      prefetch_to_l1(arguments_.norm_weight.address(0, 16 * threadIdx.x));
    }
    const uint32_t skip = kShape.is_delta() ? 0 : arguments_.skip.bits(0, head_);

    for_own_pairs([&](Pair& pair, int at) SLUICE_INLINE { convolve(pair, at); });
    const auto stage_gate = [&](const Gate<kShape>& own) SLUICE_INLINE {
      StagedToken<kShape>& staged = shared().tokens[at / kDecays];
      staged.losses[at % kDecays] = expm1f(own.log_decay());
      if (at % kDecays == 0) staged.beta = own.beta(), staged.skip = arguments_.skip.value(skip);
    };
    if (at < gates) stage_gate(gate);
#pragma unroll 1
    while (kShape.is_kda() && (at += kStepThreads) < gates) stage_gate(gate_at(at));
  }

  __forceinline__ void convolve(Pair& pair, int at) const {
    pair.filter.convert(arguments_.conv);
#pragma unroll
    for (int age = 0; age < kHistory; ++age) shared().inputs[age][at] = pair.window[age];
#pragma unroll 1
    for (int i = 0;;) {
      shared().inputs[kHistory + i][at] = pair.window[kHistory];
      reinterpret_cast<float2*>(shared().tokens[i].channels)[at] =
          pair.filter.template apply<Element, true>(pair.window);
      if (++i == sequence_.tokens) break;
#pragma unroll
      for (int age = 0; age < kHistory; ++age) pair.window[age] = pair.window[age + 1];
      pair.window[kHistory] = word(arguments_.input.at(sequence_.first + i, pair.column));
    }
  }

  __forceinline__ void check_snapshots() const {
#pragma unroll 1
    for (int i = 0; i < sequence_.tokens; ++i) {
      const int token = sequence_.first + i, slot = batch_.snapshot_slots[token];
      const bool may = slot != kNoSlot && !__syncthreads_or(!batch_.may_snapshot(
                                              index_, token, by_thread(), head_ == 0));
      if (threadIdx.x == 0) shared().snapshots[i] = may ? slot : kNoSlot;
    }
    __syncthreads();
  }

  /// With a shared norm, it leaves the last round to be stored.
  __forceinline__ void step_through() {
#pragma unroll 1
    for (int done = 0; done < (kSplit ? 1 : kShape.rounds()); ++done) {
      const bool has_next = !kSplit && done + 1 < kShape.rounds();
      Round::wait(done);
      state_.take(first_round() + done, batch_.has(sequence_.initial));
      if (has_next) Round::finish_reads(), request(done + 1);
#pragma unroll 1
      for (int i = 0; i < sequence_.tokens; ++i) {
        state_.advance(shared().tokens[i], arguments_.scale, [&](int row, float value) {
          using Output = Choose<kShape.norm == Norm::Off, Element, BF16>;
          *(kShape.norm == Norm::Off || kSharesNorm
                ? arguments_.output.at(sequence_.first + i, head_ * kShape.value_dim + row)
                : &shared().outputs[i][row]) = Output::from_float(value);
        });
        if (batch_.snapshot_slots != nullptr && shared().snapshots[i] != kNoSlot)
          state_.store(arguments_, shared().snapshots[i], head_);
      }
      if (!kSharesNorm || has_next) state_.store(arguments_, sequence_.slot, head_);
    }
  }

  __forceinline__ void gather_outputs() const {
    constexpr int kRows = kShape.round_rows();
    if (first_round() == 0) {
      if (threadIdx.x == 0)
        gathered().arrive_expecting(sequence_.tokens * (kShape.value_dim - kRows) * 2);
      return gathered().wait(0);
    }
    __syncthreads();
    const int token = threadIdx.x / (kRows / 8);
    const int row = first_round() * kRows + threadIdx.x % (kRows / 8) * 8;
    if (token >= sequence_.tokens || row >= kShape.value_dim) return;
    const uint16_t* const own = &shared().outputs[token][row];
    const float4 words = *reinterpret_cast<const float4*>(own);
    store_to_cluster_block(0, shared_address(own), gathered(), &words.x);
  }

  __forceinline__ void normalize_head() const {
    static_assert(Columns::kRowsAtOnce >= kMostSteps);
    if (threadIdx.x / kWarpSize * kWarpSize / Columns::kLanes >= sequence_.tokens) return;
    const int own = threadIdx.x / Columns::kLanes;
    Columns columns(arguments_, head_);
    columns.finish(columns.load(sequence_.first + own, own < sequence_.tokens,
                                shared().outputs[own % kMostSteps]));
  }

  __forceinline__ void normalize_group() const {
    Columns columns(arguments_, head_ / kShape.group);
#pragma unroll 1
    for (int first = 0; first < sequence_.tokens; first += Columns::kRowsAtOnce) {
      const int own = first + threadIdx.x / Columns::kLanes;
      columns.finish(columns.load(sequence_.first + own, own < sequence_.tokens));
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
  int head_ = blockIdx.x / (kSplit ? kShape.rounds() : 1);
  int index_ = blockIdx.y;
  Sequence sequence_;
  Round state_;
};

}  // namespace sluice::device::recurrent
