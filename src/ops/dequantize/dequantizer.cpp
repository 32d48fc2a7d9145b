#include "ops/dequantize/dequantizer.hpp"

#include "ops/dequantize/kernels/arguments.cuh"
#include "weights/dequantizer.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {

using device::kFragmentSize;

void Dequantizer::check(WeightFormat format, DType output) {
  name(format);  // Refuses a value that is no format.
  require(is_plain_dtype(output), "output: expected bf16, f16 or f32, got ", output);
}

Dequantizer::Dequantizer(WeightFormat format, DType output, KernelList& kernels)
    : kernel_(
          kernels.add(entry_kernel("dequantize", "ops/dequantize/kernels/dequantize.cuh",
                                   "DequantizeArguments", "kDequantizeThreads",
                                   concat("Dequantizer<StoredFormat{", static_cast<int>(format),
                                          "}, ", element_type(output), ">(arguments).run()")))) {}

void Dequantizer::launch(Launches& launches, const MatrixView& source, const TensorView& output,
                         const TensorView& ids) const {
  device::DequantizeArguments arguments{
      .source = stored_matrix(source),
      .output = static_cast<uint8_t*>(output.data),
      .output_pitch = byte_size(output.dtype, output.strides[0]),
      .rows = static_cast<int>(output.shape[0]),
      .by_fragments = has_whole_fragments(source) && has_aligned_rows(output, 16),
  };
  arguments.ids = ids.data;
  arguments.wide_ids = ids.dtype == DType::I64;
  arguments.status = launches.faults();
  const int64_t fragments = ceil_div(output.shape[1], kFragmentSize);
  // A thread takes several rows only once the device is full.
  const int64_t full = 1024 * launches.device().multiprocessors;
  const int64_t depth = std::min<int64_t>(ceil_div(fragments * arguments.rows, full), 4);
  launches.add(kernel_,
               cover_rows(ceil_div(arguments.rows, depth), fragments, device::kDequantizeThreads),
               arguments);
}

}  // namespace sluice
