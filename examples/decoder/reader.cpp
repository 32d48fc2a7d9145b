#include "reader.hpp"

#include <algorithm>
#include <array>
#include <sstream>

namespace decoder {

using sluice::DType;
using sluice::Gating;
using sluice::MatrixView;
using sluice::TensorView;

namespace {

/// Rotary frequencies, which come from the config, and the means to round activations and the
/// cache, which stay at 16 bits here.
constexpr auto kNeedlessEndings = std::to_array<std::string_view>(
    {".inv_freq", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_bias", ".v_bias",
     ".input_scale", ".input_scale_ub", ".output_scale", "_zero_point", "._amax"});

void require_shape(const std::string& name, const sluice::Dims& shape,
                   const sluice::Dims& expected) {
  if (shape == expected) return;
  std::ostringstream message;
  message << name << ": expected " << expected << " by config.json, got " << shape;
  throw std::runtime_error(message.str());
}

std::string expert_name(const std::string& experts, int64_t index, const std::string& projection) {
  return experts + std::to_string(index) + "." + projection;
}

/// What is packed together has one format, and a plain one is that of the activations.
void unify(std::vector<Matrices>& parts, DType dtype) {
  const auto plain = sluice::parse_weight_format(name(dtype));
  const MatrixView first = parts[0][0];
  bool fits = first.format == plain || !is_plain(first.format);
  for (const Matrices& part : parts) {
    for (const MatrixView& matrix : part) fits &= has_format_of(matrix, first);
  }
  if (fits) return;
  for (Matrices& part : parts) {
    for (MatrixView& matrix : part) matrix = {plain, sluice::dequantize(matrix, dtype)};
  }
}

/// `slice` is sluice::slice_rows or sluice::slice_columns.
MatrixView share_of(const std::string& layer, const MatrixView& matrix, sluice::Range range,
                    const auto& slice) try {
  return slice(matrix, range.begin, range.end);
} catch (const sluice::Error& error) {
  throw std::runtime_error("--ranks: cannot divide " + layer + ": " + error.what());
}

MatrixView rows_in(const std::string& layer, const MatrixView& whole, sluice::Range rows) {
  return rows == sluice::Range{0, whole.n()} ? whole
                                             : share_of(layer, whole, rows, sluice::slice_rows);
}

template <class T>
std::vector<T> part_of(const std::vector<T>& all, sluice::Range range, int64_t width = 1) {
  return {all.begin() + range.begin * width, all.begin() + range.end * width};
}

}  // namespace

bool has_format_of(const MatrixView& matrix, const MatrixView& other) {
  return matrix.format == other.format && matrix.group_size == other.group_size;
}

TensorView to_device(const sluice::Stream& stream, std::span<const double> values, DType dtype,
                     const sluice::Dims& shape) {
  const TensorView rounded = sluice::Context::host().create_stream().allocate(dtype, shape);
  sluice::encode(dtype, values, rounded.data);
  TensorView copy = stream.allocate(dtype, shape);
  stream.copy_blocking(copy, rounded);
  return copy;
}

Reader::Reader(const sluice::Stream& stream, const sluice::Checkpoint& checkpoint,
               const Config& config, const sluice::Shard& shard)
    : stream_(stream),
      checkpoint_(checkpoint),
      config_(config),
      shard_(shard),
      names_(checkpoint.tensor_names()) {
  root_ = "model.";
  for (const char* root : {"model.language_model.", "language_model.model.", "backbone."}) {
    if (has(root) && !has("model.layers.")) root_ = root;
  }
  const DType stored = checkpoint.tensor(root_ + config.names.final_norm + ".weight").dtype;
  dtype_ = stored == DType::F16 ? DType::F16 : DType::BF16;
}

std::string Reader::layer_prefix(size_t index) const {
  return root_ + "layers." + std::to_string(index) + ".";
}

std::string Reader::first_stored(const Names& prefixes) const {
  const auto found = std::ranges::find_if(prefixes, [&](const auto& each) { return has(each); });
  return found == prefixes.end() ? prefixes[0] : *found;
}

bool Reader::has(const std::string& prefix) const {
  const auto next = std::ranges::lower_bound(names_, prefix);
  return next != names_.end() && next->starts_with(prefix);
}

Linear Reader::linear(const Names& layers, bool has_bias, Gating gating, const Ranges& rows) {
  std::vector<Matrices> parts(1);
  std::vector<double> bias;
  for (size_t index = 0; index < layers.size(); ++index) {
    const MatrixView all_rows = matrix(layers[index]);
    const int64_t n = all_rows.n();
    const sluice::Range own =
        index < rows.size() && shard_.ranks > 1 ? rows[index] : sluice::Range{0, n};
    parts[0].push_back(rows_in(layers[index], all_rows, own));
    if (!has_bias) continue;
    std::vector<double> whole;
    append_bias(layers[index] + ".bias", {n}, whole);
    std::ranges::copy(part_of(whole, own), std::back_inserter(bias));
  }
  unify(parts, dtype_);
  return {sluice::pack(stream_, parts[0], {dtype_, gating}),
          has_bias ? to_device(stream_, bias, dtype_, {std::ssize(bias)}) : TensorView{}};
}

Linear Reader::partial_linear(const std::string& layer, bool has_bias, sluice::Range columns) {
  std::vector<Matrices> parts{{matrix(layer)}};
  MatrixView& own = parts[0][0];
  if (shard_.ranks > 1) own = share_of(layer, own, columns, sluice::slice_columns);
  std::vector<double> bias;
  if (has_bias) append_bias(layer + ".bias", {own.n()}, bias);
  unify(parts, dtype_);
  return {.weight = sluice::pack(stream_, own, {dtype_}),
          .bias = has_bias && shard_.rank == 0 ? to_device(stream_, bias, dtype_, {own.n()})
                                               : TensorView{},
          .is_partial = true};
}

std::vector<Linear> Reader::linears_by_format(const Names& layers) {
  std::vector<Linear> linears;
  for (auto first = layers.begin(); first != layers.end();) {
    const auto last = std::find_if_not(first, layers.end(), [&](const std::string& layer) {
      return has_format_of(checkpoint_.matrix(layer), checkpoint_.matrix(*first));
    });
    linears.push_back(linear({first, last}));
    first = last;
  }
  return linears;
}

std::vector<Matrices> Reader::bank(const std::string& experts, const Names& projections,
                                   int64_t count) {
  std::vector<Matrices> parts;
  parts.reserve(projections.size());
  for (const std::string& projection : projections) {
    const std::string name = experts + projection;
    const sluice::BankInfo& info = checkpoint_.bank_info(name);
    require_shape(name, {info.experts}, {count});
    parts.push_back(part_of(checkpoint_.bank(name), shard_range(count, shard_)));
    note_read(info.stacked_tensors);
    for (int64_t index = 0; info.stacked_tensors.empty() && index < count; ++index) {
      note_read(checkpoint_.matrix_tensor_names(expert_name(experts, index, projection)));
    }
  }
  return parts;
}

sluice::PackedBank Reader::pack(std::vector<Matrices> bank, Gating gating) const {
  unify(bank, dtype_);
  return sluice::pack_bank(stream_, bank, {dtype_, gating});
}

TensorView Reader::bank_bias(const std::string& experts, const Names& projections, int64_t count) {
  const int64_t n = checkpoint_.bank_info(experts + projections[0]).n;
  std::vector<double> bias;
  if (const std::string stacked = experts + projections[0] + "_bias";
      projections.size() == 1 && checkpoint_.has_tensor(stacked)) {
    append_bias(stacked, {count, n}, bias);
  } else {
    for (int64_t index = 0; index < count; ++index) {
      for (const std::string& projection : projections) {
        append_bias(expert_name(experts, index, projection) + ".bias", {n}, bias);
      }
    }
  }
  const sluice::Range own = shard_range(count, shard_);
  const int64_t width = std::ssize(bias) / count;
  return to_device(stream_, part_of(bias, own, width), dtype_, {own.end - own.begin, width});
}

MatrixView Reader::matrix(const std::string& layer) {
  note_read(checkpoint_.matrix_tensor_names(layer));
  return checkpoint_.matrix(layer);
}

MatrixView Reader::rows_of(const std::string& layer, sluice::Range rows) {
  return rows_in(layer, matrix(layer), rows);
}

TensorView Reader::tensor(const std::string& name, std::optional<DType> dtype) {
  note_read({name});
  return to_device(stream_, values_of(name), dtype.value_or(dtype_),
                   checkpoint_.tensor(name).shape);
}

std::vector<double> Reader::values(const std::string& name, int64_t count) {
  note_read({name});
  require_shape(name, {checkpoint_.tensor(name).size()}, {count});
  return values_of(name);
}

TensorView Reader::floats(const Names& names, const sluice::Dims& shape) {
  std::vector<double> all;
  for (const std::string& name : names)
    std::ranges::copy(values(name, element_count(shape) / std::ssize(names)),
                      std::back_inserter(all));
  return to_device(stream_, all, DType::F32, shape);
}

void Reader::pass_over(const std::string& prefix) {
  for (const std::string& name : names_) {
    if (name.starts_with(prefix)) note_read({name});
  }
}

/// A bias that is missing is zero, as in transformers.
void Reader::append_bias(const std::string& name, const sluice::Dims& shape,
                         std::vector<double>& bias) {
  if (!checkpoint_.has_tensor(name)) return bias.resize(bias.size() + element_count(shape));
  require_shape(name, checkpoint_.tensor(name).shape, shape);
  note_read({name});
  std::ranges::copy(values_of(name), std::back_inserter(bias));
}

std::vector<double> Reader::values_of(const std::string& name) const {
  const TensorView stored = checkpoint_.tensor(name);
  std::vector<double> values(stored.size());
  sluice::decode(stored.dtype, stored.data, values);
  return values;
}

void Reader::refuse_unread_tensors() const {
  for (const std::string& name : names_) {
    if (read_.contains(name) || !affects_logits(name)) continue;
    throw std::runtime_error(name + ": expected no such tensor in the model that config.json " +
                             "describes, so the decoder cannot apply it");
  }
}

bool Reader::affects_logits(const std::string& name) const {
  // Other heads and further layers serve training, or drafting. Towers are outside the root.
  if (!name.starts_with(root_) && !name.starts_with("lm_head.") &&
      !name.starts_with("language_model.lm_head."))
    return false;
  if (name.starts_with(root_ + "mtp.")) return false;
  if (const std::string layers = root_ + "layers.";
      name.starts_with(layers) &&
      std::strtoull(name.c_str() + layers.size(), nullptr, 10) >= config_.layers.size()) {
    return false;
  }
  // AutoGPTQ gives every layer a bias, of zeros where it had none.
  if (name.ends_with(".bias")) {
    return std::ranges::any_of(values_of(name), [](double value) { return value != 0; });
  }
  return std::ranges::none_of(kNeedlessEndings, [&](auto end) { return name.ends_with(end); });
}

void Reader::require_rows(const std::string& layer, int64_t rows,
                          std::optional<int64_t> columns) const {
  const MatrixView matrix = checkpoint_.matrix(layer);
  require_shape(layer, {matrix.n(), matrix.k()}, {rows, columns.value_or(config_.hidden)});
}

}  // namespace decoder
