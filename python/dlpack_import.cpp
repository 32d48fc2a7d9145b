#include "dlpack.hpp"
#include "dlpack_types.hpp"
#include "gil.hpp"
#include "sluice/runtime/pinned_buffer.hpp"

namespace sluice::python {
namespace {

bool is_host_memory(int type) { return type == kDLCPU || type == kDLCUDAHost; }

Device import_device(DLDevice device, const char* operand) {
  if (is_host_memory(device.device_type)) return Device::host();
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) {
    return Device::cuda(device.device_id);
  }
  refuse(operand, ": expected host or CUDA memory, got DLPack device type ", device.device_type);
}

DType import_dtype(DLDataType type, const char* operand) {
  for (const auto& [dtype, code] : kDLPackTypes) {
    if (code != type.code || bit_width(dtype) != type.bits) continue;
    if (type.lanes == 1 || (type.lanes == 2 && dtype == DType::E2M1)) return dtype;
  }
  refuse(operand, ": expected a type that DType has, got DLPack type code ", int{type.code}, " of ",
         int{type.bits}, " bits and ", type.lanes, " lanes");
}

/// PyTorch counts FP4 in pairs along the last axis.
void split_pairs(TensorView& view, const char* operand) {
  if (view.rank() == 0) view.shape = view.strides = {1};
  const int last = view.rank() - 1;
  if (view.strides[last] != 1 && view.shape[last] > 1) {
    refuse(operand, ": expected consecutive FP4 pairs in a row, got strides ", view.strides);
  }
  for (int axis = 0; axis < last; ++axis) view.strides[axis] *= 2;
  view.shape[last] *= 2;
  view.strides[last] = 1;
}

TensorView describe(const DLTensor& tensor, const char* operand) {
  if (tensor.ndim < 0 || tensor.ndim > Dims::kMaxRank) {
    refuse(operand, ": expected at most ", Dims::kMaxRank, " axes, got ", tensor.ndim);
  }
  const auto rank = static_cast<size_t>(tensor.ndim);
  void* data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  TensorView view = TensorView::contiguous(data, import_dtype(tensor.dtype, operand),
                                           Dims(std::span<const int64_t>(tensor.shape, rank)),
                                           import_device(tensor.device, operand));
  if (data == nullptr && view.size() > 0) refuse(operand, ": expected memory, got a null pointer");
  if (tensor.strides != nullptr)
    view.strides = Dims(std::span<const int64_t>(tensor.strides, rank));
  if (tensor.dtype.lanes == 2) split_pairs(view, operand);
  return view;
}

/// From here on the tensor's deleter runs exactly once, even if it is refused.
template <class Managed>
TensorView adopt(Managed* managed, const char* operand) {
  auto owner = python_owner(managed, [](void* held) {
    auto* tensor = static_cast<Managed*>(held);
    if (tensor->deleter != nullptr) tensor->deleter(tensor);
  });
  uint64_t flags = 0;
  if constexpr (kIsVersioned<Managed>) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      refuse(operand, ": expected DLPack 1, got version ", managed->version.major);
    }
    flags = managed->flags;
  }
  TensorView view = describe(managed->dl_tensor, operand);
  if (view.dtype == DType::E2M1 && (flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0) {
    refuse(operand, ": expected FP4 packed two to a byte, got it padded");
  }
  // What is written to a copy would never reach the caller.
  view.read_only = (flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0;
  view.owner = std::move(owner);
  return view;
}

template <class Managed>
Managed* consume(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName<Managed>) == 0) return nullptr;
  void* managed = PyCapsule_GetPointer(capsule.ptr(), kCapsuleName<Managed>);
  PyCapsule_SetName(capsule.ptr(),
                    kIsVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor");
  return static_cast<Managed*>(managed);
}

TensorView import_capsule(nb::handle capsule, const char* operand) {
  if (auto* managed = consume<DLManagedTensorVersioned>(capsule)) return adopt(managed, operand);
  if (auto* managed = consume<DLManagedTensor>(capsule)) return adopt(managed, operand);
  refuse(operand, ": expected an unused DLPack capsule, got ", nb::repr(capsule).c_str());
}

/// The C functions with which a type exports its tensors, with no Python code to run.
const DLPackExchangeAPI* exchange_api(nb::handle object) {
  static const nb::handle attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(object.type(), attribute, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  auto* header = static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

nb::object ask_for_capsule(nb::handle object) {
  const int device_type = nb::cast<int>(nb::int_(call(object.attr("__dlpack_device__"))[0]));
  const nb::object method = object.attr("__dlpack__");
  nb::dict request;
  // -1 asks the producer to order nothing. Host memory takes no stream.
  request["stream"] = is_host_memory(device_type) ? nb::none() : nb::cast(-1);
  request["max_version"] = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
  try {
    return call(method, nb::tuple(), request);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  nb::del(request["max_version"]);  // A producer from before DLPack 1.0.
  return call(method, nb::tuple(), request);
}

TensorView import_foreign(nb::handle object, const char* operand) {
  if (const DLPackExchangeAPI* api = exchange_api(object)) {
    DLManagedTensorVersioned* managed = nullptr;
    if (api->managed_tensor_from_py_object_no_sync(object.ptr(), &managed) != 0) {
      throw nb::python_error();
    }
    return adopt(managed, operand);
  }
  if (PyCapsule_CheckExact(object.ptr())) return import_capsule(object, operand);
  if (nb::isinstance<PinnedBuffer>(object)) return nb::cast<const PinnedBuffer&>(object).view();
  if (!nb::hasattr(object, "__dlpack__")) {
    refuse(operand, ": expected a DLPack tensor, got ", type_of(object));
  }
  return import_capsule(ask_for_capsule(object), operand);
}

}  // namespace

TensorView import_tensor(nb::handle object, const char* operand) {
  if (nb::isinstance<TensorView>(object)) return nb::cast<const TensorView&>(object);
  try {
    return import_foreign(object, operand);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string reason = nb::str(error.value()).c_str();
    refuse(operand, ": expected a tensor that exports itself, got ", type_of(object),
           " that did not: ", reason.substr(0, reason.find('\n')));
  }
}

std::vector<TensorView> views_of(const std::vector<Tensor>& tensors, const char* operand) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) views.push_back(view_of(tensor, operand));
  return views;
}

}  // namespace sluice::python
