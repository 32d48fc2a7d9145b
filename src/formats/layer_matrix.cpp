#include <bit>

#include "formats/host_matrix.hpp"
#include "formats/layers.hpp"

namespace sluice {
namespace {

/// What the layer's weight_shape says; nothing if it has none.
std::optional<Dims> stated_shape(const ModelFiles& model, std::string_view layer) {
  const std::string name = join_name(layer, kShapeSuffix);
  if (!model.tensors.contains(name)) return {};
  const TensorView stated = tensor_view(model, name);
  require((stated.dtype == DType::I64 || stated.dtype == DType::I32) && stated.shape == Dims{2},
          kShapeSuffix, ": expected i64[2], got ", stated);
  return Dims{read_i32(stated, 0), read_i32(stated, bit_width(stated.dtype) / 32)};
}

int64_t group_size_of(const MatrixView& matrix, const Convention& convention, int64_t k) {
  if (convention.group_size > 0) return convention.group_size;
  const int64_t groups =
      matrix.scales.shape[matrix.int4_layout == Int4Layout::CompressedTensors ? 1 : 0];
  if (convention.group_size == Convention::kWholeRow || groups <= 1) return std::max<int64_t>(k, 1);
  // Any other quotient could as well come from larger groups and a short last one.
  require(k % groups == 0 && std::has_single_bit(static_cast<uint64_t>(k / groups)),
          "group_size: expected a config to give it, as it is unclear for ", groups,
          " groups in K = ", k);
  return k / groups;
}

bool stores_only_eights(const TensorView& zeros) {
  const std::string_view bytes(static_cast<const char*>(zeros.data), zeros.size_bytes());
  return bytes.find_first_not_of('\x88') == std::string_view::npos;
}

void complete_int4(MatrixView& matrix, const Convention& convention,
                   const std::optional<Dims>& shape) {
  matrix.group_size = group_size_of(matrix, convention, shape ? (*shape)[1] : matrix.k());
  require(!shape || *shape == Dims{matrix.n(), matrix.k()}, kShapeSuffix, ": expected ",
          Dims{matrix.n(), matrix.k()}, " for 4-bit codes ", matrix.codes, ", got ",
          shape.value_or(Dims{}));
  // Symmetric zeros are 8, which v1 stores as 7. Some writers store the 8 under v1's name.
  if (convention.symmetric && matrix.int4_layout == Int4Layout::GPTQ &&
      stores_only_eights(matrix.zeros)) {
    matrix.int4_layout = Int4Layout::GPTQv2;
  }
}

}  // namespace

MatrixView layer_matrix(const ModelFiles& model, std::string_view layer,
                        const Convention& convention) {
  const auto view = [&](const Part& part) {
    if (part.suffix.empty()) return TensorView{};
    const std::string name = join_name(layer, part.suffix);
    return model.tensors.contains(name) ? tensor_view(model, name) : TensorView{};
  };
  MatrixView matrix{.format = convention.format,
                    .codes = view(convention.codes),
                    .scales = view(convention.scales),
                    .global_scale = view(convention.global_scale),
                    .global_scale_rule = convention.global_scale_rule,
                    .zeros = view(convention.zeros),
                    .group_index = view(convention.group_index),
                    .int4_layout = convention.int4_layout};
  if (has_groups(matrix.format)) {
    complete_int4(matrix, convention, stated_shape(model, layer));
  }
  // ModelOpt leaves an axis of one within each side of a block.
  const Dims scales = matrix.scales.shape;
  if (scaling(matrix.format) == Scaling::Block && scales == Dims{scales[0], 1, scales[2], 1}) {
    matrix.scales = matrix.scales.reshape({scales[0], scales[2]});
  }
  return matrix;
}

}  // namespace sluice
