#include "formats/safetensors.hpp"

#include <bit>
#include <cstring>
#include <utility>

#include "core/sizes.hpp"
#include "formats/json.hpp"

namespace sluice {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr size_t kMaxAxes = 64;  // As in NumPy and PyTorch.
constexpr int64_t kMaxUnusedValues = 250'000;
constexpr size_t kMaxTokenBytes = 8 << 20;
constexpr std::string_view kMetadata = "__metadata__";

struct StoredType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype;
};

// F4 is not mapped to E2M1, because the format does not fix the order of its nibbles.
constexpr auto kTypes = std::to_array<StoredType>({
    {"BF16", 16, DType::BF16},
    {"F16", 16, DType::F16},
    {"F32", 32, DType::F32},
    {"F64", 64, DType::F64},
    {"F8_E4M3", 8, DType::E4M3},
    {"F8_E5M2", 8, DType::E5M2},
    {"F8_E8M0", 8, DType::E8M0},
    {"BOOL", 8, DType::Bool},
    {"U8", 8, DType::U8},
    {"I8", 8, DType::I8},
    {"U16", 16, DType::U16},
    {"I16", 16, DType::I16},
    {"U32", 32, DType::U32},
    {"I32", 32, DType::I32},
    {"U64", 64, DType::U64},
    {"I64", 64, DType::I64},
    {"F4", 4, {}},
    {"F6_E2M3", 6, {}},
    {"F6_E3M2", 6, {}},
    {"F8_E4M3FNUZ", 8, {}},
    {"F8_E5M2FNUZ", 8, {}},
    {"C64", 64, {}},
});

const StoredType* find_type(std::string_view name) {
  const auto* type = std::ranges::find(kTypes, name, &StoredType::name);
  return type == kTypes.end() ? nullptr : type;
}

/// Builds the table entry by entry, so that a bad header fails at its first fault.
class HeaderReader {
 public:
  HeaderReader(const std::filesystem::path& path, std::string_view data)
      : path_(path), data_(data) {}

  void visit(std::span<const std::string> keys, const Json& value) {
    if (keys.empty()) {
      if (!value.is_object()) fail_file(path_, "header: expected an object, got ", describe(value));
    } else if (keys[0] == kMetadata) {
      count_unused_value();
      if (keys.size() == 1 ? !value.is_object() && !value.is_null() : !value.is_string()) {
        fail_file(path_, kMetadata, ": expected an object of strings, got ", describe(value));
      }
    } else if (keys.size() == 1) {
      finish_entry();
      entry_ = {.is_open = true, .name = keys[0]};
      if (!value.is_object()) fail_entry("expected an object, got ", describe(value));
    } else if (keys[1] == "dtype") {
      if (!value.is_string()) fail_entry("dtype: expected a string, got ", describe(value));
      entry_.info.dtype = value;
    } else if (keys[1] == "shape") {
      entry_.has_shape = true;
      read_size(keys, value, entry_.info.shape);
    } else if (keys[1] == "data_offsets") {
      read_size(keys, value, entry_.offsets);
    } else {
      count_unused_value();
    }
  }

