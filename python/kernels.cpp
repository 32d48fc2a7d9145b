#include "arguments.hpp"
#include "fields.hpp"
#include "gil.hpp"
#include "sluice/runtime/module.hpp"
#include "sluice/runtime/stream.hpp"

namespace sluice::python {
namespace {

/// What Kernel<Parameters...> is to C++, with the signature as data.
class TypedFunction : public Function {
 public:
  TypedFunction(const Function& function, const std::vector<std::string>& signature)
      : Function(function) {
    std::vector<size_t> sizes = properties().parameter_sizes;
    sizes.resize(signature.size());
    for (size_t index = 0; index < signature.size(); ++index) {
      parameters.push_back(KernelParameter::parse(signature[index]));
      sizes[index] = parameters.back().size().value_or(sizes[index]);
    }
    require_parameter_sizes(sizes);
  }
  TypedFunction(const Module& module, const std::string& name,
                const std::vector<std::string>& signature)
      : TypedFunction(module.function(name), signature) {}

  std::vector<KernelParameter> parameters;
};

std::span<const KernelParameter> signature_of(const Function&) { return {}; }
std::span<const KernelParameter> signature_of(const TypedFunction& self) { return self.parameters; }

constexpr Fields kLaunchConfig(required("grid", &LaunchConfig::grid),
                               required("block", &LaunchConfig::block),
                               defaulted("shared_bytes", &LaunchConfig::shared_bytes),
                               defaulted("cluster", &LaunchConfig::cluster),
                               defaulted("dependent", &LaunchConfig::dependent));

template <class Self, class Type>
void def_launches(Type& type) {
  kLaunchConfig.def(
      type, "launch",
      +[](const LaunchConfig& config, const Self& self, const Stream& stream, nb::args values) {
        self.launch(stream, config,
                    KernelArguments(self, signature_of(self), values, &stream).all());
      },
      "Checks the sizes and the arguments, then enqueues.", "stream"_a, "arguments"_a);
  kLaunchConfig.def(
      type, "update",
      +[](const LaunchConfig& config, const Self& self, const Graph& graph, const KernelNode& node,
          nb::args values) {
        self.update(graph, node, config, KernelArguments(self, signature_of(self), values).all());
      },
      "Changes a node that runs this kernel, for later launches of the graph.", "graph"_a, "node"_a,
      "arguments"_a);
}

void bind_argument_types(nb::module_& module) {
  nb::class_<StructArgument>(module, "Argument",
                             "A struct's bytes, and the memory that its pointers refer to.")
      .def(
          "__init__",
          [](StructArgument* self, nb::handle value, const std::vector<Tensor>& memory) {
            new (self) StructArgument{bytes_of(value), views_of(memory, "memory")};
          },
          "value"_a, nb::kw_only(), "memory"_a = nb::tuple());

  nb::enum_<Swizzle>(module, "Swizzle")
      .value("Bytes32", Swizzle::Bytes32)
      .value("Bytes64", Swizzle::Bytes64)
      .value("Bytes128", Swizzle::Bytes128);
  nb::class_<TensorMap>(module, "TensorMap", "The driver's CUtensorMap. It keeps its tensor alive.")
      .def(
          "__init__",
          [](TensorMap* self, const Tensor& tensor, const Shape& box,
             std::optional<Swizzle> swizzle) {
            new (self) TensorMap(view_of(tensor, "tensor"),
                                 {.box = Dims(box), .swizzle = swizzle.value_or(Swizzle::None)});
          },
          "tensor"_a, nb::kw_only(), "box"_a, "swizzle"_a = nb::none())
      .def("tensor", &TensorMap::tensor, nb::rv_policy::copy)
      .def("bytes",
           [](const TensorMap& self) { return nb::bytes(self.bytes().data(), TensorMap::kBytes); });
}

}  // namespace

void bind_kernels(nb::module_& module) {
  bind_argument_types(module);
  kLaunchConfig.def_class(module, "LaunchConfig", "The sizes of a launch.");
  module.def("set_dependent_launch", set_dependent_launch, "enabled"_a,
             "The one switch, for every later launch and capture in the process.");
  module.def("dependent_launch_enabled", dependent_launch_enabled);

  Fields(required("parameter_sizes", &FunctionProperties::parameter_sizes),
         required("max_threads", &FunctionProperties::max_threads),
         required("registers", &FunctionProperties::registers),
         required("local_bytes", &FunctionProperties::local_bytes),
         required("static_shared_bytes", &FunctionProperties::static_shared_bytes),
         required("max_dynamic_shared_bytes", &FunctionProperties::max_dynamic_shared_bytes))
      .def_class(module, "FunctionProperties", "What the binary says of a kernel.");

  nb::class_<Function> function(module, "Function",
                                "A kernel with no signature: its arguments bring their own sizes.");
  function.def("name", &Function::name)
      .def("properties", &Function::properties, nb::rv_policy::copy)
      .def("blocks_per_multiprocessor", &Function::blocks_per_multiprocessor, "threads"_a,
           "shared_bytes"_a = 0);
  def_equality(function, [](const Function& self) { return nb::hash(nb::cast(self.name())); });
  def_launches<Function>(function);

  using Signature = const std::vector<std::string>&;
  nb::class_<TypedFunction, Function> kernel(
      module, "Kernel", "A kernel with its signature, such as ['f32*', 'const f32*', 'i32'].");
  kernel
      .def(nb::init<const Module&, const std::string&, Signature>(), "module"_a, "name"_a,
           "signature"_a, Blocking())
      .def(nb::init<const Function&, Signature>(), "function"_a, "signature"_a);
  def_launches<TypedFunction>(kernel);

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
