#include "weights/pack/host_layout.hpp"

#include <utility>

#include "formats/host_matrix.hpp"
#include "formats/matrix_copy.hpp"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

constexpr std::array kMatrixParts{&MatrixView::codes, &MatrixView::scales,
                                  &MatrixView::global_scale, &MatrixView::zeros,
                                  &MatrixView::group_index};

/// It stands before a matrix's parts, which are contiguous.
struct alignas(16) MatrixHeader {
  struct Part {
    int64_t offset;  ///< From the header; 0 if the part is not set.
    DType dtype;
    Dims shape;
  };
  std::array<Part, kMatrixParts.size()> parts;
  int64_t next;  ///< The offset of the next header, or 0.
  int64_t group_size;
  GlobalScaleRule rule;
  ScaleLayout scale_layout;
  Int4Layout int4_layout;
};

TensorView share_of(const detail::PackedState& state, int64_t index) {
  const int64_t size = state.bytes.shape[0] / std::max<int64_t>(state.matrices, 1) / 16 * 16;
  return state.bytes.slice(0, index * size, (index + 1) * size);
}

void copy_part(const TensorView& to, const TensorView& from) {
  if (from.is_contiguous()) return (void)std::memcpy(to.data, from.data, from.size_bytes());
  if (from.dtype == DType::E2M1) return copy_matrix(as_bytes(to), as_bytes(from));
  const auto as_matrix = [](TensorView part) {
    if (part.rank() == 1) part = {part.data, part.dtype, {part.shape[0], 1}, {part.strides[0], 1}};
    return part;
  };
  copy_matrix(as_matrix(to), as_matrix(from));
}

}  // namespace

int64_t host_packed_bytes(const WeightSpec& spec, int64_t parts, bool is_swizzled) {
  const bool is_int4 = has_groups(spec.format);
  const int64_t codes =
      spec.n * (is_int4 ? round_up(spec.k, 8) / 2 : byte_size(code_dtype(spec.format), spec.k));
  const int64_t block = is_int4 ? spec.group_size : scale_block(spec.format);
  const int64_t columns = is_plain(spec.format)    ? 0
                          : block == 1 && !is_int4 ? 1
                                                   : ceil_div(spec.k, block);
  const int64_t scales = !is_microscaled(spec.format) ? 4 * spec.n * columns
                         : is_swizzled ? (spec.n + 128 * parts) * round_up(columns, 4)
                                       : spec.n * columns;
  const int64_t zeros = is_int4 ? 4 * (spec.n / 8 + parts) * columns : 0;
  const int64_t each = int64_t{sizeof(MatrixHeader)} + 16 * std::ssize(kMatrixParts) +
                       (spec.act_order ? 4 * spec.k : 0);
  return round_up(codes + scales + zeros + parts * each, 16);
}

void store_on_host(const detail::PackedState& state, int64_t index,
                   const std::vector<MatrixView>& matrices) {
  const TensorView share = share_of(state, index);
  // Built apart, since the matrices may be views of this very weight, or may not fit.
  const TensorView draft = allocate_host_tensor(DType::U8, share.shape);
  int64_t end = 0;
  const auto take = [&](int64_t bytes) {
    require(end + bytes <= draft.shape[0],
            "matrices: expected as few parts as the weight was packed from, got ", matrices.size());
    return static_cast<std::byte*>(draft.data) + std::exchange(end, end + round_up(bytes, 16));
  };
  for (const MatrixView& given : matrices) {
    MatrixView matrix = given;
    if (!state.spec.act_order) matrix.group_index = {};
    if (matrix.scale_layout == ScaleLayout::Swizzled) {
      const int64_t used = element_count(swizzled_shape(matrix.n(), scale_grid(matrix).columns));
      matrix.scales = matrix.scales.reshape({matrix.scales.size()}).slice(0, 0, used);
    }
    const int64_t start = end;
    auto& header = *new (take(sizeof(MatrixHeader))) MatrixHeader{{},
                                                                  0,
                                                                  matrix.group_size,
                                                                  matrix.global_scale_rule,
                                                                  matrix.scale_layout,
                                                                  matrix.int4_layout};
    for (size_t i = 0; i < kMatrixParts.size(); ++i) {
      const TensorView& part = matrix.*kMatrixParts[i];
      if (!part.is_set()) continue;
      header.parts[i] = {end - start, part.dtype, part.shape};
      copy_part(TensorView::contiguous(take(part.size_bytes()), part.dtype, part.shape), part);
    }
    if (&given != &matrices.back()) header.next = end - start;
  }
  std::memcpy(share.data, draft.data, end);
}

std::vector<MatrixView> host_matrices(const detail::PackedState& state, int64_t index) {
  std::vector<MatrixView> matrices;
  for (auto* start = static_cast<std::byte*>(share_of(state, index).data);;) {
    const auto& header = *reinterpret_cast<const MatrixHeader*>(start);
    require(header.parts[0].offset != 0, "weight: expected packed values, got zeros; call repack");
    MatrixView& matrix = matrices.emplace_back(MatrixView{.format = state.spec.format,
                                                          .global_scale_rule = header.rule,
                                                          .scale_layout = header.scale_layout,
                                                          .group_size = header.group_size,
                                                          .int4_layout = header.int4_layout});
    for (size_t i = 0; i < kMatrixParts.size(); ++i) {
      const auto& [offset, dtype, shape] = header.parts[i];
      if (offset != 0)
        matrix.*kMatrixParts[i] = TensorView::contiguous(start + offset, dtype, shape);
    }
    if (header.next == 0) return matrices;
    start += header.next;
  }
}

}  // namespace sluice
