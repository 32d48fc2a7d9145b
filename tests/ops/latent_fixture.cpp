#include "ops/latent_fixture.hpp"

#include <cmath>
#include <cstring>

#include "core/fail.hpp"
#include "ops/attention/batch.hpp"
#include "ops/attention/reference.hpp"

namespace sluice::test {
namespace {

/// From e4m3 [pages, page_size, 512 + rotary_dim]. Tokens of NaN stay so.
TensorView with_block_scales(const TensorView& codes, Random& random) {
  const int64_t width = codes.shape[2], rotary_dim = width - 512;
  TensorView cache = host_tensor(DType::U8, {codes.shape[0], codes.shape[1], 528 + 2 * rotary_dim});
  Values rotary(rotary_dim);
  for (int64_t slot = 0; slot < codes.size() / width; ++slot) {
    const uint8_t* from = static_cast<const uint8_t*>(codes.data) + slot * width;
    uint8_t* to = static_cast<uint8_t*>(cache.data) + slot * cache.shape[2];
    std::memcpy(to, from, 512);
    Values scales(4);
    for (double& scale : scales) scale = random.pick({0.25, 0.5, 1.0, 2.0});
    encode(DType::F32, scales, to + 512);
    decode(DType::E4M3, from + 512, rotary);
    encode(DType::BF16, rotary, to + 528);
  }
  return cache;
}

double share_of(const auto& spec, const auto& operands) {
  return attention::deviation(attention::core_spec(spec), attention::core_operands(operands))
      .worst_share_of_bound;
}

}  // namespace

std::span<int32_t> ints_in(const TensorView& view) {
  return {static_cast<int32_t*>(view.data), static_cast<size_t>(view.size())};
}

TensorView random_lists(const AttentionCase& given, int64_t width, Random& random) {
  const AttentionOperands& operands = given.operands;
  const int64_t page_size = given.spec.page_size;
  std::vector<int64_t> live{-1};
  for (int64_t slot = 0; page_size == 0 && slot < operands.key.shape[0]; ++slot)
    live.push_back(slot);
  for (int64_t sequence = 0; page_size > 0 && sequence < operands.key_lengths.size(); ++sequence) {
    const auto pages =
        ints_in(operands.page_table).subspan(sequence * operands.page_table.shape[1]);
    for (int key = 0; key < ints_in(operands.key_lengths)[sequence]; ++key)
      live.push_back(pages[key / page_size] * page_size + key % page_size);
  }
  const int64_t tokens = operands.query.shape[0];
  std::vector<int64_t> slots;
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t i = 0; i < width; ++i) {
      const bool is_padding = token == 4 || (token % 4 == 1 && 2 * i > width) ||
                              (token % 4 == 2 && 2 * i < width) ||
                              (token % 4 == 3 && random.between(0, 5) == 0);
      slots.push_back(is_padding ? -1 : live[random.between(0, std::ssize(live) - 1)]);
    }
  }
  return integers(slots).reshape({tokens, width});
}

LatentCase::LatentCase(const LatentAttentionSpec& shape, const std::vector<Lengths>& lengths,
                       uint64_t seed)
    : spec(shape) {
  AttentionSpec plain = attention::core_spec(spec);
  if (spec.cache == DType::U8) plain.cache = DType::E4M3;
  const AttentionCase given(plain, lengths, seed);
  const AttentionOperands& made = given.operands;
  Random random(seed);
  spec.max_tokens = given.spec.max_tokens;
  operands = {.query = made.query,
              .cache = made.key.reshape({made.key.shape[0], spec.page_size, plain.head_dim}),
              .output = made.output,
              .lse = made.lse,
              .scale = made.scale,
              .draft_parents = made.draft_parents};
  if (spec.cache == DType::U8) operands.cache = with_block_scales(operands.cache, random);
  if (spec.cache == DType::E4M3) operands.cache_scale = 0.75;
  if (spec.sparse) {
    operands.slots = random_lists(given, spec.max_context, random);
    return;
  }
  spec.max_batch = given.spec.max_batch;
  spec.max_context = given.spec.max_context;
  operands.query_starts = made.query_starts;
  operands.page_table = made.page_table;
  operands.key_lengths = made.key_lengths;
}

double LatentCase::share_of_bound() const { return share_of(spec, operands); }

SparseCase::SparseCase(const SparseAttentionSpec& shape, int64_t page_size, int64_t tokens,
                       uint64_t seed)
    : spec(shape) {
  spec.max_tokens = std::max(spec.max_tokens, tokens);
  AttentionSpec plain = attention::core_spec(spec);
  plain.page_size = page_size;
  const AttentionCase given(plain, {{tokens, 301}}, seed);
  const AttentionOperands& made = given.operands;
  Random random(seed);
  operands = {made.query,  made.key, made.value,
              made.output, made.lse, random_lists(given, spec.max_context, random)};
  operands.scale = made.scale;
}

double SparseCase::share_of_bound() const { return share_of(spec, operands); }

std::string text_of(const LatentAttentionSpec& spec) {
  return concat(spec.sparse ? "sparse" : "dense", " MLA with ",
                text_of(attention::core_spec(spec)));
}

}  // namespace sluice::test
