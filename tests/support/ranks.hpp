#pragma once

#include <cstdlib>
#include <thread>

#include "support/contexts.hpp"

namespace sluice::test {

/// Runs a body as three threads on the host, and with a rank on each GPU that the machine has.
class OnEveryRank : public OnEveryContext {
 protected:
  void on_every_rank(const std::function<void(const Stream&, const Communicator&)>& body) const {
    const bool on_host = GetParam().is_host();
    if (!on_host) setenv("NCCL_SOCKET_IFNAME", "lo", 0);  // All ranks are on this machine.
    CommunicatorId id{};
    try {
      id = Communicator::create_id(context());
    } catch (const Error& error) {
      if (error.code() != ErrorCode::MissingLibrary) throw;
      GTEST_SKIP() << error.what();
    }
    const int ranks = on_host ? 3 : device_count();
    const auto run = [&](int rank) {
      const Context own = on_host ? Context::host() : Context::cuda(rank);
      body(own.create_stream(), Communicator::connect_blocking(own, {id, rank, ranks}));
      own.synchronize();
    };
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back([&, rank] { EXPECT_NO_THROW(run(rank)); });
    }
  }
};

}  // namespace sluice::test
