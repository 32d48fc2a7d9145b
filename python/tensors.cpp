#include "dlpack.hpp"
#include "dlpack_types.hpp"

namespace sluice::python {
namespace {

std::array<nb::handle, kDLPackTypes.size()> dtype_objects;

void bind_dtypes(nb::module_& module) {
  nb::enum_<DType> type(module, "DType");
  for (const DLPackType& each : kDLPackTypes) {
    type.value(each.python_name, each.dtype);
    dtype_objects[static_cast<size_t>(each.dtype)] =
        nb::object(type.attr(each.python_name)).release();
  }
  module.def("bit_width", bit_width, "dtype"_a);
  module.def("byte_size", byte_size, "dtype"_a, "count"_a,
             "Bytes that `count` consecutive elements occupy, rounded up.");
}

void bind_device(nb::module_& module) {
  nb::class_<Device> device(module, "Device", "Where memory lives: the host, or a CUDA device.");
  device.def_static("host", Device::host)
      .def_static(
          "cuda",
          [](int ordinal) {
            if (ordinal < 0) refuse("ordinal: expected 0 or more, got ", ordinal);
            return Device::cuda(ordinal);
          },
          "ordinal"_a = 0)
      .def_ro("ordinal", &Device::ordinal)
      .def("is_host", &Device::is_host)
      .def("__repr__", join<Device>);
  def_equality(device, [](Device self) { return self.ordinal; });
}

TensorView borrow(const Tensor& tensor) {
  if (PyCapsule_CheckExact(tensor.object.ptr())) {
    refuse("tensor: expected an object that keeps its memory, got a capsule");
  }
  return borrow_tensor(tensor.object, "tensor");
}

}  // namespace

std::optional<DType> dtype_of(nb::handle object) noexcept {
  for (size_t i = 0; i < dtype_objects.size(); ++i) {
    if (object.is(dtype_objects[i])) return DType(i);
  }
  // From Python 3.11 on, the name of a static type comes without its module.
  if (!type_of(object).ends_with("dtype")) return std::nullopt;
  const std::string text = nb::str(object).c_str();
  for (const DLPackType& each : kDLPackTypes) {
    if (text == std::string("torch.").append(each.torch_name)) return each.dtype;
  }
  return std::nullopt;
}

nb::handle object_of(DType dtype) noexcept { return dtype_objects[static_cast<size_t>(dtype)]; }

void bind_tensors(nb::module_& module) {
  bind_dtypes(module);
  bind_device(module);

  nb::class_<TensorView> type(module, "TensorView", nb::is_final(),
                              "A typed window on memory. Shape and strides count elements.");
  type.def(
          "__init__",
          [](TensorView* self, const Tensor& tensor) {
            new (self) TensorView(view_of(tensor, "tensor"));
          },
          "tensor"_a, "Shares the memory of any DLPack tensor, and keeps it alive.")
      .def_static("borrow", borrow, "tensor"_a, nb::keep_alive<0, 1>(),
                  "A view with no owner: nothing waits for its producer, or keeps its memory.")
      .def_prop_ro("data",
                   [](const TensorView& self) { return reinterpret_cast<uintptr_t>(self.data); })
      .def_ro("dtype", &TensorView::dtype)
      .def_ro("shape", &TensorView::shape)
      .def_ro("strides", &TensorView::strides)
      .def_prop_ro("device", [](const TensorView& self) { return self.device; })
      .def_ro("read_only", &TensorView::read_only)
      .def("rank", &TensorView::rank)
      .def("size", &TensorView::size)
      .def("size_bytes", &TensorView::size_bytes)
      .def("is_contiguous", &TensorView::is_contiguous)
      .def("slice", &TensorView::slice, "axis"_a, "begin"_a, "end"_a,
           "Indices [begin, end) of one axis.")
      .def(
          "reinterpret",
          [](const TensorView& self, DType dtype, const Shape& shape) {
            return self.reinterpret(dtype, Dims(shape));
          },
          "dtype"_a, "shape"_a, "The bytes of a contiguous view as another type and shape.")
      .def(
          "reshape",
          [](const TensorView& self, const Shape& shape) { return self.reshape(Dims(shape)); },
          "shape"_a)
      .def("__repr__", [](const TensorView& self) {
        return join("<TensorView ", self, " on ", self.device, ">");
      });
  def_dlpack_export(type);
}

}  // namespace sluice::python
