#include "plan/contract.hpp"

#include "core/fail.hpp"
#include "formats/matrix_parts.hpp"
#include "runtime/operands.hpp"

namespace sluice::detail {
namespace {

bool has_distinct_elements(const TensorView& view) {
  for (int outer = 0; outer < view.rank(); ++outer) {
    int64_t inner_span = 1;
    for (int axis = 0; axis < view.rank(); ++axis) {
      if (axis != outer && view.strides[axis] <= view.strides[outer]) {
        inner_span += (view.shape[axis] - 1) * view.strides[axis];
      }
    }
    if (view.shape[outer] > 1 && view.strides[outer] < inner_span) return false;
  }
  return true;
}

/// Throws unless a tensor of the right type and shape is on `device`, and lies as its row says.
void check_layout(const OperandRow& row, const TensorView& view, Device device, bool is_written) {
  const char* name = row.name.c_str();
  const auto& [shape, strides] = std::tie(view.shape, view.strides);
  require_device(name, view.device, device);
  if (is_written) require_writable(name, view);
  require(strides.rank() == shape.rank(), name, ": expected a stride for each axis of ", view,
          ", got ", strides);
  if (std::ranges::count(shape, 0) > 0) return;
  const int64_t element = bit_width(view.dtype) / 8;
  const bool has_odd_heads = row.is_heads && shape[shape.rank() - 1] * element % 16 != 0;
  const int64_t alignment = has_odd_heads ? 8 : std::max(row.alignment, element);
  require(view.data != nullptr, name, ": expected memory, got a null pointer");
  require((reinterpret_cast<uintptr_t>(view.data) & (alignment - 1)) == 0, name,
          ": expected an address that is a multiple of ", alignment, ", got ", view.data);
  if (row.is_contiguous) {
    return require(view.is_contiguous(), name, ": expected no gaps, got strides ", strides);
  }
  const int last = shape.rank() - 1;
  require(last < 0 || shape[last] == 1 || strides[last] == 1, name,
          ": expected consecutive elements in a row, got strides ", strides);
  for (int axis = 0; axis < last; ++axis) {
    if (shape[axis] == 1) continue;
    const int64_t stride = strides[axis];
    const int64_t least = axis == last - 1 ? shape[last] : row.broadcasts ? 0 : 1;
    require(stride >= least, name, ": expected a stride of at least ", least, " on axis ", axis,
            ", got strides ", strides);
    require(stride < int64_t{1} << 36 && stride * element < int64_t{1} << 36 &&
                static_cast<double>(stride) * static_cast<double>(shape[axis]) < 0x1p48,
            name, ": expected strides under 2^36 bytes that span under 2^48 elements, got ", view,
            " with strides ", strides);
    require((stride * element & (alignment - 1)) == 0, name,
            ": expected strides that are multiples of ", alignment, " bytes, got ",
            stride * element);
  }
  require(!is_written || last < 2 || has_distinct_elements(view), name,
          ": expected elements that do not overlap, got ", view, " with strides ", strides);
}

/// Whether two views of one type have the same elements in the same order.
bool is_same_view(const TensorView& first, const TensorView& second) {
  if (first.data != second.data || first.size() != second.size()) return false;
  for (int a = first.rank() - 1, b = second.rank() - 1; a >= 0 && b >= 0; --a, --b) {
    if (first.shape[a] > 1 && first.strides[a] != second.strides[b]) return false;
  }
  return true;
}

using Region = CheckedCall::Region;

void add_region(CheckedCall& call, const OperandRow& row, const char* part, const TensorView& view,
                bool is_written) {
  int64_t last = 0;
  bool is_empty = false;
  for (int axis = 0; axis < view.rank(); ++axis) {
    is_empty |= view.shape[axis] == 0;
    if (view.shape[axis] > 1) {
      last = checked_add(last, checked_mul(view.shape[axis] - 1, view.strides[axis]));
    }
  }
  if (is_empty) return;
  const auto begin = reinterpret_cast<uintptr_t>(view.data);
  call.regions.at(call.region_count++) = {
      &view, &row, part, begin, begin + byte_size(view.dtype, last + 1), is_written};
  call.has_work |= is_written;
}

bool is_written(const OperandRow& row, const void* operands) {
  if (row.output_field == nullptr) return row.is_written;
  const auto distance =
      static_cast<const char*>(row.output_field) - static_cast<const char*>(row.field);
  return row.in<TensorView>(static_cast<const char*>(operands) + distance).is_set() ==
         row.is_written_with;
}

/// All but the parts' alignment, and whether they may be written, which depend on the operation.
void check_matrix(const OperandRow& row, const MatrixView& matrix, Device device) {
  try {
    validate(matrix);
    for_each_part(matrix, [&](const char* name, const TensorView& part) {
      const bool by_value = &part == &matrix.global_scale && part.device.is_host();
      if (!by_value) require_device(name, part.device, device);
    });
  } catch (const Error& error) {
    fail(error.code(), row.name, ".", error.what());
  }
}

template <class Packed, class Spec>
void check_packed(const OperandRow& row, const Packed& packed, const Spec& spec, Device device,
                  CheckedCall& call) {
  require(packed.shared_backend() != nullptr, row.name, ": expected ", spec, ", got none");
  require(packed.spec() == spec, row.name, ": expected ", spec, ", got ", packed.spec());
  require_device(row.name.c_str(), packed.device(), device);
  call.weights.at(call.weight_count++) = &packed.bytes().owner;
}

template <class Number>
void check_range(const OperandRow& row, std::optional<Number> value) {
  if (!row.range || !value) return;
  const auto number = static_cast<double>(*value);
  require(number >= row.range->least && number <= row.range->most, row.name, ": expected ",
          row.form, ", got ", *value);
}

void require_apart(const Region& written, const Region& other) {
  const auto allows = [](const Region& one, const Region& twin) {
    return std::ranges::count(one.row->twins, twin.row->name) > 0;
  };
  if ((allows(written, other) && is_same_view(*written.view, *other.view)) ||
      !may_overlap(*written.view, *other.view)) {
    return;
  }
  const auto name = [](const Region& region) {
    return region.part != nullptr ? concat(region.row->name, ".", region.part) : region.row->name;
  };
  fail(ErrorCode::InvalidArgument, name(written),
       ": expected memory of its own, got memory that overlaps ", name(other));
}

}  // namespace

int64_t Shortcut::match(const TensorView& view, ExtentValues& values) const {
  const auto type = static_cast<uint32_t>(view.dtype);
  if (type >= 32 || (types >> type & 1) == 0 || view.rank() != rank ||
      view.strides.rank() != rank || (is_written && view.read_only) || view.data == nullptr) {
    return 0;
  }
  int64_t count = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    const int64_t length = view.shape[axis];
    const int64_t known = extents[axis] < 0 ? 0 : values[extents[axis]];
    if (length < 1 || length > limits[axis] || view.strides[axis] != count ||
        (known >= 0 && length != numbers[axis] + known) || (count *= length) > UINT32_MAX) {
      return 0;
    }
  }
  const int64_t element = bit_width(view.dtype) / 8;
  const uintptr_t starts = reinterpret_cast<uintptr_t>(view.data) | view.shape[rank - 1] * element;
  if ((starts & (std::max<int64_t>(alignment, element) - 1)) != 0) return 0;
  for (int axis = 0; axis < rank; ++axis) {
    if (extents[axis] >= 0) values[extents[axis]] = view.shape[axis] - numbers[axis];
  }
  return count * element;
}

