#include "formats/checkpoint_writer.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <iomanip>

#include "core/sizes.hpp"
#include "formats/model_files.hpp"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// Weights in any format would be stale, and the configs are written anew.
constexpr auto kEndingsLeftBehind = std::to_array<std::string_view>(
    {".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data",
     ".h5", ".msgpack", ".ot", ".tflite", ".nemo"});

bool is_side_file(const fs::path& folder, const std::string& name) {
  std::error_code ignored;
  return !name.starts_with('.') && name != kConfigFile &&
         std::ranges::count(kSideConfigs, name, &SideConfig::file) == 0 &&
         std::ranges::none_of(kEndingsLeftBehind, [&](auto end) { return name.ends_with(end); }) &&
         fs::is_regular_file(folder / name, ignored);
}

std::string shard_name(size_t number, size_t count) {
  if (count == 1) return std::string(kWeightsFile);
  return concat(std::setfill('0'), "model-", std::setw(5), number, "-of-", std::setw(5), count,
                ".safetensors");
}

}  // namespace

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

CheckpointWriter::CheckpointWriter(Checkpoint source, const fs::path& folder,
                                   const std::map<std::string, TensorInfo>& tensors,
                                   ProgressCallback progress)
    : source_(std::move(source)), folder_(folder), progress_(std::move(progress)) {
  std::map<size_t, std::map<std::string, TensorInfo>> shards;
  for (const auto& tensor : tensors) shards[tensor.second.file].insert(tensor);
  if (shards.empty()) shards[0] = {};

  Json weight_map;
  size_t number = 0;
  for (const auto& [source_file, shard] : shards) {
    const std::string file = shard_name(++number, shards.size());
    const SafetensorsLayout layout = plan_safetensors(shard);
    folder_.write(file, 0, layout.header);
    for (const auto& [name, info] : shard) {
      const int64_t begin = layout.offsets.at(name);
      slots_[name] = {file, begin, begin + info.size_bytes};
      weight_map[name] = file;
      total_ = checked_add(total_, info.size_bytes);
    }
  }
  if (shards.size() > 1) {
    const Json index = {{"metadata", {{"total_size", total_}}}, {"weight_map", weight_map}};
    folder_.write(kIndexFile, 0, format_json(index));
  }
}

void CheckpointWriter::append(const std::string& name, const TensorView& chunk) {
  Slot& slot = slots_.at(name);
  const int64_t size = chunk.size_bytes();
  require(size <= slot.end - slot.next, "tensor '", name, "': no room is left for ", chunk);
  folder_.write(slot.file, slot.next, std::string_view(static_cast<char*>(chunk.data), size));
  slot.next += size;
  done_ += size;
  if (progress_) progress_(done_, total_);
}

void CheckpointWriter::copy(const std::string& name) {
  const int64_t size = source_.tensor_info(name).size_bytes;
  for (int64_t begin = 0; begin < size; begin += kCopyChunkBytes) {
    // A view for each chunk, so that the pages of the last one leave memory.
    append(name,
           source_.tensor_bytes(name).slice(0, begin, std::min(begin + kCopyChunkBytes, size)));
  }
}

int64_t CheckpointWriter::finish(const Json& config) {
  require(done_ == total_, "tensors: expected ", total_, " bytes, got ", done_);
  if (!config.is_null()) folder_.write(kConfigFile, 0, format_json(config));
  // Without a config, the source's folder may hold anything.
  if (!source_.config_text().empty()) copy_side_files();
  if (progress_) progress_(done_, total_);
  folder_.commit();
  return total_;
}

void CheckpointWriter::copy_side_files() {
  std::string buffer(1 << 20, '\0');
  for (const std::string& name : list_folder(source_.folder())) {
    if (!is_side_file(source_.folder(), name)) continue;
    std::ifstream file(source_.folder() / name, std::ios::binary);
    for (int64_t offset = 0; !file.eof(); offset += file.gcount()) {
      if (!file.read(buffer.data(), std::ssize(buffer)) && !file.eof()) {
        fail_io(source_.folder() / name, "read", errno);
      }
      folder_.write(name, offset, std::string_view(buffer.data(), file.gcount()));
    }
  }
}

}  // namespace sluice
