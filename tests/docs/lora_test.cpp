#include "docs/examples.hpp"

namespace sluice::test {
namespace {

using LoraExample = Example;
SLUICE_ON_EVERY_CONTEXT(LoraExample);

TEST_P(LoraExample, AGatedProjectionOnTwoBranches) {
  const Stream& stream = this->stream();
  const int64_t hidden = 64, inner = 32;
  const PackedWeight gate_up = pack(stream, ones(2 * inner, hidden));
  const TensorView x = all({2, hidden}, 0.25), ids = ints({1, -1}), y = all({2, inner});
  const TensorView a = all({2, 2, 16, hidden}), b = all({2, 2 * inner, 16}, 0.125);
  const TensorView scales = all({2}, 0.5, DType::F32);
  const TensorView shrunk = all({2, 2, 16}), sums = all({2, 2 * inner});
#include "lora-1.inc"
  EXPECT_THAT(read(y.slice(0, 0, 1)), testing::Each(32 * 32));
  EXPECT_THAT(read(y.slice(0, 1, 2)), testing::Each(16 * 16));

  stream.fill(b.slice(0, 1, 2), 0.25);
#include "lora-2.inc"
  graph.launch(stream);
  EXPECT_THAT(read(y.slice(0, 0, 1)), testing::Each(48 * 48));
}

TEST_P(LoraExample, AGateAlone) {
  const Stream& stream = this->stream();
  const int64_t inner = 32;
  const TensorView sums = all({2, 2 * inner}, 16), y = all({2, inner});
#include "lora-3.inc"
  EXPECT_THAT(read(y), testing::Each(16 * 16));
}

}  // namespace
}  // namespace sluice::test
