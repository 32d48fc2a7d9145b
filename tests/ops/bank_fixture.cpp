#include "ops/bank_fixture.hpp"

#include <cmath>
#include <numeric>

#include "formats/host_matrix.hpp"

namespace sluice::test {

LinearResult TestBank::product(int64_t matrix) const {
  LinearResult result{.weights = {matrices[matrix]}, .gating = gating, .gate = gate};
  if (bias.is_set()) result.bias = bias.slice(0, matrix, matrix + 1).reshape({bias.shape[1]});
  if (alphas.is_set()) result.alpha = static_cast<const float*>(alphas.data)[matrix];
  return result;
}

TestBank random_bank(Random& random, Pairing pairing, int64_t matrices, int64_t n, int64_t k,
                     Gating gating) {
  return random_bank(random, {pairing.format, n, k, pairing.activation, gating, 128}, matrices);
}

TestBank random_bank(Random& random, const WeightSpec& spec, int64_t matrices) {
  TestBank bank{.activation = spec.activation, .gating = spec.gating};
  bank.alphas = generate(DType::F32, {matrices}, [&](int64_t) {
    Values row(spec.k);
    decode_row(bank.matrices.emplace_back(matrix_for(random, spec)), 0, row);
    const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    return squares > 0 ? 1 / std::sqrt(squares) : 1;
  });
  bank.bias = random.normal(random.pick({DType::BF16, DType::F16, DType::F32}), {matrices, spec.n});
  return bank;
}

TensorView take_rows(const TensorView& matrix, const Ints& rows) {
  Dims shape = matrix.shape;
  shape[0] = std::ssize(rows);
  TensorView taken = host_tensor(matrix.dtype, shape);
  for (int64_t row = 0; row < shape[0]; ++row) {
    std::memcpy(row_start(taken, row), row_start(matrix, rows[row]), taken.size_bytes() / shape[0]);
  }
  return taken;
}

void take_input_rows(LinearResult& product, const LinearResult& source, const Ints& rows) {
  if (source.input.is_set()) {
    product.input = take_rows(source.input, rows);
    return;
  }
  MatrixView& input = product.quantized_input = source.quantized_input;
  input.codes = take_rows(input.codes, rows);
  if (input.scales.size() > 1) input.scales = take_rows(input.scales, rows);
}

TensorView optional_to_device(const Stream& stream, const TensorView& view) {
  return view.is_set() ? to_device(stream, view) : view;
}

TensorView padded_to_device(const Stream& stream, const TensorView& matrix) {
  const TensorView frame =
      stream.allocate(matrix.dtype, {matrix.shape[0], round_up(matrix.shape[1] + 1, 16)});
  stream.fill_bytes(frame, 0xFF);
  TensorView copy = frame.slice(1, 0, matrix.shape[1]);
  stream.copy_blocking(copy, matrix);
  return copy;
}

GroupedOperands grouped_operands(const Stream& stream, const TestBank& bank,
                                 const LinearResult& source, int64_t rows) {
  const int64_t width = bank.matrices[0].n() / (bank.gating == Gating::None ? 1 : 2);
  GroupedOperands operands{
      .bank = bank.pack(stream),
      .alphas = optional_to_device(stream, bank.alphas),
      .bias = optional_to_device(stream, bank.bias),
      .output =
          stream.allocate(source.input.is_set() ? bank.activation : DType::BF16, {rows, width})};
  stream.fill_bytes(operands.output, 0xFF);
  if (source.input.is_set()) {
    operands.input = padded_to_device(stream, source.input);
  } else {
    operands.quantized_input = upload(stream, source.quantized_input);
    operands.quantized_input.codes = padded_to_device(stream, source.quantized_input.codes);
    if (rows % 2 == 1) {
      operands.quantized_input.global_scale =
          optional_to_device(stream, source.quantized_input.global_scale);
    }
  }
  return operands;
}

void expect_groups(const Stream& stream, const TestBank& bank, const LinearResult& source,
                   const TensorView& output, const std::vector<ExpectedGroup>& groups,
                   void (*expect_right)(const LinearResult&)) {
  const TensorView all = to_host(stream, output);
  for (const auto& [matrix, first_row, sources] : groups) {
    if (sources.empty()) continue;
    SCOPED_TRACE(concat(sources.size(), " rows from ", first_row, " by matrix ", matrix));
    LinearResult product = bank.product(matrix);
    take_input_rows(product, source, sources);
    product.output = all.slice(0, first_row, first_row + std::ssize(sources));
    expect_right(product);
    std::memset(product.output.data, 0xFF, product.output.size_bytes());
  }
  EXPECT_TRUE(bytes_of(all) == std::vector<uint8_t>(all.size_bytes(), 0xFF))
      << "a row of no group was written";
}

Ints count_from(int32_t first, int32_t count) {
  Ints numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

}  // namespace sluice::test
