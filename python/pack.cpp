#include "sluice/ops/pack.hpp"

#include "fields.hpp"
#include "gil.hpp"

namespace sluice::python {

void bind_pack(nb::module_& module) {
  Fields(required("format", &WeightSpec::format), required("n", &WeightSpec::n),
         required("k", &WeightSpec::k), defaulted("activation", &WeightSpec::activation))
      .def_class(module, "WeightSpec", "All about a weight W[N, K] that a plan depends on.");

  nb::class_<PackedWeight>(module, "PackedWeight", "An immutable weight on one device.")
      .def("spec", &PackedWeight::spec, nb::rv_policy::copy)
      .def("device", &PackedWeight::device)
      .def("size_bytes", &PackedWeight::size_bytes)
      .def("__repr__", [](const PackedWeight& self) {
        return join("<PackedWeight ", self.spec(), " on ", self.device(), ">");
      });

  Fields(defaulted("activation", &PackOptions::activation))
      .def(
          module, "pack",
          +[](const PackOptions& options, const Stream& stream, const MatrixView& matrix) {
            const WithoutGil unlocked;
            return pack(stream, matrix, options);
          },
          "Lays a matrix out for the stream's device. It cannot be captured.", "stream"_a,
          "matrix"_a);
}

}  // namespace sluice::python
