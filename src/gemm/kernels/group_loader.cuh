#pragma once

// Fills the stages of a grouped GEMM. Rows past a tile's end are left as they are: their
// accumulators are never stored.

#include "device/unroll.cuh"
#include "gemm/kernels/loaders.cuh"

namespace sluice::device {

/// The 16 values of a row that a converting loader rewrites at a time, as a stage holds them.
struct ConvertedRun {
  static constexpr int kValues = 16;
  uint32_t words[8];  ///< FP8 fills the first four.
  float chunk_scale;  ///< Only with block scales.
};

/// Inputs that need no conversion. A class for those that do has two more members: a constructor
/// from (arguments, tile, row of the tile, k) that starts the loads of a run, and a convert().
/// kDepth runs are in flight. Lanes convert to FP8 together, a chunk in eight.
struct StoredInputs {
  /// By the scheduler's warp.
  static void write_row_scales(const GemmArguments& arguments, const Tile& tile) {
    const InputScales& scales = arguments.input_scales;
#pragma unroll 4
    for (int row = lane_index(); row < tile.end_row - tile.first_row; row += kWarpSize) {
      tile.row_scale(row) =
          static_cast<const float*>(scales.data)[tile.source(row) * scales.row_stride];
    }
  }
};

/// Three warps share each stage. If they convert they must wait for their loads, and take turns.
template <Tiling kTiling, class Element, class Inputs>
class GroupLoader {
  static constexpr bool kIsPortable = kTiling.engine == Engine::Portable;
  static constexpr bool kConverts = kTiling.feed == Feed::Converted;
  static constexpr bool kTmaInputs = kTiling.feed == Feed::Contiguous && !kIsPortable;
  static constexpr bool kHasScales = kTiling.tile.has_block_scales;
  static constexpr bool kCopies = kIsPortable || kHasScales || (!kTmaInputs && !kConverts);

 public:
  static constexpr int kWarps = kCopies || kConverts ? 3 : 1;
  static constexpr int kTurns = kConverts ? kWarps : 1;
  static constexpr int kThreads = kWarps / kTurns * kWarpSize;
  static constexpr int kArrivals = !kIsPortable + kTmaInputs + (kConverts + kCopies) * kThreads;
  static_assert(kTurns <= kTiling.stages, "a warp would mistake one round for the one before");

  GroupLoader(const GemmArguments& arguments, int warp)
      : arguments_(arguments),
        leads_(kConverts || warp == 0),
        thread_((kConverts ? 0 : warp * kWarpSize) + lane_index()),
        weights_{arguments, thread_} {
    if (!kIsPortable && warp == 0) prefetch_tensor_map(arguments.weight_map);
  }
  ~GroupLoader() {
    if (kCopies) cp_async_wait_all();
  }

  void load_weights(const StagePipeline<kTiling>& pipeline, const Tile& tile, int chunk) const {
    if (kIsPortable || leads_) weights_.load_weights(pipeline, tile, chunk);
    if (kHasScales) scales().load_weights(pipeline, tile, chunk);
  }

  __forceinline__ void load_inputs(const StagePipeline<kTiling>& pipeline, const Tile& tile,
                                   int chunk) const {
    if constexpr (kConverts) {
      convert_rows(pipeline, tile, chunk);
    } else if constexpr (kTmaInputs) {
      if (leads_) weights_.load_inputs(pipeline, tile, chunk);
    } else if ((chunk + kChunks) * (kChunkBytes / kSize) <= arguments_.weight.k) {
      copy_rows<true>(pipeline, tile, chunk);
    } else {
      copy_rows<false>(pipeline, tile, chunk);
    }
    if (kHasScales && !kConverts) scales().load_inputs(pipeline, tile, chunk);
    if (kCopies) cp_async_arrive(pipeline.full());
  }

 private:
  static constexpr int kRows = kTiling.rows;
  static constexpr int kChunks = kTiling.chunks();
  static constexpr int kSize = sizeof(typename Element::Storage);

  [[nodiscard]] ScaleLoader<kTiling, kThreads> scales() const { return {arguments_, thread_}; }

