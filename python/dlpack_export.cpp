#include "dlpack.hpp"
#include "dlpack_types.hpp"
#include "gil.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice::python {
namespace {

using Pair = std::pair<int, int>;

Pair export_device(const TensorView& view) {
  return view.device.is_host() ? Pair{kDLCPU, 0} : Pair{kDLCUDA, view.device.ordinal};
}

/// Counts FP4 in pairs where it can, which is the one form that PyTorch takes.
bool join_pairs(TensorView& view) {
  const int last = view.rank() - 1;
  if (view.dtype != DType::E2M1 || last < 0) return false;
  const auto is_even = [](int64_t count) { return count % 2 == 0; };
  if (view.strides[last] != 1 || !is_even(view.shape[last]) ||
      !std::all_of(view.strides.begin(), view.strides.end() - 1, is_even)) {
    return false;
  }
  view.shape[last] /= 2;
  for (int axis = 0; axis < last; ++axis) view.strides[axis] /= 2;
  return true;
}

template <class Managed>
nb::object make_capsule(const TensorView& source) {
  struct Export {
    TensorView view;
    Managed managed{};
  };
  auto held = std::make_unique<Export>(Export{source});
  auto& [view, managed] = *held;
  const uint16_t lanes = join_pairs(view) ? 2 : 1;
  const auto code = std::ranges::find(kDLPackTypes, view.dtype, &DLPackType::dtype)->code;
  const auto [device_type, device_id] = export_device(view);
  managed.dl_tensor = {
      .data = view.data,
      .device = {static_cast<DLDeviceType>(device_type), device_id},
      .ndim = view.rank(),
      .dtype = {static_cast<uint8_t>(code), static_cast<uint8_t>(bit_width(view.dtype)), lanes},
      .shape = &view.shape[0],
      .strides = &view.strides[0],
  };
  managed.manager_ctx = held.get();
  managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  if constexpr (kIsVersioned<Managed>) {
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.flags = view.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  }

  PyObject* capsule = PyCapsule_New(&managed, kCapsuleName<Managed>, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kCapsuleName<Managed>) == 0) return;  // A consumer has it.
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, kCapsuleName<Managed>));
    unused->deleter(unused);
  });
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = held.release();
  return nb::steal(capsule);
}

/// The consumer waits for the work on the memory so far, and the memory's release for the consumer.
void hand_over(const TensorView& view, std::optional<intptr_t> stream) {
  if (stream == -1) return;
  const WithoutGil unlocked;
  if (view.device.is_host()) return Context::host().create_stream().wait_for_users(view);
  const Stream consumer = dlpack_stream(view.device, stream.value_or(0));
  consumer.wait_for_users(view);
  consumer.submit({&view, 1}, [] {});
}

nb::object export_tensor(const TensorView& view, std::optional<intptr_t> stream,
                         std::optional<Pair> max_version, std::optional<Pair> device,
                         std::optional<bool> copy) {
  if (copy.value_or(false) || device.value_or(export_device(view)) != export_device(view)) {
    throw nb::buffer_error("a TensorView is exported with no copy; use Stream.copy for one");
  }
  const bool versioned = max_version && max_version->first >= DLPACK_MAJOR_VERSION;
  if (view.read_only && !versioned) {
    throw nb::buffer_error("a read-only TensorView needs a consumer of DLPack 1.0 or newer");
  }
  hand_over(view, stream);
  return versioned ? make_capsule<DLManagedTensorVersioned>(view)
                   : make_capsule<DLManagedTensor>(view);
}

}  // namespace

void def_dlpack_export(nb::class_<TensorView>& type) {
  type.def("__dlpack__", export_tensor, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none(),
           "Shares the memory. The consumer's stream waits for the work that uses it.")
      .def("__dlpack_device__", export_device);
}

}  // namespace sluice::python
