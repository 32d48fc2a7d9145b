#include "fields.hpp"
#include "gil.hpp"
#include "sluice/formats/convert.hpp"

namespace sluice::python {
namespace {

using Progress = std::optional<nb::typed<nb::callable, nb::object(int64_t, int64_t)>>;

/// Also lets Ctrl-C abandon the work.
ProgressCallback report_to(const Progress& progress) {
  return [&progress](int64_t done, int64_t total) {
    const WithGil lock;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (progress) call(*progress, nb::make_tuple(done, total));
  };
}

void bind_conversions(nb::module_& module) {
  Fields(required("name", &KeptLayer::name), required("reason", &KeptLayer::reason))
      .def_class(module, "KeptLayer", "A matrix that quantising left as it was.");
  Fields(required("converted", &ConversionReport::converted),
         required("kept", &ConversionReport::kept),
         required("transposed", &ConversionReport::transposed),
         required("size_bytes", &ConversionReport::size_bytes),
         defaulted("quantized_share", &ConversionReport::quantized_share),
         defaulted("scheme", &ConversionReport::scheme),
         defaulted("transformers_obstacle", &ConversionReport::transformers_obstacle))
      .def_class(module, "ConversionReport", "What a whole-model conversion did.");

  Fields(required("tensor", &SplitExperts::tensor), required("shape", &SplitExperts::shape),
         required("layers", &SplitExperts::layers),
         defaulted("is_transposed", &SplitExperts::is_transposed),
         defaulted("is_interleaved", &SplitExperts::is_interleaved),
         defaulted("is_bias", &SplitExperts::is_bias))
      .def_class(module, "SplitExperts",
                 "A stacked tensor that is stored as a layer for each expert.");
  module.def("split_experts", split_experts, "source"_a, "Those that dequantising would stack.")
      .def("conv1d_layers", conv1d_layers, "source"_a, "Those whose plain weights are [K, N].")
      .def("protected_role", protected_role, "layer"_a,
           "Why quantising keeps a layer; empty if it does not.")
      .def("fusion_group", fusion_group, "layer"_a, "The same for layers that engines join.");

  module.def(
      "quantize_checkpoint",
      [](const Checkpoint& source, const std::filesystem::path& folder, WeightFormat format,
         const std::vector<std::string>& ignore, const Progress& progress) {
        return quantize_checkpoint(
            source, folder, {.format = format, .ignore = ignore, .progress = report_to(progress)});
      },
      "source"_a, "folder"_a, nb::kw_only(), "format"_a = QuantizeCheckpointOptions{}.format,
      "ignore"_a = nb::tuple(), "progress"_a = nb::none(), Blocking(),
      "Writes a plain model with its linear layers and experts quantised.");
  module.def(
      "dequantize_checkpoint",
      [](const Checkpoint& source, const std::filesystem::path& folder, DType dtype,
         const Progress& progress) {
        return dequantize_checkpoint(source, folder,
                                     {.dtype = dtype, .progress = report_to(progress)});
      },
      "source"_a, "folder"_a, nb::kw_only(), "dtype"_a = DequantizeCheckpointOptions{}.dtype,
      "progress"_a = nb::none(), Blocking(),
      "Writes a plain model: each quantised layer becomes NAME.weight.");
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  Fields(required("dtype", &TensorInfo::dtype), required("shape", &TensorInfo::shape),
         required("size_bytes", &TensorInfo::size_bytes), required("file", &TensorInfo::file))
      .def_class(module, "TensorInfo", "A tensor as its file's header describes it.");
  Fields(required("value", &ActivationScale::value), defaulted("rule", &ActivationScale::rule))
      .def_class(module, "ActivationScale",
                 "The scale that calibration chose for a layer's inputs.");
  Fields(required("format", &BankInfo::format), required("experts", &BankInfo::experts),
         required("n", &BankInfo::n), required("k", &BankInfo::k),
         required("stacked_tensors", &BankInfo::stacked_tensors))
      .def_class(module, "BankInfo", "The like matrices of all the experts of one projection.");

  nb::class_<Checkpoint>(module, "Checkpoint",
                         "A model's weights, mapped read-only from safetensors files.")
      .def_static("open", Checkpoint::open, "path"_a, Blocking(),
                  "Opens a model folder, sharded or not, or one .safetensors file.")
      .def("tensor_names", &Checkpoint::tensor_names)
      .def("has_tensor", &Checkpoint::has_tensor, "name"_a)
      .def("tensor_info", &Checkpoint::tensor_info, "name"_a, nb::rv_policy::copy)
      .def("tensor", &Checkpoint::tensor, "name"_a)
      .def("tensor_bytes", &Checkpoint::tensor_bytes, "name"_a, "Any tensor, as u8.")
      .def("matrix_names", &Checkpoint::matrix_names,
           "The quantised layers and the plain weights with two axes, without '.weight'.")
      .def("matrix", &Checkpoint::matrix, "layer"_a)
      .def("matrix_tensor_names", &Checkpoint::matrix_tensor_names, "layer"_a)
      .def("activation_scale", &Checkpoint::activation_scale, "layer"_a)
      .def("bank_names", &Checkpoint::bank_names)
      .def("bank_info", &Checkpoint::bank_info, "bank"_a, nb::rv_policy::copy)
      .def("bank", &Checkpoint::bank, "name"_a, Blocking(), "All its experts, for pack_bank().")
      .def("expert", &Checkpoint::expert, "bank"_a, "index"_a, Blocking())
      .def("scheme", &Checkpoint::scheme, "Such as 'compressed-tensors'; 'none' if plain.")
      .def("config_text", &Checkpoint::config_text, "Empty if there is no config.json.")
      .def("folder", &Checkpoint::folder)
      .def("files", &Checkpoint::files);

  bind_conversions(module);
}

}  // namespace sluice::python
