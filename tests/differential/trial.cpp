#include "differential/trial.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/sizes.hpp"
#include "ops/attention_fixture.hpp"
#include "runtime/cuda/workspace.hpp"
#include "support/settings.hpp"

namespace sluice::trial {
namespace {

/// Calls `visit(strided, packed, bytes)` for each run of consecutive elements, with its offset in
/// bytes in the view and in a contiguous copy.
template <class Visit>
void for_each_run(const TensorView& view, const Visit& visit) {
  const int64_t bytes = byte_size(view.dtype, 1);
  const int last = view.rank() - 1;
  const int64_t run = last >= 0 && view.strides[last] == 1 ? view.shape[last] : 1;
  const int64_t size = view.size();
  for (int64_t first = 0; first < size; first += run) {
    int64_t offset = 0;
    for (int64_t rest = first, axis = last; axis >= 0; rest /= view.shape[axis--]) {
      offset += rest % view.shape[axis] * view.strides[axis];
    }
    visit(offset * bytes, first * bytes, run * bytes);
  }
}

uint8_t* start(const TensorView& view) { return static_cast<uint8_t*>(view.data); }

TensorView all_ones(DType dtype, const Dims& shape) {
  TensorView tensor = test::host_tensor(dtype, shape);
  std::fill_n(start(tensor), tensor.size_bytes(), 0xFF);
  return tensor;
}

std::vector<test::Path> host_and_gpu() {
  std::vector<test::Path> paths = test::all_paths();
  std::erase_if(paths, [](const test::Path& path) { return path.portable; });
  return paths;
}

}  // namespace
}  // namespace sluice::trial

