#include <thread>

#include "docs/examples.hpp"

namespace sluice::test {
namespace {

using testing::Each;
using testing::ElementsAre;

using PlanExample = Example;
SLUICE_ON_EVERY_CONTEXT(PlanExample);

TEST_P(PlanExample, Readme) {
  const TensorView x = all({2, kWidth}), y = all({2, kWidth});
#define Context ExampleContext
#include "README-1.inc"
#undef Context
  EXPECT_THAT(read(y), Each(kWidth));
}

TEST_P(PlanExample, Checkpoints) {
#include "checkpoints-1.inc"
  EXPECT_THAT(values_of(dequantize(fp4, DType::BF16)), Each(1));
  EXPECT_EQ(Checkpoint::open("smol-nvfp4").matrix("model.layers.0.mlp.up_proj").format, fp4.format);
}

TEST_P(PlanExample, Linear) {
  const Stream& stream = this->stream();
  const Checkpoint checkpoint = model();
  const TensorView x = all({2, kWidth}), hidden = all({2, kWidth}, 4);
#include "linear-1.inc"
  EXPECT_THAT(read(hidden), Each(kWidth + 4));
}

TEST_P(PlanExample, LinearWithAQuantizedInput) {
  const Stream& stream = this->stream();
  const MatrixView matrix = quantize(ones(64, 128), WeightFormat::FP8);
  const int64_t rows = 2;
  const TensorView x = all({rows, 128}), y = all({rows, 64});
#include "linear-2.inc"
  EXPECT_THAT(read(y), Each(128));
}

TEST_P(PlanExample, LinearWithAGate) {
  const Stream& stream = this->stream();
  const MatrixView gate = ones(64, 64), up = ones(64, 64);
  const TensorView y = all({1, 64});
#include "linear-3.inc"
  plan.execute(stream, {.input = all({1, 64}), .weight = weight, .output = y});
  EXPECT_THAT(read(y), Each(64 * 64));
}

TEST_P(PlanExample, LinearWithANorm) {
  const Stream& stream = this->stream();
  const PackedWeight qkv = pack(stream, ones(64, 64));
  const TensorView hidden = all({1, 64}, 5), w = all({64}, 2), y = all({1, 64});
#include "linear-4.inc"
  EXPECT_THAT(read(y), Each(128));
}

TEST_P(PlanExample, Matmul) {
  const Stream& stream = this->stream();
  const TensorView queries = all({2, 1, 128}), keys = all({2, 512, 128}), scores = all({2, 1, 512});
#include "linear-5.inc"
  EXPECT_THAT(read(scores), Each(11.25));
}

TEST_P(PlanExample, QuantizeAndEmbed) {
  const Stream& stream = this->stream();
  const Checkpoint checkpoint = model();
  const TensorView x = all({2, 7168}), ids = ints({3}), hidden = all({1, 32}, 0);
#include "quantize-1.inc"
  EXPECT_THAT(read(rounded.codes), Each(448));
  EXPECT_THAT(read(hidden), Each(1));
}

TEST_P(PlanExample, QuantizeWithACalibratedScale) {
  const Stream& stream = this->stream();
  const Checkpoint checkpoint = model();
  const std::string layer = "fp4";
  const QuantizePlan plan(
      stream, {.format = WeightFormat::NVFP4, .k = 16, .max_rows = 1, .given_scale = true});
  MatrixView buffer = plan.allocate_output(1);
#include "quantize-2.inc"
  plan.execute(stream, {all({1, 16}, 6), buffer});
  EXPECT_THAT(read(buffer.scales), Each(256));
}

TEST_P(PlanExample, Moe) {
  const Stream& stream = this->stream();
  const Checkpoint checkpoint = model();
  const TensorView x = all({1, 32}), hidden = all({1, 32}, 256), logits = all({1, 128});
  const TensorView ids = all({1, 8}, 0, DType::F32).reinterpret(DType::I32, {1, 8});
  const TensorView weights = all({1, 8}, 0, DType::F32);
#include "moe-1.inc"
  EXPECT_THAT(read(hidden), Each(32 * 32 * 32 + 256));
}

TEST_P(PlanExample, VariableGroups) {
  const Stream& stream = this->stream();
  const PackedBank bank = pack_bank(stream, std::vector(2, ones(64, 64)));
  const TensorView experts = ints({1}), counts = ints({2}), firsts = ints({0});
  const TensorView sorted = all({2, 64}), y = all({2, 64});
#include "moe-2.inc"
  EXPECT_THAT(read(y), Each(64));
}

TEST_P(PlanExample, CacheWriteAndAttention) {
  const Stream& stream = this->stream();
  const TensorView q = all({1, 32, 128}), o = all({1, 32, 128});
  const TensorView key_pool = all({1, 16, 8, 128}), value_pool = all({1, 16, 8, 128});
  {
    const TensorView k = all({1, 8, 128}), v = all({1, 8, 128}, 3), table = all({1, 128});
    const TensorView slots = ints({0}), positions = ints({0});
#include "attention-3.inc"
  }
  const TensorView starts = ints({0, 1}), table = ints({0}).reshape({1, 1}), lengths = ints({1});
#include "attention-1.inc"
  EXPECT_THAT(read(o), Each(3));
}

TEST_P(PlanExample, AppendingAttention) {
  const Stream& stream = this->stream();
  const TensorView q = all({1, 32, 128}), o = all({1, 32, 128});
  const TensorView key_pool = all({1, 16, 8, 128}), value_pool = all({1, 16, 8, 128});
  const TensorView k = all({1, 8, 128}), v = all({1, 8, 128}, 3), cos_sin = all({1, 128});
  const TensorView slots = ints({0}), positions = ints({0});
  const TensorView table = ints({0}).reshape({1, 1}), lengths = ints({1});
#include "attention-4.inc"
  EXPECT_THAT(read(o), Each(3));
}

TEST_P(PlanExample, MergeAttention) {
  const Stream& stream = this->stream();
  const TensorView o = all({2, 32, 128}), prefix_o = all({2, 32, 128}, 3);
  const TensorView lse = all({2, 32}, 5, DType::F32), prefix_lse = all({2, 32}, 5, DType::F32);
#include "attention-2.inc"
  EXPECT_THAT(read(o), Each(2));
}

TEST_P(PlanExample, Latent) {
  const Stream& stream = this->stream();
  const TensorView cache = all({1, 64, 576}, 0), table = ints({0}).reshape({1, 1});
  const TensorView kv = all({1, 576}, 3), norm = all({512}, 2), cos_sin = all({1, 64});
  const TensorView slots = ints({0}), positions = ints({0}), lengths = ints({1});
  const TensorView q = all({1, 128, 192}), absorbed = all({1, 128, 576});
  const TensorView latents = all({1, 128, 512}), o = all({1, 128, 128});
  const MatrixView kv_b{.codes = all({32768, 512})};
#include "latent-1.inc"
  EXPECT_THAT(read(o), Each(1024));
  const TensorView starts = ints({0, 1}), gathered = all({1, 512}), keys = all({1, 2, 192});
#include "latent-2.inc"
  EXPECT_THAT(read(gathered), Each(2));
}

TEST_P(PlanExample, Sparse) {
  const Stream& stream = this->stream();
  const TensorView k = all({1, 128}), q = all({1, 64, 128}), w = all({1, 64});
  const TensorView codes = all({2, 64, 128}, 0, DType::E4M3), scales = all({2, 64}, 0, DType::F32);
  const TensorView q8 = all({1, 64, 128}, 0, DType::E4M3), w32 = all({1, 64}, 0, DType::F32);
  const TensorView slots = ints({65}), positions = ints({0}), cos_sin = all({1, 64});
  const TensorView table = ints({1}).reshape({1, 1}), lengths = ints({2});
  const TensorView scores = all({1, 64}, 0, DType::F32), seen = ints({0}), sequences = ints({0});
  const TensorView chosen = ints(std::vector<int>(2048)).reshape({1, 2048});
  const TensorView absorbed = all({1, 128, 576}), cache = all({2, 64, 576}, 3);
  const TensorView latents = all({1, 128, 512});
#include "sparse-1.inc"
  EXPECT_THAT(fetch_vector<int>(stream, chosen.slice(1, 0, 3)), ElementsAre(64, 65, -1));
  EXPECT_THAT(read(latents), Each(3));
}

TEST_P(PlanExample, Recurrent) {
  const Stream& stream = this->stream();
  const TensorView qkv = all({1, 8192}), conv = all({8192, 4}), conv_state = all({1, 3, 8192});
  const TensorView a = all({1, 32}), b = all({1, 32}), a_log = all({32}), dt_bias = all({32});
  const TensorView z = all({1, 4096}, 32), norm = all({128}, 2), o = all({1, 4096});
  const TensorView state = all({1, 32, 128, 128}, 0, DType::F32);
  const TensorView slots = ints({0}), starts = ints({0, 1});
#include "recurrent-1.inc"
  EXPECT_THAT(read(o), Each(64));
}

TEST_P(PlanExample, RmsNorm) {
  const Stream& stream = this->stream();
  const TensorView x = all({1, 4096}), hidden = all({1, 4096}, 2), w = all({4096}, 5);
#include "step-1.inc"
  EXPECT_THAT(read(hidden), Each(3));
  EXPECT_THAT(read(x), Each(5));
}

TEST_P(PlanExample, RmsNormIntoAQuantizedInput) {
  const Stream& stream = this->stream();
  const PackedWeight weight =
      pack(stream, quantize(ones(64, 7168), WeightFormat::FP8Block), {.activation = DType::E4M3});
  const int64_t rows = 1;
  const LinearPlan linear(stream, {.weight = weight.spec(), .max_rows = rows});
  const TensorView hidden = all({rows, 7168}, 3), w = all({7168}), y = all({rows, 64});
#include "step-2.inc"
  EXPECT_THAT(read(y), Each(7168));
}

TEST_P(PlanExample, Sample) {
  const Stream& stream = this->stream();
  const TensorView logits = all({1, 151936}), tokens = ints({0}), k = ints({40});
  const TensorView seeds = device_vector<int64_t>(stream, {1});
  const TensorView t = all({1}, 0.7, DType::F32), p = all({1}, 0.9, DType::F32);
  stream.fill(logits.slice(1, 77, 78), 100);
#include "step-3.inc"
  EXPECT_THAT(fetch_vector<int>(stream, tokens), ElementsAre(77));
}

TEST_P(PlanExample, Advance) {
  const Stream& stream = this->stream();
  const TensorView starts = ints({0, 1}), table = ints({2}).reshape({1, 1}), lengths = ints({3});
  const TensorView positions = ints({0}), slots = ints({0});
#include "step-4.inc"
  EXPECT_THAT(fetch_vector<int>(stream, slots), ElementsAre(35));
}

TEST_P(PlanExample, SelectRows) {
  const Stream& stream = this->stream();
  const int64_t batch = 1;
  const TensorView hidden = all({3, 8}), starts = ints({0, 3}), last = all({batch, 8});
  stream.fill(hidden.slice(0, 2, 3), 7);
#include "step-5.inc"
  EXPECT_THAT(read(last), Each(7));
}

using RanksExample = Example;
INSTANTIATE_TEST_SUITE_P(, RanksExample, testing::Values(Device::host()));

TEST_P(RanksExample, FourRanksAddUp) {
  const Context context = this->context();
  const Checkpoint checkpoint = model();
  const std::string mlp = "model.layers.0.mlp.";
#include "ranks-1.inc"
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int rank = 0; rank < 4; ++rank) {
    threads.emplace_back([&, rank] {
      const Stream stream = context.create_stream();
      const TensorView y = filled(DType::BF16, {1, kWidth}, rank);
#include "ranks-2.inc"
      EXPECT_EQ(up.spec().n, down.spec().k);
      EXPECT_THAT(values_of(y), Each(0 + 1 + 2 + 3));
    });
  }
}

}  // namespace
}  // namespace sluice::test
