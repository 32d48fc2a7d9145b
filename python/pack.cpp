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

template <class Source>
PackedBank pack_bank_without_gil(const PackOptions& options, const Stream& stream,
                                 const Source& source) {
  const WithoutGil unlocked;
  return pack_bank(stream, source, options);
}

template <class Packed, class Spec>
void def_packed(nb::module_& module, const char* name, const char* doc) {
  module.def("packed_bytes", nb::overload_cast<const Spec&, Device>(packed_bytes), "spec"_a,
             "device"_a, "Room for any weight or bank of this spec.");
  nb::class_<Packed>(module, name, doc)
      .def(
          "__init__",
          [](Packed* self, const Spec& spec, const Tensor& bytes) {
            new (self) Packed(spec, view_of(bytes, "bytes"));
          },
          "spec"_a, "bytes"_a,
          "In the caller's memory, which holds such a one's bytes, or zeros for repack().")
      .def("bytes", &Packed::bytes, nb::rv_policy::copy)
      .def("spec", &Packed::spec, nb::rv_policy::copy)
      .def("device", &Packed::device)
      .def("size_bytes", &Packed::size_bytes)
      .def("__repr__", [name](const Packed& self) {
        return join("<", name, " ", self.spec(), " on ", self.device(), ">");
      });
}

}  // namespace

void bind_pack(nb::module_& module) {
  def_enum<Gating>(module, "Gating", {"Off", "Halves", "Interleaved"});  // None is a keyword.
  Fields(required("format", &WeightSpec::format), required("n", &WeightSpec::n),
         required("k", &WeightSpec::k), defaulted("activation", &WeightSpec::activation),
         defaulted("gating", &WeightSpec::gating), defaulted("group_size", &WeightSpec::group_size),
         defaulted("act_order", &WeightSpec::act_order))
      .def_class(module, "WeightSpec", "All about a weight W[N, K] that a plan depends on.");

  Fields(required("weight", &BankSpec::weight), required("matrices", &BankSpec::matrices))
      .def_class(module, "BankSpec", "All about a bank of like weights that a plan depends on.");
  def_packed<PackedWeight, WeightSpec>(module, "PackedWeight", "A weight on one device.");
  def_packed<PackedBank, BankSpec>(module, "PackedBank", "Weights of one spec on one device.");
  using Matrices = const std::vector<MatrixView>&;
  const auto def_both =
      [&](const char* name, void (*of_weight)(const Stream&, const PackedWeight&, Matrices),
          void (*of_bank)(const Stream&, const PackedBank&, int64_t, Matrices), const char* doc) {
        module.def(name, of_weight, "stream"_a, "weight"_a, "matrices"_a, Blocking(), doc)
            .def(name, of_bank, "stream"_a, "bank"_a, "index"_a, "matrices"_a, Blocking());
      };
  def_both("repack", repack, repack,
           "Packs over a weight, or one matrix of a bank. Graphs stay valid.");
  def_both("unpack", unpack, unpack,
           "Writes the codes of matrices whose other parts are those that were packed.");

  const Fields options(defaulted("activation", &PackOptions::activation),
                       defaulted("gating", &PackOptions::gating));
  options.def(module, "pack", pack_without_gil<MatrixView>,
              "Lays a matrix out for the stream's device. It cannot be captured.", "stream"_a,
              "matrix"_a);
  options.def(module, "pack", pack_without_gil<std::vector<MatrixView>>,
              "Packs several matrices as the consecutive rows of one.", "stream"_a, "matrices"_a);
  options.def(module, "pack_bank", pack_bank_without_gil<std::vector<MatrixView>>,
              "Packs matrices of one format and shape, among which kernels choose.", "stream"_a,
              "matrices"_a);
  options.def(module, "pack_bank", pack_bank_without_gil<std::vector<std::vector<MatrixView>>>,
              "Joins banks, such as gates and ups, matrix by matrix.", "stream"_a, "banks"_a);
}

}  // namespace sluice::python
