#include "fields.hpp"
#include "gil.hpp"
#include "sluice/runtime/memory_pool.hpp"
#include "sluice/runtime/pinned_buffer.hpp"

namespace sluice::python {

void bind_memory(nb::module_& module) {
  Fields(required("used_bytes", &PoolStatistics::used_bytes),
         required("reserved_bytes", &PoolStatistics::reserved_bytes),
         required("peak_used_bytes", &PoolStatistics::peak_used_bytes),
         required("peak_reserved_bytes", &PoolStatistics::peak_reserved_bytes))
      .def_class(module, "PoolStatistics", "Bytes in buffers, and bytes taken from the device.");

  nb::class_<MemoryPool>(module, "MemoryPool", "Memory handed out and taken back in stream order.")
      .def("set_release_threshold", &MemoryPool::set_release_threshold, "bytes"_a,
           "At each synchronisation the pool shrinks to this size, as far as its buffers allow.")
      .def("trim", &MemoryPool::trim, "keep_bytes"_a = 0, Blocking(), "Shrinks it now.")
      .def("statistics", &MemoryPool::statistics);

  nb::class_<PinnedBuffer>(module, "PinnedBuffer", "Page-locked host memory.")
      .def("view", &PinnedBuffer::view, nb::rv_policy::copy,
           "For copies and kernels. Do not touch the memory through this view.")
      .def(
          "wait_for",
          [](const PinnedBuffer& self) {
            std::ignore = self.wait_for_bytes();
            return self.view();
          },
          Blocking(), "Waits for the work that uses this buffer, then gives its memory.");
}

}  // namespace sluice::python
