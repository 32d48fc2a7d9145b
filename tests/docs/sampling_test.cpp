#include <cmath>

#include "docs/examples.hpp"

namespace sluice::docs_sampling_test {
namespace {

using namespace test;
using testing::DoubleNear;
using testing::ElementsAre;

constexpr int64_t kVocabulary = 151936;

using SamplingExample = Example;
SLUICE_ON_EVERY_CONTEXT(SamplingExample);

TEST_P(SamplingExample, Options) {
  const Stream& stream = this->stream();
  const TensorView logits = all({1, kVocabulary}), tokens = ints({0});
  const TensorView seeds = device_vector<int64_t>(stream, {1}), logprobs = all({1}, 0, DType::F32);
  const TensorView min_p = all({1}, 0.5, DType::F32), presence = all({1}, 2, DType::F32);
  std::vector<int> seen(kVocabulary), allowed(kVocabulary / 32);
  seen[32] = 1;
  allowed[1] = 3;
  const TensorView counts = ints(seen).reshape({1, kVocabulary});
  const TensorView mask = ints(allowed).reshape({1, kVocabulary / 32});
#include "sampling-1.inc"
  EXPECT_THAT(fetch_vector<int>(stream, tokens), ElementsAre(33));
  EXPECT_THAT(read(logprobs), ElementsAre(DoubleNear(-std::log(kVocabulary), 5e-5)));
}

TEST_P(SamplingExample, Logprobs) {
  const Stream& stream = this->stream();
  const TensorView logits = all({1, kVocabulary}), next_tokens = ints({5});
  const TensorView logprobs = all({1}, 0, DType::F32);
#include "sampling-2.inc"
  EXPECT_THAT(read(logprobs), ElementsAre(DoubleNear(-std::log(kVocabulary), 5e-5)));
}

TEST_P(SamplingExample, Rejection) {
  const Stream& stream = this->stream();
  const TensorView rows = all({3, kVocabulary}), logits = rows.reshape({1, 3, kVocabulary});
  stream.fill(rows.slice(1, 7, 8), 100);
  const TensorView drafts = ints({7, 8}).reshape({1, 2}), tokens = ints({0, 0, 0}).reshape({1, 3});
  const TensorView seeds = device_vector<int64_t>(stream, {1});
  const TensorView rejected = ints({0}), last = ints({0}), lengths = ints({10});
  const TensorView starts = ints({0, 3}), table = ints({0}).reshape({1, 1});
  const TensorView positions = ints({0, 0, 0}), slots = ints({0, 0, 0});
  const AdvancePlan advance(stream, {.page_size = 16});
#include "sampling-3.inc"
  EXPECT_THAT(fetch_vector<int>(stream, tokens), ElementsAre(7, 7, -1));
  EXPECT_THAT(fetch_vector<int>(stream, positions), ElementsAre(9, 10, 11));
}

TEST_P(SamplingExample, Move) {
  const Stream& stream = this->stream();
  const TensorView keys = all({3, 8, 128}), values = all({3, 8, 128}, 0);
  stream.fill(values.slice(0, 2, 3), 5);
  const TensorView slots = ints({0, 1, 2}), path = ints({1, -1}).reshape({1, 2});
#include "sampling-4.inc"
  EXPECT_THAT(read(values.slice(0, 1, 2)), testing::Each(5));
}

}  // namespace
}  // namespace sluice::docs_sampling_test
