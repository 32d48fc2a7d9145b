#include "sluice/formats/quantize.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <mutex>
#include <numeric>
#include <vector>

#include "formats/host_matrix.hpp"
#include "formats/parallel_rows.hpp"
#include "sluice/formats/numbers.hpp"

// Every step is one correctly rounded f32 operation, in the order that compressed-tensors uses.
// Reordering them changes bits.

namespace sluice {
namespace {

constexpr int kChunk = 512;  // Values of a row that are handled at once, on the stack.
constexpr int32_t kInfinityBits = 0x7F800000;
constexpr float kLargestCode = 6;
constexpr float kLargestE4M3 = 448;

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
int32_t largest_bits(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<int32_t>(value) & 0x7FFFFFFF);
  }
  return largest;
}

/// Calls `visit(row, column, values)` for pieces of all rows, in parallel, and returns the largest
/// magnitude. Throws if that is not finite; such a piece is not visited.
template <class Visitor>
float scan(const TensorView& plain, const Visitor& visit) {
  const int64_t k = plain.shape[1];
  const int64_t element_bytes = byte_size(plain.dtype, 1);
  int32_t largest = 0;
  std::mutex mutex;
  parallel_rows(plain.shape[0], k, [&](int64_t begin, int64_t end) {
    std::array<float, kChunk> buffer;
    int32_t largest_here = 0;
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t* elements = row_start(plain, row);
      for (int64_t column = 0; column < k; column += kChunk) {
        const std::span values(buffer.data(), std::min<int64_t>(kChunk, k - column));
        widen(plain.dtype, elements + column * element_bytes, values);
        largest_here = std::max(largest_here, largest_bits(values));
        if (largest_here < kInfinityBits) visit(row, column, values);
      }
    }
    const std::scoped_lock lock(mutex);
    largest = std::max(largest, largest_here);
  });
  require(largest < kInfinityBits, "values: expected finite numbers, got ",
          largest == kInfinityBits ? "an infinity" : "a NaN");
  return std::bit_cast<float>(largest);
}

/// Rounds to E2M1, ties to the even code, and packs pairs.
void pack_codes(std::span<const float> values, uint8_t* packed) {
  // Codes are 0.5 apart up to 2, 1 apart up to 4, then 2 apart, so the code is the least of three
  // lines. Adding 2^23 rounds each to an integer and leaves it in the low bits.
  constexpr float kRound = 0x1p23F;
  std::array<int32_t, kChunk> codes;
  for (size_t i = 0; i < values.size(); ++i) {
    const float m = std::abs(values[i]);
    const float code = std::min(std::min(m * 2 + kRound, m + (kRound + 2)),
                                std::min(m * 0.5F + (kRound + 4), kRound + 7));
    codes[i] = (std::bit_cast<int32_t>(code) & 7) | (values[i] < 0 ? 8 : 0);
  }
  for (size_t i = 0; i < values.size() / 2; ++i) packed[i] = codes[2 * i] | codes[2 * i + 1] << 4;
}

float nvfp4_global_scale(float largest) {
  if (largest == 0) return 1;
  // The limits keep the scale's reciprocal normal, and every decoded value finite in bf16.
  const float reciprocal = 1 / std::min(largest, 0x1.FEp127F);
  return std::min(reciprocal * (kLargestE4M3 * kLargestCode), 0x1p126F);
}

// A scale chooser takes each block's largest magnitude. It writes the block's scale byte, and puts
// the value that code 1.0 then stands for in place of the magnitude.

void choose_nvfp4_scales(std::span<float> blocks, uint8_t* bytes, float global_scale) {
  constexpr uint8_t kInPlaceOfZero = 0x20;  // 0.125
  std::array<double, kChunk / 16> buffer;
  const std::span scales(buffer.data(), blocks.size());
  for (size_t i = 0; i < blocks.size(); ++i) scales[i] = global_scale * (blocks[i] / kLargestCode);
  encode(DType::E4M3, scales, bytes);
  std::replace(bytes, bytes + blocks.size(), uint8_t{0}, kInPlaceOfZero);
  decode(DType::E4M3, bytes, scales);
  for (size_t i = 0; i < blocks.size(); ++i) {
    blocks[i] = static_cast<float>(scales[i]) / global_scale;
  }
}

