#include "formats/rounding.hpp"

#include <bit>
#include <cmath>
#include <limits>
#include <mutex>
#include <numeric>
#include <vector>

#include "formats/host_matrix.hpp"

// Every step is one correctly rounded f32 operation, in the order that compressed-tensors uses.
// Reordering them changes bits.

namespace sluice {
namespace {

constexpr int kChunk = 512;  // Values of a row that are handled at once, on the stack.
constexpr int32_t kInfinityBits = 0x7F800000;
constexpr float kLargestCode = 6;
constexpr float kLargestE4M3 = 448;
constexpr uint8_t kNanE4M3 = 0x7F;
constexpr float kFloatNan = std::numeric_limits<float>::quiet_NaN();

const std::vector<float>& f16_values() {
  static const std::vector<float> table = [] {
    std::vector<uint16_t> codes(1 << 16);
    std::iota(codes.begin(), codes.end(), 0);
    std::vector<double> values(codes.size());
    decode(DType::F16, codes.data(), values);
    return std::vector<float>(values.begin(), values.end());
  }();
  return table;
}

/// As decode(), but to f32 and fast enough to keep up with a disk.
void widen(DType dtype, const uint8_t* elements, std::span<float> values) {
  const auto half = [elements](size_t i) {
    uint16_t bits = 0;
    std::memcpy(&bits, elements + 2 * i, 2);
    return uint32_t{bits};
  };
  if (dtype == DType::BF16) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = std::bit_cast<float>(half(i) << 16);
  } else if (dtype == DType::F16) {
    const float* table = f16_values().data();
    for (size_t i = 0; i < values.size(); ++i) values[i] = table[half(i)];
  } else {
    std::memcpy(values.data(), elements, values.size_bytes());
  }
}

/// Magnitudes order as their bits do, with infinity and NaN on top.
template <bool kFiniteOnly>
int32_t largest_bits(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) {
    const int32_t bits = std::bit_cast<int32_t>(value) & 0x7FFFFFFF;
    largest = std::max(largest, kFiniteOnly && bits >= kInfinityBits ? 0 : bits);
  }
  return largest;
}

float largest_finite(std::span<const float> values) {
  return std::bit_cast<float>(largest_bits<true>(values));
}

/// Calls `visit(row, column, values)` for chunks of all rows. One thread takes all of a row.
template <class Visitor>
Magnitudes scan(const TensorView& plain, const Visitor& visit) {
  const int64_t k = plain.shape[1];
  const int64_t element_bytes = byte_size(plain.dtype, 1);
  int32_t largest = 0;
  int32_t finite = 0;
  std::mutex mutex;
  parallel_rows(plain.shape[0], k, [&](int64_t begin, int64_t end) {
    std::array<float, kChunk> buffer;
    int32_t largest_here = 0;
    int32_t finite_here = 0;
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t* elements = row_start(plain, row);
      for (int64_t column = 0; column < k; column += kChunk) {
        const std::span values(buffer.data(), std::min<int64_t>(kChunk, k - column));
        widen(plain.dtype, elements + column * element_bytes, values);
        const int32_t bits = largest_bits<false>(values);
        largest_here = std::max(largest_here, bits);
        finite_here =
            std::max(finite_here, bits < kInfinityBits ? bits : largest_bits<true>(values));
        visit(row, column, values);
      }
    }
    const std::scoped_lock lock(mutex);
    largest = std::max(largest, largest_here);
    finite = std::max(finite, finite_here);
  });
  return {std::bit_cast<float>(finite), std::bit_cast<float>(largest)};
}

/// Rounds to E2M1, ties to the even code, and packs pairs.
void pack_e2m1(std::span<const float> values, uint8_t* packed) {
  // Codes are 0.5 apart up to 2, 1 apart up to 4, then 2 apart, so the code is the least of three
  // lines. Adding 2^23 rounds each to an integer and leaves it in the low bits.
  constexpr float kRound = 0x1p23F;
  std::array<int32_t, kChunk> codes;
  for (size_t i = 0; i < values.size(); ++i) {
    const float m = std::abs(values[i]);
    const float code = std::min(std::min(m * 2 + kRound, m + (kRound + 2)),
                                std::min(m * 0.5F + (kRound + 4), kRound + 7));
    codes[i] = (std::bit_cast<int32_t>(code) & 7) | (std::bit_cast<int32_t>(values[i]) < 0 ? 8 : 0);
  }
  for (size_t i = 0; i < values.size() / 2; ++i) packed[i] = codes[2 * i] | codes[2 * i + 1] << 4;
}

