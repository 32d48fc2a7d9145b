#include "dlpack.hpp"
#include "dlpack_types.hpp"
#include "gil.hpp"
#include "pytorch.hpp"
#include "sluice/runtime/context.hpp"
#include "sluice/runtime/pinned_buffer.hpp"

namespace sluice::python {
namespace {

/// DLPack's numbers for streams.
constexpr intptr_t kNoOrder = -1;
constexpr intptr_t kLegacyStream = 1;
constexpr intptr_t kPerThreadStream = 2;

/// Whom a tensor is imported for.
struct Consumer {
  const Stream* stream = nullptr;  ///< Null if it is not yet known.
  bool borrows = false;
};

bool is_host_memory(int type) { return type == kDLCPU || type == kDLCUDAHost; }

Device import_device(DLDevice device, const char* operand) {
  if (is_host_memory(device.device_type)) return Device::host();
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) {
    return Device::cuda(device.device_id);
  }
  refuse(operand, ": expected host or CUDA memory, got DLPack device type ", device.device_type);
}

DType import_dtype(DLDataType type, const char* operand) {
  for (const DLPackType& each : kDLPackTypes) {
    if (each.code != type.code || bit_width(each.dtype) != type.bits) continue;
    if (type.lanes == 1 || (type.lanes == 2 && each.dtype == DType::E2M1)) return each.dtype;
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

/// The stream that the producer is to make wait.
intptr_t stream_number(const Consumer& consumer) {
  if (consumer.borrows) return kNoOrder;
  if (consumer.stream == nullptr) return kLegacyStream;
  // A capture cannot wait for work outside it.
  if (consumer.stream->device().is_host() || consumer.stream->is_capturing()) return kNoOrder;
  return std::max(reinterpret_cast<intptr_t>(consumer.stream->native_handle()), kLegacyStream);
}

nb::object ask_for_capsule(nb::handle object, const Consumer& consumer) {
  const int device_type = nb::cast<int>(nb::int_(call(object.attr("__dlpack_device__"))[0]));
  const nb::object method = object.attr("__dlpack__");
  nb::dict request;
  request["stream"] = is_host_memory(device_type) ? nb::none() : nb::cast(stream_number(consumer));
  request["max_version"] = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
  try {
    return call(method, nb::tuple(), request);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  nb::del(request["max_version"]);  // A producer from before DLPack 1.0.
  return call(method, nb::tuple(), request);
}

TensorView import_foreign(nb::handle object, const char* operand, const Consumer& consumer) {
  const bool is_pytorch = pytorch::is_tensor(object);
  if (is_pytorch) pytorch::require_materialized(object, operand);
  if (const DLPackExchangeAPI* api = exchange_api(object)) {
    DLManagedTensorVersioned* managed = nullptr;
    if (api->managed_tensor_from_py_object_no_sync(object.ptr(), &managed) != 0) {
      throw nb::python_error();
    }
    TensorView view = adopt(managed, operand);
    if (view.device.is_host() || view.size() == 0 || consumer.borrows) return view;
    if (is_pytorch) {
      void* current = nullptr;
      if (api->current_work_stream(kDLCUDA, view.device.ordinal, &current) != 0) {
        throw nb::python_error();
      }
      view.owner = pytorch::lend(object, view, current);
      return view;
    }
  }
  if (PyCapsule_CheckExact(object.ptr())) return import_capsule(object, operand);
  if (nb::isinstance<PinnedBuffer>(object)) return nb::cast<const PinnedBuffer&>(object).view();
  if (!nb::hasattr(object, "__dlpack__")) {
    refuse(operand, ": expected a DLPack tensor, got ", type_of(object));
  }
  TensorView view = import_capsule(ask_for_capsule(object, consumer), operand);
  if (!view.device.is_host() && consumer.stream == nullptr && !consumer.borrows) {
    view.owner = dlpack_stream(view.device, kLegacyStream).lend(view.owner, Reuse::AfterRelease);
  }
  return view;
}

TensorView import_for(const Consumer& consumer, nb::handle object, const char* operand) {
  if (nb::isinstance<TensorView>(object)) return nb::cast<const TensorView&>(object);
  try {
    return import_foreign(object, operand, consumer);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string reason = nb::str(error.value()).c_str();
    refuse(operand, ": expected a tensor that exports itself, got ", type_of(object),
           " that did not: ", reason.substr(0, reason.find('\n')));
  }
}

}  // namespace

Stream dlpack_stream(Device device, intptr_t number) {
  return Context::cuda(device.ordinal)
      .wrap_stream(reinterpret_cast<void*>(number == kPerThreadStream ? kLegacyStream : number));
}

TensorView import_tensor(nb::handle object, const char* operand, const Stream* stream) {
  return import_for({.stream = stream}, object, operand);
}

TensorView borrow_tensor(nb::handle object, const char* operand) {
  TensorView view = import_for({.borrows = true}, object, operand);
  view.owner.reset();
  return view;
}

std::vector<TensorView> views_of(const std::vector<Tensor>& tensors, const char* operand,
                                 const Stream* stream) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) views.push_back(view_of(tensor, operand, stream));
  return views;
}

}  // namespace sluice::python