  TensorTable finish() {
    finish_entry();
    require_tiling();
    return std::move(table_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail_entry(const Parts&... parts) const {
    fail_file(path_, "tensor '", excerpt(entry_.name), "': ", parts...);
  }

  void count_unused_value() {
    if (++unused_values_ > kMaxUnusedValues) {
      fail_file(path_, "header: more than ", kMaxUnusedValues, " values describe no tensor");
    }
  }

  void read_size(std::span<const std::string> keys, const Json& value,
                 std::vector<int64_t>& sizes) const {
    if (keys.size() == 2) {
      if (!value.is_array()) fail_entry(keys[1], ": expected an array, got ", describe(value));
      return;
    }
    if (!value.is_number_unsigned() || !std::in_range<int64_t>(value.get<uint64_t>())) {
      fail_entry(keys[1], ": expected whole numbers from 0 to 2^63 - 1, got ", describe(value));
    }
    if (sizes.size() == kMaxAxes) fail_entry(keys[1], ": more than ", kMaxAxes, " numbers");
    sizes.push_back(value);
  }

  [[nodiscard]] int64_t bytes_of_shape() const {
    const TensorInfo& info = entry_.info;
    const StoredType* type = find_type(info.dtype);
    if (type == nullptr) fail_entry("unknown dtype '", excerpt(info.dtype), "'");
    // Zero extents count as 1 here, so that the strides of an empty tensor fit too.
    int64_t bits = type->bits;
    for (const int64_t extent : info.shape) {
      if (__builtin_mul_overflow(bits, std::max<int64_t>(extent, 1), &bits)) {
        fail_entry("the size of ", info, " overflows 64 bits");
      }
    }
    if (std::ranges::count(info.shape, 0) > 0) return 0;
    if (bits % 8 != 0) fail_entry(info, " does not fill whole bytes");
    return bits / 8;
  }

  void finish_entry() {
    if (!entry_.is_open) return;
    if (entry_.info.dtype.empty()) fail_entry("has no dtype");
    if (!entry_.has_shape) fail_entry("has no shape");
    if (entry_.offsets.size() != 2) {
      fail_entry("data_offsets: expected 2 numbers, got ", entry_.offsets.size());
    }
    const int64_t begin = entry_.offsets[0];
    const int64_t end = entry_.offsets[1];
    const int64_t size = entry_.info.size_bytes = bytes_of_shape();
    if (end - begin != size) {
      fail_entry("expected ", size, " bytes for ", entry_.info, ", got data_offsets [", begin, ", ",
                 end, "]");
    }
    if (end > std::ssize(data_)) {
      fail_file(path_, "truncated: tensor '", excerpt(entry_.name), "' ends at byte ", end,
                " of the data, but the file holds ", data_.size());
    }
    table_[entry_.name] = {std::move(entry_.info), data_.substr(begin, size)};
  }

  void require_tiling() const {
    std::vector<std::tuple<int64_t, int64_t, std::string_view>> ranges;
    ranges.reserve(table_.size());
    for (const auto& [name, tensor] : table_) {
      ranges.emplace_back(tensor.bytes.data() - data_.data(), tensor.bytes.size(), name);
    }
    std::ranges::sort(ranges);
    int64_t end = 0;
    for (const auto& [begin, size, name] : ranges) {
      if (begin != end) {
        fail_file(path_, "tensor '", excerpt(name), begin < end ? "' overlaps" : "' leaves a gap",
                  ": expected it to start at byte ", end, " of the data, got ", begin);
      }
      end += size;
    }
    if (end != std::ssize(data_)) {
      fail_file(path_, std::ssize(data_) - end, " stray bytes follow the last tensor");
    }
  }

  struct Entry {
    bool is_open = false;
    std::string name{};
    TensorInfo info{};
    bool has_shape = false;
    std::vector<int64_t> offsets{};
  };

  const std::filesystem::path& path_;
  std::string_view data_;
  Entry entry_;
  TensorTable table_;
  int64_t unused_values_ = 0;
};

/// Refuses at once what the parser would take seconds and hundreds of megabytes to refuse.
void screen_header(const std::filesystem::path& path, std::string_view header) {
  for (size_t begin = 0; begin + kMaxTokenBytes < header.size();) {
    const size_t quote = header.substr(begin, kMaxTokenBytes).rfind('"');
    if (quote == std::string_view::npos) {
      fail_file(path, "header: a string or filler is longer than ", kMaxTokenBytes, " bytes");
    }
    begin += quote + 1;
  }
  if (!header.substr(0, header.find_last_not_of(" \t\r\n") + 1).ends_with('}')) {
    fail_file(path, "header: expected a JSON object of ", header.size(),
              " bytes, but it lacks its '}'");
  }
}

}  // namespace

TensorTable read_safetensors(const std::filesystem::path& path, const MappedFile& file) {
  std::string_view bytes = file.bytes();
  if (bytes.size() < kLengthBytes) {
    fail_file(path, "truncated: expected at least ", kLengthBytes, " bytes, got ", bytes.size());
  }
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kMaxJsonBytes) {
    fail_file(path, "not a safetensors file: its header would be ", length,
              " bytes, over the limit of ", kMaxJsonBytes, " (the file starts with '",
              excerpt(bytes.substr(0, 16)), "')");
  }
  bytes.remove_prefix(kLengthBytes);
  if (length > bytes.size()) {
    fail_file(path, "truncated: expected a header of ", length, " bytes, got ", bytes.size());
  }
  const std::string_view header = bytes.substr(0, length);
  const auto lease = file.lease(header);
  screen_header(path, header);
  HeaderReader reader(path, bytes.substr(length));
  walk_json(path, header, [&](auto keys, const Json& value) { reader.visit(keys, value); });
  return reader.finish();
}

SafetensorsLayout plan_safetensors(const std::map<std::string, TensorInfo>& tensors) {
  SafetensorsLayout layout;
  Json header = {{kMetadata, {{"format", "pt"}}}};  // Older transformers insist on it.
  int64_t end = 0;
  for (const int alignment : {8, 4, 2, 1}) {
    for (const auto& [name, info] : tensors) {
      if (ceil_div(find_type(info.dtype)->bits, 8) != alignment) continue;
      const int64_t begin = std::exchange(end, checked_add(end, info.size_bytes));
      header[name] = {{"dtype", info.dtype}, {"shape", info.shape}, {"data_offsets", {begin, end}}};
      layout.offsets[name] = begin;
    }
  }
  std::string text = header.dump();
  const uint64_t length = round_up(std::ssize(text), 8);
  require(length <= kMaxJsonBytes, "header: expected at most ", kMaxJsonBytes, " bytes, got ",
          length, " for ", tensors.size(), " tensors");
  text.resize(length, ' ');
  layout.header = std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
  for (auto& [name, offset] : layout.offsets) offset += std::ssize(layout.header);
  return layout;
}

TensorInfo make_tensor_info(DType dtype, const Dims& shape) {
  const auto* type = std::ranges::find(kTypes, dtype, &StoredType::dtype);
  require(type != kTypes.end(), "dtype: expected one that safetensors stores, got ", dtype);
  return {.dtype = std::string(type->name),
          .shape = {shape.begin(), shape.end()},
          .size_bytes = byte_size(dtype, element_count(shape))};
}

std::optional<DType> dtype_of(const TensorInfo& info) { return find_type(info.dtype)->dtype; }

std::ostream& operator<<(std::ostream& out, const TensorInfo& info) {
  out << info.dtype << '[';
  for (size_t axis = 0; axis < info.shape.size(); ++axis) {
    out << (axis > 0 ? ", " : "") << info.shape[axis];
  }
  return out << ']';
}

}  // namespace sluice
