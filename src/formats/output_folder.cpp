#include "formats/output_folder.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "formats/model_files.hpp"

namespace sluice {

namespace fs = std::filesystem;

OutputFolder::Undo::~Undo() {
  std::error_code ignored;
  if (!staging.empty()) fs::remove_all(staging, ignored);
  for (; !created.empty(); created.pop_back()) fs::remove(created.back(), ignored);
}

OutputFolder::OutputFolder(const fs::path& path) : path_(path) {
  require(!path.empty(), "output folder: expected a path, got an empty one");
  fs::path partial;
  for (const fs::path& component : path) {
    partial /= component;
    std::error_code error;
    if (fs::create_directory(partial, error)) undo_.created.push_back(partial);
    require(error != std::errc::file_exists, partial.string(), ": expected a folder, got a file");
    if (error) fail_io(partial, "create", error.value());
  }
  if (const std::vector<std::string> names = list_folder(path); !names.empty()) {
    fail(ErrorCode::InvalidArgument, path.string(),
         ": expected a new or empty folder, but it holds '", excerpt(names[0]), "'");
  }
  // Of two writers that race for one folder, only one creates this.
  const fs::path staging = path / ".sluice-partial";
  if (mkdir(staging.c_str(), 0777) != 0) fail_io(path, "write", errno);
  undo_.staging = staging;
}

void OutputFolder::write(std::string_view name, int64_t offset, std::string_view bytes) {
  const int descriptor = open((undo_.staging / name).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_io(path_ / name, "create", errno);
  int error = 0;
  while (!bytes.empty() && error == 0) {
    const ssize_t count = pwrite(descriptor, bytes.data(), bytes.size(), offset);
    if (count >= 0) {
      bytes.remove_prefix(count);
      offset += count;
    } else if (errno != EINTR) {
      error = errno;
    }
  }
  // A network file system may report a full disk only here.
  if (close(descriptor) != 0 && error == 0) error = errno;
  if (error != 0) fail_io(path_ / name, "write", error);
}

void OutputFolder::commit() {
  for (const std::string& name : list_folder(undo_.staging)) {
    const fs::path target = path_ / name;
    if (std::rename((undo_.staging / name).c_str(), target.c_str()) != 0) {
      fail_io(target, "create", errno);
    }
    undo_.created.push_back(target);
  }
  undo_.created.clear();
}

}  // namespace sluice
