#pragma once

// A warp dequantises its part of a head's matrix into registers, as the B operands of mma.sync, and
// then takes the tokens 16 at a time. Inputs and outputs are permuted so that each lane loads and
// stores 8 consecutive values. For a transposed matrix, movmatrix turns each 8x8 piece.

#include "device/copy.cuh"
#include "device/mma.cuh"
#include "device/unroll.cuh"
#include "ops/head_linear/kernels/arguments.cuh"
#include "weights/stored/kernels/fragment_reader.cuh"

namespace sluice::device::head_linear {

template <Shape kShape, StoredFormat kFormat, class Element>
class Gemm : FragmentReader<kFormat, Element> {
  using Reader = FragmentReader<kFormat, Element>;
  using Reader::source_;
  /// Of 32 inputs.
  static constexpr int kSteps =
      divide_up(kShape.inputs < kWarpInputs ? kShape.inputs : kWarpInputs, 32);
  static constexpr int kSharers = kShape.warps_inputs();

 public:
  explicit Gemm(const Arguments& arguments) : Reader(arguments.weight), arguments_(arguments) {}

  __forceinline__ void run() {
    pdl_launch_dependents();
    // Only a hint, so it may come before the wait, though the weight is not packed.
    if (arguments_.by_fragments)
      for_each([&](auto /*i*/, int row, int column, bool /*exists*/) {
        prefetch_to_l2(codes_at(row, column));
      });
    pdl_wait();
    this->read_global_scale();
    const int begin = blockIdx.y * arguments_.block_tokens;
    const int end = min(begin + arguments_.block_tokens, arguments_.tokens);
    ask_l1(begin, end);
    Fragment<16> weights[kSteps][4];
    load_weights(weights);
    if constexpr (kShape.transposed) {
      unroll<kSteps>([&](auto step) SLUICE_INLINE { transpose(weights[step]); });
    }
#pragma unroll 1
    for (int first = begin; first < end; first += kTileTokens) {
      ask_l1(first + kTileTokens, end);
      float accum[4][4] = {};
      unroll<kSteps>([&](auto step)
                         SLUICE_INLINE { multiply(accum, weights[step], step, first, end); });
      if constexpr (kSharers > 1) add_warps(accum);
      if (warp_ % kSharers == 0) store(accum, first, end);
    }
  }

 private:
  /// Fragment i of a step starts at this row and column of the head's matrix.
  [[nodiscard]] int2 place_of(int step, int i) const {
    const int along_rows = lane_index() / 8 * 8 + 2 * i + lane_index() / 4 % 2;
    const int along_columns = lane_index() % 4 * 8;
    const int input = first_input_ + 32 * step;
    return kShape.transposed ? int2{input + along_rows, first_output_ + along_columns}
                             : int2{first_output_ + along_rows, input + along_columns};
  }

  /// Visits this lane's fragments, with their places in the weight. Those past the head's matrix
  /// get the place of its last.
  template <class Body>
  __forceinline__ void for_each(const Body& body) const {
    constexpr int kRows = kShape.transposed ? kShape.inputs : kShape.outputs;
    constexpr int kColumns = kShape.transposed ? kShape.outputs : kShape.inputs;
    const int first_row = head_ * arguments_.head_rows + arguments_.first_row;
    unroll<4 * kSteps>([&](auto i) SLUICE_INLINE {
      const auto [row, column] = place_of(i / 4, i % 4);
      body(i, first_row + min(row, kRows - 1), min(column, kColumns - kFragmentSize),
           row < kRows && column < kColumns);
    });
  }

  [[nodiscard]] const Fragment<Reader::kBits>* codes_at(int row, uint32_t column) const {
    return reinterpret_cast<const Fragment<Reader::kBits>*>(source_.codes +
                                                            row * source_.code_pitch) +
           column / kFragmentSize;
  }

  __forceinline__ void load_weights(Fragment<16> (&weights)[kSteps][4]) const {
    if (!arguments_.by_fragments) {
      return for_each([&](auto i, int row, int column, bool exists) SLUICE_INLINE {
        weights[i / 4][i % 4] =
            exists ? by_elements(arguments_.weight, row, column) : Fragment<16>{};
      });
    }
    // No load is used before all are under way.
    Fragment<Reader::kBits> codes[4 * kSteps];
    uint32_t scales[4 * kSteps] = {};
    for_each([&](auto i, int row, int column, bool /*exists*/)
                 SLUICE_INLINE { codes[i] = *codes_at(row, column); });
    const auto load_scales = [&](auto type) SLUICE_INLINE {
      for_each([&](auto i, int row, int column, bool /*exists*/) SLUICE_INLINE {
        scales[i] =
            *reinterpret_cast<const decltype(type)*>(source_.scale_address(row, group_of(column)));
      });
    };
    if (source_.scale_type != ScaleType::None) {
      const int size = source_.scale_size();
      size == 4   ? load_scales(uint32_t{})
      : size == 2 ? load_scales(uint16_t{})
                  : load_scales(uint8_t{});
    }
    for_each([&](auto i, int row, int column, bool exists) SLUICE_INLINE {
      Fragment<16>& values = weights[i / 4][i % 4];
      if constexpr (Reader::kCode == (Element::kIsBF16 ? CodeType::BF16 : CodeType::F16)) {
        values = codes[i];
      } else {
        values = this->convert(codes[i], source_.group_zero(row, group_of(column)),
                               source_.step(source_.widen_scale(scales[i])));
      }
      if (!exists) values = {};
    });
  }

