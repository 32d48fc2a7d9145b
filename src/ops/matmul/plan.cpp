#include "core/sizes.hpp"
#include "formats/host_matrix.hpp"
#include "gemm/cublaslt.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"
#include "sluice/ops/matmul.hpp"
#include "weights/pack/weight_spec.hpp"

namespace sluice {

struct detail::MatmulState {
  Stream stream;
  MatmulSpec spec;
  // Empty on the host context.
  std::optional<lt::Multiplier> multiplier{};
  lt::AlgorithmTable algorithms{};
  /// What those algorithms count on.
  int alignment = 0;
};

namespace {

constexpr int64_t kMaxBatch = 65535;

DType output_type(const MatmulSpec& spec) { return spec.output.value_or(spec.input); }

void validate(const MatmulSpec& spec) {
  if (!is_plain_dtype(spec.input)) {
    fail(ErrorCode::Unsupported, "input: expected bf16, f16 or f32, got ", spec.input,
         "; LinearPlan takes quantised matrices");
  }
  if (output_type(spec) != spec.input && output_type(spec) != DType::F32) {
    fail(ErrorCode::Unsupported, "output: expected the input's type or f32, got ",
         output_type(spec));
  }
  for (const auto& [name, side] :
       {std::pair{"max_rows", spec.max_rows}, {"n", spec.n}, {"k", spec.k}}) {
    require(side >= 1 && side <= kMaxExtent, name, ": expected 1 to 2^30, got ", side);
  }
  require(spec.max_batch >= 1 && spec.max_batch <= kMaxBatch, "max_batch: expected 1 to ",
          kMaxBatch, ", got ", spec.max_batch);
}

/// The largest product, of operands with no gaps.
lt::Gemm largest_product(const MatmulSpec& spec, const void* somewhere) {
  const auto matrix = [&](DType dtype, int64_t rows, int64_t columns, bool transposed) {
    return lt::Matrix{somewhere, dtype, transposed ? rows : columns,
                      spec.max_batch > 1 ? rows * columns : 0, transposed};
  };
  return {.batch = spec.max_batch,
          .m = spec.max_rows,
          .n = spec.n,
          .k = spec.k,
          .left = matrix(spec.input, spec.max_rows, spec.k, spec.transpose_a),
          .right = matrix(spec.input, spec.k, spec.n, spec.transpose_b),
          .output = matrix(output_type(spec), spec.max_rows, spec.n, false)};
}

std::shared_ptr<const detail::MatmulState> make_state(const Stream& stream,
                                                      const MatmulSpec& spec) {
  validate(spec);
  auto state = std::make_shared<detail::MatmulState>(detail::MatmulState{stream, spec});
  if (stream.device().is_host()) return state;
  const lt::Multiplier& multiplier = state->multiplier.emplace(stream);
  const lt::Gemm largest = largest_product(spec, multiplier.placeholder());
  state->algorithms = {multiplier, largest, 0};
  state->alignment = largest.alignment();
  return state;
}

/// Checks one operand of `product`, which is rows by columns before any transposition.
lt::Matrix checked_matrix(const char* operand, const TensorView& view, Device device, DType dtype,
                          int64_t batch, Dims shape, bool transposed) {
  if (transposed) std::swap(shape[0], shape[1]);
  const bool is_batch = view.rank() == 3;
  require(view.dtype == dtype && view.shape == (is_batch ? Dims{batch, shape[0], shape[1]} : shape),
          operand, ": expected ", dtype, Dims{batch, shape[0], shape[1]}, " or ", shape, ", got ",
          view);
  TensorView first = view;
  if (is_batch && view.strides.rank() == 3) {
    first.shape = shape;
    first.strides = {view.strides[1], view.strides[2]};
  }
  if (batch > 0) require_rows(operand, first, device, byte_size(dtype, 1));
  const int64_t batch_stride = is_batch && batch > 1 ? view.strides[0] : 0;
  require(batch_stride >= 0, operand, ": expected no negative stride, got ", view.strides);
  return {view.data, dtype, shape[0] > 1 ? first.strides[0] : round_up(shape[1], 8), batch_stride,
          transposed};
}

/// No two elements of the output are one: its matrices follow one another, or its rows do.
void require_distinct_elements(const TensorView& view, const lt::Gemm& product) {
  const auto& [batch, m, n] = std::tie(product.batch, product.m, product.n);
  const lt::Matrix& output = product.output;
  require(batch <= 1 || m == 0 ||
              output.batch_stride >= checked_add(checked_mul(m - 1, output.stride), n) ||
              (output.batch_stride >= n &&
               output.stride >= checked_add(checked_mul(batch - 1, output.batch_stride), n)),
          "output: expected matrices that do not overlap, got ", view, " with strides ",
          view.strides);
}

lt::Gemm checked_product(const MatmulSpec& spec, Device device, const MatmulOperands& operands) {
  const auto& [a, b, residual, output, alpha, beta] = operands;
  const int rank = output.rank();
  const int64_t batch = rank == 3 ? output.shape[0] : 1;
  const int64_t m = rank >= 2 ? output.shape[rank - 2] : 0;
  require((rank == 2 || rank == 3) && batch >= 0 && batch <= spec.max_batch && m >= 0 &&
              m <= spec.max_rows,
          "output: expected at most ", Dims{spec.max_batch, spec.max_rows, spec.n}, ", got ",
          output);
  const auto like_output = [&](const char* operand, const TensorView& view) {
    return checked_matrix(operand, view, device, output_type(spec), batch, {m, spec.n}, false);
  };
  lt::Gemm product{
      .batch = batch,
      .m = m,
      .n = spec.n,
      .k = spec.k,
      .left = checked_matrix("a", a, device, spec.input, batch, {m, spec.k}, spec.transpose_a),
      .right =
          checked_matrix("b", b, device, spec.input, batch, {spec.k, spec.n}, spec.transpose_b),
      .output = like_output("output", output),
      .alpha = alpha,
      .beta = beta};
  require_writable("output", output);
  require_distinct_elements(output, product);
  require_disjoint("output", output, "a", a);
  require_disjoint("output", output, "b", b);
  if (residual.is_set()) {
    const lt::Matrix matrix = like_output("residual", residual);
    if (matrix.data != output.data || matrix.stride != product.output.stride ||
        matrix.batch_stride != product.output.batch_stride) {
      require_disjoint("output", output, "residual", residual);
    }
    if (beta != 0) product.residual = matrix;
  }
  return product;
}

void matmul_reference(const lt::Gemm& product) {
#pragma omp parallel for
  for (int64_t index = 0; index < product.batch * product.m; ++index) {
    const int64_t row = index % product.m;
    const auto address = [&](const lt::Matrix& matrix, int64_t down, int64_t across) {
      if (matrix.transposed) std::swap(down, across);
      return static_cast<const std::byte*>(matrix.data) +
             byte_size(matrix.dtype,
                       index / product.m * matrix.batch_stride + down * matrix.stride + across);
    };
    const auto read = [&](const lt::Matrix& matrix, int64_t down, int64_t across) -> double {
      return read_float(matrix.dtype, address(matrix, down, across));
    };
    for (int64_t column = 0; column < product.n; ++column) {
      double sum = 0;
      for (int64_t k = 0; k < product.k; ++k)
        sum += read(product.left, row, k) * read(product.right, k, column);
      sum *= product.alpha;
      if (product.residual.data != nullptr)
        sum += product.beta * read(product.residual, row, column);
      encode(product.output.dtype, {&sum, 1},
             const_cast<std::byte*>(address(product.output, row, column)));
    }
  }
}

}  // namespace

MatmulPlan::MatmulPlan(const Stream& stream, const MatmulSpec& spec)
    : Handle(make_state(stream, spec)) {}

void MatmulPlan::execute(const Stream& stream, const MatmulOperands& operands) const {
  const detail::MatmulState& state = backend();
  require_plan_stream(state.stream, stream);
  const lt::Gemm product = checked_product(state.spec, stream.device(), operands);
  if (product.batch == 0 || product.m == 0) return;
  if (!state.multiplier) {
    host::enqueue(stream.backend(), [product, held = operands] { matmul_reference(product); });
    return;
  }
  cuda::Submission submission(cuda::StreamState::of(stream));
  for (const TensorView* view : {&operands.a, &operands.b, &operands.residual, &operands.output}) {
    submission.use(view->owner);
  }
  const lt::Algorithm* planned = state.algorithms.find(product.m);
  if (planned != nullptr && product.alignment() >= state.alignment &&
      state.multiplier->launch(submission, product, *planned)) {
    return;
  }
  const std::optional<lt::Algorithm> chosen = state.multiplier->choose(product);
  if (!chosen || !state.multiplier->launch(submission, product, *chosen)) {
    fail(ErrorCode::Unsupported, "cuBLASLt has no kernel for ", operands.a, " by ", operands.b,
         " with these strides; use contiguous operands");
  }
}

const MatmulSpec& MatmulPlan::spec() const { return backend().spec; }

}  // namespace sluice
