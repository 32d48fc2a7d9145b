#pragma once

#include "weights/stored/kernels/fragments.cuh"
#include "weights/stored/kernels/stored_matrix.cuh"

namespace sluice::device {

/// The base of a kernel that dequantises a stored matrix of one format, a fragment at a time.
template <StoredFormat kFormat, class Output>
struct FragmentReader {
  static constexpr CodeType kCode = format_traits(kFormat).code;
  static constexpr Scaling kScaling = format_traits(kFormat).scaling;
  static constexpr int kBlock = format_traits(kFormat).block;
  static constexpr int kBits = code_bits(kFormat);
  static constexpr int kOutputBits = 8 * sizeof(typename Output::Storage);

  explicit FragmentReader(const StoredMatrix& source) : source_(source) {
    // What the format implies becomes constants.
    source_.format = kFormat;
    if (kScaling != Scaling::Group) source_.group_index = source_.zeros = nullptr;
    if (kScaling == Scaling::None) source_.scale_type = ScaleType::None;
    if (kScaling == Scaling::NV) source_.scale_type = ScaleType::E4M3;
    if (kScaling == Scaling::MX) source_.scale_type = ScaleType::E8M0;
    if (kScaling != Scaling::NV && kScaling != Scaling::MX) source_.swizzled = false;
    if (kBlock > 1) source_.block_columns = kBlock;
  }

  /// After the PDL wait.
  void read_global_scale() {
    source_.global_value = source_.stored_global();
    source_.global_scale = nullptr;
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

  StoredMatrix source_;
};

}  // namespace sluice::device
