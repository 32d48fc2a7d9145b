#include "ops/quantize/quantizer.hpp"

#include "weights/dequantizer.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

using device::kQuantizeThreads;
using device::kRegionThreads;

constexpr int64_t kFewRows = 2048;

bool computes_tensor_scale(const QuantizeSpec& spec) {
  return !spec.given_scale &&
         (spec.format == WeightFormat::NVFP4 || spec.span == ScaleSpan::Tensor);
}

/// Whether it takes a whole block to find one scale.
bool has_regions(const QuantizeSpec& spec) {
  return spec.span == ScaleSpan::Block ||
         (spec.format == WeightFormat::FP8 && spec.span == ScaleSpan::Row);
}

LaunchConfig cover_regions(const ScaleGrid& grid, int64_t runs, ScaleSpan span) {
  const int64_t threads = round_up(ceil_div(runs, device::kKeptRuns), device::kWarpSize);
  if (span == ScaleSpan::Row && threads == device::kWarpSize && grid.rows > kFewRows) {
    // Blocks of one warp could not be started as fast as they end.
    constexpr uint32_t kRowsInBlock = kRegionThreads / device::kWarpSize;
    LaunchConfig config = pdl_launch({ceil_div(grid.rows, kRowsInBlock)}, threads);
    config.block.y = kRowsInBlock;
    return config;
  }
  return pdl_launch({grid.rows * grid.columns}, span == ScaleSpan::Block
                                                    ? kRegionThreads
                                                    : std::min<int64_t>(threads, kRegionThreads));
}

}  // namespace

BuiltinKernel quantize_kernel(const char* name, const char* header, const char* threads,
                              const std::string& function) {
  return entry_kernel(
      name, header, "QuantizeArguments", threads,
      concat("pdl_launch_dependents();\n  pdl_wait();\n  ", function, "(arguments)"));
}

device::QuantizeArguments quantize_arguments(const QuantizeSpec& spec, const TensorView& input,
                                             const MatrixView& output,
                                             device::FaultRecord* faults) {
  const ScaleGrid grid = scale_grid(output);
  const bool is_nvfp4 = output.format == WeightFormat::NVFP4;
  return {
      .input = static_cast<const uint8_t*>(input.data),
      .codes = static_cast<uint8_t*>(output.codes.data),
      .scales = static_cast<uint8_t*>(output.scales.data),
      .tensor_scale = static_cast<float*>((is_nvfp4 ? output.global_scale : output.scales).data),
      .status = faults,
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

Quantizer::Quantizer(const QuantizeSpec& spec, KernelList& kernels) : spec_(spec) {
  const auto add = [&](const char* name, const char* threads) {
    return kernels.add(
        quantize_kernel(name, "ops/quantize/kernels/quantize.cuh", threads,
                        concat(name, "<", element_type(spec.input), ", StoredFormat{",
                               static_cast<int>(spec.format), "}>")));
  };
  if (computes_tensor_scale(spec)) survey_ = add("survey_tensor", "kQuantizeThreads");
  round_ = has_regions(spec) ? add("quantize_region", "kRegionThreads")
                             : add("quantize_runs", "kQuantizeThreads");
}

device::TensorSurvey* Quantizer::workspace(Carver& carver) const {
  return survey_ ? carver.take<device::TensorSurvey>(Area::Zeros, 1) : nullptr;
}

void Quantizer::launch(Launches& launches, const TensorView& input,
                       const MatrixView& output) const {
  device::QuantizeArguments arguments = quantize_arguments(spec_, input, output, launches.faults());
  arguments.survey = workspace(launches.workspace());
  const ScaleGrid grid = scale_grid(output);
  const int64_t runs = ceil_div(spec_.k, device::kRun);
  const int64_t resident = 8 * launches.device().multiprocessors;
  // With many rounds of blocks, a second row for each thread spreads the cost of starting it.
  const int64_t depth = runs * arguments.rows > 8 * resident * kQuantizeThreads ? 2 : 1;
  const LaunchConfig config =
      has_regions(spec_) ? cover_regions(grid, runs, spec_.span)
                         : cover_rows(ceil_div(arguments.rows, depth), runs, kQuantizeThreads);
  if (survey_) {
    // No more blocks than run at once, as they all meet at one counter.
    LaunchConfig survey = config;
    survey.grid.y = std::clamp<int64_t>(resident / config.grid.x, 1, config.grid.y);
    launches.add(*survey_, survey, arguments);
  }
  launches.add(round_, config, arguments);
}

}  // namespace sluice
