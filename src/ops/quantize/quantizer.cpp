#include "ops/quantize/quantizer.hpp"

#include "runtime/cuda/launch.hpp"
#include "weights/dequantizer.hpp"
#include "weights/stored/launch_shape.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

using device::kQuantizeThreads;
using device::kRegionThreads;

bool computes_tensor_scale(const QuantizeSpec& spec) {
  return !spec.given_scale &&
         (spec.format == WeightFormat::NVFP4 || spec.span == ScaleSpan::Tensor);
}

/// Whether it takes a whole block to find one scale.
bool has_regions(const QuantizeSpec& spec) {
  return spec.span == ScaleSpan::Block ||
         (spec.format == WeightFormat::FP8 && spec.span == ScaleSpan::Row);
}

BuiltinKernel kernel(const QuantizeSpec& spec, const char* function, const char* threads) {
  return {concat("sluice_", function),
          concat("#include \"ops/quantize/kernels/quantize.cuh\"\n",
                 "using namespace sluice::device;\n", "extern \"C\" __global__ __launch_bounds__(",
                 threads, ")\nvoid sluice_", function,
                 R"((const __grid_constant__ QuantizeArguments arguments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  )",
                 function, "<", element_type(spec.input), ", StoredFormat{",
                 static_cast<int>(spec.format), "}>(arguments);\n}\n")};
}

LaunchConfig cover_regions(const ScaleGrid& grid, int64_t runs, ScaleSpan span) {
  const int64_t threads = round_up(ceil_div(runs, device::kKeptRuns), device::kWarpSize);
  return {
      .grid = {static_cast<uint32_t>(grid.rows * grid.columns)},
      .block = {static_cast<uint32_t>(
          span == ScaleSpan::Block ? kRegionThreads : std::min<int64_t>(threads, kRegionThreads))},
      .dependent = true};
}

}  // namespace

std::vector<BuiltinKernel> quantize_kernels(const QuantizeSpec& spec) {
  if (has_regions(spec)) return {kernel(spec, "quantize_region", "kRegionThreads")};
  std::vector<BuiltinKernel> kernels;
  if (computes_tensor_scale(spec)) kernels = {kernel(spec, "survey_tensor", "kQuantizeThreads")};
  kernels.push_back(kernel(spec, "quantize_runs", "kQuantizeThreads"));
  return kernels;
}

device::QuantizeArguments quantize_arguments(cuda::Submission& submission, const QuantizeSpec& spec,
                                             const TensorView& input, const MatrixView& output,
                                             const Status& status) {
  submission.use(input.owner);
  submission.use(status.view().owner);
  for_each_part(output, [&](const char*, const TensorView& part) { submission.use(part.owner); });
  const ScaleGrid grid = scale_grid(output);
  const bool is_nvfp4 = output.format == WeightFormat::NVFP4;
  return {
      .input = static_cast<const uint8_t*>(input.data),
      .codes = static_cast<uint8_t*>(output.codes.data),
      .scales = static_cast<uint8_t*>(output.scales.data),
      .tensor_scale = static_cast<float*>((is_nvfp4 ? output.global_scale : output.scales).data),
      .status = record_of(status),
      .input_pitch = byte_size(input.dtype, input.strides[0]),
      .code_pitch = byte_size(output.codes.dtype, output.codes.strides[0]),
      .scale_row_pitch = byte_size(grid.dtype, grid.row_stride),
      .scale_column_pitch = byte_size(grid.dtype, grid.column_stride),
      .rows = static_cast<int>(input.shape[0]),
      .k = static_cast<int>(spec.k),
      .aligned = has_aligned_rows(input, 16) &&
                 has_aligned_rows(output.codes, byte_size(code_dtype(spec.format), device::kRun)),
      .swizzled = grid.swizzled,
      .divides = output.global_scale_rule == GlobalScaleRule::Divide,
      .power_of_two = spec.power_of_two,
  };
}

Quantizer::Quantizer(const Stream& stream, const QuantizeSpec& spec)
    : spec_(spec),
      kernels_(load_builtins(cuda::StreamState::of(stream).state(), quantize_kernels(spec))) {
  if (!computes_tensor_scale(spec)) return;
  survey_ = stream.allocate<device::TensorSurvey>(1);
  stream.fill_bytes(survey_, 0);
}

void Quantizer::launch(cuda::Submission& submission, const TensorView& input,
                       const MatrixView& output, const Status& status) const {
  device::QuantizeArguments arguments =
      quantize_arguments(submission, spec_, input, output, status);
  submission.use(survey_.owner);
  arguments.survey = static_cast<device::TensorSurvey*>(survey_.data);
  const ScaleGrid grid = scale_grid(output);
  const int64_t runs = ceil_div(spec_.k, device::kRun);
  const int64_t resident = 8 * submission.stream().state().properties().multiprocessors;
  // With many rounds of blocks, a second row for each thread spreads the cost of starting it.
  const int64_t depth = runs * arguments.rows > 8 * resident * kQuantizeThreads ? 2 : 1;
  const LaunchConfig config =
      has_regions(spec_) ? cover_regions(grid, runs, spec_.span)
                         : cover_rows(ceil_div(arguments.rows, depth), runs, kQuantizeThreads);
  if (computes_tensor_scale(spec_)) {
    // No more blocks than run at once, as they all meet at one counter.
    LaunchConfig survey = config;
    survey.grid.y = std::clamp<int64_t>(resident / config.grid.x, 1, config.grid.y);
    cuda::launch_with(submission, kernels_.front(), survey, arguments);
  }
  cuda::launch_with(submission, kernels_.back(), config, arguments);
}

}  // namespace sluice
