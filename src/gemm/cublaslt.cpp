#include "gemm/cublaslt.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "core/fail.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice::lt {
namespace {

void check(int status) {
  if (status == kSuccess) return;
  fail(status == kOutOfMemory ? ErrorCode::OutOfMemory : ErrorCode::Driver,
       "cuBLASLt failed: ", Api::get().status_text(status));
}

/// It has both statuses for GEMMs that it has no kernel for.
bool is_refusal(int status) { return status == kNotSupported || status == kInvalidValue; }

template <class Object, class Value>
void set(int (*setter)(Object*, int, const void*, size_t), Object& object, int attribute,
         Value value) {
  check(setter(&object, attribute, &value, sizeof(value)));
}

int type_code(DType dtype) {
  return dtype == DType::BF16  ? kBF16
         : dtype == DType::F16 ? kF16
         : dtype == DType::F32 ? kF32
                               : kE4M3;
}

Layout describe(const Gemm& gemm, const Matrix& matrix, int64_t rows, int64_t columns) {
  const Api& api = Api::get();
  if (matrix.transposed) std::swap(rows, columns);
  Layout layout;
  check(api.init_layout(&layout, sizeof(layout), type_code(matrix.dtype), columns, rows,
                        matrix.stride));
  if (gemm.batch > 1) {
    set(api.set_layout, layout, kBatchCount, static_cast<int32_t>(gemm.batch));
    set(api.set_layout, layout, kBatchStride, matrix.batch_stride);
  }
  return layout;
}

/// Room for any one operand of a miniature: two matrices of f32, each with a row's gap.
constexpr int64_t kMiniatureBytes = 2 * 4 * (256 + 16) * (4096 + 16);

/// A small GEMM that takes the same kernels: its sizes and strides are as divisible. All its
/// operands lie in `memory`, since nobody reads its result.
Gemm miniature(Gemm gemm, const void* memory) {
  const auto shrink = [](int64_t size, int64_t half) {
    return size < 2 * half ? size : half + size % half;
  };
  const int64_t m = gemm.m = shrink(gemm.m, 128);
  const int64_t n = gemm.n = shrink(gemm.n, 128);
  const int64_t k = gemm.k = shrink(gemm.k, 2048);
  gemm.batch = std::min<int64_t>(gemm.batch, 2);
  const auto place = [&](Matrix& matrix, int64_t rows, int64_t columns) {
    if (matrix.data == nullptr) return;
    if (matrix.transposed) std::swap(rows, columns);
    const auto as_aligned = [](int64_t least, int64_t like) {
      return least + ((like - least) & 15);
    };
    matrix.data = memory;
    matrix.stride = as_aligned(columns, matrix.stride);
    matrix.batch_stride = as_aligned(rows * matrix.stride, matrix.batch_stride);
    if (matrix.scales != nullptr) matrix.scales = static_cast<const float*>(memory);
  };
  place(gemm.left, m, k);
  place(gemm.right, k, n);
  place(gemm.residual, m, n);
  place(gemm.output, m, n);
  if (gemm.bias != nullptr) gemm.bias = memory;
  return gemm;
}

/// One for each context, for the life of the process. Any thread may use it.
void* handle_of(CUcontext context) {
  static auto* const mutex = new std::mutex;
  static auto* const handles = new std::map<CUcontext, void*>;
  const std::lock_guard lock(*mutex);
  void*& handle = (*handles)[context];
  if (handle == nullptr) {
    const cuda::Housekeeping scope(context);
    check(Api::get().create(&handle));
  }
  return handle;
}

}  // namespace

Descriptors::Descriptors(const Gemm& gemm)
    : a(describe(gemm, gemm.right, gemm.k, gemm.n)),
      b(describe(gemm, gemm.left, gemm.m, gemm.k)),
      d(describe(gemm, gemm.output, gemm.m, gemm.n)),
      c(gemm.residual.data != nullptr ? describe(gemm, gemm.residual, gemm.m, gemm.n) : d) {
  const Api& api = Api::get();
  check(api.init_operation(&operation, sizeof(operation), kSumInF32, kF32));
  const auto set_attribute = [&](int attribute, auto value) {
    set(api.set_operation, operation, attribute, value);
  };
  if (gemm.right.transposed) set_attribute(kTransposeA, 1);
  if (gemm.left.transposed) set_attribute(kTransposeB, 1);
  if (gemm.bias != nullptr) {
    set_attribute(kEpilogue, kAddBias);
    set_attribute(kBiasPointer, gemm.bias);
  }
  if (gemm.left.scales != nullptr) {
    set_attribute(kScalePointerA, gemm.right.scales);
    set_attribute(kScalePointerB, gemm.left.scales);
    set_attribute(kScaleModeA, gemm.right.scale_mode);
    set_attribute(kScaleModeB, gemm.left.scale_mode);
  }
}

