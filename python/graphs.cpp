#include "gil.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice::python {

void bind_graphs(nb::module_& module) {
  nb::class_<KernelNode>(module, "KernelNode", "A captured launch, for Kernel.update.")
      .def("function", &KernelNode::function, nb::rv_policy::copy)
      .def("captured_config", &KernelNode::captured_config, nb::rv_policy::copy);

  nb::class_<Graph>(module, "Graph", "Recorded work. It keeps alive all that the work uses.")
      .def(
          "launch",
          [](const Graph& self, const Stream& stream) {
            const WithoutGil unlocked(stream.device());
            self.launch(stream);
          },
          "stream"_a, "Replays the work on any stream of its context.")
      .def("kernel_nodes", &Graph::kernel_nodes,
           "In the order of their capture, without those of plans and other libraries.")
      .def("find_kernel", &Graph::find_kernel, "name"_a, "occurrence"_a = 0);

  nb::class_<Capture>(module, "Capture",
                      "A capture in progress. Leaving its `with` block discards unfinished work.")
      .def("finish",
           [](Capture& self) {
             Capture taken = std::move(self);  // While no other thread can.
             const WithoutGil unlocked;
             return taken.finish();
           })
      .def(
          "__enter__", [](Capture& self) -> Capture& { return self; }, nb::rv_policy::none)
      .def("__exit__",
           [](Capture& self, const nb::args&) { const Capture discarded = std::move(self); });
}

}  // namespace sluice::python
