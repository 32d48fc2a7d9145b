#include "formats/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace sluice {
namespace {

// A page fault also maps its neighbours, up to a huge page of them.
constexpr int64_t kFaultSpan = 2 << 20;

}  // namespace

void fail_io(const std::filesystem::path& path, std::string_view action, int error) {
  fail(ErrorCode::Io, path.string(), ": cannot ", action, ": ",
       std::generic_category().message(error));
}

std::string excerpt(std::string_view text) {
  constexpr size_t kLongest = 240;
  std::string shown(text.substr(0, kLongest));
  std::ranges::replace_if(
      shown, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return text.size() > kLongest ? shown + "..." : shown;
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) fail_io(path, "open", errno);
  if (!S_ISREG(status.st_mode)) fail_file(path, "expected a regular file");
  if (status.st_size == 0) fail_file(path, "the file is empty");
  size_ = status.st_size;

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_io(path, "open", errno);
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int error = errno;
  close(descriptor);
  if (address == MAP_FAILED) fail_io(path, "map", error);
  mapping_.reset(static_cast<char*>(address), [size = size_](char* data) { munmap(data, size); });

  if (bytes().starts_with("version https://git-lfs")) {
    fail_file(path, "this is a Git LFS pointer, not the file itself; run 'git lfs pull'");
  }
}

std::shared_ptr<Owner> MappedFile::lease(std::string_view range) const {
  const int64_t offset = range.data() - mapping_.get();
  const int64_t begin = std::max<int64_t>(offset / kFaultSpan - 1, 0) * kFaultSpan;
  const int64_t end = std::min(offset + std::ssize(range) + kFaultSpan, std::ssize(bytes()));
  // Other views of these pages stay valid: they fault them in again from the page cache.
  auto evict = [held = mapping_, size = end - begin](char* first) {
    madvise(first, size, MADV_DONTNEED);
  };
  return make_owner(std::unique_ptr<char, decltype(evict)>(mapping_.get() + begin, evict));
}

}  // namespace sluice