/// Divides by `step` and rounds to E4M3, as encode() does but in f32 and in vectors.
void pack_e4m3(std::span<const float> values, float step, uint8_t* codes) {
  for (size_t i = 0; i < values.size(); ++i) {
    const auto quotient = std::bit_cast<int32_t>(values[i] / step);
    const int32_t magnitude = std::min(quotient & 0x7FFFFFFF, std::bit_cast<int32_t>(kLargestE4M3));
    // Adding 2^20 times the binade leaves a count of that binade's steps in the low bits.
    const int32_t binade = std::max(magnitude >> 23, 127 - 6);
    const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>((binade + 20) << 23);
    const int32_t code = (binade - (127 - 6)) * 8 + (std::bit_cast<int32_t>(sum) & 31);
    const int32_t is_nan = ((std::bit_cast<int32_t>(values[i]) & 0x7FFFFFFF) >= kInfinityBits) |
                           ((quotient & 0x7FFFFFFF) > kInfinityBits);
    codes[i] = (code | (quotient >> 24 & 0x80) | -is_nan) & (0xFF >> is_nan);
  }
}

/// A given scale that cannot be one makes every value NaN.
float read_tensor_scale(const TensorView& scale) {
  const float value = read_float(scale.dtype, scale.data);
  return value > 0 && std::isfinite(value) ? value : kFloatNan;
}

/// Writes the scale for FP8 values up to `largest`, and returns it as stored.
float write_fp8_scale(float largest, bool power_of_two, DType dtype, void* element) {
  // The limits keep it normal, and every decoded value finite in bf16.
  float scale = largest == 0 ? 0x1p-23F : std::clamp(largest / kLargestE4M3, 0x1p-126F, 0x1p119F);
  if (power_of_two) {
    scale = std::bit_cast<float>((std::bit_cast<int32_t>(scale) + 0x7FFFFF) & kInfinityBits);
  }
  const double wanted = dtype == DType::F16 ? std::min(scale, 0x1p15F) : scale;
  uint32_t bits = 0;
  encode(dtype, {&wanted, 1}, &bits);
  if (read_float(dtype, &bits) < wanted) ++bits;
  std::memcpy(element, &bits, byte_size(dtype, 1));
  return read_float(dtype, &bits);
}

Magnitudes round_to_fp8(const TensorView& plain, const MatrixView& result, bool has_tensor_scale,
                        bool power_of_two) {
  const ScaleGrid grid = scale_grid(result);
  // Calls `action(block, codes, values)` for the part of a chunk within each block.
  const auto by_block = [&](int64_t row, int64_t column, std::span<float> values, auto action) {
    for (int64_t first = 0; first < std::ssize(values); first += grid.block_columns) {
      action((column + first) / grid.block_columns, row_start(result.codes, row) + column + first,
             values.subspan(first, std::min(grid.block_columns, std::ssize(values) - first)));
    }
  };
  std::vector<float> steps(grid.rows * grid.columns);
  if (has_tensor_scale) {
    std::ranges::fill(steps, read_tensor_scale(result.scales));
  } else {
    std::vector<float> by_row(plain.shape[0] * grid.columns);
    scan(plain, [&](int64_t row, int64_t column, std::span<float> values) {
      by_block(row, column, values, [&](int64_t block, uint8_t*, std::span<float> part) {
        float& largest = by_row[row * grid.columns + block];
        largest = std::max(largest, largest_finite(part));
      });
    });
    for (int64_t i = 0; i < std::ssize(by_row); ++i) {
      float& largest = steps[i / grid.columns / grid.block_rows * grid.columns + i % grid.columns];
      largest = std::max(largest, by_row[i]);
    }
    for (int64_t i = 0; i < std::ssize(steps); ++i) {
      const int64_t offset = byte_size(grid.dtype, grid.offset(i / grid.columns, i % grid.columns));
      steps[i] = write_fp8_scale(steps[i], power_of_two, grid.dtype,
                                 static_cast<uint8_t*>(result.scales.data) + offset);
    }
  }
  return scan(plain, [&](int64_t row, int64_t column, std::span<float> values) {
    by_block(row, column, values, [&](int64_t block, uint8_t* codes, std::span<float> part) {
      pack_e4m3(part, steps[row / grid.block_rows * grid.columns + block], codes);
    });
  });
}

// A scale chooser takes each block's largest magnitude. It writes the block's scale byte, and puts
// the value that code 1.0 then stands for in place of the magnitude: NaN for a NaN scale.

void choose_nvfp4_scales(std::span<float> blocks, uint8_t* bytes, float global, bool divides) {
  constexpr uint8_t kInPlaceOfZero = 0x20;  // 0.125
  std::array<double, kChunk / 16> buffer;
  const std::span scales(buffer.data(), blocks.size());
  for (size_t i = 0; i < blocks.size(); ++i) {
    const float step = std::isfinite(blocks[i]) ? blocks[i] / kLargestCode : kFloatNan;
    scales[i] = divides ? step * global : step / global;
  }
  encode(DType::E4M3, scales, bytes);
  std::replace(bytes, bytes + blocks.size(), uint8_t{0}, kInPlaceOfZero);
  decode(DType::E4M3, bytes, scales);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const auto scale = static_cast<float>(scales[i]);
    blocks[i] = divides ? scale / global : scale * global;
    if (!(blocks[i] > 0 && std::isfinite(blocks[i]))) {
      blocks[i] = kFloatNan;
      bytes[i] = kNanE4M3;
    }
  }
}

