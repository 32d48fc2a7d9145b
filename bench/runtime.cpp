#include "runtime.hpp"

#include <algorithm>
#include <chrono>

#include "core/fail.hpp"
#include "data.hpp"
#include "gemm/cublaslt.hpp"
#include "runtime/cuda/module.hpp"
#include "runtime/cuda/scopes.hpp"
#include "runtime/cuda/stream.hpp"

namespace sluice::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Microseconds = std::chrono::duration<double, std::micro>;

/// Few enough that the driver's queue never fills, which would time the device instead.
constexpr int kCallsPerBatch = 100;
constexpr int kBatches = 501;

constexpr const char* kCountKernel = R"(
extern "C" __global__ void count(int* total, const int* step, int factor) { *total += *step * factor; }
)";

template <class Call>
double batch_us(const Stream& stream, const Call& call) {
  stream.synchronize();
  const auto start = Clock::now();
  for (int i = 0; i < kCallsPerBatch; ++i) call();
  return Microseconds(Clock::now() - start).count() / kCallsPerBatch;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

/// Batches alternate, so that both see the same machine. Only the driver's finds its context
/// current: Sluice also pays for setting and restoring it.
template <class Ours, class Bare>
Row compare(const Stream& stream, const std::string& name, const Ours& ours, const Bare& bare) {
  std::vector<double> our_times;
  std::vector<double> bare_times;
  for (int batch = 0; batch < kBatches; ++batch) {
    our_times.push_back(batch_us(stream, ours));
    const cuda::CurrentContext scope(cuda::StreamState::of(stream).state().raw());
    bare_times.push_back(batch_us(stream, bare));
  }
  stream.synchronize();
  const double us = median(our_times);
  const double bare_us = median(bare_times);
  return {{"suite", "runtime"},
          {"case", name},
          {"us", us},
          {"added_us", us - bare_us},
          {"peers", {{"driver", bare_us}}}};
}

/// The launches that some code makes, copied on their way to the driver.
class BareLaunches {
 public:
  explicit BareLaunches(const std::function<void()>& enqueue) {
    static thread_local std::vector<Launch>* seen = nullptr;
    seen = &launches_;
    cuda::Driver listener = cuda::driver();
    listener.cuLaunchKernelEx = [](const CUlaunchConfig* config, CUfunction function,
                                   void** arguments, void** /*extra*/) {
      seen->push_back(copy_of(*config, function, arguments));
      return CUDA_SUCCESS;
    };
    cuda::substitute_driver(&listener);
    const std::shared_ptr<void> restore(nullptr, [](void*) { cuda::substitute_driver(nullptr); });
    enqueue();
  }

  void operator()() const {
    for (const Launch& launch : launches_) {
      cuda::check(launch_(&launch.config, launch.function,
                          const_cast<void**>(launch.pointers.data()), nullptr),
                  "cuLaunchKernelEx");
    }
  }

 private:
  struct Launch {
    CUlaunchConfig config;
    CUfunction function;
    std::vector<CUlaunchAttribute> attributes;
    std::vector<std::string> values{};
    std::vector<void*> pointers{};
  };

  static Launch copy_of(const CUlaunchConfig& config, CUfunction function, void** arguments) {
    Launch launch{config, function, {config.attrs, config.attrs + config.numAttrs}};
    launch.config.attrs = launch.attributes.data();
    for (const size_t size : cuda::parameter_sizes(function)) {
      launch.values.emplace_back(static_cast<const char*>(arguments[launch.values.size()]), size);
    }
    for (std::string& value : launch.values) launch.pointers.push_back(value.data());
    return launch;
  }

  std::vector<Launch> launches_;
  PFN_cuLaunchKernelEx_v11060 launch_ = cuda::driver().cuLaunchKernelEx;
};

template <class Ours>
Row compare_with_its_launches(const Stream& stream, const std::string& name, const Ours& ours) {
  return compare(stream, name, ours, BareLaunches(ours));
}

Row time_graph_launch(const Stream& stream, const std::function<void()>& enqueue) {
  const Graph graph = stream.capture(enqueue);
  const cuda::StreamState& queue = cuda::StreamState::of(stream);
  cuda::Unique<CUgraph, &cuda::Driver::cuGraphDestroy> bare(queue.state().raw());
  cuda::Unique<CUgraphExec, &cuda::Driver::cuGraphExecDestroy> instance(queue.state().raw());
  {
    const BareLaunches launches(enqueue);
    const cuda::CurrentContext scope(queue.state().raw());
    SLUICE_CU(cuStreamBeginCapture, queue.raw(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    launches();
    SLUICE_CU(cuStreamEndCapture, queue.raw(), bare.out());
    SLUICE_CU(cuGraphInstantiateWithFlags, instance.out(), bare.get(),
              CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
  }
  return compare(
      stream, "graph launch", [&] { graph.launch(stream); },
      [&] { SLUICE_CU(cuGraphLaunch, instance.get(), queue.raw()); });
}

void time_kernel_calls(const Stream& stream, Report& report) {
  const Kernel<int*, const int*, int> kernel(
      Compiler::shared().load(stream.context(), {.text = kCountKernel}), "count");
  const auto total = stream.allocate<int>(1);
  const auto step = stream.allocate<int>(1);
  stream.fill(total, 0);
  stream.fill(step, 1);
  const auto launch = [&] { kernel.launch(stream, {}, total, step, 1); };
  TensorView foreign = step;
  foreign.owner = make_owner(step);
  // As on a thread where the CUDA runtime or PyTorch has run.
  const auto with_context_current = [&] {
    const cuda::CurrentContext scope(cuda::StreamState::of(stream).state().raw());
    return compare_with_its_launches(stream, "typed launch, context set", launch);
  };

  const std::array rows{
      compare_with_its_launches(stream, "typed launch, pooled memory", launch),
      with_context_current(),
      compare_with_its_launches(stream, "typed launch, foreign owner",
                                [&] { kernel.launch(stream, {}, total, foreign, 1); }),
      time_graph_launch(stream, launch)};
  std::array<int, 1> counted{};
  stream.copy_blocking(host_view(counted), total);
  if (const int expected = 2 * rows.size() * kBatches * kCallsPerBatch; counted[0] != expected) {
    fail(ErrorCode::Driver, "expected ", expected, " timed launches to run, got ", counted[0]);
  }
  for (const Row& row : rows) report.add(row);
}

void time_plan_calls(const Stream& stream, Report& report) {
  // With f32 outputs, so that no other suite has loaded these kernels.
  const LinearSpec spec{.weight = {.n = 4096, .k = 4096}, .max_rows = 4096, .output = DType::F32};
  LinearPlan::precompile(spec, stream.context().properties());
  const auto start = Clock::now();
  const LinearPlan plan(stream, spec);
  const double ready_us = Microseconds(Clock::now() - start).count();

  const MatrixView matrix = random_weight(spec.weight.format, spec.weight.n, spec.weight.k);
  const PackedWeight weight = pack(stream, matrix);
  for (const int64_t rows : {1, 256}) {
    const TensorView input = random_activations(stream, DType::BF16, rows, spec.weight.k);
    const TensorView output = stream.allocate(DType::F32, {rows, spec.weight.n});
    const LinearOperands operands{.input = input, .weight = weight, .output = output};
    report.add(compare_with_its_launches(stream, concat("linear execute, M = ", rows),
                                         [&] { plan.execute(stream, operands); }));
  }
  report.add({{"suite", "runtime"}, {"case", "new linear plan, warm cache"}, {"us", ready_us}});
}

Row time_library_call(const Stream& stream) {
  constexpr int64_t kSide = 512;
  const PackedWeight weight = pack(stream, random_weight(WeightFormat::BF16, kSide, kSide));
  const LinearPlan plan(stream, {.weight = weight.spec(), .max_rows = kSide});
  const LinearOperands operands = random_operands(stream, weight, kSide);
  const lt::Multiplier multiplier(stream);
  const TensorView workspace = stream.allocate(DType::U8, {lt::kWorkspaceBytes});
  const lt::Gemm gemm{.m = kSide,
                      .n = kSide,
                      .k = kSide,
                      .left = {operands.input.data, DType::BF16, kSide},
                      .right = {.data = operands.input.data, .stride = kSide, .transposed = true},
                      .output = {operands.output.data, DType::BF16, kSide}};
  const lt::Descriptors descriptors(gemm);
  const std::optional<lt::Algorithm> algorithm = multiplier.choose(gemm);
  if (!algorithm) fail(ErrorCode::Driver, "cuBLASLt has no kernel for a plain bf16 GEMM");
  const auto bare = [&, chosen = *algorithm] {
    multiplier.launch(cuda::StreamState::of(stream).raw(), workspace.data, gemm, descriptors,
                      chosen);
  };
  return compare(
      stream, "linear execute, cuBLASLt", [&] { plan.execute(stream, operands); }, bare);
}

}  // namespace

void run_runtime_suite(const Stream& stream, Report& report) {
  report.expect(9);
  time_kernel_calls(stream, report);
  time_plan_calls(stream, report);
  report.add(time_checkpoint_load(stream));
  report.add(time_library_call(stream));
}

}  // namespace sluice::bench
