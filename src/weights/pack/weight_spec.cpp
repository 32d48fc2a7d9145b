#include "weights/pack/weight_spec.hpp"

#include <ostream>

namespace sluice {
namespace {

void require_activation(const WeightSpec& spec) {
  const DType own = code_dtype(spec.format);
  const bool is_half = spec.activation == DType::BF16 || spec.activation == DType::F16;
  const bool takes_own = format_traits(spec.format).takes_own_input;
  if (takes_own && spec.activation == own) return;
  if (!is_plain(spec.format) && (is_half || spec.activation == DType::E4M3)) return;
  fail(ErrorCode::Unsupported, "activation: expected ",
       is_plain(spec.format)             ? concat(own)
       : takes_own && own != DType::E4M3 ? concat("bf16, f16, e4m3 or ", own)
                                         : "bf16, f16 or e4m3",
       " for ", spec.format, " weights, got ", spec.activation);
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
    return;
  }
  // A group is whole steps of the tensor cores.
  const int step = is_w4a8(spec) ? 32 : 16;
  if (spec.group_size < 1 || group_block(spec) < step) {
    fail(ErrorCode::Unsupported, "group_size: expected a multiple of ", step, ", or K, got ",
         spec.group_size, is_w4a8(spec) ? " with e4m3 activations" : "");
  }
  if (is_w4a8(spec) && spec.act_order)
    fail(ErrorCode::Unsupported, "activation: expected bf16 or f16 with act-order, got e4m3");
}

void validate(const BankSpec& spec) {
  validate(spec.weight);
  require(spec.matrices >= 1 && spec.matrices <= kMaxExtent / spec.weight.n,
          "bank: expected 1 or more matrices, with at most 2^30 rows in all, got ", spec);
}

}  // namespace sluice
