#include "ops/cache/write_reference.hpp"

#include <cmath>
#include <numeric>
#include <vector>

#include "formats/host_matrix.hpp"

namespace sluice::cache {
namespace {

using Values = std::vector<double>;

Values read(DType dtype, const void* data, int64_t count) {
  Values values(count);
  decode(dtype, data, values);
  return values;
}

void normalize(Values& head, const TensorView& norm, double epsilon) {
  if (!norm.is_set()) return;
  const double squares = std::inner_product(head.begin(), head.end(), head.begin(), 0.0);
  const double rms = std::sqrt(squares / static_cast<double>(head.size()) + epsilon);
  const Values weights = read(norm.dtype, norm.data, std::ssize(head));
  for (size_t i = 0; i < head.size(); ++i) head[i] *= weights[i] / rms;
}

void rotate(Values& head, const Values& cos_sin, bool interleaved) {
  const size_t pairs = cos_sin.size() / 2;
  for (size_t pair = 0; pair < pairs; ++pair) {
    double& first = head[interleaved ? 2 * pair : pair];
    double& second = head[interleaved ? 2 * pair + 1 : pairs + pair];
    const double cos = cos_sin[pair];
    const double sin = cos_sin[pairs + pair];
    std::tie(first, second) = std::pair(first * cos - second * sin, first * sin + second * cos);
  }
}

}  // namespace

void write_reference(const CacheWriteSpec& spec, const CacheWriteOperands& operands,
                     const device::cache::WriteArguments& arguments) {
  const auto& [queries, keys, values] = arguments.parts;
  const int rotary_dim = pairing_of(spec).rotary_dim;
  for (int64_t token = 0; token < operands.key.shape[0]; ++token) {
    const int slot = arguments.slots[token];
    Values cos_sin;
    if (rotary_dim > 0 && arguments.can_rotate(arguments.positions[token], slot)) {
      cos_sin = read(operands.cos_sin.dtype,
                     row_start(operands.cos_sin, arguments.positions[token]), rotary_dim);
    }
    const auto with_rope = [&](const device::cache::Part& part, int64_t head,
                               const TensorView& norm) {
      Values row = read(spec.dtype, part.input.at(0, token, head), spec.head_dim);
      normalize(row, norm, operands.epsilon);
      rotate(row, cos_sin, spec.interleaved);
      return row;
    };
    const auto store = [&](const device::cache::Part& part, int64_t head, Values row,
                           std::optional<float> scale) {
      for (double& value : row) {
        value /= scale.value_or(1);
        if (part.must_fit && std::abs(value) > device::cache::kMostThatFits) {
          report(arguments.status, device::Fault::Saturation);
        }
      }
      encode(operands.key_cache.dtype, row,
             part.output.at(slot / arguments.page_size, slot % arguments.page_size, head));
    };

    for (int64_t head = 0; head < spec.query_heads; ++head) {
      encode(spec.dtype, with_rope(queries, head, operands.query_norm),
             queries.output.at(0, token, head));
    }
    if (!device::cache::is_in_cache(slot, arguments.slot_count, arguments.status)) continue;
    for (int64_t head = 0; head < spec.kv_heads; ++head) {
      store(keys, head, with_rope(keys, head, operands.key_norm), operands.key_scale);
      store(values, head, read(spec.dtype, values.input.at(0, token, head), spec.head_dim),
            operands.value_scale);
    }
  }
}

}  // namespace sluice::cache
