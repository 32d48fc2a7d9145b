#pragma once

// A thread keeps to one fragment of the columns, and walks down the rows.

#include "device/sync.cuh"
#include "ops/dequantize/kernels/arguments.cuh"
#include "weights/stored/kernels/fragment_reader.cuh"

namespace sluice::device {

template <StoredFormat kFormat, class Output>
class Dequantizer : FragmentReader<kFormat, Output> {
  using Reader = FragmentReader<kFormat, Output>;
  using Reader::source_, Reader::convert, Reader::kCode, Reader::kBits, Reader::kOutputBits;

 public:
  explicit Dequantizer(const DequantizeArguments& arguments)
      : Reader(arguments.source), arguments_(arguments) {}

  void run() {
    pdl_launch_and_wait();
    const uint32_t k = (blockIdx.x * blockDim.x + threadIdx.x) * kFragmentSize;
    if (k >= source_.k) return;
    this->read_global_scale();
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
      *output(row, i) =
          Output::from_float(from[0] < 0 ? 0 : source_.template value<kCode>(from[0], i));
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

  const DequantizeArguments& arguments_;
};

}  // namespace sluice::device
