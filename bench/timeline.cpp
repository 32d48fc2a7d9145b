#include "timeline.hpp"

#include <algorithm>
#include <span>

#include "core/fail.hpp"
#include "data.hpp"
#include "jit/builtin.hpp"

namespace sluice::bench {
namespace {

constexpr int64_t kMostStages = 1024;
/// Later blocks of a launch share the stamps of the second half of those.
constexpr int64_t kMostBlocks = 512;

/// In nanoseconds. Each block has its own, since atomics on one address would delay the kernel.
struct Stamps {
  uint64_t start;
  uint64_t released;
  uint64_t end;
};

Timeline* active = nullptr;

void replace_first(std::string& text, std::string_view old, const std::string& replacement) {
  if (const size_t at = text.find(old); at != std::string::npos)
    text.replace(at, old.size(), replacement);
}

/// A kernel gets a second parameter, which pdl_wait() finds by its name in PTX.
void add_stamps(Source& source) {
  const std::string name = source.name.substr(0, source.name.find('.'));
  replace_first(source.text, " arguments) {",
                " arguments, void* stamps) {\n  const Stamped stamped;");
  source.text = concat("#define SLUICE_STAMPS \"", name, "_param_1\"\n", R"(
__forceinline__ void stamp(int which, bool is_mine) {
  const unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  const unsigned half = )",
                       kMostBlocks / 2, R"(, place = block < half ? block : half + block % half;
  asm volatile("{ .reg .pred p; .reg .b64 at, now; setp.ne.b32 p, %0, 0;"
               "ld.param.u64 at, [" SLUICE_STAMPS "]; add.u64 at, at, %1;"
               "@p mov.u64 now, %%globaltimer; @p red.global.max.u64 [at], now; }"
               :: "r"(int(is_mine)), "l"(24UL * place + 8 * which));
}
struct Stamped {
  __forceinline__ Stamped() { stamp(0, threadIdx.x == 0); }
  __forceinline__ ~Stamped() { stamp(2, threadIdx.x % 32 == 0); }
};
)",
                       source.text);
  if (const auto sync = source.headers.find("device/sync.cuh"); sync != source.headers.end()) {
    constexpr const char* kWait = R"(asm volatile("griddepcontrol.wait;" ::: "memory");)";
    replace_first(sync->second, kWait, concat(kWait, "stamp(1, threadIdx.x == 0);"));
  }
}

}  // namespace

Timeline::Timeline(const Stream& stream)
    : stream_(stream),
      stamps_(stream.allocate(DType::U8, {kMostStages + 1, kMostBlocks * sizeof(Stamps)})) {
  active = this;
  substitute_.cuLaunchKernelEx = &launch;
  cuda::substitute_driver(&substitute_);
  substitute_builtins(&add_stamps);
}

Timeline::~Timeline() {
  substitute_builtins(nullptr);
  cuda::substitute_driver(nullptr);
}

CUresult Timeline::launch(const CUlaunchConfig* config, CUfunction kernel, void** arguments,
                          void** extra) {
  std::vector<Stage>& stages = active->stages_;
  const int64_t place =
      active->is_recording_ ? std::min(std::ssize(stages), kMostStages) : kMostStages;
  if (active->is_recording_) {
    const char* name = "";
    SLUICE_CU(cuFuncGetName, &name, kernel);
    stages.push_back({name, int64_t{config->gridDimX} * config->gridDimY * config->gridDimZ});
  }
  void* stamps = active->stamps_.slice(0, place, place + 1).data;
  void* both[] = {arguments != nullptr ? arguments[0] : nullptr, &stamps};
  return active->driver_.cuLaunchKernelEx(config, kernel, both, extra);
}

std::vector<Stage> Timeline::record(const std::function<void()>& enqueue, int replays) {
  stream_.fill_bytes(stamps_, 0);
  is_recording_ = true;
  const Graph graph = stream_.capture(enqueue);
  is_recording_ = false;
  std::vector<Stage> stages = std::exchange(stages_, {});
  require(std::ssize(stages) <= kMostStages, "timeline: expected at most ", kMostStages,
          " launches, got ", stages.size());
  for (int replay = 0; replay < replays; ++replay) graph.launch(stream_);

  const TensorView all = to_host(stream_, stamps_);
  const auto* next = static_cast<const Stamps*>(all.data);
  const uint64_t origin = next->start;
  const auto us = [&](uint64_t stamp) { return static_cast<int64_t>(stamp - origin) / 1e3; };
  for (Stage& stage : stages) {
    const std::span blocks(next, std::min(stage.blocks, kMostBlocks));
    next += kMostBlocks;
    const auto least = [&](uint64_t Stamps::*which) {
      return us(std::ranges::min(blocks, {}, which).*which);
    };
    stage.start = least(&Stamps::start);
    stage.released = std::max(stage.start, least(&Stamps::released));
    stage.first_end = least(&Stamps::end);
    stage.end = us(std::ranges::max(blocks, {}, &Stamps::end).end);
  }
  return stages;
}

}  // namespace sluice::bench
