#include <numeric>

#include "device/wgmma.hpp"
#include "formats/host_matrix.hpp"
#include "ops/cache/writing.hpp"
#include "ops/indexer/shape.hpp"
#include "plan/plan.hpp"
#include "sluice/ops/indexer.hpp"

namespace sluice {

template <>
struct Op<IndexerScoresSpec> : OpOf<IndexerScoresPlan> {
  using Arguments = device::indexer::ScoreArguments;
  static constexpr const char* kName = "IndexerScoresPlan";

  static void check(const Spec& spec) {
    indexer::require_shape(spec);
    attention::require_page_size(spec.page_size);
  }
  static Symbols symbols(const Spec& spec) {
    return {{"e4m3", DType::E4M3},
            {"heads", spec.heads},
            {"head_dim", spec.head_dim},
            {"page_size", spec.page_size},
            {"tokens", size_up_to(1 << 24)},
            {"batch", AtMost{1 << 16}},
            {"width", AtMost{attention::kMostContext}}};
  }
  static OperandTable table(const Operands& o) {
    return {
        reads("query", o.query, "e4m3[tokens, heads, head_dim]", "").aligned(),
        reads("weights", o.weights, "f32[tokens, heads]", "With the queries' scales in them."),
        reads("key_cache", o.key_cache, "e4m3[pages, page_size, head_dim]", "").aligned(),
        reads("key_scales", o.key_scales, "f32[pages, page_size]", ""),
        reads("page_table", o.page_table, "index[batch, most_pages]",
              "Each sequence's pages, in order."),
        reads("key_lengths", o.key_lengths, "index[batch]",
              "Each sequence's keys, the new ones included: at most the width of scores."),
        reads("query_starts", o.query_starts, "index[batch + 1] | none",
              "Left out, the sequences have equal shares of the tokens."),
        writes("scores", o.scores, "f32[tokens, width]",
               "What is past a token's length is left as it is."),
        writes("lengths", o.lengths, "index[tokens]",
               "The keys that each token saw, for TopKPlan: 0 if it is in no sequence."),
        writes("sequences", o.sequences, "index[tokens] | none",
               "Each token's row of page_table, for TopKPlan."),
        scalar("max_query_length", o.max_query_length,
               "A promise about query_starts. With 1, decode is spread more evenly.", kFromOne)};
  }
  static void check(const Spec& /*spec*/, const Operands& o) {
    attention::require_equal_shares("query", o.query, o.page_table.shape[0], o.query_starts,
                                    o.max_query_length);
  }

  static Arguments arguments(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    return {.batch = attention::batch_of(
                AttentionSpec{.max_context = o.scores.shape[1], .page_size = spec.page_size},
                {.query = o.query,
                 .query_starts = o.query_starts,
                 .page_table = o.page_table,
                 .key_lengths = o.key_lengths,
                 .max_query_length = o.max_query_length}),
            .queries = cache::heads_of(o.query),
            .keys = cache::one_head_of(o.key_cache),
            .scales = indexer::scales_of(o.key_scales),
            .weights = static_cast<const float*>(o.weights.data),
            .weight_stride = o.weights.strides[0],
            .page_table = static_cast<const uint32_t*>(o.page_table.data),
            .table_stride = o.page_table.strides[0],
            .scores = static_cast<float*>(o.scores.data),
            .score_stride = o.scores.strides[0],
            .lengths = static_cast<int*>(o.lengths.data),
            .sequences = static_cast<int*>(o.sequences.data),
            .pages = static_cast<uint32_t>(o.key_cache.shape[0]),
            .page_size = device::attention::PageSize::of(spec.page_size),
            .heads = static_cast<int>(spec.heads),
            .status = faults};
  }

