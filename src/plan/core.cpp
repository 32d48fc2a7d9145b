#include "plan/core.hpp"

#include <bit>

#include "runtime/operands.hpp"

namespace sluice::detail {
namespace {

/// So many lanes outlast their streams' handles, for callers that wrap a stream anew in each call.
constexpr size_t kIdleLanes = 4;

}  // namespace

PlanCore::PlanCore(const Stream& stream, std::string name, std::optional<bool> polls)
    : home_(stream), name_(std::move(name)), polls_(polls) {
  first_lane_ = new_lane(stream);
}

PlanCore::Lane PlanCore::new_lane(const Stream& stream) const {
  Lane lane{stream.backend().shared_from_this()};
  if (polls_.value_or(false) && first_lane_.status) {
    lane.status = first_lane_.status;
  } else if (polls_) {
    lane.status.emplace(Stream(lane.stream), name_, *polls_);
  }
  if (!stream.device().is_host()) lane.workspace = cuda::StreamState::of(stream).workspace();
  return lane;
}

void PlanCore::load(const KernelList& kernels) {
  kernels_ = std::make_unique<KernelSet>(cuda::StreamState::of(home_).state(), kernels.own);
  for (const BuiltinKernel& kernel : kernels.own) kernel_names_.push_back(kernel.name);
}

void PlanCore::reserve(const cuda::AreaBytes& bytes) {
  most_bytes_ = bytes;
  // A stream that captures may never run eager work.
  if (!home_.is_capturing()) first_lane_.workspace->acquire(bytes);
}

const float* PlanCore::constant(float value) {
  StreamBackend& stream = home_.backend();
  const std::array words{std::bit_cast<uint32_t>(value)};
  const auto [data, owner] = stream.allocate(sizeof(value), stream.context().default_pool(), words);
  constants_.push_back(owner);
  return static_cast<const float*>(data);
}

void PlanCore::check_stream(const Stream& stream) const {
  ContextBackend& context = stream.backend().context();
  require_device("stream", context.device(), home_.backend().context().device());
  context.faults().raise_if_rung(stream.backend().handle());
}

const PlanCore::Lane& PlanCore::lane(const Stream& stream, bool is_captured) const {
  const StreamBackend* const key = &stream.backend();
  if (is_captured || key == first_lane_.stream.get()) return first_lane_;
  const auto is_its = [&](const Lane& lane) { return lane.stream.get() == key; };
  std::list<Lane> spare;  // Made and dropped with no lock, as either may run users' code.
  for (;; spare.push_back(new_lane(stream))) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(other_lanes_, is_its);
    if (found != other_lanes_.end()) return *found;
    if (spare.empty()) continue;
    other_lanes_.splice(other_lanes_.end(), spare);
    // A caller is a user of its stream, so its lane stays for as long as its call.
    for (auto next = other_lanes_.begin();
         next != other_lanes_.end() && other_lanes_.size() > kIdleLanes;) {
      const auto lane = next++;
      if (!lane->stream->has_users()) spare.splice(spare.end(), other_lanes_, lane);
    }
    return other_lanes_.back();
  }
}

Narrowing::Narrowing(const OperandTable& table, void* operands, Carver& room) {
  for (const OperandRow& row : table) {
    if (!row.is_narrowed) continue;
    auto& view = row.in<TensorView>(operands);
    if (!view.is_set() || view.dtype != DType::I64) continue;
    const TensorView narrow = room.tensor(DType::I32, view.shape, Area::Indices);
    const device::NarrowArguments::Array array{static_cast<int64_t*>(view.data),
                                               static_cast<int*>(narrow.data), view.size(),
                                               view.shape[view.rank() - 1], view.strides[0]};
    before.arrays[before.array_count++] = array;
    if (row.is_written) after.arrays[after.array_count++] = array;
    view = narrow;
  }
}

BuiltinKernel Narrowing::kernel() {
  return entry_kernel("narrow", "plan/kernels/narrow.cuh", "NarrowArguments", "kNarrowThreads",
                      "arguments.run()");
}

LaunchConfig Narrowing::config(const device::NarrowArguments& arguments) {
  int64_t most = 0;
  for (const auto& array : arguments.arrays) most = std::max(most, array.count);
  const int64_t blocks = std::min<int64_t>(ceil_div(most, device::kNarrowThreads), 1024);
  return pdl_launch({blocks, arguments.array_count}, device::kNarrowThreads);
}

}  // namespace sluice::detail