Contract::Contract(const OperandTable& table, const Symbols& symbols, Device device)
    : table_(table), device_(device) {
  forms_.reserve(table.size());
  for (const OperandRow& row : table) {
    const Form& form = forms_.emplace_back(row, symbols, extents_);
    if (row.kind <= OperandInfo::Kind::Bank || row.range)
      shortcuts_.push_back(form.shortcut(forms_.size() - 1, extents_));
  }
  for (int index = 0; index < std::ssize(extents_); ++index) {
    if (extents_[index].is_size) size_extent_ = index;
  }
}

Extent Contract::size() const {
  return size_extent_ >= 0 ? extents_[size_extent_] : Extent{{kMaxExtent}, "rows"};
}

void Contract::check_row(size_t index, const void* operands, ExtentValues& values,
                         CheckedCall& call) const {
  using enum OperandInfo::Kind;
  const OperandRow& row = table_[index];
  const Form& form = forms_[index];
  switch (row.kind) {
    case Tensor: {
      const auto& view = row.in<TensorView>(operands);
      form.match(static_cast<int>(view.dtype), view.shape, extents_, values);
      const bool writes = is_written(row, operands);
      check_layout(row, view, device_, writes);
      add_region(call, row, nullptr, view, writes);
      call.needs_narrowing |= row.is_narrowed && view.dtype == DType::I64;
      break;
    }
    case Matrix: {
      const auto& matrix = row.in<MatrixView>(operands);
      check_matrix(row, matrix, device_);
      form.match(static_cast<int>(matrix.format), {matrix.n(), matrix.k()}, extents_, values);
      for_each_part(matrix, [&](const char* name, const TensorView& part) {
        if (part.device == device_) add_region(call, row, name, part, row.is_written);
      });
      break;
    }
    case Weight:
      check_packed(row, row.in<PackedWeight>(operands), form.bank().weight, device_, call);
      break;
    case Bank: check_packed(row, row.in<PackedBank>(operands), form.bank(), device_, call); break;
    case Float: check_range(row, std::optional(row.in<float>(operands))); break;
    case Int32: check_range(row, std::optional(row.in<int32_t>(operands))); break;
    case MaybeFloat: check_range(row, row.in<std::optional<float>>(operands)); break;
    case MaybeInt64: check_range(row, row.in<std::optional<int64_t>>(operands)); break;
  }
}