void choose_mxfp4_scales(std::span<float> blocks, uint8_t* bytes) {
  for (float& block : blocks) {
    // From 1.75 times a power of two, the largest value is nearer to 4 steps of the next scale than
    // to 6 of this one. Byte 252 is the last whose codes all decode to finite numbers.
    const int exponent = (std::bit_cast<int32_t>(block) + (1 << 21)) >> 23;
    const int byte = std::clamp(exponent - 2, 0, 252);
    *bytes++ = byte;
    block = byte == 0 ? 0x1p-127F : std::bit_cast<float>(byte << 23);
  }
}

template <int kBlock, class ChooseScales>
void quantize_blocks(const TensorView& plain, const MatrixView& result,
                     const ChooseScales& choose_scales) {
  static_assert(kChunk % kBlock == 0);
  scan(plain, [&](int64_t row, int64_t column, std::span<float> values) {
    std::array<float, kChunk / kBlock> buffer;
    const std::span blocks(buffer.data(), values.size() / kBlock);
    for (size_t i = 0; i < blocks.size(); ++i) {
      blocks[i] = std::bit_cast<float>(largest_bits(values.subspan(i * kBlock, kBlock)));
    }
    choose_scales(blocks, row_start(result.scales, row) + column / kBlock);
    for (size_t i = 0; i < blocks.size(); ++i) {
      for (float& value : values.subspan(i * kBlock, kBlock)) value /= blocks[i];
    }
    pack_codes(values, row_start(result.codes, row) + column / 2);
  });
}

void require_plain(const MatrixView& matrix) {
  validate(matrix);
  require_host(matrix);
  require(is_plain(matrix.format), "matrix: expected bf16, f16 or f32, got ", matrix.format);
  require(!matrix.global_scale.is_set(), "global_scale: expected none, got ", matrix.global_scale);
}

}  // namespace

float largest_magnitude(const MatrixView& plain) {
  require_plain(plain);
  return scan(plain.codes, [](int64_t, int64_t, std::span<float>) {});
}

MatrixView quantize(const MatrixView& plain, WeightFormat format, const QuantizeOptions& options) {
  require_plain(plain);
  require(format == WeightFormat::NVFP4 || format == WeightFormat::MXFP4,
          "format: expected nvfp4 or mxfp4, got ", format);
  const int block = scale_block(format);
  require(plain.k() % block == 0, "matrix: expected K to be a multiple of ", block, " for ", format,
          ", got ", plain.k());

  MatrixView result{
      .format = format,
      .codes = allocate_host_tensor(DType::U8, {plain.n(), plain.k() / 2}),
      .scales = allocate_host_tensor(scale_dtype(format), {plain.n(), plain.k() / block})};
  if (format == WeightFormat::MXFP4) {
    quantize_blocks<32>(plain.codes, result, choose_mxfp4_scales);
    return result;
  }
  const float largest =
      options.largest_magnitude ? *options.largest_magnitude : largest_magnitude(plain);
  require(std::isfinite(largest) && largest >= 0,
          "largest_magnitude: expected a finite number from 0 up, got ", largest);
  const float global = nvfp4_global_scale(largest);
  result.global_scale = allocate_host_tensor(DType::F32, {1});
  result.global_scale_rule = GlobalScaleRule::Divide;
  std::memcpy(result.global_scale.data, &global, sizeof(global));
  quantize_blocks<16>(plain.codes, result, [global](std::span<float> blocks, uint8_t* bytes) {
    choose_nvfp4_scales(blocks, bytes, global);
  });
  return result;
}

}  // namespace sluice
