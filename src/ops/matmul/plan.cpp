#include "plan/plan.hpp"
#include "gemm/cublaslt.hpp"
#include "sluice/ops/matmul.hpp"

namespace sluice {

template <>
struct Op<MatmulSpec> : OpOf<MatmulPlan> {
  static constexpr const char* kName = "MatmulPlan";

  static DType output_type(const Spec& spec) { return spec.output.value_or(spec.input); }
  static void check(const Spec& spec) {
    if (!is_plain_dtype(spec.input)) {
      fail(ErrorCode::Unsupported, "input: expected bf16, f16 or f32, got ", spec.input,
           "; LinearPlan takes quantised matrices");
    }
    if (output_type(spec) != spec.input && output_type(spec) != DType::F32) {
      fail(ErrorCode::Unsupported, "output: expected the input's type or f32, got ",
           output_type(spec));
    }
    require_count("max_rows", spec.max_rows, 30);
    require_count("n", spec.n, 30);
    require_count("k", spec.k, 30);
    require_range("max_batch", spec.max_batch, 1, 65535);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"input", spec.input},
            {"output", output_type(spec)},
            {"n", spec.n},
            {"k", spec.k},
            {"transpose_a", spec.transpose_a},
            {"transpose_b", spec.transpose_b},
            {"rows", size_up_to(spec.max_rows)},
            {"matrices", AtMost{spec.max_batch}}};
  }
  static OperandTable table(const Operands& o) {
    return {
        writes("output", o.output, "output[matrices, rows, n] | output[rows, n]", "")
            .may_be("residual"),
        reads("a", o.a,
              "input[matrices, rows, k] without transpose_a | input[rows, k] without transpose_a | "
              "input[matrices, k, rows] with transpose_a | input[k, rows] with transpose_a",
              "One matrix stands for the whole batch. Rows are fastest on 16-byte boundaries.")
            .broadcast(),
        reads("b", o.b,
              "input[matrices, k, n] without transpose_b | input[k, n] without transpose_b | "
              "input[matrices, n, k] with transpose_b | input[n, k] with transpose_b",
              "")
            .broadcast(),
        reads("residual", o.residual, "output[matrices, rows, n] | output[rows, n] | none", "")
            .broadcast(),
        scalar("alpha", o.alpha, ""),
        scalar("beta", o.beta, "With 0 the residual is not read.")};
  }
  static void check(const Spec& /*spec*/, const Operands& o) {
    for (const TensorView* view : {&o.a, &o.b, &o.residual}) {
      require(o.output.rank() == 3 || view->rank() < 3 || view->shape[0] == 1,
              "output: expected a batch like ", *view, ", got ", o.output);
    }
  }

  static lt::Gemm gemm_of(const Spec& spec, const Operands& o) {
    const auto matrix = [](const TensorView& view, bool transposed) {
      const int rows = view.rank() - 2;
      return lt::Matrix{
          view.data, view.dtype,
          view.shape[rows] > 1 ? view.strides[rows] : round_up(view.shape[rows + 1], 8),
          rows > 0 && view.shape[0] > 1 ? view.strides[0] : 0, transposed};
    };
    return {
        .batch = o.output.rank() == 3 ? o.output.shape[0] : 1,
        .m = o.output.shape[o.output.rank() - 2],
        .n = spec.n,
        .k = spec.k,
        .left = matrix(o.a, spec.transpose_a),
        .right = matrix(o.b, spec.transpose_b),
        .residual = o.residual.is_set() && o.beta != 0 ? matrix(o.residual, false) : lt::Matrix{},
        .output = matrix(o.output, false),
        .alpha = o.alpha,
        .beta = o.beta};
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* /*faults*/) {
    const lt::Gemm call = gemm_of(spec, o);
#pragma omp parallel for
    for (int64_t index = 0; index < call.batch * call.m; ++index) {
      const int64_t row = index % call.m;
      const auto address = [&](const lt::Matrix& matrix, int64_t down, int64_t across) {
        if (matrix.transposed) std::swap(down, across);
        return static_cast<const std::byte*>(matrix.data) +
               byte_size(matrix.dtype,
                         index / call.m * matrix.batch_stride + down * matrix.stride + across);
      };
      const auto read = [&](const lt::Matrix& matrix, int64_t down, int64_t across) -> double {
        return read_float(matrix.dtype, address(matrix, down, across));
      };
      for (int64_t column = 0; column < call.n; ++column) {
        double sum = 0;
        for (int64_t k = 0; k < call.k; ++k)
          sum += read(call.left, row, k) * read(call.right, k, column);
        sum *= call.alpha;
        if (call.residual.data != nullptr) sum += call.beta * read(call.residual, row, column);
        encode(call.output.dtype, {&sum, 1},
               const_cast<std::byte*>(address(call.output, row, column)));
      }
    }
  }

  Op(const Spec& /*spec*/, KernelList& /*kernels*/) {}
  void prepare(const Spec& spec, detail::PlanCore& plan) {
    const void* somewhere = multiplier.emplace(plan.home()).placeholder();
    const auto matrix = [&](DType dtype, int64_t rows, int64_t columns, bool transposed) {
      return lt::Matrix{somewhere, dtype, transposed ? rows : columns,
                        spec.max_batch > 1 ? rows * columns : 0, transposed};
    };
    const lt::Gemm largest{.batch = spec.max_batch,
                           .m = spec.max_rows,
                           .n = spec.n,
                           .k = spec.k,
                           .left = matrix(spec.input, spec.max_rows, spec.k, spec.transpose_a),
                           .right = matrix(spec.input, spec.k, spec.n, spec.transpose_b),
                           .output = matrix(output_type(spec), spec.max_rows, spec.n, false)};
    algorithms = {*multiplier, largest, 0};
    alignment = largest.alignment();
  }
  static void* workspace(const Spec& /*spec*/, Carver& carver, int64_t /*rows*/) {
    return carver.take<std::byte>(Area::Scratch, lt::kWorkspaceBytes);
  }
  static std::string describe(const Spec& /*spec*/, int64_t /*rows*/) { return "cuBLASLt"; }
  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    const lt::Gemm call = gemm_of(spec, o);
    if (call.batch == 0) return;
    void* const scratch = workspace(spec, launches.workspace(), call.m);
    const auto runs = [&](const lt::Algorithm& algorithm) {
      return multiplier->launch(launches.raw_stream(), scratch, call, lt::Descriptors(call),
                                algorithm);
    };
    const lt::Algorithm* planned = algorithms.find(call.m);
    if (planned != nullptr && call.alignment() >= alignment && runs(*planned)) return;
    if (const auto chosen = multiplier->choose(call); chosen && runs(*chosen)) return;
    fail(ErrorCode::Unsupported, "cuBLASLt has no kernel for ", o.a, " by ", o.b,
         " with these strides; use contiguous operands");
  }

  std::optional<lt::Multiplier> multiplier;
  lt::AlgorithmTable algorithms;
  int alignment = 0;  ///< That those algorithms count on.
};

template class Plan<MatmulSpec, MatmulOperands>;

}  // namespace sluice
