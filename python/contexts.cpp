#include "fields.hpp"
#include "gil.hpp"
#include "sluice/runtime/context.hpp"
#include "sluice/runtime/profiler.hpp"
#include "sluice/runtime/status.hpp"

namespace sluice::python {
namespace {

void bind_devices(nb::module_& module) {
  Fields(defaulted("name", &DeviceProperties::name),
         required("compute_capability", &DeviceProperties::compute_capability),
         required("multiprocessors", &DeviceProperties::multiprocessors),
         required("shared_bytes_per_block", &DeviceProperties::shared_bytes_per_block),
         required("shared_bytes_per_multiprocessor",
                  &DeviceProperties::shared_bytes_per_multiprocessor),
         defaulted("l2_bytes", &DeviceProperties::l2_bytes),
         defaulted("memory_bytes", &DeviceProperties::memory_bytes))
      .def_class(module, "DeviceProperties", "What a plan needs to know of a device.")
      .def("architecture", &DeviceProperties::architecture, "Such as 'sm_90a'.");
  module.def("device_count", device_count, Blocking(), "0 with no driver.");
  module.def("device_properties", device_properties, "ordinal"_a, Blocking());
  module.def("driver_version", driver_version, Blocking(),
             "The newest CUDA version that the driver supports.");
}

/// Python has no scopes but `with`.
struct RangeBlock {
  std::string name;
  std::unique_ptr<ProfilerRange> range{};
};

}  // namespace

void bind_contexts(nb::module_& module) {
  bind_devices(module);

  nb::class_<RangeBlock>(module, "ProfilerRange", "An NVTX range, for a `with` block.")
      .def(nb::init<std::string>(), "name"_a)
      .def("__enter__",
           [](RangeBlock& self) { self.range = std::make_unique<ProfilerRange>(self.name); })
      .def("__exit__", [](RangeBlock& self, const nb::args&) { self.range.reset(); });

  nb::class_<Context> type(module, "Context", "A device to run on.");
  type.def_static("cuda", Context::cuda, "ordinal"_a = 0, Blocking(),
                  "The device's primary context, which PyTorch uses too.")
      .def_static("host", Context::host, "Runs all work at once, and plans as their references.")
      .def("device", &Context::device)
      .def("properties", &Context::properties, nb::rv_policy::copy)
      .def(
          "wrap_stream",
          [](const Context& self, uintptr_t handle, nb::handle owner) {
            return self.wrap_stream(reinterpret_cast<void*>(handle), python_owner(owner));
          },
          "handle"_a, "owner"_a = nb::none(), "A CUstream; 0 is the legacy default stream.")
      .def(
          "wrap_memory",
          [](const Context& self, uintptr_t data, DType dtype, const Shape& shape,
             nb::handle owner) {
            return self.wrap_memory(reinterpret_cast<void*>(data), dtype, Dims(shape),
                                    python_owner(owner));
          },
          "data"_a, "dtype"_a, "shape"_a, "owner"_a = nb::none(),
          "A contiguous view of another library's memory on this device.")
      .def("memory_pool", &Context::memory_pool)
      .def("create_memory_pool", &Context::create_memory_pool)
      .def("free_memory_bytes", &Context::free_memory_bytes)
      .def(
          "allocate_pinned",
          [](const Context& self, DType dtype, const Shape& shape) {
            return self.allocate_pinned(dtype, Dims(shape));
          },
          "dtype"_a, "shape"_a, Blocking())
      .def("synchronize", &Context::synchronize, Blocking(),
           "Waits for all work on the device, and completes the releases that waited for it.")
      .def("start_profiler", &Context::start_profiler, Blocking())
      .def("stop_profiler", &Context::stop_profiler, Blocking())
      .def("__repr__", [](const Context& self) { return join("<Context ", self.device(), ">"); });
  Fields(defaulted("priority", &StreamOptions::priority))
      .def(
          type, "create_stream",
          +[](const StreamOptions& options, const Context& self) {
            return self.create_stream(options);
          },
          "A stream that never synchronises with the default stream. Lower priorities run first.");
  def_equality(type, [](const Context& self) { return self.device().ordinal; });

  nb::enum_<Fault> faults(module, "Fault");
  for (uint32_t bit = 1; name(Fault{bit}) != "unknown"; bit *= 2) {
    faults.value(std::string(name(Fault{bit})).c_str(), Fault{bit});
  }
  nb::class_<Status>(module, "Status", "The faults that a plan's work has met on the device.")
      .def("view", &Status::view, nb::rv_policy::copy, "u32 [1] on the device: the faults' bits.")
      .def("take_blocking", &Status::take_blocking, Blocking(),
           "Waits for the stream, and gives the faults since the last such call.")
      .def("check_blocking", &Status::check_blocking, Blocking(),
           "The same, but raises an error if there are any.");
}

}  // namespace sluice::python
