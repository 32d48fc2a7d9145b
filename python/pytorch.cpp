#include "pytorch.hpp"

#include <map>

#include "dlpack.hpp"
#include "gil.hpp"

// Statics here are guarded by the GIL, which any call into Python may give up. None is ever freed.

namespace sluice::python::pytorch {
namespace {

nb::handle package;
nb::handle tensor_type;

nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

nb::object call_cuda(const char* function, const nb::tuple& arguments = nb::tuple()) {
  return call(package.attr("cuda").attr(function), arguments);
}

struct CurrentStream {
  Stream ours;
  nb::object theirs;
};

/// Kept for good: the allocator records an event on it when a tensor is freed, however late.
const CurrentStream& current_stream(Device device, void* handle) {
  static auto* const known = new std::map<std::pair<int, void*>, CurrentStream>;
  const std::pair key(device.ordinal, handle);
  if (const auto found = known->find(key); found != known->end()) return found->second;
  CurrentStream stream{dlpack_stream(device, reinterpret_cast<intptr_t>(handle)),
                       call_cuda("current_stream", nb::make_tuple(device.ordinal))};
  return known->emplace(key, std::move(stream)).first->second;
}

using PoolId = std::pair<uint64_t, uint64_t>;
constexpr PoolId kDefaultPool{0, 0};

/// A snapshot of the allocator takes milliseconds, so one serves until a segment is freed.
PoolId pool_of(uintptr_t address, Device device) {
  struct Segments {
    std::pair<int, int64_t> device_and_frees;
    std::map<uintptr_t, std::pair<uintptr_t, PoolId>> by_end;  // With each one's start.

    [[nodiscard]] const PoolId* find(uintptr_t address) const {
      const auto found = by_end.upper_bound(address);
      return found != by_end.end() && found->second.first <= address ? &found->second.second
                                                                     : nullptr;
    }
  };
  static auto* const known = new Segments;
  const nb::object counts =
      call_cuda("memory_stats_as_nested_dict", nb::make_tuple(device.ordinal));
  Segments now{{device.ordinal, nb::cast<int64_t>(counts["num_device_free"])}};
  if (known->device_and_frees != now.device_and_frees || known->find(address) == nullptr) {
    for (const nb::handle segment : call_cuda("memory_snapshot")) {
      const auto start = nb::cast<uintptr_t>(segment["address"]);
      now.by_end[start + nb::cast<uintptr_t>(segment["total_size"])] = {
          start, nb::cast<PoolId>(segment["segment_pool_id"])};
    }
    *known = std::move(now);
  }
  const PoolId* pool = known->find(address);
  return pool != nullptr ? *pool : kDefaultPool;
}

/// Whether a tensor lies in the pool of the graph that is being captured, which that graph keeps.
bool belongs_to_capture(const TensorView& view) {
  if (nb::cast<std::string>(call_cuda("get_allocator_backend")) != "native") return false;
  const PoolId pool = pool_of(reinterpret_cast<uintptr_t>(view.data), view.device);
  if (pool == kDefaultPool) return false;
  // PyTorch does not name that pool, but a new tensor comes from it.
  nb::dict options;
  options["device"] = join("cuda:", view.device.ordinal);
  const nb::object probe = call(package.attr("empty"), nb::make_tuple(1), options);
  return pool == pool_of(nb::cast<uintptr_t>(call(probe.attr("data_ptr"))), view.device);
}

}  // namespace

bool is_tensor(nb::handle object) {
  if (!tensor_type) {
    package = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!package || !nb::hasattr(package, "Tensor")) return false;
    package.inc_ref();
    tensor_type = nb::object(package.attr("Tensor")).release();
  }
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) != 0;
}

void require_materialized(nb::handle tensor, const char* operand) {
  static const nb::handle is_neg = interned("is_neg");
  if (call_method(tensor, is_neg).is(Py_True)) {
    refuse(operand, ": expected values as they lie in memory, got a view that negates them; ",
           "call resolve_neg()");
  }
}

std::shared_ptr<Owner> lend(nb::handle tensor, const TensorView& view, void* handle) {
  static const nb::handle storage = interned("untyped_storage");
  static const nb::handle resizable = interned("resizable");
  static const nb::handle record_stream = interned("record_stream");
  const CurrentStream& stream = current_stream(view.device, handle);
  // Memory that is not the allocator's, such as that of from_dlpack, cannot be resized.
  bool is_cached = call_method(call_method(tensor, storage), resizable).is(Py_True);
  if (is_cached && stream.ours.is_capturing()) {
    is_cached = belongs_to_capture(view);
  }
  // It does nothing for a tensor that was allocated on that stream.
  if (is_cached) call_method(tensor, record_stream, stream.theirs);
  return stream.ours.lend(view.owner, is_cached ? Reuse::InStreamOrder : Reuse::AfterRelease);
}

}  // namespace sluice::python::pytorch
