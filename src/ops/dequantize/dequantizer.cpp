#include "ops/dequantize/dequantizer.hpp"

#include "ops/dequantize/kernels/arguments.cuh"
#include "runtime/cuda/launch.hpp"
#include "weights/dequantizer.hpp"
#include "weights/stored/launch_shape.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

using device::kPiece;

bool has_whole_pieces(const MatrixView& source) {
  const bool mixes_rows_or_groups =
      source.format == WeightFormat::INT4 &&
      (source.int4_layout != Int4Layout::CompressedTensors || source.group_index.is_set() ||
       source.group_size % kPiece != 0);
  const int piece_bytes = device::code_bits(static_cast<device::StoredFormat>(source.format));
  const bool has_aligned_scales =
      reinterpret_cast<uintptr_t>(source.scales.data) % byte_size(source.scales.dtype, 1) == 0;
  return source.n() > 0 && has_aligned_scales && !mixes_rows_or_groups &&
         has_aligned_rows(source.codes, std::min(piece_bytes, 16));
}

}  // namespace

std::vector<BuiltinKernel> dequantize_kernels(WeightFormat format, DType output) {
  return {{"sluice_dequantize", concat(R"(#include "ops/dequantize/kernels/dequantize.cuh"
using namespace sluice::device;
extern "C" __global__ __launch_bounds__(kDequantizeThreads)
void sluice_dequantize(const __grid_constant__ DequantizeArguments arguments) {
  Dequantizer<StoredFormat{)",
                                       static_cast<int>(format), "}, ", element_type(output),
                                       ">(arguments).run();\n}\n")}};
}

Dequantizer::Dequantizer(cuda::ContextState& context, WeightFormat format, DType output)
    : kernel_(load_builtins(context, dequantize_kernels(format, output)).front()) {}

void Dequantizer::launch(cuda::Submission& submission, const MatrixView& source,
                         const TensorView& output, const std::optional<LookUp>& look_up) const {
  if (output.size() == 0) return;
  submission.use(output.owner);
  device::DequantizeArguments arguments{
      .source = stored_matrix(submission, source),
      .output = static_cast<uint8_t*>(output.data),
      .output_pitch = byte_size(output.dtype, output.strides[0]),
      .rows = static_cast<int>(output.shape[0]),
      .by_pieces = has_whole_pieces(source) && has_aligned_rows(output, 16),
  };
  if (look_up) {
    submission.use(look_up->ids.owner);
    submission.use(look_up->status.view().owner);
    arguments.ids = look_up->ids.data;
    arguments.wide_ids = bit_width(look_up->ids.dtype) == 64;
    arguments.status = record_of(look_up->status);
  }
  const int64_t pieces = ceil_div(output.shape[1], kPiece);
  // A thread takes several rows only once the device is full.
  const int64_t full = 1024 * submission.stream().state().properties().multiprocessors;
  const int64_t depth = std::min<int64_t>(ceil_div(pieces * arguments.rows, full), 4);
  cuda::launch_with(submission, kernel_,
                    cover_rows(ceil_div(arguments.rows, depth), pieces, device::kDequantizeThreads),
                    arguments);
}

}  // namespace sluice
