#pragma once

// A MatrixView as kernels see it. Read by the host and by kernels.

#include "device/integers.cuh"
#include "formats/format_table.cuh"
#ifdef __CUDACC_RTC__
#include "weights/stored/kernels/small_floats.cuh"
#endif

namespace sluice::device {

/// It has the values of Int4Layout.
enum class StoredInt4 : uint8_t { CompressedTensors, AWQ, GPTQ, GPTQv2 };

enum class ScaleType : uint8_t { None, F32, BF16, F16, E4M3, E8M0 };

/// Where scale (row, column) of `columns` a row lies in the 128x4 layout.
constexpr int64_t swizzled_scale_offset(uint32_t row, uint32_t column, uint32_t columns) {
  return (int64_t{row / 128} * ((columns + 3) / 4) + column / 4) * 512 +
         (row % 32 * 16 + row % 128 / 32 * 4 + column % 4);
}

/// No part needs alignment. Accessors take a row below n and a column below k.
struct StoredMatrix {
  const uint8_t* codes;
  const uint8_t* scales;
  const uint8_t* zeros;         ///< Null for 8.
  const uint8_t* group_index;   ///< Null for k / block_columns.
  const uint8_t* global_scale;  ///< Null for `global_value`.
  // In bytes. Codes and zeros are as stored, but a row of scales is always one along N.
  int64_t code_pitch;
  int64_t zero_pitch;
  int64_t scale_row_pitch;
  int64_t scale_column_pitch;
  int n;
  int k;
  int block_row_shift;  ///< 2^this rows share a scale: 0, 7, or 31 for all.
  int block_columns;    ///< So many columns share a scale.
  int scale_columns;
  float global_value;
  StoredFormat format;
  StoredInt4 int4_layout;
  ScaleType scale_type;
  bool swizzled;
  bool global_divides;

#ifdef __CUDACC_RTC__
  /// The raw bits of an element.
  [[nodiscard]] uint32_t code(int row, int k) const {
    if (format_has<CodeType::Int4>(format) && int4_layout != StoredInt4::CompressedTensors) {
      if (int4_layout == StoredInt4::AWQ) return nibble(codes + k * code_pitch, awq_position(row));
      return nibble(codes + k / 8 * code_pitch + int64_t{row} * 4, k % 8);
    }
    const uint8_t* start = codes + row * code_pitch;
    switch (code_bits(format)) {
      case 4: return nibble(start, k);
      case 8: return start[k];
      case 16: return load<uint16_t>(start + int64_t{k} * 2);
      default: return load<uint32_t>(start + int64_t{k} * 4);
    }
  }

  /// Its inverse. Any threads may store any elements at once.
  void store_code(int row, int k, uint32_t code) const {
    const int bits = code_bits(format);
    int64_t position = row * code_pitch * 8 + int64_t{k} * bits;
    if (format_has<CodeType::Int4>(format) && int4_layout != StoredInt4::CompressedTensors) {
      position = int4_layout == StoredInt4::AWQ
                     ? k * code_pitch * 8 + int64_t{awq_position(row)} * 4
                     : k / 8 * code_pitch * 8 + int64_t{row} * 32 + k % 8 * 4;
    }
    auto* const byte = const_cast<uint8_t*>(codes) + position / 8;
    for (int i = 0; i < bits / 8; ++i) byte[i] = code >> 8 * i;
    if (bits != 4) return;
    const int within = reinterpret_cast<uint64_t>(byte) % 4;
    auto* const word = reinterpret_cast<uint32_t*>(byte - within);
    atomicAnd(word, ~(15U << (8 * within + position % 8)));
    atomicOr(word, code << (8 * within + position % 8));
  }

  /// The column of scales and zeros that column k uses; -1 if group_index names none.
  [[nodiscard]] int group(uint32_t k) const {
    if (group_index == nullptr) return k / block_columns;
    const auto index = load<uint32_t>(group_index + int64_t{k} * 4);
    return index < scale_columns ? static_cast<int>(index) : -1;
  }

  /// For one-byte scales.
  [[nodiscard]] uint32_t scale_byte(int row, int k) const { return *scale_address(row, group(k)); }

