#include "cublas.hpp"

#include <iostream>

#include "core/sizes.hpp"
#include "data.hpp"
#include "timing.hpp"

namespace sluice::bench {

std::optional<Cublas> Cublas::if_present(const Stream& stream) {
  try {
    return std::optional<Cublas>(std::in_place, stream);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::MissingLibrary) throw;
    std::cerr << "No roofs or peers: " << error.what() << '\n';
    return std::nullopt;
  }
}

double Cublas::roof_us(DType activation, double multiply_adds) {
  constexpr int64_t kSide = 8192;
  const Kind kind = activation == DType::E4M3 ? Kind::Fp8ByTensor : Kind::BF16;
  return gemm_us(kind, kSide, kSide, kSide) * multiply_adds / (kSide * kSide * kSide);
}

double Cublas::gemm_us(Kind kind, int64_t m, int64_t n, int64_t k) {
  // Block scales want rows in fours, so its users pad them.
  if (kind == Kind::Fp8ByBlock) m = round_up(m, 4);
  const auto [entry, is_new] = times_.try_emplace({kind, {m, n, k}});
  if (is_new) entry->second = measure(kind, m, n, k);
  return entry->second;
}

double Cublas::measure(Kind kind, int64_t m, int64_t n, int64_t k) {
  const DType type = kind == Kind::BF16 ? DType::BF16 : DType::E4M3;
  const int copies = rotation_count(byte_size(type, n * k));
  const TensorView weights = random_activations(stream_, type, copies * n, k);
  const TensorView input = random_activations(stream_, type, m, k);
  const TensorView output = stream_.allocate(DType::BF16, {m, n});
  const auto scales = stream_.allocate<float>(std::max(m, n) * (k / 128 + 4));
  stream_.fill(scales, 1e-3);

  lt::Gemm gemm{.m = m,
                .n = n,
                .k = k,
                .left = {input.data, type, k},
                .right = {.data = weights.data, .dtype = type, .stride = k, .transposed = true},
                .output = {output.data, DType::BF16, n}};
  if (kind != Kind::BF16) {
    gemm.left.scales = gemm.right.scales = static_cast<const float*>(TensorView(scales).data);
  }
  if (kind == Kind::Fp8ByRow) gemm.left.scale_mode = gemm.right.scale_mode = lt::ScaleMode::Vector;
  if (kind == Kind::Fp8ByBlock) {
    gemm.left.scale_mode = lt::ScaleMode::Blocks1x128;
    gemm.right.scale_mode = lt::ScaleMode::Blocks128x128;
  }
  const std::optional<lt::Algorithm> algorithm = multiplier_.choose(gemm);
  if (!algorithm) return 0;
  multiplier_.warm(gemm, *algorithm);
  return time_us(stream_, copies, [&](int copy) {
    gemm.right.data = weights.slice(0, copy * n, (copy + 1) * n).data;
    const cuda::StreamState& queue = cuda::StreamState::of(stream_);
    const cuda::CurrentContext scope(queue.state().raw());
    if (!multiplier_.launch(queue.raw(), workspace_.data, gemm, lt::Descriptors(gemm),
                            *algorithm)) {
      fail(ErrorCode::Driver, "cuBLASLt refused its own choice of kernel");
    }
  });
}

}  // namespace sluice::bench
