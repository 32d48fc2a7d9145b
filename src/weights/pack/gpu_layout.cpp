#include "weights/pack/gpu_layout.hpp"

#include <utility>

#include "runtime/cuda/launch.hpp"
#include "runtime/upload.hpp"
#include "weights/pack/kernels/arguments.cuh"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

/// Where one matrix of a bank goes.
device::PackedMatrix matrix_of(const detail::PackedState& state, int64_t index) {
  device::PackedMatrix bank = state.packed;
  const int64_t tiles = bank.tile_index(0, 0, static_cast<int>(index));
  bank.data += tiles * dequantizer_of(state.spec).tile.bytes;
  bank.factors += index * bank.n;
  if (bank.block_scales != nullptr) bank.block_scales += 2 * tiles;
  if (bank.order != nullptr) bank.order += index * bank.k;
  return bank;
}

TensorView bytes_at(const detail::PackedState& state, const void* part, int64_t count) {
  const int64_t offset = static_cast<const uint8_t*>(part) - state.packed.data;
  return state.bytes.slice(0, offset, offset + count);
}

/// A plain launch, so that earlier kernels have ended their reads.
void launch_format_kernel(const Stream& stream, const LoadedKernel& kernel,
                          const detail::PackedState& state, int64_t index,
                          std::vector<MatrixView> matrices) {
  for (MatrixView& matrix : matrices) matrix = upload_unchecked(stream, matrix);
  cuda::Submission submission(cuda::StreamState::of(stream));
  submission.use(state.bytes.owner);
  device::PackArguments arguments{.packed = matrix_of(state, index),
                                  .in_halves = state.spec.gating == Gating::Halves};
  for (size_t part = 0; part < matrices.size(); ++part) {
    for_each_part(matrices[part], [&](const char*, const TensorView& view) {
      if (!view.device.is_host()) submission.use(view.owner);
    });
    arguments.matrices[part] = stored_matrix(matrices[part]);
  }
  cuda::launch_with(
      submission, kernel.function,
      {.grid = {static_cast<uint32_t>(state.packed.tile_count())}, .block = {device::kPackThreads}},
      arguments);
}

}  // namespace

GpuLayout gpu_layout(const WeightSpec& spec, int64_t matrices, void* memory) {
  const WeightDequantizer dequantizer = dequantizer_of(spec);
  const int64_t count = std::max<int64_t>(matrices, 1);
  GpuLayout layout{{.n = static_cast<int>(spec.n),
                    .k = static_cast<int>(spec.k),
                    .chunks = dequantizer.chunks(spec.k),
                    .matrices = static_cast<int>(matrices)},
                   0};
  const auto take = [&]<class T>(T*& part, int64_t elements) {
    if (memory != nullptr && elements > 0)
      part = reinterpret_cast<T*>(static_cast<uint8_t*>(memory) + layout.size_bytes);
    layout.size_bytes += round_up(elements * int64_t{sizeof(T)}, 16);
  };
  device::PackedMatrix& packed = layout.packed;
  const int64_t tiles = packed.tile_index(0, 0, static_cast<int>(count));
  take(packed.data, tiles * dequantizer.tile.bytes);
  take(packed.factors, count * spec.n);
  take(packed.wide, 1 + (matrices == 0 ? ceil_div(spec.n, 2) : 0));
  take(packed.block_scales, dequantizer.tile.has_block_scales ? 2 * tiles : 0);
  take(packed.order, spec.act_order ? count * spec.k : 0);
  return layout;
}

void pack_on_gpu(const Stream& stream, const detail::PackedState& state, int64_t first,
                 const std::vector<Joined>& weights) {
  cuda::StreamState& queue = cuda::StreamState::of(stream);
  const KernelSet kernels(queue.state(), pack_kernels(state.spec));
  // The other matrices of a bank may have wide channels, and there the count is only a hint.
  if (std::ssize(weights) >= state.matrices)
    stream.fill_bytes(bytes_at(state, state.packed.wide, 4), 0);
  for (int64_t index = first; const Joined& weight : weights) {
    if (state.spec.act_order) {
      const TensorView order =
          TensorView::contiguous(weight.order.data(), DType::U8, {1, 4 * state.spec.k});
      stream.copy(bytes_at(state, matrix_of(state, index).order, order.size()).reshape(order.shape),
                  upload_rows(stream, order));
    }
    launch_format_kernel(stream, kernels[0], state, index++, weight.matrices);
  }
  // Under PDL a GEMM reads weights before it waits for the previous kernel, so an empty kernel
  // follows the packer.
  cuda::launch(cuda::Submission(queue), kernels[1].function, {}, nullptr);
}

void unpack_on_gpu(const Stream& stream, const detail::PackedState& state, int64_t index,
                   const Joined& weight) {
  const KernelSet kernels(cuda::StreamState::of(stream).state(), {unpack_kernel(state.spec)});
  launch_format_kernel(stream, kernels[0], state, index, weight.matrices);
}

}  // namespace sluice