  /// Without the global scale. 1 for a plain matrix.
  [[nodiscard]] float scale(int row, int k) const { return group_scale(row, group(k)); }
  [[nodiscard]] float group_scale(int row, int group) const {
    if (scale_type == ScaleType::None) return 1;
    if (group < 0) return quiet_nan();
    uint32_t bits = 0;
    const uint8_t* address = scale_address(row, group);
#pragma unroll
    for (int i = 0; i < 4; ++i) bits |= i < scale_size() ? uint32_t{address[i]} << 8 * i : 0;
    return widen_scale(bits);
  }

  /// In bytes.
  [[nodiscard]] int scale_size() const {
    return scale_type == ScaleType::F32 ? 4 : scale_type <= ScaleType::F16 ? 2 : 1;
  }
  [[nodiscard]] float widen_scale(uint32_t bits) const {
    switch (scale_type) {
      case ScaleType::None: return 1;
      case ScaleType::F32: return __uint_as_float(bits);
      case ScaleType::BF16: return BF16::to_float(bits);
      case ScaleType::F16: return F16::to_float(bits);
      case ScaleType::E4M3: return e4m3_to_float(bits);
      default: return e8m0_to_float(bits);
    }
  }

  /// For INT4: 0 to 15.
  [[nodiscard]] int zero(int row, int k) const { return group_zero(row, group(k)); }
  [[nodiscard]] int group_zero(int row, int group) const {
    if (zeros == nullptr || group < 0) return 8;
    if (int4_layout == StoredInt4::CompressedTensors) {
      return nibble(zeros + row / 8 * zero_pitch + int64_t{group} * 4, row % 8);
    }
    const uint8_t* words = zeros + group * zero_pitch;
    if (int4_layout == StoredInt4::GPTQ) {
      // The ones were taken from the whole word, so a zero of 0 borrowed from the next nibble.
      const uint32_t word = load<uint32_t>(words + row / 8 * 4) + 0x11111111U;
      return static_cast<int>(word >> row % 8 * 4 & 15);
    }
    return nibble(words, int4_layout == StoredInt4::AWQ ? awq_position(row) : row);
  }

  /// The global scale as it is stored, a factor or a divisor.
  [[nodiscard]] float stored_global() const {
    return global_scale == nullptr ? global_value : load<float>(global_scale);
  }
  /// The global scale as a factor.
  [[nodiscard]] double global() const {
    return global_divides ? 1 / double{stored_global()} : stored_global();
  }
  /// What a code of 1 stands for under this scale.
  [[nodiscard]] float step(float scale) const {
    return global_divides ? __fdiv_rn(scale, stored_global()) : __fmul_rn(scale, stored_global());
  }

  /// The number that a code stands for, before its zero and its scales.
  template <CodeType kCode>
  static float widen(uint32_t code) {
    // Not a switch, in which NVRTC would not notice a missing case.
    if constexpr (kCode == CodeType::BF16) {
      return BF16::to_float(code);
    } else if constexpr (kCode == CodeType::F16) {
      return F16::to_float(code);
    } else if constexpr (kCode == CodeType::F32) {
      return __uint_as_float(code);
    } else if constexpr (kCode == CodeType::E4M3) {
      return e4m3_to_float(code);
    } else if constexpr (kCode == CodeType::E2M1) {
      return e2m1_to_float(code);
    } else {
      static_assert(kCode == CodeType::Int4);
      return code & 15;
    }
  }

  /// With all its scales, rounded as the host's dequantize() does.
  template <CodeType kCode>
  [[nodiscard]] float value(int row, int k) const {
    const float number = widen<kCode>(code(row, k));
    return __fmul_rn(kCode == CodeType::Int4 ? number - zero(row, k) : number, step(scale(row, k)));
  }

  [[nodiscard]] const uint8_t* scale_address(int row, int group) const {
    if (swizzled) return scales + swizzled_scale_offset(row, group, scale_columns);
    return scales + (row >> block_row_shift) * scale_row_pitch + group * scale_column_pitch;
  }

 private:
  template <class T>
  static T load(const uint8_t* address) {
    T value;
    memcpy(&value, address, sizeof(T));
    return value;
  }
  static uint32_t nibble(const uint8_t* bytes, uint32_t index) {
    return bytes[index / 2] >> index % 2 * 4 & 15;
  }
  static int awq_position(int row) { return row / 8 * 8 + row % 8 / 2 + row % 2 * 4; }
#endif
};

}  // namespace sluice::device
