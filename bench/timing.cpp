#include "timing.hpp"

#include <algorithm>
#include <map>
#include <thread>
#include <vector>

#include "core/sizes.hpp"
#include "data.hpp"
#include "jit/builtin.hpp"
#include "runtime/cuda/launch.hpp"

namespace sluice::bench {
namespace {

constexpr int kReplays = 7;
/// A graph lasts at least this long, so that its own launch does not count.
constexpr double kGraphMicroseconds = 1500;
constexpr int64_t kMaxCopies = 2048;

constexpr const char* kFloorKernel = R"(
struct Arguments { const uint4* data; long count; unsigned* never; };
extern "C" __global__ void read_once(Arguments arguments) {
  const long threads = gridDim.x * blockDim.x;
  unsigned mix = 0;
  for (long first = blockIdx.x * blockDim.x + threadIdx.x; first < arguments.count; first += 8 * threads) {
    uint4 words[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + i * threads < arguments.count) words[i] = __ldcs(arguments.data + first + i * threads);
    }
#pragma unroll
    for (const uint4& word : words) mix ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (mix == 0x9E3779B9) *arguments.never = mix;
})";

struct FloorArguments {
  const void* data;
  int64_t count;
  void* never;
};

Graph capture_rounds(const Stream& stream, int rounds, int copies,
                     const std::function<void(int)>& enqueue) {
  return stream.capture([&] {
    for (int i = 0; i < rounds * copies; ++i) enqueue(i % copies);
  });
}

double median_replay_us(const Stream& stream, const Graph& graph, int replays) {
  graph.launch(stream);
  std::vector<Event> marks{stream.record({.timing = true})};
  for (int replay = 0; replay < replays; ++replay) {
    graph.launch(stream);
    marks.push_back(stream.record({.timing = true}));
  }
  stream.synchronize();
  std::vector<double> times(replays);
  for (int i = 0; i < replays; ++i) times[i] = 1e6 * marks[i + 1].seconds_since(marks[i]);
  // Under sustained load a GPU lowers its clock, which would make a time depend on the case
  // before.
  std::this_thread::sleep_for(
      std::chrono::duration<double>(2 * marks.back().seconds_since(marks[0])));
  std::sort(times.begin(), times.end());
  return times[replays / 2];
}

}  // namespace

int rotation_count(int64_t bytes) {
  return static_cast<int>(std::clamp<int64_t>(ceil_div(kRotationBytes, bytes), 2, kMaxCopies));
}

double time_us(const Stream& stream, int copies, const std::function<void(int)>& enqueue) {
  Graph graph = capture_rounds(stream, 1, copies, enqueue);
  const double round_us = std::max(median_replay_us(stream, graph, 1), 10.0);
  const int rounds = 1 + static_cast<int>(kGraphMicroseconds / round_us);
  if (rounds > 1) graph = capture_rounds(stream, rounds, copies, enqueue);
  return median_replay_us(stream, graph, kReplays) / (rounds * copies);
}

double rough_time_us(const Stream& stream, int copies, const std::function<void(int)>& enqueue) {
  const int calls = std::min(copies, 8);
  return median_replay_us(stream, capture_rounds(stream, 1, calls, enqueue), 1) / calls;
}

double Floor::read_us(int64_t bytes) {
  cuda::StreamState& queue = cuda::StreamState::of(stream_);
  // Not a built-in kernel: those give up L1 for shared memory, which would slow this one.
  static const Binary binary =
      Compiler::shared().compile({.text = kFloorKernel}, queue.state().properties().architecture());
  const cuda::CurrentContext scope(queue.state().raw());
  cuda::Unique<CUmodule, &cuda::Driver::cuModuleUnload> module(queue.state().raw());
  SLUICE_CU(cuModuleLoadData, module.out(), binary.image.data());
  CUfunction kernel = nullptr;
  SLUICE_CU(cuModuleGetFunction, &kernel, module.get(), "read_once");

  const int copies = rotation_count(bytes);
  const int64_t pitch = round_up(bytes, 256);
  if (!memory_.is_set() || memory_.size_bytes() < copies * pitch) {
    memory_ = {};
    memory_ = random_activations(stream_, DType::BF16, 1, copies * pitch / 2);
  }
  const int64_t count = ceil_div(bytes, 16);
  const int64_t sms = queue.state().properties().multiprocessors;
  const auto read_with = [&](int64_t blocks) {
    return [&, blocks](int copy) {
      FloorArguments arguments{static_cast<std::byte*>(memory_.data) + copy * pitch, count,
                               memory_.data};
      const cuda::Submission submission(queue);
      cuda::launch_with(submission, kernel,
                        {.grid = {static_cast<uint32_t>(blocks)}, .block = {256}}, arguments);
    };
  };
  std::map<double, int64_t> grids_by_time;
  for (const int64_t blocks : {sms * 2, sms * 4, sms * 8, sms * 16, ceil_div(count, 8 * 256)}) {
    const Graph round = capture_rounds(stream_, 1, copies, read_with(blocks));
    grids_by_time[median_replay_us(stream_, round, 3)] = blocks;
  }
  return time_us(stream_, copies, read_with(grids_by_time.begin()->second));
}

}  // namespace sluice::bench