  /// Whole fragments have no group index.
  [[nodiscard]] int group_of(uint32_t column) const { return column / source_.block_columns; }

  static __noinline__ Fragment<16> by_elements(const StoredMatrix& weight, int row, int column) {
    uint64_t halves[2] = {};
#pragma unroll 1
    for (int i = 0; i < kFragmentSize; ++i) {
      const uint64_t bits = Element::from_float(weight.value<Reader::kCode>(row, column + i));
      halves[0] = halves[0] >> 16 | halves[1] << 48;
      halves[1] = halves[1] >> 16 | bits << 48;
    }
    Fragment<16> values;
    memcpy(&values, halves, sizeof(values));
    return values;
  }

  static __forceinline__ void transpose(Fragment<16> (&fragments)[4]) {
    Fragment<16> turned[4];
#pragma unroll
    for (int i = 0; i < 16; ++i)
      turned[i / 4].words[i % 4] = transpose_matrix(fragments[i % 4].words[i / 4]);
#pragma unroll
    for (int i = 0; i < 4; ++i) fragments[i] = turned[i];
  }

  void ask_l1(int first, int end) const {
    const int token = first + lane_index() / 2;
    const int input = first_input_ + lane_index() % 2 * 64;
    if (token < end && input < kShape.inputs)
      prefetch_to_l1(arguments_.input.at(0, token, head_) + 2 * input);
  }

  __forceinline__ void multiply(float (&accum)[4][4], const Fragment<16> (&weights)[4], int step,
                                int first, int end) const {
    const int input = first_input_ + 32 * step + lane_index() % 4 * 8;
    uint4 rows[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first + lane_index() / 4 + 8 * half;
      if (token < end && input < kShape.inputs)
        rows[half] =
            *reinterpret_cast<const uint4*>(arguments_.input.at(0, token, head_) + 2 * input);
    }
    const uint32_t a[] = {rows[0].x, rows[1].x, rows[0].y, rows[1].y,
                          rows[0].z, rows[1].z, rows[0].w, rows[1].w};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      warp_mma<Element>(accum[i % 4], a + i / 4 * 4, weights[i % 4].words + i / 4 * 2);
  }

  /// Into the first of the warps that share outputs.
  __forceinline__ void add_warps(float (&accum)[4][4]) const {
    __shared__ float4 partials[kWarps][4][kWarpSize];
    __syncthreads();
#pragma unroll
    for (int i = 0; warp_ % kSharers > 0 && i < 4; ++i)
      partials[warp_][i][lane_index()] = {accum[i][0], accum[i][1], accum[i][2], accum[i][3]};
    __syncthreads();
    if (warp_ % kSharers > 0) return;
#pragma unroll
    for (int i = 4; i < 4 * kSharers; ++i) {
      const auto [x, y, z, w] = partials[warp_ + i / 4][i % 4][lane_index()];
      accum[i % 4][0] += x, accum[i % 4][1] += y, accum[i % 4][2] += z, accum[i % 4][3] += w;
    }
  }

  __forceinline__ void store(const float (&accum)[4][4], int first, int end) const {
    const int output = first_output_ + lane_index() % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first + lane_index() / 4 + 8 * half;
      const auto pair = [&](int i) {
        return Element::pair(accum[i][2 * half], accum[i][2 * half + 1]);
      };
      if (token < end && output < kShape.outputs) {
        *reinterpret_cast<uint4*>(arguments_.output.at(0, token, head_) + 2 * output) = {
            pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }

  const Arguments& arguments_;
  int warp_ = threadIdx.x / kWarpSize;
  int head_ = blockIdx.x / kShape.head_blocks();
  int first_input_ = warp_ % kSharers * kWarpInputs;
  int first_output_ =
      blockIdx.x % kShape.head_blocks() * kShape.block_outputs() + warp_ / kSharers * kWarpOutputs;
};

}  // namespace sluice::device::head_linear