/// The codes' largest binade is 2^kTopExponent.
template <int kTopExponent>
void choose_mx_scales(std::span<float> blocks, uint8_t* bytes) {
  for (float& block : blocks) {
    // From 1.75 times a power of two, the largest value is better off under the next scale. The
    // last byte is the last whose codes all decode to finite numbers.
    const auto exponent = static_cast<int>((std::bit_cast<uint32_t>(block) + (1 << 21)) >> 23);
    const int byte = std::clamp(exponent - kTopExponent, 0, 254 - kTopExponent);
    const bool is_finite = std::isfinite(block);
    *bytes++ = is_finite ? byte : 255;
    block = is_finite ? std::bit_cast<float>(std::max(byte << 23, 1 << 22)) : kFloatNan;
  }
}

template <WeightFormat kFormat>
Magnitudes round_blocks(const TensorView& plain, const MatrixView& result) {
  constexpr FormatTraits kTraits = device::format_traits(kFormat);
  constexpr int kBlock = kTraits.block;
  constexpr bool kIsFp4 = kTraits.code == CodeType::E2M1;
  constexpr bool kIsNv = kTraits.scaling == Scaling::NV;
  const float global = kIsNv ? read_tensor_scale(result.global_scale) : 1;
  const bool divides = result.global_scale_rule == GlobalScaleRule::Divide;
  static_assert(kChunk % kBlock == 0 && kBlock >= 16);
  const ScaleGrid grid = scale_grid(result);
  return scan(plain, [&](int64_t row, int64_t column, std::span<float> values) {
    std::array<float, kChunk / kBlock> buffer;
    std::array<uint8_t, kChunk / kBlock> bytes;
    const std::span blocks(buffer.data(), values.size() / kBlock);
    for (size_t i = 0; i < blocks.size(); ++i) {
      blocks[i] = std::bit_cast<float>(largest_bits<!kIsFp4>(values.subspan(i * kBlock, kBlock)));
    }
    if constexpr (kIsNv) {
      choose_nvfp4_scales(blocks, bytes.data(), global, divides);
    } else {
      choose_mx_scales<kIsFp4 ? 2 : 8>(blocks, bytes.data());
    }
    uint8_t* codes = row_start(result.codes, row) + column / (kIsFp4 ? 2 : 1);
    for (int64_t i = 0; i < std::ssize(blocks); ++i) {
      static_cast<uint8_t*>(result.scales.data)[grid.offset(row, column / kBlock + i)] = bytes[i];
      const std::span block = values.subspan(i * kBlock, kBlock);
      const float step = blocks[i];
      if constexpr (!kIsFp4) {
        pack_e4m3(block, step, codes + i * kBlock);
      } else if (std::isnan(step)) {
        std::ranges::fill(block, 0.0F);
      } else {
        for (float& value : block) value = (value + 0.0F) / step;  // A zero has no sign in FP4.
      }
    }
    if (kIsFp4) pack_e2m1(values, codes);
  });
}

/// Each format has a loop of its own, since one with a constant block runs in vectors.
template <uint8_t kIndex = 0>
Magnitudes round_microscaled(const TensorView& plain, const MatrixView& result) {
  constexpr WeightFormat kFormat{kIndex};
  if constexpr (device::format_traits(kFormat).is_microscaled()) {
    if (result.format == kFormat) return round_blocks<kFormat>(plain, result);
  }
  if constexpr (kIndex + 1 < kFormatCount) return round_microscaled<kIndex + 1>(plain, result);
  __builtin_unreachable();
}

}  // namespace

Magnitudes magnitudes(const TensorView& plain) {
  return scan(plain, [](int64_t, int64_t, std::span<float>) {});
}

void write_tensor_scale(const MatrixView& result, float largest, bool power_of_two) {
  if (scaling(result.format) == Scaling::Row) {
    write_fp8_scale(largest, power_of_two, result.scales.dtype, result.scales.data);
    return;
  }
  // The limits keep the scale and its reciprocal normal, and every decoded value finite in bf16.
  constexpr float kRange = kLargestE4M3 * kLargestCode;
  const float limited = std::min(largest, 0x1.FEp127F);
  float global = 1;
  if (largest > 0) {
    global = result.global_scale_rule == GlobalScaleRule::Divide
                 ? std::min(1 / limited * kRange, 0x1p126F)
                 : std::max(limited / kRange, 0x1p-126F);
  }
  std::memcpy(result.global_scale.data, &global, sizeof(global));
}

Magnitudes round_into(const TensorView& plain, const MatrixView& result, bool has_tensor_scale,
                      bool power_of_two) {
  switch (scaling(result.format)) {
    case Scaling::Row:
    case Scaling::Block: return round_to_fp8(plain, result, has_tensor_scale, power_of_two);
    case Scaling::NV:
    case Scaling::MX: return round_microscaled(plain, result);
    case Scaling::None:
    case Scaling::Group: break;
  }
  fail(ErrorCode::Unsupported, "format: no quantiser for ", result.format);
}

}  // namespace sluice