namespace sluice::test {

Trial::Trial(const Stream& stream, bool portable, uint64_t seed)
    : Random(seed), stream(stream), portable(portable), seed_(seed) {
  note("making the case");
  if (stream.device().is_host()) return;
  // Other plans may leave anything in the scratch area, NaN included.
  constexpr int64_t kBytes = 128 << 20;
  const auto workspace = cuda::StreamState::of(stream).workspace();
  void* scratch = workspace->acquire({kBytes})[0].data;
  stream.fill_bytes(TensorView::contiguous(scratch, DType::U8, {kBytes}, stream.device()), 0xFF);
  workspace_ = workspace;
}

int64_t Trial::extent(int64_t most_on_host, int64_t most_on_gpu) {
  const auto most = static_cast<double>(stream.device().is_host() ? most_on_host : most_on_gpu);
  return between(1, std::llround(std::pow(most, static_cast<double>(between(1, 4)) / 4)));
}

int64_t Trial::unit_for(DType dtype, int64_t alignment) {
  return std::max<int64_t>((coin() ? 16 : alignment) / byte_size(dtype, 1), 1);
}

TensorView Trial::place(const TensorView& view, const Dims& strides, int64_t unit) {
  if (view.size() == 0) return to_device(stream, view);
  const int64_t offset = byte_size(view.dtype, unit * between(0, 3));
  int64_t span = 1;
  for (int axis = 0; axis < view.rank(); ++axis) span += (view.shape[axis] - 1) * strides[axis];
  const TensorView staged = trial::all_ones(DType::U8, {offset + byte_size(view.dtype, span) + 64});
  TensorView placed{nullptr, view.dtype, view.shape, strides, stream.device()};
  trial::for_each_run(placed, [&](int64_t strided, int64_t packed, int64_t bytes) {
    std::memcpy(trial::start(staged) + offset + strided, trial::start(view) + packed, bytes);
  });
  const TensorView frame = to_device(stream, staged);
  placed.data = trial::start(frame) + offset;
  placed.owner = frame.owner;
  placed_.push_back({frame, placed});
  return placed;
}

TensorView Trial::scatter(const TensorView& view, int64_t alignment) {
  if (view.rank() < 2) return shift(view, alignment);
  const int64_t unit = unit_for(view.dtype, alignment);
  Dims strides = view.strides;
  int64_t span = view.shape[view.rank() - 1];
  for (const int64_t axis : permutation(*this, view.rank() - 1)) {
    strides[axis] = round_up(span, unit) + unit * pick({0, 0, 1, 3});
    span = strides[axis] * view.shape[axis];
  }
  return place(view, strides, unit);
}

TensorView Trial::shift(const TensorView& view, int64_t alignment) {
  return view.is_set() ? place(view, view.strides, unit_for(view.dtype, alignment)) : view;
}

MatrixView Trial::scatter(MatrixView matrix, int64_t code_alignment) {
  matrix.codes = scatter(matrix.codes, code_alignment);
  TensorView& scales = matrix.scales;
  if (matrix.scale_layout == ScaleLayout::Swizzled) {
    scales = shift(scales);
  } else if (matrix.format == WeightFormat::FP8Block && coin()) {
    scales = place(scales, {1, scales.shape[0] + between(0, 3)}, 1);
  } else {
    scales = scatter(scales);
  }
  matrix.zeros = scatter(matrix.zeros);
  matrix.global_scale = shift(matrix.global_scale);
  return matrix;
}

TensorView Trial::blank(DType dtype, const Dims& shape, int64_t alignment) {
  return scatter(trial::all_ones(dtype, shape), alignment);
}

TensorView Trial::gather(const TensorView& view) const {
  return view.is_set() ? contiguous_copy(with_strides_on_host(stream, view)) : view;
}

void Trial::expect_gaps_untouched() const {
  for (const Placed& placed : placed_) {
    std::vector<uint8_t> frame = bytes_of(to_host(stream, placed.frame));
    uint8_t* first = frame.data() + (trial::start(placed.view) - trial::start(placed.frame));
    trial::for_each_run(placed.view, [&](int64_t strided, int64_t, int64_t bytes) {
      std::memset(first + strided, 0xFF, bytes);
    });
    EXPECT_TRUE(frame == std::vector<uint8_t>(frame.size(), 0xFF))
        << "written outside " << placed.view << " with strides " << placed.view.strides;
  }
}

TensorView contiguous_copy(const TensorView& view) {
  TensorView copy = host_tensor(view.dtype, view.shape);
  trial::for_each_run(view, [&](int64_t strided, int64_t packed, int64_t bytes) {
    std::memcpy(trial::start(copy) + packed, trial::start(view) + strided, bytes);
  });
  return copy;
}

void expect_within_a_step(const TensorView& actual, const TensorView& expected, double floor) {
  const DType dtype = expected.dtype;
  // That of f32 is the documented error of a norm's arithmetic.
  const double step = dtype == DType::E4M3   ? 0x1p-3
                      : dtype == DType::BF16 ? 0x1p-7
                      : dtype == DType::F16  ? 0x1p-10
                                             : 0x1p-18;
  const double least = std::max(floor, dtype == DType::F16 ? 0x1p-14 : 0);
  const Values ours = values_of(actual);
  const Values theirs = values_of(expected);
  for (size_t i = 0; i < theirs.size(); ++i) {
    if (std::abs(ours[i] - theirs[i]) <= step * std::max(std::abs(theirs[i]), least)) continue;
    FAIL() << "value " << i << " of " << actual << " is " << ours[i] << ", not " << theirs[i];
  }
}

TensorView index_tensor(DType dtype, const std::vector<int64_t>& values) {
  TensorView tensor = host_tensor(dtype, {std::ssize(values)});
  if (dtype == DType::I64) {
    std::ranges::copy(values, static_cast<int64_t*>(tensor.data));
  } else {
    std::ranges::copy(values, static_cast<int32_t*>(tensor.data));
  }
  return tensor;
}

std::vector<int64_t> permutation(Random& random, int64_t count) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; i < count; ++i) std::swap(order[i], order[random.between(0, i)]);
  return order;
}

void Differential::run_trials(int usual_count, const std::function<void(Trial&)>& body) const {
  const int count = std::stoi(setting("SLUICE_TEST_CASES", std::to_string(usual_count)));
  for (int index = 0; index < count; ++index) {
    Trial trial(stream(), GetParam().portable, first_seed() + index);
    EXPECT_NO_THROW({
      body(trial);
      trial.expect_gaps_untouched();
    });
  }
}

SLUICE_ON_PATHS(Differential, trial::host_and_gpu());
SLUICE_ON_EVERY_PATH(DifferentialPaths);

}  // namespace sluice::test
