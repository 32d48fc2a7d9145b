#include <cstring>
#include <ostream>

#include "core/sizes.hpp"
#include "matmul/source.hpp"
#include "ops/pack/kernels/arguments.cuh"
#include "ops/pack/packed_state.hpp"
#include "ops/stored/stored.hpp"
#include "runtime/cuda/launch.hpp"
#include "runtime/operands.hpp"
#include "runtime/upload.hpp"

namespace sluice {
namespace {

void pack_on_host(const Stream& stream, const MatrixView& matrix, detail::PackedState& state) {
  state.plain = matrix;
  for (TensorView* part : {&state.plain.codes, &state.plain.scales, &state.plain.global_scale}) {
    if (!part->is_set()) continue;
    *part = upload_rows(stream, as_bytes(*part)).reinterpret(part->dtype, part->shape);
    state.size_bytes += part->size_bytes();
  }
}

void pack_on_cuda(const Stream& stream, const MatrixView& matrix, detail::PackedState& state) {
  cuda::StreamState& queue = cuda::StreamState::of(stream);
  require_supported(queue.state().properties());
  const auto kernels = load_builtins(queue.state(), pack_kernels(state.spec));

  device::PackedMatrix& packed = state.packed;
  packed.n = static_cast<int>(state.spec.n);
  packed.k = static_cast<int>(state.spec.k);
  const int64_t tile_bytes = int64_t{packed.tile_count()} * packed.chunk_count() *
                             device::packed_tile_bytes(scale_block(matrix.format));
  const int64_t wide_offset = tile_bytes + 4 * state.spec.n;
  state.size_bytes = wide_offset + 4 * (1 + state.spec.n);
  const TensorView memory = stream.allocate(DType::U8, {state.size_bytes});
  state.owner = memory.owner;
  packed.tiles = static_cast<uint8_t*>(memory.data);
  packed.factors = reinterpret_cast<float*>(packed.tiles + tile_bytes);
  packed.wide = reinterpret_cast<int*>(packed.tiles + wide_offset);
  stream.fill_bytes(memory.slice(0, wide_offset, wide_offset + 4), 0);

  const auto on_device = [&](const TensorView& part) {
    return part.device.is_host() ? upload_rows(stream, as_bytes(part)) : as_bytes(part);
  };
  const TensorView codes = on_device(matrix.codes);
  const TensorView scales = on_device(matrix.scales);
  device::PackArguments arguments{
      .packed = packed,
      .codes = static_cast<const uint8_t*>(codes.data),
      .code_pitch = codes.strides[0],
      .scales = static_cast<const uint8_t*>(scales.data),
      .scale_pitch = scales.strides[0],
      .global_value = 1,
      .global_divides = matrix.global_scale_rule == GlobalScaleRule::Divide,
  };
  cuda::Submission submission(queue);
  if (const TensorView& global = matrix.global_scale; global.is_set() && global.device.is_host()) {
    std::memcpy(&arguments.global_value, global.data, sizeof(float));
  } else {
    arguments.global_scale = static_cast<const uint8_t*>(global.data);
    submission.use(global.owner);
  }
  submission.use(codes.owner);
  submission.use(scales.owner);
  cuda::launch_with(
      submission, kernels[0],
      {.grid = {static_cast<uint32_t>(packed.tile_count())}, .block = {device::kPackThreads}},
      arguments);
  // Products read weights before they wait for the kernel ahead, so that must not be the packer.
  cuda::launch(submission, kernels[1], {}, nullptr);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const WeightSpec& spec) {
  return out << spec.format << Dims{spec.n, spec.k} << " for " << spec.activation;
}

void validate(const WeightSpec& spec) {
  if (spec.format != WeightFormat::NVFP4 && spec.format != WeightFormat::MXFP4) {
    fail(ErrorCode::Unsupported, "weight: expected nvfp4 or mxfp4, got ", spec.format,
         "; quantize it first");
  }
  if (spec.activation != DType::BF16 && spec.activation != DType::F16) {
    fail(ErrorCode::Unsupported, "activation: expected bf16 or f16, got ", spec.activation);
  }
  require(spec.n >= 1 && spec.n <= kMaxExtent && spec.k >= 1 && spec.k <= kMaxExtent,
          "weight: expected N and K from 1 to 2^30, got ", spec);
  require(spec.k % scale_block(spec.format) == 0, "weight: expected K to be a multiple of ",
          scale_block(spec.format), ", got ", spec);
}

void require_supported(const DeviceProperties& device) {
  if (device.compute_capability < 80) {
    fail(ErrorCode::Unsupported, "device: expected sm_80 or newer, got ", device.name, " (",
         device.architecture(), ")");
  }
  require(device.multiprocessors >= 1 && device.multiprocessors <= 4096,
          "device: expected 1 to 4096 multiprocessors, got ", device.multiprocessors);
}

std::vector<BuiltinKernel> pack_kernels(const WeightSpec& spec) {
  return {{"sluice_pack",
           concat(R"(#include "ops/pack/kernels/pack_fp4.cuh"
using namespace sluice::device;
extern "C" __global__ __launch_bounds__(kPackThreads)
void sluice_pack(const __grid_constant__ PackArguments arguments) {
  Fp4Packer<)",
                  matmul::decoder_type(spec.format, spec.activation), ">(arguments).run();\n}\n")},
          {"sluice_pack_end", R"(extern "C" __global__ void sluice_pack_end() {})"}};
}

const WeightSpec& PackedWeight::spec() const { return backend().spec; }

Device PackedWeight::device() const { return backend().device; }

int64_t PackedWeight::size_bytes() const { return backend().size_bytes; }

PackedWeight pack(const Stream& stream, const MatrixView& matrix, const PackOptions& options) {
  validate(matrix);
  auto state = std::make_shared<detail::PackedState>(
      detail::PackedState{.spec = {matrix.format, matrix.n(), matrix.k(), options.activation},
                          .device = stream.device()});
  validate(state->spec);
  for (const auto& [name, part] : {std::pair{"codes", &matrix.codes},
                                   {"scales", &matrix.scales},
                                   {"global_scale", &matrix.global_scale}}) {
    if (!part->device.is_host()) require_device(name, part->device, stream.device());
  }
  require_not_capturing("pack", stream);
  (stream.device().is_host() ? pack_on_host : pack_on_cuda)(stream, matrix, *state);
  return PackedWeight(std::move(state));
}

}  // namespace sluice
