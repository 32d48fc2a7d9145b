#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>

#include "core/fail.hpp"
#include "data.hpp"
#include "runtime.hpp"

namespace sluice::bench {
namespace {

namespace fs = std::filesystem;

constexpr int kLayers = 8;
constexpr int kLoads = 5;

/// An NVFP4 file with the linear layers of an 8B model's first blocks, about 1 GB.
class ScratchCheckpoint {
 public:
  ScratchCheckpoint() {
    const MatrixView square = random_weight(WeightFormat::NVFP4, 4096, 4096);
    const MatrixView narrow = random_weight(WeightFormat::NVFP4, 1024, 4096);
    const MatrixView up = random_weight(WeightFormat::NVFP4, 14336, 4096);
    const MatrixView down = random_weight(WeightFormat::NVFP4, 4096, 14336);
    const std::array global_scale{1.0F};

    Row header;
    std::vector<TensorView> tensors;
    const auto add = [&](const std::string& name, const char* dtype, const TensorView& tensor,
                         const std::vector<int64_t>& shape) {
      header[name] = {{"dtype", dtype},
                      {"shape", shape},
                      {"data_offsets", {bytes, bytes + tensor.size_bytes()}}};
      bytes += tensor.size_bytes();
      tensors.push_back(tensor);
    };
    for (int layer = 0; layer < kLayers; ++layer) {
      for (const MatrixView* matrix : {&square, &narrow, &narrow, &square, &up, &up, &down}) {
        const std::string name = concat("linear", tensors.size(), ".weight");
        add(name, "U8", matrix->codes, {matrix->n(), matrix->k() / 2});
        add(name + "_scale", "F8_E4M3", matrix->scales, {matrix->n(), matrix->k() / 16});
        add(name + "_scale_2", "F32", host_view(global_scale), {});
      }
    }
    write(header.dump(), tensors);
  }
  ~ScratchCheckpoint() { unlink(path.c_str()); }
  ScratchCheckpoint(const ScratchCheckpoint&) = delete;
  ScratchCheckpoint& operator=(const ScratchCheckpoint&) = delete;

  const fs::path path = fs::temp_directory_path() / concat("sluice-", getpid(), ".safetensors");
  int64_t bytes = 0;

 private:
  void write(const std::string& header, const std::vector<TensorView>& tensors) const {
    const uint64_t length = header.size();
    std::ofstream file(path, std::ios::binary);
    file.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header;
    for (const TensorView& tensor : tensors) {
      file.write(static_cast<const char*>(tensor.data), tensor.size_bytes());
    }
    if (file.flush()) return;
    unlink(path.c_str());
    fail(ErrorCode::Io, path.string(), ": cannot write ", bytes, " bytes; set TMPDIR");
  }
};

std::vector<PackedWeight> load(const Stream& stream, const fs::path& path) {
  const Checkpoint checkpoint = Checkpoint::open(path);
  std::vector<PackedWeight> weights;
  for (const std::string& name : checkpoint.matrix_names()) {
    weights.push_back(pack(stream, checkpoint.matrix(name)));
  }
  stream.synchronize();
  return weights;
}

void check_last(const Stream& stream, const fs::path& path, const PackedWeight& weight) {
  const Checkpoint checkpoint = Checkpoint::open(path);
  const LinearOperands operands = random_operands(stream, weight, 1);
  LinearPlan(stream, {.weight = weight.spec(), .max_rows = 1}).execute(stream, operands);
  const MatrixView matrix = checkpoint.matrix(checkpoint.matrix_names().back());
  if (!check_samples(stream, operands, matrix).is_within_bound()) {
    fail(ErrorCode::Driver, "a weight that was loaded gives a wrong GEMM result");
  }
}

}  // namespace

Row time_checkpoint_load(const Stream& stream) {
  const ScratchCheckpoint file;
  check_last(stream, file.path, load(stream, file.path).back());
  std::array<double, kLoads> seconds{};
  for (double& time : seconds) {
    // An engine that starts has to take its memory from the driver too.
    stream.synchronize();
    stream.context().memory_pool().trim();
    const auto start = std::chrono::steady_clock::now();
    const auto weights = load(stream, file.path);
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(seconds.begin(), seconds.end());
  return {{"suite", "runtime"},
          {"case", "checkpoint load"},
          {"bytes", file.bytes},
          {"us", 1e6 * seconds[kLoads / 2]},
          {"gb_per_s", 1e-9 * file.bytes / seconds[kLoads / 2]}};
}

}  // namespace sluice::bench
