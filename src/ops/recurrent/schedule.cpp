#include "ops/recurrent/schedule.hpp"

#include "device/wgmma.hpp"
#include "weights/dequantizer.hpp"

namespace sluice::recurrent {
namespace {

using namespace device::recurrent;

constexpr int kBarrierBytes = 64;
/// A third block costs registers, and gains nothing.
constexpr int kStepResidents = 2;
/// A block of the scan takes every so many of the long sequences.
constexpr int kMostScanLanes = 16;

/// With less shared memory three blocks do not fit an SM, so two may as well have its registers.
int most_residents(const DeviceProperties& device) {
  return device.shared_bytes_per_multiprocessor >= 224 << 10 ? 3 : 2;
}

bool has_idle_sms(int64_t blocks, const DeviceProperties& device) {
  return 2 * blocks <= device.multiprocessors;
}

BuiltinKernel kernel_of(const char* name, const std::string& threads, const Shape& shape,
                        const std::string& body) {
  return entry_kernel(concat("recurrent_", name), concat("ops/recurrent/kernels/", name, ".cuh"),
                      "recurrent::Arguments", threads,
                      concat("using namespace recurrent;\n  constexpr Shape kShape{Rule(",
                             static_cast<int>(shape.rule), "), ", shape.key_dim, ", ",
                             shape.value_dim, ", ", shape.group, ", ", shape.conv_width, ", Norm(",
                             static_cast<int>(shape.norm), ")};\n  ", body));
}

}  // namespace

BuiltinKernel conv_kernel(DType dtype, int64_t width, bool silu, bool within) {
  return entry_kernel("causal_conv", "ops/recurrent/kernels/conv.cuh", "recurrent::ConvArguments",
                      "recurrent::kConvThreads",
                      concat("recurrent::Convolution<", element_type(dtype), ", ", width, ", ",
                             silu, ", ", within, ">{arguments}.run()"));
}

LaunchConfig conv_launch(const ConvArguments& arguments) {
  return pdl_launch({arguments.batch.spans(),
                     ceil_div(arguments.channels, int64_t{kConvThreads} * kConvChannels)},
                    kConvThreads);
}

Schedule::Schedule(const RecurrentSpec& spec, KernelList& kernels)
    : shape_(shape_of(spec)),
      wgmma_(kernels.device.compute_capability == 90 && !spec.portable),
      stages_(
          std::min((kernels.device.shared_bytes_per_block - kBarrierBytes) / shape_.stage_bytes(),
                   spec.portable ? 1 : 3)) {
  const auto element = element_type(spec.dtype), state = element_type(spec.state);
  const auto add_step = [&](bool uses_tma, bool is_split) {
    return kernels.add(kernel_of("step", concat(kStepThreads, ", ", kStepResidents), shape_,
                                 concat("Step<kShape, ", element, ", ", state, ", ", uses_tma, ", ",
                                        is_split, ">(arguments).run()")));
  };
  // As measured, TMA slows Mamba2 and small batches.
  step_ = add_step(wgmma_ && shape_.is_delta(), false);
  if (wgmma_ && shape_.norm != Norm::AfterSilu && shape_.rounds() > 1 &&
      has_idle_sms(spec.heads, kernels.device)) {
    split_step_ = add_step(false, true);
  }
  if (spec.max_tokens <= kMostSteps) return;

  if (spec.conv_width > 0 || spec.dtype != DType::BF16)
    conv_ = kernels.add(conv_kernel(spec.dtype, spec.conv_width, spec.conv_width > 0, true));
  // These two know nothing of what comes before and after them, so more plans share them.
  Shape bare = shape_;
  bare.conv_width = 0;
  bare.norm = Norm::Off;
  prepare_ =
      kernels.add(kernel_of("prepare", concat(kTeamThreads, ", ", most_residents(kernels.device)),
                            bare, "Preparation<kShape>{arguments}.run()"));
  const bool has_norm = spec.norm != GatedNorm::Off;
  BuiltinKernel scan =
      kernel_of("scan", concat(2 * kTeamThreads, ", 1"), bare,
                concat("scan<kShape, ", has_norm ? element_type(DType::BF16) : element, ", ", state,
                       ", ", wgmma_, ", ", stages_, ">(arguments)"));
  if (wgmma_) {
    scan.text.insert(
        scan.text.find('\n') + 1,
        device::Wgmma{DType::BF16, kSpan, true}.definition() +
            device::Wgmma{DType::BF16, 64 * shape_.key_tiles(), true, true}.definition());
  }
  scan_ = kernels.add(scan);
  if (has_norm) {
    norm_ = kernels.add(kernel_of("norm", concat(kNormThreads), shape_,
                                  concat("normalize_span<kShape, ", element, ">(arguments)")));
  }
}

Schedule::Workspace Schedule::workspace(const RecurrentSpec& spec, Carver& carver,
                                        int64_t tokens) const {
  if (!scan_) tokens = 0;
  const int64_t rows = tokens * spec.heads;
  const int64_t kda_values = shape_.is_kda() ? rows * spec.key_dim : 0;
  return {carver.take<uint32_t>(Area::Zeros, spec.max_batch * spec.key_heads),
          carver.take<uint16_t>(Area::Scratch, conv_ ? tokens * spec.channels() : 0),
          {carver.take<uint16_t>(Area::Scratch, rows * kSpan),
           carver.take<uint16_t>(Area::Scratch, shape_.is_delta() ? rows * kSpan : 0),
           carver.take<float>(Area::Scratch, rows * kFactors),
           carver.take<uint16_t>(Area::Scratch, 3 * kda_values),
           carver.take<float>(Area::Scratch, kda_values), carver.take<int>(Area::Scratch, tokens)}};
}

std::string Schedule::describe(const RecurrentSpec& /*spec*/, int64_t longest) const {
  if (longest <= kMostSteps) return "one kernel, token by token";
  return concat("chunks of ", kSpan, ", ", wgmma_ ? "wgmma" : "mma", ", ", stages_, " stages");
}

int Schedule::scan_bytes() const { return stages_ * shape_.stage_bytes() + kBarrierBytes; }

void Schedule::launch(const RecurrentSpec& spec, const RecurrentOperands& operands,
                      Launches& launches) const {
  Arguments all = arguments_of(spec, operands, launches.faults());
  const Batch& batch = all.batch;
  const bool has_chunks = batch.most_tokens > kMostSteps && batch.size > 0;
  const Workspace room = workspace(spec, launches.workspace(), has_chunks ? batch.tokens : 0);
  all.counters = room.counters;
  all.prepared = room.prepared;
  all.wave = launches.device().multiprocessors * kStepResidents;
  const bool is_split = split_step_ && has_idle_sms(spec.heads * batch.size, launches.device());
  const int cluster = is_split ? shape_.rounds() : 1;
  launches.add(
      is_split ? *split_step_ : step_,
      pdl_launch({spec.heads * cluster, batch.size}, kStepThreads, shape_.round_bytes(), cluster),
      all);
  if (!has_chunks) return;

  if (conv_) {
    const ConvArguments conv{.batch = batch,
                             .conv = all.conv,
                             .input = all.input,
                             .output = {room.convolved, spec.channels()},
                             .channels = static_cast<int>(spec.channels())};
    launches.add(*conv_, conv_launch(conv), conv);
    all.input = conv.output;
  }
  const int64_t preparers = spec.key_heads * ceil_div(shape_.group, shape_.prepared_heads());
  launches.add(*prepare_,
               pdl_launch({batch.spans() * preparers}, kTeamThreads, shape_.prepare_bytes()), all);
  const int lanes = std::min({batch.size, batch.tokens / (kMostSteps + 1), kMostScanLanes});
  launches.add(*scan_,
               pdl_launch({spec.heads * shape_.value_tiles(), lanes}, int64_t{2} * kTeamThreads,
                          scan_bytes()),
               all);
  if (!norm_) return;
  const int64_t groups = spec.heads * spec.value_dim / shape_.norm_width();
  const int tokens_per_block = kNormPasses * kNormThreads / shape_.norm_lanes();
  launches.add(
      *norm_, pdl_launch({batch.spans(), groups * ceil_div(kSpan, tokens_per_block)}, kNormThreads),
      all);
}

}  // namespace sluice::recurrent
