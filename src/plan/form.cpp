#include "core/sizes.hpp"
#include "plan/contract.hpp"

namespace sluice::detail {
namespace {

using Kind = OperandInfo::Kind;

/// Removes and gives the text up to the separator, or all of it.
std::string_view take_until(std::string_view& text, std::string_view separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), first.size() + separator.size()));
  return first;
}

template <class Value>
const Value* find_symbol(const Symbols& symbols, std::string_view name) {
  const auto found = std::ranges::find(symbols, name, &Symbol::name);
  return found != symbols.end() ? std::get_if<Value>(&found->value) : nullptr;
}

template <class Value>
const Value& symbol(const Symbols& symbols, std::string_view name) {
  const auto* value = find_symbol<Value>(symbols, name);
  if (value == nullptr) throw std::logic_error(concat("a form has the unknown word ", name));
  return *value;
}

std::vector<DType> types_named(std::string_view word, const Symbols& symbols) {
  if (word == "float") return {DType::BF16, DType::F16, DType::F32};
  if (word == "index") return {DType::I32, DType::U32, DType::I64};
  for (const DType type : {DType::F32, DType::I64, DType::U64}) {
    if (word == name(type)) return {type};
  }
  return {symbol<DType>(symbols, word)};
}

int extent_named(std::string_view word, const Symbols& symbols, std::vector<Extent>& extents) {
  const auto index = std::ranges::find(extents, word, &Extent::name) - extents.begin();
  if (index == std::ssize(extents)) {
    const auto* limit = find_symbol<AtMost>(symbols, word);
    extents.push_back({limit != nullptr ? *limit : AtMost{kMaxExtent}, std::string(word)});
    if (extents.size() > ExtentValues{}.size()) throw std::logic_error("too many extents");
  }
  return static_cast<int>(index);
}

}  // namespace

Form::Form(const OperandRow& row, const Symbols& symbols, std::vector<Extent>& extents)
    : row_(&row) {
  if (row.kind == Kind::Weight) bank_.weight = symbol<WeightSpec>(symbols, row.form);
  if (row.kind == Kind::Bank) bank_ = symbol<BankSpec>(symbols, row.form);
  if (row.kind > Kind::Matrix) return;
  for (std::string_view rest = row.form; !rest.empty();) {
    std::string_view condition = take_until(rest, " | ");
    const std::string_view text = take_until(condition, " with");
    if (!condition.empty()) {
      const bool wanted = take_until(condition, " ").empty();
      if ((symbol<int64_t>(symbols, condition) != 0) != wanted) {
        why_none_ = concat(wanted ? " without " : " with ", condition);
        continue;
      }
    }
    if (text == "none") {
      may_be_absent_ = true;
      continue;
    }
    Alternative& alternative = alternatives_.emplace_back();
    std::string_view axes = text.substr(0, text.size() - 1);
    for (std::string_view types = take_until(axes, "["); !types.empty();) {
      const std::string_view word = take_until(types, " or ");
      if (row.kind == Kind::Matrix) {
        alternative.types.push_back(static_cast<int>(symbol<WeightFormat>(symbols, word)));
        continue;
      }
      for (const DType type : types_named(word, symbols)) {
        alternative.types.push_back(static_cast<int>(type));
      }
    }
    alternative.has_any_shape = axes == "...";
    while (!axes.empty() && !alternative.has_any_shape) {
      std::string_view addend = take_until(axes, ", ");
      const std::string_view word = take_until(addend, " + ");
      const auto* fixed = find_symbol<int64_t>(symbols, word);
      alternative.axes.push_back(word == "1" ? Axis{1}
                                 : fixed != nullptr
                                     ? Axis{*fixed}
                                     : Axis{addend == "1", extent_named(word, symbols, extents)});
    }
  }
  may_be_absent_ |= alternatives_.empty();
}

Shortcut Form::shortcut(size_t row, const std::vector<Extent>& extents) const {
  Shortcut result{static_cast<uint32_t>(row_->offset), static_cast<uint8_t>(row), row_->kind,
                  may_be_absent_, row_->is_written};
  if (row_->range) {
    result.least = static_cast<float>(row_->range->least);
    result.most = static_cast<float>(row_->range->most);
  }
  if (row_->kind != Kind::Tensor || alternatives_.empty() || row_->output_field != nullptr)
    return result;
  const auto& [types, axes, has_any_shape] = alternatives_.front();
  if (axes.empty() || axes.size() > Shortcut::kMostAxes) return result;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const auto [number, extent] = axes[axis];
    const int64_t limit = number + (extent < 0 ? 0 : extents[extent].most);
    if (number > INT32_MAX) return result;
    result.extents[axis] = static_cast<int8_t>(extent);
    result.numbers[axis] = static_cast<int32_t>(number);
    result.limits[axis] = static_cast<int32_t>(std::min<int64_t>(limit, INT32_MAX));
  }
  result.rank = axes.size();
  result.alignment = row_->alignment;
  for (const int type : types) {
    const bool is_narrowed = row_->is_narrowed && DType(type) == DType::I64;
    if (!is_narrowed && bit_width(DType(type)) >= 8) result.types |= 1U << type;
  }
  return result;
}

bool Form::fits(const Alternative& alternative, int type, const Dims& shape,
                const ExtentValues& values) {
  if (std::ranges::find(alternative.types, type) == alternative.types.end()) return false;
  if (alternative.has_any_shape) return std::ranges::all_of(shape, [](auto n) { return n >= 0; });
  if (shape.rank() != std::ssize(alternative.axes)) return false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const auto [number, extent] = alternative.axes[axis];
    const int64_t known = extent < 0 ? 0 : values[extent];
    if (known < 0 ? shape[axis] < number : shape[axis] != number + known) return false;
  }
  return true;
}

void Form::match(int type, const Dims& shape, const std::vector<Extent>& extents,
                 ExtentValues& values) const {
  for (const Alternative& alternative : alternatives_) {
    if (!fits(alternative, type, shape, values)) continue;
    for (int axis = 0; axis < std::ssize(alternative.axes); ++axis) {
      const auto [number, extent] = alternative.axes[axis];
      if (extent < 0) continue;
      values[extent] = shape[axis] - number;
      if (values[extent] > extents[extent].most) [[unlikely]] {
        fail(ErrorCode::InvalidArgument, row_->name, ": expected at most ", extents[extent].most,
             " ", extents[extent].name, ", got ", type_name(type), shape);
      }
    }
    return;
  }
  refuse(concat(type_name(type), shape), extents, values);
}

std::string Form::type_name(int type) const {
  return row_->kind == Kind::Matrix ? concat(WeightFormat(type)) : concat(DType(type));
}

void Form::refuse(const std::string& got, const std::vector<Extent>& extents,
                  const ExtentValues& values) const {
  std::string expected;
  for (const auto& [types, axes, has_any_shape] : alternatives_) {
    if (!expected.empty()) expected += " or ";
    for (const int& type : types) {
      expected += &type == types.data() ? "" : &type == &types.back() ? " or " : ", ";
      expected += type_name(type);
    }
    expected += has_any_shape ? "[..." : "[";
    for (const auto& [number, extent] : axes) {
      if (expected.back() != '[') expected += ", ";
      const int64_t known = extent < 0 ? 0 : values[extent];
      expected += known >= 0 ? concat(number + known)
                             : concat(extents[extent].name, number > 0 ? " + 1" : "");
    }
    expected += "]";
  }
  fail(ErrorCode::InvalidArgument, row_->name, ": expected ",
       expected.empty() ? "none" + why_none_ : expected, ", got ", got);
}

}  // namespace sluice::detail