void Contract::check(const void* operands, CheckedCall& call) const {
  ExtentValues values;
  values.fill(-1);
  for (const Shortcut& shortcut : shortcuts_) {
    const void* field = static_cast<const std::byte*>(operands) + shortcut.offset;
    if (shortcut.kind == OperandInfo::Kind::Float) {
      const float value = *static_cast<const float*>(field);
      if (value >= shortcut.least && value <= shortcut.most) continue;
    } else if (shortcut.kind <= OperandInfo::Kind::Matrix) {
      const TensorView& view = shortcut.kind == OperandInfo::Kind::Tensor
                                   ? *static_cast<const TensorView*>(field)
                                   : static_cast<const MatrixView*>(field)->codes;
      if (!view.is_set()) {
        if (!shortcut.may_be_absent) forms_[shortcut.row].refuse("none", extents_, values);
        continue;
      }
      if (const int64_t bytes = view.device == device_ ? shortcut.match(view, values) : 0) {
        const auto begin = reinterpret_cast<uintptr_t>(view.data);
        call.regions.at(call.region_count++) = {&view, &table_[shortcut.row], nullptr,
                                                begin, begin + bytes,         shortcut.is_written};
        call.has_work |= shortcut.is_written;
        continue;
      }
    }
    check_row(shortcut.row, operands, values, call);
  }

  for (size_t later = 1; later < call.region_count; ++later) {
    const Region& second = call.regions[later];
    for (const Region& first : std::span(call.regions).first(later)) {
      if (first.begin >= second.end || second.begin >= first.end) continue;
      if (second.is_written) {
        require_apart(second, first);
      } else if (first.is_written) {
        require_apart(first, second);
      }
    }
  }
  if (size_extent_ < 0) return;
  call.size = values[size_extent_];
  call.has_work = call.size > 0;
}

}  // namespace sluice::detail
