#include <algorithm>

#include "core/fail.hpp"
#include "matmul/product.hpp"
#include "matmul/source.hpp"
#include "matmul/tilings.hpp"
#include "ops/linear/reference.hpp"
#include "ops/linear/schedule.hpp"
#include "ops/pack/packed_state.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"

namespace sluice {

struct detail::LinearState {
  Stream stream;
  LinearSpec spec;
  /// Both empty on the host context.
  std::vector<RowRange> ranges{};
  std::vector<matmul::Product> products{};

  [[nodiscard]] const matmul::Product& product_for(int64_t rows) const {
    const auto serves = [&](const RowRange& range) { return rows <= range.most_rows; };
    return products[std::find_if(ranges.begin(), ranges.end(), serves) - ranges.begin()];
  }
};

namespace {

DType output_type(const LinearSpec& spec) { return spec.output.value_or(spec.weight.activation); }

void validate(const LinearSpec& spec) {
  validate(spec.weight);
  require(spec.max_rows >= 1 && spec.max_rows <= kMaxExtent, "max_rows: expected 1 to 2^30, got ",
          spec.max_rows);
  require(spec.max_rows * spec.weight.n <= int64_t{1} << 40,
          "max_rows: expected at most 2^40 outputs, got ", spec.max_rows, " x ", spec.weight.n);
  if (output_type(spec) != spec.weight.activation && output_type(spec) != DType::F32) {
    fail(ErrorCode::Unsupported, "output: expected ", spec.weight.activation, " or f32, got ",
         output_type(spec));
  }
}

std::vector<BuiltinKernel> kernels_of(const LinearSpec& spec, const std::vector<RowRange>& ranges) {
  std::vector<BuiltinKernel> kernels;
  kernels.reserve(ranges.size());
  for (const RowRange& range : ranges) {
    kernels.push_back(matmul::product_kernel(
        range.tiling, {spec.weight.format, spec.weight.activation, output_type(spec)}));
  }
  return kernels;
}

std::shared_ptr<const detail::LinearState> make_state(const Stream& stream,
                                                      const LinearSpec& spec) {
  validate(spec);
  auto state = std::make_shared<detail::LinearState>(detail::LinearState{stream, spec});
  if (stream.device().is_host()) return state;
  cuda::ContextState& context = cuda::StreamState::of(stream).state();
  require_supported(context.properties());
  state->ranges = choose_schedule(spec, context.properties());
  const auto functions = load_builtins(context, kernels_of(spec, state->ranges));
  for (size_t index = 0; index < functions.size(); ++index) {
    state->products.emplace_back(context, state->ranges[index].tiling, functions[index],
                                 spec.weight.n, spec.weight.k);
  }
  return state;
}

void check_operands(const LinearSpec& spec, Device device, const LinearOperands& operands) {
  const auto& [input, weight, bias, output] = operands;
  const WeightSpec& shape = spec.weight;
  require(weight.spec() == shape, "weight: expected ", shape, ", got ", weight.spec());
  require_device("weight", weight.device(), device);

  require(input.dtype == shape.activation && input.rank() == 2 && input.shape[1] == shape.k,
          "input: expected ", shape.activation, "[M, ", shape.k, "], got ", input);
  const int64_t rows = input.shape[0];
  require(rows >= 0 && rows <= spec.max_rows, "input: expected at most ", spec.max_rows,
          " rows, got ", input);
  require_rows("input", input, device, kInputAlignment);

  const DType type = output_type(spec);
  require(output.dtype == type && output.rank() == 2 && output.shape[0] == rows &&
              output.shape[1] == shape.n,
          "output: expected ", type, "[", rows, ", ", shape.n, "], got ", output);
  require_rows("output", output, device, byte_size(type, 1));
  require_writable("output", output);
  require_disjoint("output", output, "input", input);

  if (!bias.is_set()) return;
  require((bias.dtype == shape.activation || bias.dtype == DType::F32) && bias.rank() == 1 &&
              bias.shape[0] == shape.n,
          "bias: expected ", shape.activation, " or f32[", shape.n, "], got ", bias);
  require_rows("bias", bias, device, byte_size(bias.dtype, 1));
  require_disjoint("output", output, "bias", bias);
}

}  // namespace

LinearPlan::LinearPlan(const Stream& stream, const LinearSpec& spec)
    : Handle(make_state(stream, spec)) {}

void LinearPlan::precompile(const LinearSpec& spec, const DeviceProperties& device) {
  validate(spec);
  require_supported(device);
  std::vector<Source> sources;
  for (const auto& kernels :
       {kernels_of(spec, choose_schedule(spec, device)), pack_kernels(spec.weight)}) {
    for (const BuiltinKernel& kernel : kernels) sources.push_back(kernel.source());
  }
  compile_all(Compiler::shared(), sources, device.architecture());
}

void LinearPlan::execute(const Stream& stream, const LinearOperands& operands) const {
  const detail::LinearState& state = backend();
  require_plan_stream(state.stream, stream);
  check_operands(state.spec, stream.device(), operands);
  const auto& [input, weight, bias, output] = operands;
  if (input.shape[0] == 0) return;
  if (stream.device().is_host()) {
    const LinearResult result{input, weight.backend().plain, bias, output};
    host::enqueue(stream.backend(), [result] { linear_reference(result); });
    return;
  }
  cuda::Submission submission(cuda::StreamState::of(stream));
  for (const auto* owner : {&input.owner, &weight.backend().owner, &bias.owner, &output.owner}) {
    submission.use(*owner);
  }
  state.product_for(input.shape[0])
      .launch(submission, input, weight.backend().packed, bias, output);
}

const LinearSpec& LinearPlan::spec() const { return backend().spec; }

std::string LinearPlan::describe(int64_t rows) const {
  require(rows >= 0 && rows <= spec().max_rows, "rows: expected 0 to ", spec().max_rows, ", got ",
          rows);
  if (backend().products.empty()) return "fp64 reference";
  return matmul::describe(backend().product_for(rows).tiling);
}

}  // namespace sluice
