#pragma once

#include <iosfwd>
#include <string>
#include <string_view>

#include "sluice/formats/checkpoint.hpp"

namespace sluice::cli {

/// A summary for people: one row for each kind of layer and of other tensor.
void print_summary(const Checkpoint& checkpoint, std::ostream& out);

/// Every layer and tensor, for scripts.
void print_json(const Checkpoint& checkpoint, std::ostream& out);

/// A name with its numbers as "*", which makes the layers of a model alike.
std::string name_pattern(std::string_view name);

/// Such as "1.25 GB".
std::string format_bytes(int64_t bytes);

/// Such as "1 layer" or "2 layers".
std::string counted(size_t count, std::string_view noun);

}  // namespace sluice::cli
