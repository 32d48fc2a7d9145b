// The host context's ranks. Where NCCL would hang, on calls that disagree or a rank that has gone,
// these throw.

#include <condition_variable>
#include <map>
#include <mutex>
#include <random>
#include <vector>

#include "collectives/reference.hpp"
#include "core/fail.hpp"
#include "runtime/host.hpp"

namespace sluice::collectives {
namespace {

std::string describe(const Collective& call) {
  constexpr std::array kPatterns = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"};
  constexpr std::array kReductions = {" by Sum", " by Max", " by Min"};
  return concat(kPatterns[static_cast<int>(call.pattern)], " of ", call.input.size(), " ",
                call.input.dtype,
                call.reduces() ? kReductions[static_cast<int>(call.reduction)] : "");
}

class Group {
 public:
  void join(int rank, int ranks) {
    std::unique_lock lock(mutex_);
    if (calls_.empty()) {
      calls_.resize(ranks);
      joined_.resize(ranks);
    }
    if (ranks != std::ssize(calls_)) {
      break_up(concat("ranks: expected ", calls_.size(), " as another rank gave, got ", ranks));
    } else if (joined_[rank]) {
      break_up(concat("rank: expected each only once, got ", rank, " twice"));
    } else {
      joined_[rank] = true;
    }
    meet(lock, [] {});
  }

  void run(int rank, const Collective& call) {
    std::unique_lock lock(mutex_);
    calls_[rank] = call;
    meet(lock, [&] {
      for (const Collective& other : calls_) {
        require(describe(other) == describe(calls_[0]), "communicator: expected ",
                describe(calls_[0]), " as on rank 0, got ", describe(other), " on rank ",
                &other - calls_.data());
      }
      run_reference(calls_);
    });
    // The caller still holds these, so no owner is dropped under the lock.
    calls_[rank] = {};
  }

  void leave(int rank) {
    const std::lock_guard lock(mutex_);
    break_up(concat("communicator: expected every rank, but rank ", rank, " has gone"));
  }

 private:
  void break_up(const std::string& cause) {
    if (failure_.empty()) failure_ = cause;
    changed_.notify_all();
  }

  /// The last rank to come does the work for all.
  void meet(std::unique_lock<std::mutex>& lock, const std::function<void()>& work) {
    const uint64_t generation = generation_;
    if (failure_.empty() && ++waiting_ == calls_.size()) {
      try {
        work();
        waiting_ = 0;
        ++generation_;
        changed_.notify_all();
      } catch (const std::exception& error) {
        break_up(error.what());
      }
    }
    changed_.wait(lock, [&] { return generation_ != generation || !failure_.empty(); });
    require(generation_ != generation, failure_);
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> joined_;
  std::vector<Collective> calls_;
  size_t waiting_ = 0;
  uint64_t generation_ = 0;
  std::string failure_;
};

/// The groups whose ids have been created, until they are complete.
class OpenGroups {
 public:
  static OpenGroups& get() {
    static auto* const instance = new OpenGroups;
    return *instance;
  }

  CommunicatorId open() {
    std::random_device random;
    CommunicatorId id{};
    for (uint8_t& byte : std::span(id).first(16)) byte = random();
    const std::lock_guard lock(mutex_);
    groups_.emplace(id, std::make_shared<Group>());
    return id;
  }

  std::shared_ptr<Group> find(const CommunicatorId& id) {
    const std::lock_guard lock(mutex_);
    const auto found = groups_.find(id);
    require(found != groups_.end(),
            "id: expected an unused one that this process created for the host context");
    return found->second;
  }

  void close(const CommunicatorId& id) {
    const std::lock_guard lock(mutex_);
    groups_.erase(id);
  }

 private:
  std::mutex mutex_;
  std::map<CommunicatorId, std::shared_ptr<Group>> groups_;
};

class ThreadTransport final : public Transport {
 public:
  explicit ThreadTransport(const CommunicatorOptions& options)
      : group_(OpenGroups::get().find(options.id)), rank_(options.rank) {
    group_->join(rank_, options.ranks);
    OpenGroups::get().close(options.id);
  }
  ~ThreadTransport() override { group_->leave(rank_); }

  void enqueue(const Stream& stream, const Collective& collective) override {
    host::enqueue(stream.backend(), [this, collective, held = shared_from_this()] {
      group_->run(rank_, collective);
    });
  }

 private:
  std::shared_ptr<Group> group_;
  int rank_;
};

}  // namespace

CommunicatorId create_host_id() { return OpenGroups::get().open(); }

std::shared_ptr<Transport> connect_threads(const CommunicatorOptions& options) {
  return std::make_shared<ThreadTransport>(options);
}

}  // namespace sluice::collectives
