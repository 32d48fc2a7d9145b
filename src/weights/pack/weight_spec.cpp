#include "weights/pack/weight_spec.hpp"

#include <algorithm>
#include <ostream>

#include "core/fail.hpp"
#include "formats/matrix_parts.hpp"

namespace sluice {
namespace {

void require_activation(const WeightSpec& spec) {
  const DType own = code_dtype(spec.format);
  std::vector<DType> types{DType::BF16, DType::F16, own};
  if (is_plain(spec.format)) types = {own};
  if (!format_traits(spec.format).takes_own_input) types.pop_back();
  if (std::find(types.begin(), types.end(), spec.activation) != types.end()) return;
  std::string names;
  for (const DType type : types) {
    names += concat(names.empty() ? "" : type == types.back() ? " or " : ", ", type);
  }
  fail(ErrorCode::Unsupported, "activation: expected ", names, " for ", spec.format,
       " weights, got ", spec.activation);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const WeightSpec& spec) {
  out << spec.format << Dims{spec.n, spec.k} << " for " << spec.activation;
  if (spec.gating != Gating::None) {
    out << (spec.gating == Gating::Halves ? ", gated in halves" : ", gated and interleaved");
  }
  if (spec.group_size != 0) out << ", in groups of " << spec.group_size;
  return out << (spec.act_order ? ", act-order" : "");
}

std::ostream& operator<<(std::ostream& out, const BankSpec& spec) {
  return out << spec.matrices << " x " << spec.weight;
}

void validate(const WeightSpec& spec) {
  require_activation(spec);
  require(spec.n >= 1 && spec.n <= kMaxExtent && spec.k >= 1 && spec.k <= kMaxExtent,
          "weight: expected N and K from 1 to 2^30, got ", spec);
  require(!is_microscaled(spec.format) || spec.k % scale_block(spec.format) == 0,
          "weight: expected K to be a multiple of ", scale_block(spec.format), ", got ", spec);
  require(spec.gating <= Gating::Interleaved, "gating: expected a Gating, got the value ",
          static_cast<int>(spec.gating));
  require(spec.gating == Gating::None || spec.n % 2 == 0, "weight: expected an even N, got ", spec);
  if (!has_groups(spec.format)) {
    require(spec.group_size == 0 && !spec.act_order, "weight: expected groups only in ",
            FormatNames{has_groups}, ", got ", spec);
  } else if (spec.group_size < 1 || group_block(spec) < 16) {
    fail(ErrorCode::Unsupported, "group_size: expected a multiple of 16, or K, got ",
         spec.group_size);
  }
}

void validate(const BankSpec& spec) {
  validate(spec.weight);
  require(spec.matrices >= 1 && spec.matrices <= kMaxExtent / spec.weight.n,
          "bank: expected 1 or more matrices, with at most 2^30 rows in all, got ", spec);
}

bool takes_microscaled_input(const WeightSpec& spec) {
  return takes_quantized_input(spec) && is_microscaled(spec.format);
}

}  // namespace sluice
