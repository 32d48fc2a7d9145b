#include "sluice/ops/pack.hpp"

#include "fields.hpp"
#include "gil.hpp"

namespace sluice::python {
namespace {

template <class Source>
PackedWeight pack_without_gil(const PackOptions& options, const Stream& stream,
                              const Source& source) {
  const WithoutGil unlocked;
  return pack(stream, source, options);
}

}  // namespace

void bind_pack(nb::module_& module) {
  nb::enum_<Gating>(module, "Gating")
      .value("Off", Gating::None)  // None is a keyword.
      .value("Halves", Gating::Halves)
      .value("Interleaved", Gating::Interleaved);
  Fields(required("format", &WeightSpec::format), required("n", &WeightSpec::n),
         required("k", &WeightSpec::k), defaulted("activation", &WeightSpec::activation),
         defaulted("gating", &WeightSpec::gating), defaulted("group_size", &WeightSpec::group_size),
         defaulted("act_order", &WeightSpec::act_order))
      .def_class(module, "WeightSpec", "All about a weight W[N, K] that a plan depends on.");

  nb::class_<PackedWeight>(module, "PackedWeight", "An immutable weight on one device.")
      .def("spec", &PackedWeight::spec, nb::rv_policy::copy)
      .def("device", &PackedWeight::device)
      .def("size_bytes", &PackedWeight::size_bytes)
      .def("__repr__", [](const PackedWeight& self) {
        return join("<PackedWeight ", self.spec(), " on ", self.device(), ">");
      });

  const Fields options(defaulted("activation", &PackOptions::activation),
                       defaulted("gating", &PackOptions::gating));
  options.def(module, "pack", pack_without_gil<MatrixView>,
              "Lays a matrix out for the stream's device. It cannot be captured.", "stream"_a,
              "matrix"_a);
  options.def(module, "pack", pack_without_gil<std::vector<MatrixView>>,
              "Packs several matrices as the consecutive rows of one.", "stream"_a, "matrices"_a);
}

}  // namespace sluice::python
