#pragma once

#include <map>

#include "formats/json.hpp"
#include "sluice/formats/convert.hpp"

namespace sluice {

/// A folder that gets all of its files or none. They wait in a hidden subfolder until commit().
class OutputFolder {
 public:
  /// Creates the folder and its parents as needed. Throws InvalidArgument if it holds anything.
  explicit OutputFolder(const std::filesystem::path& path);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  /// Writes into a file, which is created on first use.
  void write(std::string_view name, int64_t offset, std::string_view bytes);
  void commit();

 private:
  /// Removes paths, last first. As a member it also runs when the constructor throws.
  struct Undo {
    std::filesystem::path staging;
    std::vector<std::filesystem::path> created;
    ~Undo();
  };

  std::filesystem::path path_;
  Undo undo_;
};

/// How much of a tensor is in memory at once during a conversion.
constexpr int64_t kCopyChunkBytes = 8 << 20;

/// Writes a model folder that derives from `source`. All tensors are declared first, and their
/// bytes may then come in any order.
class CheckpointWriter {
 public:
  /// Each tensor's `file` numbers its shard; gaps in the numbers are closed.
  CheckpointWriter(Checkpoint source, const std::filesystem::path& folder,
                   const std::map<std::string, TensorInfo>& tensors, ProgressCallback progress);

  /// Adds a contiguous host view to what has been written of a tensor.
  void append(const std::string& name, const TensorView& chunk);
  /// Writes a tensor as the source has it.
  void copy(const std::string& name);
  /// Adds the config unless it is null, and the source's tokenizer and such, then publishes the
  /// folder. Returns the bytes of all tensors.
  int64_t finish(const Json& config);

 private:
  struct Slot {
    std::string file;
    int64_t next;
    int64_t end;
  };

  void copy_side_files();

  Checkpoint source_;
  OutputFolder folder_;
  ProgressCallback progress_;
  std::map<std::string, Slot> slots_;
  int64_t done_ = 0;
  int64_t total_ = 0;
};

}  // namespace sluice
