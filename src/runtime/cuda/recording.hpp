#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "runtime/cuda/workspace.hpp"

namespace sluice::cuda {

using Owners = std::vector<std::shared_ptr<Owner>>;

/// A captured launch of a user's kernel. Its owners are kept apart, since an update replaces them.
struct KernelRecord {
  detail::CapturedKernel launch;
  CUgraphNode node;
  Owners owners;
};

/// What a captured graph uses.
struct Recording {
  /// Who keeps a new one. For a capture of ours that has just begun it is the caller, whose graph
  /// will hold it. In another library's capture the driver holds it, for as long as the graph, an
  /// instance or a launch of it exists.
  enum class Holder { kCaller, kDriver };

  /// That of the capture that `stream` is in, or null if it is in none.
  static std::shared_ptr<Recording> of(StreamState& stream, Holder holder = Holder::kDriver);

  /// That of the branch which `stream` captures: the graph's own, unless it shares one.
  std::shared_ptr<Workspace> workspace_of(StreamState& stream);
  void share_workspace(StreamState& stream, std::shared_ptr<Workspace> workspace);

  bool is_foreign = false;
  std::mutex mutex;
  std::unordered_set<std::shared_ptr<Owner>> owners;
  std::vector<KernelRecord> kernels;
  std::map<CUstream, std::shared_ptr<Workspace>> workspaces;
  /// Those of streams, each with the branch that uses it. Launches lock them in this order.
  std::map<std::shared_ptr<Workspace>, CUstream> shared_workspaces;
};

}  // namespace sluice::cuda
