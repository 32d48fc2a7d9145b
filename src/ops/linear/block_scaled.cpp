#include "ops/linear/block_scaled.hpp"

#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <utility>

#include "formats/host_matrix.hpp"
#include "runtime/cuda/scopes.hpp"
#include "sluice/ops/upload.hpp"
#include "sluice/runtime/context.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {
namespace {

thread_local std::optional<BlockScaledMma> forced_mma;

/// Codes of a few bits and scales from 1 to 4, so that fp32 holds every sum.
MatrixView exactly_summed(WeightFormat format, int64_t n, int64_t k, std::minstd_rand& random) {
  const auto bytes = [&](int64_t columns, const auto& from_random) {
    TensorView matrix = allocate_host_tensor(DType::U8, {n, columns});
    std::generate_n(row_start(matrix, 0), n * columns, [&] { return from_random(random() >> 8); });
    return matrix;
  };
  if (format == WeightFormat::NVFP4) {
    return {format, bytes(k / 2, std::identity{}),
            bytes(k / 16, [](auto bits) { return 0x38 + bits % 5 * 4; })};
  }
  return {format, bytes(k, [](auto bits) { return (bits & 0x8C) + 0x38; }),
          bytes(k / 32, [](auto bits) { return 127 + bits % 3; })};
}

}  // namespace

ForcedBlockScaledMma::ForcedBlockScaledMma(BlockScaledMma mma)
    : before_(std::exchange(forced_mma, mma)) {}

ForcedBlockScaledMma::~ForcedBlockScaledMma() { forced_mma = before_; }

bool agrees_with_portable(const Context& context, BlockScaledMma mma) {
  constexpr int64_t kRows = 8, kChannels = 32, kK = 128;
  const Stream stream = context.create_stream();
  // The plan that asks may be made during a capture.
  const cuda::Housekeeping scope(cuda::StreamState::of(stream).state().raw());
  std::minstd_rand random(1);
  return std::ranges::all_of(
      std::array{WeightFormat::NVFP4, WeightFormat::MXFP8}, [&](auto format) {
        const PackedWeight weight =
            pack(stream, exactly_summed(format, kChannels, kK, random), {code_dtype(format)});
        const MatrixView input = upload(stream, exactly_summed(format, kRows, kK, random));
        const auto product = [&](BlockScaledMma taken) {
          const ForcedBlockScaledMma forced(taken);
          const TensorView output = stream.allocate(DType::F32, {kRows, kChannels});
          LinearPlan(stream, {weight.spec(), kRows, DType::F32, {}, taken == BlockScaledMma::None})
              .execute(stream, {.quantized_input = input, .weight = weight, .output = output});
          std::vector<float> values(output.size());
          stream.copy_blocking(TensorView::contiguous(values.data(), DType::F32, output.shape),
                               output);
          return values;
        };
        return product(mma) == product(BlockScaledMma::None);
      });
}

BlockScaledMma block_scaled_mma(const LinearSpec& spec, const KernelList& kernels) {
  if (spec.portable || !takes_microscaled_input(spec.weight)) return BlockScaledMma::None;
  if (forced_mma) return *forced_mma;
  if (kernels.device.compute_capability != 120) return BlockScaledMma::None;
  if (kernels.context == nullptr) return BlockScaledMma::Native;
  static std::mutex mutex;
  static std::map<int, bool> trusted;
  const std::scoped_lock lock(mutex);
  const int ordinal = kernels.context->device().ordinal;
  if (!trusted.contains(ordinal))
    trusted[ordinal] = agrees_with_portable(*kernels.context, BlockScaledMma::Native);
  return trusted[ordinal] ? BlockScaledMma::Native : BlockScaledMma::None;
}

}  // namespace sluice
