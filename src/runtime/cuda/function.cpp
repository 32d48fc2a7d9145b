#include <array>

#include "core/fail.hpp"
#include "runtime/cuda/graph.hpp"
#include "runtime/cuda/launch.hpp"
#include "runtime/cuda/module.hpp"
#include "runtime/operands.hpp"

namespace sluice {
namespace {

using detail::FunctionState;

constexpr uint32_t kMaxGridX = 0x7FFFFFFF;
constexpr uint32_t kMaxGridYZ = 65535;
constexpr uint32_t kMaxBlockZ = 64;
constexpr int kMaxClusterBlocks = 16;

/// In floating point, since three 32-bit factors can overflow 64 bits.
double volume(Dim3 size) { return static_cast<double>(size.x) * size.y * size.z; }

[[gnu::noinline]] void check_cluster(const FunctionState& kernel, const LaunchConfig& config) {
  const auto& [x, y, z] = config.cluster;
  require(volume(config.cluster) >= 1 && volume(config.cluster) <= kMaxClusterBlocks, kernel.name,
          ": cluster: expected 1 to ", kMaxClusterBlocks, " blocks, got ", config.cluster);
  require(config.grid.x % x == 0 && config.grid.y % y == 0 && config.grid.z % z == 0, kernel.name,
          ": grid: expected whole clusters of ", config.cluster, ", got ", config.grid);
  if (kernel.context.properties().compute_capability < 90) {
    fail(ErrorCode::Unsupported, kernel.name, ": cluster: expected sm_90 or newer, got ",
         kernel.context.properties().architecture());
  }
}

void check_config(const FunctionState& kernel, const LaunchConfig& config) {
  const FunctionProperties& limits = kernel.properties;
  require(config.grid.x <= kMaxGridX && config.grid.y <= kMaxGridYZ && config.grid.z <= kMaxGridYZ,
          kernel.name, ": grid: expected at most ", Dim3{kMaxGridX, kMaxGridYZ, kMaxGridYZ},
          ", got ", config.grid);
  const double threads = volume(config.block);
  require(threads >= 1 && threads <= limits.max_threads && config.block.z <= kMaxBlockZ,
          kernel.name, ": block: expected 1 to ", limits.max_threads, " threads, at most ",
          kMaxBlockZ, " along z, got ", config.block);
  require(config.shared_bytes <= static_cast<uint32_t>(limits.max_dynamic_shared_bytes),
          kernel.name, ": shared_bytes: expected at most ", limits.max_dynamic_shared_bytes,
          ", got ", config.shared_bytes);
  if (config.cluster != Dim3{}) check_cluster(kernel, config);
}

void check_count(const FunctionState& kernel, size_t count) {
  const size_t expected = kernel.properties.parameter_sizes.size();
  require(count == expected, kernel.name, ": expected ", expected, " arguments, got ", count);
}

void check_size(const FunctionState& kernel, size_t index, size_t size) {
  const size_t expected = kernel.properties.parameter_sizes[index];
  require(size == expected, kernel.name, ": argument ", index, ": expected ", expected,
          " bytes, got ", size);
}

void check_memory(const FunctionState& kernel, size_t index, const Argument& argument,
                  const TensorView& view) {
  if (!view.is_set()) return;
  const bool in_reach = view.device == kernel.context.device() ||
                        (view.device.is_host() && kernel.context.is_pinned(view));
  if (!in_reach) {
    fail(ErrorCode::ContextMismatch, kernel.name, ": argument ", index, ": expected it on ",
         kernel.context.device(), " or pinned, got it on ", view.device);
  }
  const DType expected = argument.dtype.value_or(view.dtype);
  require(view.dtype == expected, kernel.name, ": argument ", index, ": expected ", expected,
          ", got ", view);
  require((reinterpret_cast<uintptr_t>(view.data) & (argument.alignment - 1)) == 0, kernel.name,
          ": argument ", index, ": expected an address that is a multiple of ", argument.alignment,
          ", got ", view.data);
  require(!argument.written || !view.read_only, kernel.name, ": argument ", index,
          ": expected writable memory, got a read-only view");
}

/// Checked arguments in the driver's form, on the stack unless there are very many.
class CheckedArguments {
 public:
  CheckedArguments(const FunctionState& kernel, std::span<const Argument> arguments) {
    check_count(kernel, arguments.size());
    if (arguments.size() > few_.size()) many_.resize(arguments.size());
    for (size_t index = 0; index < arguments.size(); ++index) {
      const Argument& argument = arguments[index];
      check_size(kernel, index, argument.bytes.size());
      for (const TensorView& view : argument.memory) check_memory(kernel, index, argument, view);
      pointers()[index] = const_cast<std::byte*>(argument.bytes.data());
    }
  }

