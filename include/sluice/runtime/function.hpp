#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sluice/core/handle.hpp"
#include "sluice/core/tensor.hpp"
#include "sluice/runtime/launch.hpp"
#include "sluice/runtime/tensor_map.hpp"

namespace sluice {

class Graph;
class KernelNode;
class Stream;

/// One argument of an untyped launch. It borrows all that it is made from.
struct Argument {
  /// The parameter's value.
  std::span<const std::byte> bytes{};
  /// The memory that the value points to. It is checked to be within the device's reach, and kept
  /// alive for the kernel.
  std::span<const TensorView> memory{};
  /// What the kernel needs of that memory.
  std::optional<DType> dtype{};
  size_t alignment = 1;  ///< A power of two.
  bool written = false;

  template <class T>
  static Argument value(const T& value, std::span<const TensorView> memory = {}) {
    static_assert(std::is_trivially_copyable_v<T>, "arguments are copied as bytes");
    return {std::as_bytes(std::span(&value, 1)), memory};
  }
  /// A pointer to the view's first element; null for a view that is not set.
  static Argument pointer(const TensorView& view) { return value(view.data, {&view, 1}); }
  static Argument tensor_map(const TensorMap& map) { return {map.bytes(), {&map.tensor(), 1}}; }
};

struct FunctionProperties {
  std::vector<size_t> parameter_sizes{};  ///< In bytes, as the binary has them.
  int max_threads = 0;                    ///< In a block.
  int registers = 0;                      ///< Of a thread.
  int local_bytes = 0;                    ///< Of a thread: its stack and spills.
  int static_shared_bytes = 0;
  int max_dynamic_shared_bytes = 0;
};

/// A kernel whose signature is known only at run time. It keeps its module alive.
class Function : public detail::Handle<const detail::FunctionState> {
 public:
  using Handle::Handle;

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] const FunctionProperties& properties() const;

  /// How many such blocks one SM runs at a time.
  [[nodiscard]] int blocks_per_multiprocessor(int threads, int shared_bytes = 0) const;

  /// Throws InvalidArgument unless the binary has parameters of these sizes.
  void require_parameter_sizes(std::span<const size_t> sizes) const;

  /// Checks the sizes and the arguments, then enqueues. An empty grid enqueues nothing.
  void launch(const Stream& stream, const LaunchConfig& config,
              std::span<const Argument> arguments) const;

  /// Changes a node that runs this kernel, for later launches of the graph. The cluster and
  /// `dependent` stay as they were captured. Throws ForeignNode for a node of another graph.
  void update(const Graph& graph, const KernelNode& node, const LaunchConfig& config,
              std::span<const Argument> arguments) const;

  bool operator==(const Function& other) const;
};

}  // namespace sluice
