#include <random>

#include "sluice/formats/checkpoint.hpp"
#include "support/expect_error.hpp"
#include "support/safetensors_bytes.hpp"
#include "support/temp_folder.hpp"

namespace sluice {
namespace {

using test::bytes_of;
using test::fails_with;
using test::safetensors_bytes;
using test::with_header;

std::string contents(const TensorView& view) {
  return {static_cast<const char*>(view.data), static_cast<size_t>(view.size_bytes())};
}

class Safetensors : public testing::Test {
 protected:
  Checkpoint open(const std::string& bytes) const {
    return Checkpoint::open(folder_.write("w.safetensors", bytes));
  }

  void expect_refusal(const std::string& bytes, const std::string& cause) const {
    EXPECT_THAT([&] { open(bytes); },
                testing::AllOf(fails_with(ErrorCode::InvalidFile, cause),
                               fails_with(ErrorCode::InvalidFile, "w.safetensors: ")));
  }

  test::TempFolder folder_;
};

TEST_F(Safetensors, AViewIsReadOnlyAndOutlivesItsCheckpoint) {
  const TensorView view = open(safetensors_bytes({{"a", "F16", "[2,1]", "wxyz"}})).tensor("a");
  EXPECT_EQ(view.dtype, DType::F16);
  EXPECT_EQ(view.shape, (Dims{2, 1}));
  EXPECT_TRUE(view.read_only);
  EXPECT_EQ(contents(view), "wxyz");
}

TEST_F(Safetensors, DroppingOneViewLeavesAnotherIntact) {
  const Checkpoint checkpoint = open(safetensors_bytes({{"a", "U8", "[2]", "xy"}}));
  const TensorView kept = checkpoint.tensor("a");
  EXPECT_EQ(contents(checkpoint.tensor("a")), "xy");
  EXPECT_EQ(contents(kept), "xy");
}

TEST_F(Safetensors, ReadsScalarsEmptyTensorsAndEmptyFiles) {
  EXPECT_THAT(open(with_header(" {}  ")).tensor_names(), testing::IsEmpty());
  const Checkpoint checkpoint =
      open(safetensors_bytes({{"scalar", "I32", "[]", "1234"}, {"empty", "F32", "[3,0]", ""}}));
  EXPECT_EQ(checkpoint.tensor("scalar").size(), 1);
  EXPECT_EQ(checkpoint.tensor("empty").shape, (Dims{3, 0}));
  EXPECT_THAT([&] { (void)checkpoint.tensor("b"); }, fails_with(ErrorCode::InvalidArgument, "'b'"));
}

TEST_F(Safetensors, GivesTheBytesOfWhatAViewCannotDescribe) {
  const Checkpoint checkpoint = open(safetensors_bytes(
      {{"six.weight", "F6_E2M3", "[1,4]", "abc"}, {"deep", "U8", "[1,1,1,1,1,1,3]", "abc"}}));
  for (const std::string& name : checkpoint.tensor_names()) {
    EXPECT_EQ(contents(checkpoint.tensor_bytes(name)), "abc");
    EXPECT_THAT([&] { (void)checkpoint.tensor(name); }, fails_with(ErrorCode::Unsupported, name));
  }
  EXPECT_EQ(checkpoint.tensor_info("six.weight").dtype, "F6_E2M3");
  EXPECT_THAT(checkpoint.matrix_names(), testing::IsEmpty());
}

TEST_F(Safetensors, RefusesEveryTruncation) {
  const std::string whole = safetensors_bytes({{"a", "U8", "[2]", "xy"}, {"b", "U8", "[]", "z"}});
  expect_refusal("", "empty");
  for (size_t size = 1; size < whole.size(); ++size) {
    expect_refusal(whole.substr(0, size), "truncated");
  }
}

TEST_F(Safetensors, RefusesOtherKindsOfFile) {
  expect_refusal("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer");
  expect_refusal("<!DOCTYPE html><title>Sign in</title>", "starts with '<!DOCTYPE");
  expect_refusal(bytes_of<uint64_t>({100'000'001}), "over the limit");
  expect_refusal(bytes_of<uint64_t>({~uint64_t{0}}), "over the limit");
}

TEST_F(Safetensors, RefusesMalformedHeaders) {
  expect_refusal(with_header(""), "lacks its '}'");
  expect_refusal(with_header("{} {}"), "invalid JSON");
  expect_refusal(with_header("{\"\xFF\":{}}"), "UTF-8");
  expect_refusal(with_header(std::string(100'000, '[') + "}"), "expected an object");
  expect_refusal(with_header(R"({"a":{"extra":)" + std::string(100'000, '[') + "}"), "nested");
  expect_refusal(with_header("{\"" + std::string(9 << 20, 'a') + "}"), "longer than");
  std::string filler = R"({"a":{"extra":[)";
  for (int i = 0; i < 250'000; ++i) filler += "0,";
  expect_refusal(with_header(filler + "0]}}"), "describe no tensor");
  expect_refusal(with_header(R"({"a":3})"), "tensor 'a': expected an object");
  expect_refusal(with_header(R"({"__metadata__":{"a":1}})"), "object of strings");
  expect_refusal(safetensors_bytes({{"a", "U8", "[]", "x"}, {"a", "U8", "[]", "y"}}), "twice");
  expect_refusal(with_header(R"({"a":{"shape":[],"data_offsets":[0,1]}})"), "no dtype");
  expect_refusal(with_header(R"({"a":{"dtype":"U8","data_offsets":[0,1]}})"), "no shape");
  expect_refusal(with_header(R"({"a":{"dtype":"U8","shape":[]}})"), "expected 2 numbers");
}

TEST_F(Safetensors, RefusesImpossibleShapes) {
  const auto file = [](const char* dtype, const char* shape) {
    return safetensors_bytes({{"a", dtype, shape, "xy"}});
  };
  expect_refusal(file("F12", "[2]"), "unknown dtype 'F12'");
  expect_refusal(file("U8", "2"), "expected an array");
  for (const char* shape : {"[-2]", "[2.0]", "[[2]]", R"(["2"])", "[9223372036854775808]"}) {
    expect_refusal(file("U8", shape), "expected whole numbers");
  }
  expect_refusal(file("U8", "[4294967296,4294967296]"), "overflows");
  expect_refusal(file("F4", "[3]"), "whole bytes");
  expect_refusal(file("F32", "[2]"), "expected 8 bytes");
}

TEST_F(Safetensors, RangesMustTileTheData) {
  const auto file = [](const std::string& offsets, const char* data) {
    return with_header(R"({"b":{"dtype":"U8","shape":[2],"data_offsets":)" + offsets +
                           R"(},"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})",
                       data);
  };
  EXPECT_EQ(contents(open(file("[2,4]", "abcd")).tensor("b")), "cd");
  expect_refusal(file("[1,3]", "abc"), "overlaps");
  expect_refusal(file("[3,5]", "abcde"), "gap");
  expect_refusal(file("[4,2]", "abcd"), "got data_offsets [4, 2]");
  expect_refusal(file("[2,4]", "abcde"), "stray bytes");
}

TEST_F(Safetensors, ACorruptByteGivesAnErrorOrTensorsWithinTheFile) {
  const std::string whole =
      safetensors_bytes({{"a.weight", "F16", "[1,2]", "wxyz"}, {"b", "U8", "[1]", "z"}});
  std::mt19937 engine(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::string damaged = whole;
    damaged[engine() % damaged.size()] = "0129-,:[]{}\"\xFF"[engine() % 14];
    try {
      const Checkpoint checkpoint = open(damaged);
      for (const std::string& name : checkpoint.tensor_names()) {
        EXPECT_NE(damaged.find(contents(checkpoint.tensor_bytes(name))), std::string::npos);
      }
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::InvalidFile) << error.what();
    }
  }
}

}  // namespace
}  // namespace sluice
