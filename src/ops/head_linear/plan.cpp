#include "plan/plan.hpp"

#include "formats/host_matrix.hpp"
#include "ops/cache/writing.hpp"
#include "ops/head_linear/kernels/arguments.cuh"
#include "sluice/ops/head_linear.hpp"
#include "weights/dequantizer.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {

template <>
struct Op<HeadLinearSpec> : OpOf<HeadLinearPlan> {
  static constexpr const char* kName = "HeadLinearPlan";

  /// Of a head's matrix, as it is stored.
  static int64_t matrix_rows(const Spec& spec) {
    return spec.transposed ? spec.input_dim : spec.output_dim;
  }
  static int64_t head_rows(const Spec& spec) { return spec.head_rows.value_or(matrix_rows(spec)); }
  static device::cache::Heads inputs_of(const TensorView& input) {
    return input.rank() == 3 ? cache::heads_of(input) : cache::one_head_of(input);
  }

  static void check(const Spec& spec) {
    name(spec.format);  // Refuses a value that is no format.
    require_range("heads", spec.heads, 1, 1024);
    attention::require_head_dim("input_dim", spec.input_dim);
    attention::require_head_dim("output_dim", spec.output_dim);
    require_range("head_rows", head_rows(spec), matrix_rows(spec), 1 << 16);
    require_range("first_row", spec.first_row, 0, head_rows(spec) - matrix_rows(spec));
    attention::require_types(spec.dtype, {});
  }
  static Symbols symbols(const Spec& spec) {
    return {{"format", spec.format},
            {"dtype", spec.dtype},
            {"heads", spec.heads},
            {"input_dim", spec.input_dim},
            {"output_dim", spec.output_dim},
            {"n", spec.heads * head_rows(spec)},
            {"k", spec.transposed ? spec.output_dim : spec.input_dim},
            {"tokens", size_up_to(1 << 24)}};
  }
  static OperandTable table(const Operands& o) {
    return {reads("input", o.input, "dtype[tokens, heads, input_dim] | dtype[tokens, input_dim]",
                  "Without an axis of heads, all of them read the same.")
                .aligned(),
            reads("weight", o.weight, "format[n, k]",
                  "As upload() leaves it. n is heads * head_rows, and k is input_dim or, if "
                  "transposed, output_dim."),
            writes("output", o.output, "dtype[tokens, heads, output_dim]", "").aligned()};
  }

  /// In fp64, with the weights that dequantize() gives in the spec's type.
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* /*faults*/) {
    const int64_t columns = o.weight.k();
    const TensorView rounded = allocate_host_tensor(spec.dtype, {columns});
    std::vector<cache::Values> matrix(matrix_rows(spec), cache::Values(columns));
    for (int64_t head = 0; head < spec.heads; ++head) {
      for (int64_t row = 0; row < std::ssize(matrix); ++row) {
        dequantize_row(o.weight, head * head_rows(spec) + spec.first_row + row, matrix[row]);
        encode(spec.dtype, matrix[row], rounded.data);
        decode(spec.dtype, rounded.data, matrix[row]);
      }
      parallel_rows(
          o.input.shape[0], spec.input_dim * spec.output_dim, [&](int64_t begin, int64_t end) {
            for (int64_t token = begin; token < end; ++token) {
              const cache::Values input =
                  cache::read(spec.dtype, inputs_of(o.input).at(0, token, head), spec.input_dim);
              cache::Values output(spec.output_dim);
              for (int64_t row = 0; row < std::ssize(matrix); ++row) {
                for (int64_t column = 0; column < columns; ++column) {
                  output[spec.transposed ? column : row] +=
                      matrix[row][column] * input[spec.transposed ? row : column];
                }
              }
              encode(spec.dtype, output, cache::heads_of(o.output).at(0, token, head));
            }
          });
    }
  }

  Op(const Spec& spec, KernelList& kernels)
      : shape{static_cast<int>(spec.input_dim), static_cast<int>(spec.output_dim), spec.transposed},
        kernel(kernels.add(entry_kernel(
            "head_linear", "ops/head_linear/kernels/gemm.cuh", "head_linear::Arguments",
            concat("head_linear::kWarps * kWarpSize, ",
                   spec.format == WeightFormat::F32 ? 2 : kResidents),
            concat("head_linear::Gemm<head_linear::Shape{", shape.inputs, ", ", shape.outputs, ", ",
                   shape.transposed, "}, StoredFormat{", static_cast<int>(spec.format), "}, ",
                   element_type(spec.dtype), ">(arguments).run()")))) {}
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    using namespace device::head_linear;
    const int64_t tokens = o.input.shape[0];
    const int64_t blocks = spec.heads * shape.head_blocks();
    // Each slice of the tokens dequantises the weights anew, so there are only enough to fill the
    // GPU.
    const int64_t slices =
        std::max<int64_t>(kResidents * launches.device().multiprocessors / blocks, 1);
    const int64_t block_tokens =
        std::min<int64_t>(round_up(ceil_div(tokens, slices), kTileTokens), 512);
    launches.add(kernel,
                 pdl_launch({blocks, ceil_div(tokens, block_tokens)}, kWarps * device::kWarpSize),
                 Arguments{.weight = stored_matrix(o.weight),
                           .input = inputs_of(o.input),
                           .output = cache::heads_of(o.output),
                           .head_rows = static_cast<int>(head_rows(spec)),
                           .first_row = static_cast<int>(spec.first_row),
                           .tokens = static_cast<int>(tokens),
                           .block_tokens = static_cast<int>(block_tokens),
                           .by_fragments = has_whole_fragments(o.weight)});
  }

  static constexpr int kResidents = 4;
  device::head_linear::Shape shape;
  KernelId kernel;
};

template class Plan<HeadLinearSpec, HeadLinearOperands>;

}  // namespace sluice
