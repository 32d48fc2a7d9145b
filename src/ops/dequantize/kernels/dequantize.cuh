#pragma once

// A thread keeps to one fragment of the columns, and walks down the rows.

#include "device/sync.cuh"
#include "ops/dequantize/kernels/arguments.cuh"

namespace sluice::device {

template <StoredFormat kFormat, class Output>
class Dequantizer {
 public:
  explicit Dequantizer(const DequantizeArguments& arguments)
      : arguments_(arguments), source_(arguments.source) {
    // What the format implies becomes constants.
    source_.format = kFormat;
    if (kScaling != Scaling::Group) source_.group_index = source_.zeros = nullptr;
    if (kScaling == Scaling::None) source_.scale_type = ScaleType::None;
    if (kScaling == Scaling::NV) source_.scale_type = ScaleType::E4M3;
    if (kScaling == Scaling::MX) source_.scale_type = ScaleType::E8M0;
    if (kScaling != Scaling::NV && kScaling != Scaling::MX) source_.swizzled = false;
    if (kBlock > 1) source_.block_columns = kBlock;
  }

  void run() {
    pdl_launch_and_wait();
    const uint32_t k = (blockIdx.x * blockDim.x + threadIdx.x) * kFragmentSize;
    if (k >= source_.k) return;
    source_.global_value = source_.stored_global();
    source_.global_scale = nullptr;
    const int first = blockIdx.y * blockDim.y + threadIdx.y;
    const int stride = gridDim.y * blockDim.y;
    if (arguments_.by_fragments && k + kFragmentSize <= source_.k) {
      convert_fragments(first, stride, k);
    } else {
      for (int row = first; row < arguments_.rows; row += stride) convert_elements(row, k);
    }
  }

 private:
  using Storage = typename Output::Storage;
  static constexpr CodeType kCode = format_traits(kFormat).code;
  static constexpr Scaling kScaling = format_traits(kFormat).scaling;
  static constexpr int kBlock = format_traits(kFormat).block;
  static constexpr int kBits = code_bits(kFormat);
  static constexpr int kOutputBits = 8 * sizeof(Storage);
  /// Rows whose loads are in flight together.
  static constexpr int kDepth = kBits == 32 ? 2 : 4;

  /// Turns rows of the output into those of the source: negative for an id that is no row.
  template <int kCount>
  void look_up(int (&rows)[kCount]) const {
    if (arguments_.ids == nullptr) return;
    const auto through = [&](const auto* ids) {
      bool is_bad = false;
#pragma unroll
      for (int& row : rows) {
        const auto id = ids[row];
        row = id < source_.n ? static_cast<int>(id) : -1;
        is_bad |= row < 0 && ~id != 0;
      }
      if (is_bad && threadIdx.x == 0) report(arguments_.status, Fault::RowIndex);
    };
    if (arguments_.wide_ids) return through(static_cast<const uint64_t*>(arguments_.ids));
    through(static_cast<const uint32_t*>(arguments_.ids));
  }

  /// For aligned scales.
  void load_scales(const int (&rows)[kDepth], int group, uint32_t (&bits)[kDepth]) const {
    const auto load = [&](auto element) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const uint8_t* address = source_.scale_address(max(rows[i], 0), group);
        bits[i] = *reinterpret_cast<const decltype(element)*>(address);
      }
    };
    if (source_.scale_size() == 4) return load(uint32_t{});
    if (source_.scale_size() == 2) return load(uint16_t{});
    load(uint8_t{});
  }

  [[nodiscard]] Storage* output(int row, int k) const {
    return reinterpret_cast<Storage*>(arguments_.output + row * arguments_.output_pitch) + k;
  }

  void convert_elements(int row, int k) const {
    int from[] = {row};
    look_up(from);
    for (int i = k; i < min(k + kFragmentSize, source_.k); ++i) {
      *output(row, i) = Output::from_float(from[0] < 0 ? 0 : source_.value<kCode>(from[0], i));
    }
  }

  void convert_fragments(int first, int stride, uint32_t k) const {
    const int group = source_.group(k);
    for (; first < arguments_.rows; first += kDepth * stride) {
      // No load is used before all are under way. Row 0 stands in for rows that are none.
      int sources[kDepth];
      Fragment<kBits> codes[kDepth];
      uint32_t scales[kDepth] = {};
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        sources[i] = first + i * stride < arguments_.rows ? first + i * stride : first;
      }
      look_up(sources);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const uint8_t* start = source_.codes + max(sources[i], 0) * source_.code_pitch;
        codes[i] = reinterpret_cast<const Fragment<kBits>*>(start)[k / kFragmentSize];
      }
      if (source_.scale_type != ScaleType::None) load_scales(sources, group, scales);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int row = first + i * stride;
        if (row >= arguments_.rows) break;
        const int zero = source_.group_zero(max(sources[i], 0), group);
        Fragment<kOutputBits> values =
            convert(codes[i], zero, source_.step(source_.widen_scale(scales[i])));
        if (sources[i] < 0) values = {};
        *reinterpret_cast<Fragment<kOutputBits>*>(output(row, k)) = values;
      }
    }
  }

  [[nodiscard]] Fragment<kOutputBits> convert(const Fragment<kBits>& codes, int zero,
                                              float step) const {
    Fragment<kOutputBits> result;
#pragma unroll
    for (int i = 0; i < kFragmentSize; i += 2) {
      float2 pair = kCode == CodeType::E4M3 ? e4m3_pair_to_float(codes.at(i))
                                            : float2{source_.widen<kCode>(codes.at(i)),
                                                     source_.widen<kCode>(codes.at(i + 1))};
      if (kScaling == Scaling::Group) pair = {pair.x - zero, pair.y - zero};
      const auto bits = Output::pair(pair.x * step, pair.y * step);
      memcpy(result.words + i * kOutputBits / 32, &bits, sizeof(bits));
    }
    return result;
  }

  const DequantizeArguments& arguments_;
  StoredMatrix source_;
};

}  // namespace sluice::device
