#pragma once

#include <map>
#include <optional>

#include "formats/mapped_file.hpp"
#include "sluice/formats/checkpoint.hpp"

namespace sluice {

struct StoredTensor {
  TensorInfo info;
  std::string_view bytes;  ///< Within the mapped file.
};

using TensorTable = std::map<std::string, StoredTensor, std::less<>>;

/// Reads and checks a header. Throws InvalidFile, naming `path`.
TensorTable read_safetensors(const std::filesystem::path& path, const MappedFile& file);

struct SafetensorsLayout {
  std::string header;                      ///< All that comes before the data.
  std::map<std::string, int64_t> offsets;  ///< From the start of the file.
};

/// Lays out a new file so that every tensor is aligned to its elements.
SafetensorsLayout plan_safetensors(const std::map<std::string, TensorInfo>& tensors);

/// The description of a tensor that is to be written.
TensorInfo make_tensor_info(DType dtype, const Dims& shape);

/// Nothing for a type that safetensors has and Sluice lacks.
std::optional<DType> dtype_of(const TensorInfo& info);

/// Prints type and shape, as in "BF16[4, 576]".
std::ostream& operator<<(std::ostream& out, const TensorInfo& info);

}  // namespace sluice
