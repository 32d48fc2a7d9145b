#include "runtime/image.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "formats/mapped_file.hpp"
#include "sluice/runtime/module.hpp"

namespace sluice {
namespace {

constexpr std::string_view kElfMagic = "\177ELF";
constexpr std::string_view kFatbinMagic = "\x50\xED\x55\xBA";

void require_range(std::string_view image, uint64_t offset, uint64_t size) {
  if (offset > image.size() || size > image.size() - offset) {
    fail(ErrorCode::InvalidFile, "binary: expected ", size, " bytes at offset ", offset,
         ", got an image that ends at ", image.size());
  }
}

template <class T>
uint64_t field(std::string_view image, uint64_t offset) {
  require_range(image, offset, sizeof(T));
  T value;
  std::memcpy(&value, image.data() + offset, sizeof(T));
  return value;
}

/// A table of ELF's, given where the header keeps its offset and its entry size and count.
void require_table(std::string_view image, uint64_t offset_at, uint64_t shape_at) {
  require_range(image, field<uint64_t>(image, offset_at),
                field<uint16_t>(image, shape_at) * field<uint16_t>(image, shape_at + 2));
}

}  // namespace

void require_whole_image(std::string_view image) {
  if (image.starts_with(kElfMagic)) {
    // The tables of segments and sections come last in a cubin.
    require_table(image, 32, 54);
    require_table(image, 40, 58);
  } else if (image.starts_with(kFatbinMagic)) {
    require_range(image, field<uint16_t>(image, 6), field<uint64_t>(image, 8));
  } else if (image.find(".version") == std::string_view::npos) {
    fail(ErrorCode::InvalidFile, "binary: expected a cubin, a fatbin or PTX, got ", image.size(),
         " bytes of something else");
  }
}

Binary Binary::read(const std::filesystem::path& path) {
  return {.image = std::string(MappedFile(path).bytes())};
}

}  // namespace sluice