int Gemm::alignment() const {
  uint64_t bits = 16 | reinterpret_cast<uintptr_t>(bias);
  for (const Matrix* matrix : {&left, &right, &residual, &output}) {
    bits |= reinterpret_cast<uintptr_t>(matrix->data) |
            reinterpret_cast<uintptr_t>(matrix->scales) |
            (matrix->stride | matrix->batch_stride) * (bit_width(matrix->dtype) / 8);
  }
  return 1 << std::countr_zero(bits);
}

Multiplier::Multiplier(const Stream& stream)
    : stream_(stream),
      handle_(handle_of(cuda::StreamState::of(stream).state().raw())),
      placeholder_(stream.allocate(DType::F32, {4})) {}

std::optional<Algorithm> Multiplier::choose(const Gemm& gemm) const {
  const Api& api = Api::get();
  const cuda::Housekeeping scope(cuda::StreamState::of(stream_).state().raw());
  Preference preference;
  check(api.init_preference(&preference, sizeof(preference)));
  set(api.set_preference, preference, kMaxWorkspace, kWorkspaceBytes);
  set(api.set_preference, preference, kReductionSchemes, kReduceInF32);
  for (int operand = 0; operand < 4; ++operand) {
    set(api.set_preference, preference, kAlignmentA + operand, gemm.alignment());
  }
  const Descriptors it(gemm);
  Suggestion best{};
  int found = 0;
  const int status = api.suggest(handle_, &it.operation, &it.a, &it.b, &it.c, &it.d, &preference, 1,
                                 &best, &found);
  if (!is_refusal(status)) check(status);
  return found > 0 ? std::optional(best.algorithm) : std::nullopt;
}

void Multiplier::warm(const Gemm& gemm, const Algorithm& algorithm) const {
  // A capture would load them too, but it makes another thread's device-wide wait fail.
  const Stream side = stream_.context().create_stream();
  const TensorView scratch = side.allocate(DType::U8, {kMiniatureBytes});
  const TensorView workspace = side.allocate(DType::U8, {kWorkspaceBytes});
  const cuda::Housekeeping scope(cuda::StreamState::of(side).state().raw());
  const Gemm small = miniature(gemm, scratch.data);
  launch(cuda::StreamState::of(side).raw(), workspace.data, small, Descriptors(small), algorithm);
  side.backend().synchronize();
}

bool Multiplier::launch(CUstream stream, void* workspace, const Gemm& gemm, const Descriptors& it,
                        const Algorithm& algorithm) const {
  const bool adds = gemm.residual.data != nullptr;
  // With a residual in place and a beta of exactly 1, cuBLASLt rounds to 16 bits before it adds.
  // With the next float it adds in fp32, and the error bound has room for the difference.
  const bool rounds_twice =
      gemm.residual.data == gemm.output.data && gemm.beta == 1 && gemm.output.dtype != DType::F32;
  const float beta = !adds ? 0 : rounds_twice ? 1 + 0x1p-23F : gemm.beta;
  void* output = const_cast<void*>(gemm.output.data);
  const int status =
      Api::get().multiply(handle_, &it.operation, &gemm.alpha, gemm.right.data, &it.a,
                          gemm.left.data, &it.b, &beta, adds ? gemm.residual.data : output, &it.c,
                          output, &it.d, &algorithm, workspace, kWorkspaceBytes, stream);
  if (!is_refusal(status)) check(status);
  return status == kSuccess;
}

AlgorithmTable::AlgorithmTable(const Multiplier& multiplier, const Gemm& largest, int64_t above) {
  for (Gemm gemm = largest; above < largest.m; above = gemm.m) {
    // Eight steps to each doubling: the best tile depends on how the last wave fills.
    const auto step =
        static_cast<int64_t>(std::max<uint64_t>(std::bit_floor<uint64_t>(above) / 8, 8));
    gemm.m = std::min((above / step + 1) * step, largest.m);
    const std::optional<Algorithm> algorithm = multiplier.choose(gemm);
    const auto is_same = [&](const Entry& entry) { return entry.algorithm == algorithm; };
    if (algorithm && std::none_of(entries_.begin(), entries_.end(), is_same)) {
      multiplier.warm(gemm, *algorithm);
    }
    entries_.push_back({gemm.m, algorithm});
  }
}

const Algorithm* AlgorithmTable::find(int64_t rows) const {
  const auto entry = std::partition_point(entries_.begin(), entries_.end(),
                                          [&](const Entry& each) { return each.most_rows < rows; });
  if (entry == entries_.end()) return nullptr;
  const std::optional<Algorithm>& algorithm = entry->algorithm;
  return algorithm ? &*algorithm : nullptr;
}

}  // namespace sluice::lt
