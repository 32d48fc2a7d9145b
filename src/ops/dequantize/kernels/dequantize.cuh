#pragma once

// A thread keeps to one piece of the columns, and walks down the rows.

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
    if (kFormat != StoredFormat::INT4) source_.group_index = nullptr;
    if (kFormat <= StoredFormat::F32) source_.scale_type = ScaleType::None;
    if (kFormat == StoredFormat::FP8Block) source_.block_columns = 128;
    if (kFormat == StoredFormat::NVFP4) {
      source_.scale_type = ScaleType::E4M3;
      source_.block_columns = 16;
    } else if (kFormat == StoredFormat::MXFP4 || kFormat == StoredFormat::MXFP8) {
      source_.scale_type = ScaleType::E8M0;
      source_.block_columns = 32;
    } else {
      source_.swizzled = false;
    }
  }

  void run() {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int k = (blockIdx.x * blockDim.x + threadIdx.x) * kPiece;
    if (k >= source_.k) return;
    source_.global_value = source_.stored_global();
    source_.global_scale = nullptr;
    const int first = blockIdx.y * blockDim.y + threadIdx.y;
    const int stride = gridDim.y * blockDim.y;
    if (arguments_.by_pieces && k + kPiece <= source_.k) {
      convert_pieces(first, stride, k);
    } else {
      for (int row = first; row < arguments_.rows; row += stride) convert_elements(row, k);
    }
  }

 private:
  using Storage = typename Output::Storage;
  static constexpr int kBits = code_bits(kFormat);
  static constexpr int kOutputBits = 8 * sizeof(Storage);
  /// Rows whose loads are in flight together.
  static constexpr int kDepth = kBits == 32 ? 2 : 4;

  /// Negative for an id that is no row.
  [[nodiscard]] int source_row(int row) const {
    if (arguments_.ids == nullptr) return row;
    const uint64_t id = arguments_.wide_ids ? static_cast<const uint64_t*>(arguments_.ids)[row]
                                            : static_cast<const uint32_t*>(arguments_.ids)[row];
    return id < source_.n ? static_cast<int>(id) : -1;
  }

  [[nodiscard]] Storage* output(int row, int k) const {
    return reinterpret_cast<Storage*>(arguments_.output + row * arguments_.output_pitch) + k;
  }

  void convert_elements(int row, int k) const {
    const int from = source_row(row);
    for (int i = k; i < min(k + kPiece, source_.k); ++i) {
      *output(row, i) = Output::from_float(from < 0 ? 0 : source_.value(from, i));
    }
  }

  void convert_pieces(int first, int stride, int k) const {
    const int group = source_.group(k);
    for (; first < arguments_.rows; first += kDepth * stride) {
      Piece<kBits> codes[kDepth] = {};
      float scales[kDepth] = {};
      int zeros[kDepth] = {};
      bool found[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int row = first + i * stride;
        const int from = row < arguments_.rows ? source_row(row) : -1;
        found[i] = from >= 0;
        if (!found[i]) continue;
        codes[i] = reinterpret_cast<const Piece<kBits>*>(source_.codes +
                                                         from * source_.code_pitch)[k / kPiece];
        scales[i] = source_.group_scale(from, group);
        if (kFormat == StoredFormat::INT4) zeros[i] = source_.group_zero(from, group);
      }
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int row = first + i * stride;
        if (row >= arguments_.rows) break;
        *reinterpret_cast<Piece<kOutputBits>*>(output(row, k)) =
            convert(codes[i], zeros[i], found[i] ? source_.step(scales[i]) : 0);
      }
    }
  }

  [[nodiscard]] Piece<kOutputBits> convert(const Piece<kBits>& codes, int zero, float step) const {
    Piece<kOutputBits> result;
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      float2 pair = kBits == 8 ? e4m3_pair_to_float(codes.at(i))
                               : float2{source_.widen(codes.at(i)), source_.widen(codes.at(i + 1))};
      if (kFormat == StoredFormat::INT4) pair = {pair.x - zero, pair.y - zero};
      const auto bits = Output::pair(pair.x * step, pair.y * step);
      memcpy(result.words + i * kOutputBits / 32, &bits, sizeof(bits));
    }
    return result;
  }

  const DequantizeArguments& arguments_;
  StoredMatrix source_;
};

}  // namespace sluice::device