  /// In fp64.
  static void score_row(const Spec& spec, const Arguments& all, int sequence, int token,
                        int length) {
    std::vector<cache::Values> heads(spec.heads);
    for (int head = 0; head < spec.heads; ++head)
      heads[head] = cache::read(DType::E4M3, all.queries.at(0, token, head), spec.head_dim);
    parallel_rows(length, spec.heads * spec.head_dim, [&](int64_t begin, int64_t end) {
      for (auto key = static_cast<int>(begin); key < end; ++key) {
        const uint32_t page = all.page_of(sequence, key);
        cache::Values codes(spec.head_dim);
        double scale = 0, sum = 0;
        if (page < all.pages) {
          sluice::decode(DType::E4M3, all.keys.at(page, all.place_of(key), 0), codes);
          scale = read_float(DType::F32, all.scales.at(page, all.place_of(key), 0));
        } else {
          report(all.status, device::Fault::PageId);
        }
        for (int head = 0; head < spec.heads; ++head) {
          const double dot =
              std::inner_product(codes.begin(), codes.end(), heads[head].begin(), 0.0);
          sum += all.weights[token * all.weight_stride + head] * (dot < 0 ? 0 : dot);
        }
        all.scores[token * all.score_stride + key] = static_cast<float>(sum * scale);
      }
    });
  }
  static void reference(const Spec& spec, const Operands& o, device::FaultRecord* faults) {
    const Arguments all = arguments(spec, o, faults);
    for (int token = 0; token < o.query.shape[0]; ++token) all.describe_row(token, 0, 0);
    for (int index = 0; index < all.batch.size; ++index) {
      const device::attention::Sequence sequence = all.batch.sequence(index);
      if (sequence.faulty) report(faults, device::Fault::SequenceLength);
      for (int offset = 0; offset < sequence.tokens; ++offset) {
        const int token = sequence.first_token + offset;
        const int length = Arguments::length_of(sequence, token);
        all.describe_row(token, length, index);
        score_row(spec, all, index, token, length);
      }
    }
  }

  struct Kernel {
    device::indexer::Tiling tiling;
    KernelId id;
  };
  static Kernel kernel_for(const Spec& spec, KernelList& kernels, bool decodes) {
    const auto heads = static_cast<int>(round_up(spec.heads, 16));
    // 64 KB of queries leave room for three blocks, and share each read of a key enough for L2.
    const device::indexer::Tiling tiling{heads,
                                         static_cast<int>(spec.head_dim),
                                         kernels.device.compute_capability == 90 && !spec.portable,
                                         spec.page_size >= 16,
                                         decodes ? 2 : std::min(512 / heads, 16),
                                         decodes ? 4 : 1};
    BuiltinKernel source =
        entry_kernel("indexer_scores", "ops/indexer/kernels/scores.cuh", "indexer::ScoreArguments",
                     concat("indexer::kThreads, ", tiling.residents()),
                     concat("indexer::Scorer<indexer::Tiling{", heads, ", ", tiling.dim, ", ",
                            tiling.wgmma, ", ", tiling.has_long_pages, ", ", tiling.window, ", ",
                            tiling.stages, "}>{arguments}.run()"));
    if (tiling.wgmma)
      source.text.insert(source.text.find('\n') + 1,
                         device::Wgmma{DType::E4M3, heads, true}.definition());
    return {tiling, kernels.add(source)};
  }
  Op(const Spec& spec, KernelList& kernels)
      : decode(kernel_for(spec, kernels, true)), prefill(kernel_for(spec, kernels, false)) {}

  /// For sequences of up to `longest` queries.
  [[nodiscard]] const Kernel& choose(int64_t longest) const {
    return longest <= decode.tiling.window ? decode : prefill;
  }
  [[nodiscard]] std::string describe(const Spec& /*spec*/, int64_t longest) const {
    const device::indexer::Tiling& tiling = choose(longest).tiling;
    return concat(tiling.wgmma ? "wgmma " : "mma ", device::indexer::kTileKeys, "x", tiling.heads,
                  ", up to ", tiling.window, " tokens in a block");
  }

  void launch(const Spec& spec, const Operands& o, Launches& launches) const {
    using namespace device::indexer;
    Arguments all = arguments(spec, o, launches.faults());
    const auto& [tiling, id] = choose(all.batch.most_tokens);
    all.window = std::clamp<int>(all.batch.most_tokens, 1, tiling.window);
    const int64_t windows = ceil_div(o.query.shape[0], all.window);
    // Several rounds of blocks even out sequences of different lengths.
    const int64_t wanted =
        int64_t{kRounds} * tiling.residents() * launches.device().multiprocessors / windows;
    const int64_t most = ceil_div(all.batch.most_keys, int64_t{tiling.least_tiles()} * kTileKeys);
    const int64_t shares = std::max<int64_t>(std::min(std::max<int64_t>(wanted, 16), most), 1);
    launches.add(id, pdl_launch({windows, shares}, kThreads, tiling.shared_bytes()), all);
  }

  static constexpr int kRounds = 2;
  Kernel decode;
  Kernel prefill;
};

template class Plan<IndexerScoresSpec, IndexerScoresOperands>;

}  // namespace sluice
