#pragma once

#include <list>

#include "plan/contract.hpp"
#include "plan/kernels/narrow.cuh"
#include "plan/launches.hpp"

namespace sluice::detail {

/// All of a plan that does not depend on its operation.
class PlanCore {
 public:
  /// What a plan has for each stream that it runs on.
  struct Lane {
    std::shared_ptr<StreamBackend> stream;
    std::optional<Status> status{};  ///< So that a fault is raised on the stream that met it.
    std::shared_ptr<cuda::Workspace> workspace{};
  };

  /// `polls` is unset for an operation that has no faults.
  PlanCore(const Stream& stream, std::string name, std::optional<bool> polls);

  /// For the constructor of a plan on a GPU.
  void load(const KernelList& kernels);
  void reserve(const cuda::AreaBytes& bytes);
  /// A number on the device, which lasts as long as the plan's work.
  const float* constant(float value);

  /// Refuses a stream of another context, and raises the faults of earlier work that are known.
  void check_stream(const Stream& stream) const;
  /// A capture has the lane of the constructor's stream, since its graph may run on any.
  const Lane& lane(const Stream& stream, bool is_captured) const;

  const Stream& home() const { return home_; }
  const Status& status() const { return first_lane_.status.value(); }
  const KernelSet& kernels() const { return *kernels_; }
  const std::vector<std::string>& kernel_names() const { return kernel_names_; }
  const std::vector<std::shared_ptr<Owner>>& constants() const { return constants_; }
  const cuda::AreaBytes& most_bytes() const { return most_bytes_; }

 private:
  Lane new_lane(const Stream& stream) const;

  Stream home_;
  std::string name_;
  std::optional<bool> polls_;
  std::unique_ptr<KernelSet> kernels_;
  std::vector<std::string> kernel_names_;
  std::vector<std::shared_ptr<Owner>> constants_;
  cuda::AreaBytes most_bytes_{};
  Lane first_lane_;
  mutable std::mutex mutex_;
  mutable std::list<Lane> other_lanes_;
};

/// What runs before and after an operation whose kernels take only 32-bit indices.
struct Narrowing {
  /// Replaces the i64 indices in `operands` with i32 ones from `room`.
  Narrowing(const OperandTable& table, void* operands, Carver& room);

  static BuiltinKernel kernel();
  /// Its grid is empty if there is nothing to do.
  static LaunchConfig config(const device::NarrowArguments& arguments);

  device::NarrowArguments before{};
  device::NarrowArguments after{.widens = true};
};

}  // namespace sluice::detail
