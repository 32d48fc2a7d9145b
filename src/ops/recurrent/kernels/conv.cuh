#pragma once

// A block has one span. A thread slides a window of inputs down it, for four channels.

#include "device/unroll.cuh"
#include "ops/recurrent/kernels/gates.cuh"
#include "ops/recurrent/kernels/spans.cuh"

namespace sluice::device::recurrent {

/// The weights of two channels.
template <int kWidth>
struct Filter {
  uint32_t weight_bits[2 * kWidth];
  uint32_t bias_bits[2];
  float weights[2 * kWidth];
  float2 bias;

  __forceinline__ void load(const Conv& conv, int channel) {
    conv.weight.load(weight_bits, channel, 0,
                     [&](int i) { return i / kWidth * conv.weight.stride + i % kWidth; });
    bias_bits[0] = conv.bias.bits(0, channel), bias_bits[1] = conv.bias.bits(0, channel + 1);
  }
  __forceinline__ void convert(const Conv& conv) {
    conv.weight.convert(weights, weight_bits);
    bias = {conv.bias.value(bias_bits[0]), conv.bias.value(bias_bits[1])};
  }

  /// Of kWidth inputs, oldest first.
  template <class Element, bool kSilu>
  [[nodiscard]] float2 apply(const uint32_t* inputs) const {
    float2 sum = bias;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float2 input = unpack<Element>(inputs[i]);
      sum = {fmaf(weights[i], input.x, sum.x), fmaf(weights[kWidth + i], input.y, sum.y)};
    }
    return kSilu ? float2{silu(sum.x), silu(sum.y)} : sum;
  }
};

/// With a width of 0, it passes the input on.
template <>
struct Filter<0> {
  void load(const Conv& /*conv*/, int /*channel*/) {}
  void convert(const Conv& /*conv*/) {}
  template <class Element, bool kSilu>
  [[nodiscard]] float2 apply(const uint32_t* inputs) const {
    return unpack<Element>(inputs[0]);
  }
};

/// kWithin a RecurrentPlan, it has only the live, long sequences, writes bf16 and reports nothing.
template <class Element, int kWidth, bool kSilu, bool kWithin>
struct Convolution {
  static constexpr int kHistory = kWidth > 0 ? kWidth - 1 : 0;
  static constexpr int kInFlight = 8;
  using Output = Choose<kWithin, BF16, Element>;

  const ConvArguments& arguments;
  int channel = (blockIdx.y * kConvThreads + threadIdx.x) * kConvChannels;
  /// The others repeat channel 0, to stay with their warp, and write nothing.
  bool writes = channel < arguments.channels;
  uint32_t window[2][kHistory + kInFlight];

  __forceinline__ void run() {
    if (!writes) channel = 0;
    pdl_launch_and_wait();
    const Batch& batch = arguments.batch;
    const bool reports = !kWithin && blockIdx.y == 0 && threadIdx.x < kWarpSize;
    if (reports && blockIdx.x < batch.size) is_live(batch, blockIdx.x, batch[blockIdx.x], true);
    const Span span = find_span(batch, blockIdx.x, kWithin ? kMostSteps : 0);
    if (!span.is_live) {
      for (int token = span.first; !kWithin && token < span.end; ++token)
        store(arguments.output, token, {0, 0});
      return;
    }
    Filter<kWidth> filters[2];
    filters[0].load(arguments.conv, channel);
    filters[1].load(arguments.conv, channel + 2);
    const Sequence& sequence = span.sequence;
    fill_window(sequence, span.first);
#pragma unroll
    for (auto& filter : filters) filter.convert(arguments.conv);
    for (Chunks chunk(batch, span.first, span.end); chunk.next();) {
      convolve(filters, chunk.first, chunk.last());
      if (kHistory == 0 || !chunk.has_snapshot()) continue;
      const int slot = checked_snapshot(batch, span.index, chunk.last(), reports);
      if (slot != kNoSlot) save_window(slot);
    }
    // The thread that has read the state is the one to replace it.
    if (span.first != sequence.first) return;
    if (sequence.tokens > kSpan) fill_window(sequence, sequence.first + sequence.tokens);
    save_window(sequence.slot);
  }

 private:
  [[nodiscard]] uint2 load(const Rows& rows, int row) const {
    return *reinterpret_cast<const uint2*>(rows.at(row, channel));
  }
  void store(const Rows& rows, int row, uint2 words) const {
    if (writes) *reinterpret_cast<uint2*>(rows.at(row, channel)) = words;
  }
  void put(int place, uint2 words) { window[0][place] = words.x, window[1][place] = words.y; }

  [[nodiscard]] uint2 input_of(int token) const {
    const uint2 input = load(arguments.input, token);
    if (kWithin || arguments.input_gate.data == nullptr) return input;
    const uint2 gate = load(arguments.input_gate, token);
    return {Element::multiply(input.x, gate.x), Element::multiply(input.y, gate.y)};
  }

  /// With what comes before the first token, or before one that is at least a span later.
  __forceinline__ void fill_window(const Sequence& sequence, int token) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      put(i, token > sequence.first        ? input_of(token - kHistory + i)
             : sequence.initial != kNoSlot ? load(arguments.conv.state(sequence.initial), i)
                                           : uint2{0, 0});
    }
  }
  __forceinline__ void save_window(int slot) const {
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
      store(arguments.conv.state(slot), i, {window[0][i], window[1][i]});
  }

  __forceinline__ void convolve(const Filter<kWidth> (&filters)[2], int token, int last) {
#pragma unroll 1
    for (; token + kInFlight - 1 <= last; token += kInFlight) slide<kInFlight>(filters, token);
#pragma unroll 1
    for (; token <= last; ++token) slide<1>(filters, token);
  }

  template <int kTokens>
  __forceinline__ void slide(const Filter<kWidth> (&filters)[2], int token) {
    const bool has_gate = !kWithin && arguments.output_gate.data != nullptr;
    uint2 gates[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      put(kHistory + i, input_of(token + i));
      gates[i] = has_gate ? load(arguments.output_gate, token + i) : uint2{0, 0};
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const auto finish = [&](int half, uint32_t word) {
        const float2 sum = filters[half].template apply<Element, kSilu>(window[half] + i);
        const float2 gate = has_gate ? unpack<Element>(word) : float2{1, 1};
        return Output::pair(sum.x * gate.x, sum.y * gate.y);
      };
      store(arguments.output, token + i, {finish(0, gates[i].x), finish(1, gates[i].y)});
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) put(i, {window[0][i + kTokens], window[1][i + kTokens]});
  }
};

}  // namespace sluice::device::recurrent