  void** pointers() { return many_.empty() ? few_.data() : many_.data(); }

 private:
  std::array<void*, 64> few_;
  std::vector<void*> many_;
};

cuda::Owners owners_of(std::span<const Argument> arguments) {
  cuda::Owners owners;
  for (const Argument& argument : arguments) {
    for (const TensorView& view : argument.memory) {
      if (view.owner) owners.push_back(view.owner);
    }
  }
  return owners;
}

/// Out of line: an eager launch should touch as little code as it can.
[[gnu::noinline]] void capture_launch(cuda::Submission& submission, const Function& function,
                                      const LaunchConfig& config, void** pointers,
                                      std::span<const Argument> arguments) {
  const detail::CapturedKernel launch{function, config};
  cuda::Owners owners = owners_of(arguments);
  std::erase_if(owners, [&](const auto& owner) { return !submission.use_in_capture(owner); });
  cuda::launch(submission, launch.function.backend().raw, launch.config, pointers);

  // The new node is all that the stream's next work would depend on.
  CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  const CUresult status = cuda::driver().cuStreamGetCaptureInfo(
      submission.stream().raw(), &state, nullptr, nullptr, &nodes, &edges, &count);
  cuda::Recording& recording = *submission.recording();
  const std::lock_guard lock(recording.mutex);
  recording.kernels.push_back({launch, count == 1 ? nodes[0] : nullptr, owners});
  cuda::check(status, "cuStreamGetCaptureInfo");
}

}  // namespace

const std::string& Function::name() const { return backend().name; }

const FunctionProperties& Function::properties() const { return backend().properties; }

bool Function::operator==(const Function& other) const {
  return backend().raw == other.backend().raw;
}

int Function::blocks_per_multiprocessor(int threads, int shared_bytes) const {
  check_config(backend(), {.block = {static_cast<uint32_t>(threads)},
                           .shared_bytes = static_cast<uint32_t>(shared_bytes)});
  const cuda::Housekeeping scope(backend().context.raw());
  int blocks = 0;
  SLUICE_CU(cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, backend().raw, threads,
            shared_bytes);
  return blocks;
}

void Function::require_parameter_sizes(std::span<const size_t> sizes) const {
  check_count(backend(), sizes.size());
  for (size_t index = 0; index < sizes.size(); ++index) check_size(backend(), index, sizes[index]);
}

void Function::launch(const Stream& stream, const LaunchConfig& config,
                      std::span<const Argument> arguments) const {
  const FunctionState& kernel = backend();
  require_device("stream", stream.device(), kernel.context.device());
  check_config(kernel, config);
  CheckedArguments checked(kernel, arguments);
  if (volume(config.grid) == 0) return;

  cuda::Submission submission(cuda::StreamState::of(stream));
  if (submission.recording() != nullptr) {
    return capture_launch(submission, *this, config, checked.pointers(), arguments);
  }
  submission.use(kernel.module);
  for (const Argument& argument : arguments) {
    for (const TensorView& view : argument.memory) submission.use(view.owner);
  }
  cuda::launch(submission, kernel.raw, config, checked.pointers());
}

void Function::update(const Graph& graph, const KernelNode& node, const LaunchConfig& config,
                      std::span<const Argument> arguments) const {
  const FunctionState& kernel = backend();
  if (node.graph_ != graph.backend().id) {
    fail(ErrorCode::ForeignNode, "node: expected one of this graph, got one of another");
  }
  require(node.function() == *this, "node: expected a launch of this ", kernel.name,
          ", got one of another kernel, ", node.function().name());
  check_config(kernel, config);
  require(volume(config.grid) > 0, kernel.name, ": grid: expected a block or more, got ",
          config.grid);
  const LaunchConfig& captured = node.captured_config();
  require(config.cluster == captured.cluster, kernel.name, ": cluster: expected the captured ",
          captured.cluster, ", got ", config.cluster, "; capture again to change it");
  require(config.dependent == captured.dependent, kernel.name, ": dependent: expected ",
          std::boolalpha, captured.dependent, " as captured; capture again to change it");
  CheckedArguments checked(kernel, arguments);

  const auto& [grid, block] = std::pair(config.grid, config.block);
  static_cast<cuda::GraphState&>(graph.backend())
      .update(node.index_,
              {kernel.raw, grid.x, grid.y, grid.z, block.x, block.y, block.z, config.shared_bytes,
               checked.pointers()},
              owners_of(arguments));
  kernel.context.releases().collect(cuda::ReleaseQueue::kNeverBlock);
}

}  // namespace sluice
