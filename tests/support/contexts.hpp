#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>

#include "sluice/sluice.hpp"

namespace sluice::test {

/// A fixture with a stream on the device that `open` is given. It skips aloud with no GPU.
class WithStream : public testing::Test {
 protected:
  void open(Device device) {
    if (!device.is_host() && device_count() == 0) GTEST_SKIP() << "this test needs a GPU";
    stream_ = (device.is_host() ? Context::host() : Context::cuda(device.ordinal)).create_stream();
  }

  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] Context context() const { return stream_.context(); }

 private:
  Stream stream_ = Context::host().create_stream();
};

class OnGpu : public WithStream {
  void SetUp() override { open(Device::cuda(0)); }
};

/// For TEST_P, with SLUICE_ON_EVERY_CONTEXT.
class OnEveryContext : public WithStream, public testing::WithParamInterface<Device> {
  void SetUp() override { open(GetParam()); }
};

#define SLUICE_ON_EVERY_CONTEXT(Suite)                                                \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(Device::host(), Device::cuda(0)), \
                           [](const auto& info) { return info.param.is_host() ? "Host" : "Gpu"; })

}  // namespace sluice::test