  /// Eight lanes take a chunk of a row. Only a stage that reaches past K has to count its bytes.
  template <bool kIsWhole>
  __forceinline__ void copy_rows(const StagePipeline<kTiling>& pipeline, const Tile& tile,
                                 int chunk) const {
    constexpr int kSpacing = kThreads / 8;
    constexpr int kEach = divide_up(kRows, kSpacing);
    // A copy orders shared memory, so rows are looked up ahead of it, or each would be waited for.
    constexpr int kBatch = kIsWhole ? divide_up(kEach, divide_up(kEach, 8)) : 1;
    const uint32_t column = thread_ % 8u;
    const uint32_t own = thread_ / 8u;
    const int k = (chunk * 8 + column) * (16 / kSize);
    const uint8_t* start = arguments_.input + int64_t{k} * kSize;
    uint32_t pitch = arguments_.input_pitch;
    asm("" : "+l"(start), "+r"(pitch));  // Or both would be worked out again for each row.
    const int bytes_left = min(arguments_.weight.k - k, kChunks * kChunkBytes) * kSize;
    const int rows = tile.end_row - tile.first_row;
#pragma unroll(kIsWhole ? divide_up(kEach, kBatch) : 1)
    for (int first = 0; first < kRows; first += kBatch * kSpacing) {
      if (first >= rows) break;
      uint32_t sources[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * kSpacing + own;
        const bool is_listed = first + (i + 1) * kSpacing <= kRows || row < kRows;
        sources[i] =
            kTiling.feed == Feed::Gathered && is_listed ? tile.source(row) : tile.first_row + row;
      }
#pragma unroll
      for (int i = 0; i < kBatch * kChunks; ++i) {
        const int row = first + i / kChunks * kSpacing + own;
        const int offset = i % kChunks * kChunkBytes;
        if (row >= rows) continue;
        cp_async<16>(pipeline.inputs() + swizzled_offset(i % kChunks * kRows + row, column),
                     start + uint64_t{sources[i / kChunks]} * pitch + offset,
                     kIsWhole ? 16 : min(max(bytes_left - offset, 0), 16));
      }
    }
  }

  __forceinline__ void convert_rows(const StagePipeline<kTiling>& pipeline, const Tile& tile,
                                    int chunk) const {
    constexpr int kPerChunk = kChunkBytes / kSize / ConvertedRun::kValues;
    constexpr uint32_t kPerRow = kChunks * kPerChunk;
    constexpr int kDepth = kRows * kPerRow > kWarpSize ? Inputs::kDepth : 1;
    const int rows = tile.end_row - tile.first_row;
#pragma unroll 1
    for (int first = thread_; first - thread_ < rows * kPerRow; first += kDepth * kWarpSize) {
      Inputs runs[kDepth];
      unroll<kDepth>([&](auto i) SLUICE_INLINE {
        const uint32_t index = first + i * kWarpSize;
        runs[i] = Inputs(arguments_, tile, min(int(index / kPerRow), rows - 1),
                         (chunk * kPerChunk + index % kPerRow) * ConvertedRun::kValues);
      });
      unroll<kDepth>([&](auto i) SLUICE_INLINE {
        const uint32_t index = first + i * kWarpSize;
        if (i > 0 && index - thread_ >= rows * kPerRow) return;
        const ConvertedRun run = runs[i].convert(arguments_);
        const int row = index / kPerRow;
        const int within = index % kPerRow / kPerChunk;
        if (row >= rows) return;
        if constexpr (kTiling.is_block_scaled()) {
          const uint32_t place = (within * kRows + row) * kTiling.row_chunk_bytes();
          return place_run(shared_pointer<uint8_t>(pipeline.inputs() + place), index % kPerChunk,
                           runs[i].codes, runs[i].scale);
        }
#pragma unroll
        for (int half = 0; half < kSize; ++half) {
          const uint32_t* words = run.words + 4 * half;
          *shared_pointer<uint4>(
              pipeline.inputs() +
              swizzled_offset(within * kRows + row, index % kPerChunk * kSize + half)) = {
              words[0], words[1], words[2], words[3]};
        }
        if (kHasScales && index % kPerChunk == 0) {
          *shared_pointer<float>(pipeline.row_scale(within, row)) = run.chunk_scale;
        }
      });
    }
    if (kTiling.engine == Engine::Warpgroup) fence_proxy_async();
    pipeline.full().arrive();
  }

  const GemmArguments& arguments_;
  const bool leads_;
  const int thread_;
  const Choose<kIsPortable, PortableLoader<kTiling, Element, kThreads>, TmaLoader<kTiling, Element>>
      weights_;
};

}  // namespace sluice::device
