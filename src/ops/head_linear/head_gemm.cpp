#include "ops/head_linear/head_gemm.hpp"

#include "core/sizes.hpp"
#include "formats/host_matrix.hpp"
#include "ops/cache/writing.hpp"
#include "weights/dequantizer.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

constexpr int kHeadGemmResidents = 4;

device::cache::Heads inputs_of(const TensorView& input) {
  return input.rank() == 3 ? cache::heads_of(input) : cache::one_head_of(input);
}

}  // namespace

HeadGemm::HeadGemm(const HeadLinearSpec& spec)
    : spec_(spec),
      shape_{static_cast<int>(spec.input_dim), static_cast<int>(spec.output_dim), spec.transposed} {
}

void HeadGemm::reference(const HeadLinearOperands& o) const {
  const int64_t columns = o.weight.k();
  const TensorView rounded = allocate_host_tensor(spec_.dtype, {columns});
  std::vector<cache::Values> matrix(matrix_rows(), cache::Values(columns));
  for (int64_t head = 0; head < spec_.heads; ++head) {
    for (int64_t row = 0; row < std::ssize(matrix); ++row) {
      dequantize_row(o.weight, head * head_rows() + spec_.first_row + row, matrix[row]);
      encode(spec_.dtype, matrix[row], rounded.data);
      decode(spec_.dtype, rounded.data, matrix[row]);
    }
    parallel_rows(
        o.input.shape[0], spec_.input_dim * spec_.output_dim, [&](int64_t begin, int64_t end) {
          for (int64_t token = begin; token < end; ++token) {
            const cache::Values input =
                cache::read(spec_.dtype, inputs_of(o.input).at(0, token, head), spec_.input_dim);
            cache::Values output(spec_.output_dim);
            for (int64_t row = 0; row < std::ssize(matrix); ++row) {
              for (int64_t column = 0; column < columns; ++column) {
                output[spec_.transposed ? column : row] +=
                    matrix[row][column] * input[spec_.transposed ? row : column];
              }
            }
            encode(spec_.dtype, output, cache::heads_of(o.output).at(0, token, head));
          }
        });
  }
}

std::string HeadGemm::type() const {
  return concat("head_linear::Gemm<head_linear::Shape{", shape_.inputs, ", ", shape_.outputs, ", ",
                shape_.transposed, "}, StoredFormat{", static_cast<int>(spec_.format), "}, ",
                element_type(spec_.dtype), ">");
}

std::string HeadGemm::launch_bounds() const {
  return concat("head_linear::kWarps * kWarpSize, ",
                spec_.format == WeightFormat::F32 ? 2 : kHeadGemmResidents);
}

device::head_linear::Arguments HeadGemm::arguments(const HeadLinearOperands& o,
                                                   const DeviceProperties& device) const {
  const int64_t tokens = o.input.shape[0];
  // Each slice of the tokens dequantises the weights anew, so there are only enough to fill the
  // GPU.
  const int64_t slices =
      std::max<int64_t>(int64_t{kHeadGemmResidents} * device.multiprocessors / columns(), 1);
  const int64_t block_tokens =
      std::min<int64_t>(round_up(ceil_div(tokens, slices), device::head_linear::kTileTokens), 512);
  return {.weight = stored_matrix(o.weight),
          .input = inputs_of(o.input),
          .output = cache::heads_of(o.output),
          .head_rows = static_cast<int>(head_rows()),
          .first_row = static_cast<int>(spec_.first_row),
          .tokens = static_cast<int>(tokens),
          .block_tokens = static_cast<int>(block_tokens),
          .by_fragments = has_whole_fragments(o.weight)};
}

}  // namespace sluice
