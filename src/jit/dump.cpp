#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <mutex>

#include "core/fail.hpp"
#include "jit/compiler_state.hpp"

namespace sluice {
namespace {

namespace fs = std::filesystem;

void write_file(const fs::path& path, const std::string& bytes) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush)) {
    fail(ErrorCode::Io, "dump_directory: cannot write to ", path);
  }
}

/// With no shell, so any character may be in a path.
void disassemble(const fs::path& nvdisasm, const fs::path& cubin, const fs::path& sass) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, sass.c_str(),
                                   O_WRONLY | O_CREAT | O_TRUNC, 0666);
  const char* arguments[] = {nvdisasm.c_str(), "--print-code", "--print-line-info", cubin.c_str(),
                             nullptr};
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], &actions, nullptr, const_cast<char**>(arguments), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    fail(ErrorCode::Io, "nvdisasm: cannot run ", nvdisasm, ": ",
         std::generic_category().message(error));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (status != 0) fail(ErrorCode::Io, "nvdisasm: ", nvdisasm, " failed on ", cubin);
}

}  // namespace

void detail::CompilerState::dump(const Source& source, const nvrtc::Output& output) const {
  const std::string& image = output.binary.image;
  const std::string stem = fs::path(source.name).stem();
  const fs::path folder = fs::absolute(dump_directory) /
                          concat(stem, "-", content_hash(source.text + image).substr(0, 8));
  const auto file = [&](const char* extension) { return folder / (stem + extension); };
  static auto* const mutex = new std::mutex;  // Two threads may compile one source.
  const std::lock_guard lock(*mutex);
  for (const auto& [name, text] : source.headers) {
    // Under its own name, which line info refers to, unless that would leave the folder.
    const fs::path path = fs::path(name).lexically_normal();
    const bool leaves = path.is_absolute() || path.string().starts_with("..");
    write_file(folder / (leaves ? path.filename() : path), text);
  }
  write_file(file(".cu"), source.text);
  write_file(file(".ptx"), output.ptx);
  if (image == output.ptx) return;
  write_file(file(".cubin"), image);
  if (!nvdisasm.empty()) disassemble(nvdisasm, file(".cubin"), file(".sass"));
}

}  // namespace sluice
