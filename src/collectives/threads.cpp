// The host context's ranks. Where NCCL would hang, on calls that disagree or a rank that has gone,
// these throw.

#include <cmath>
#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <vector>

#include "collectives/transport.hpp"
#include "core/fail.hpp"
#include "runtime/host.hpp"
#include "sluice/formats/numbers.hpp"

namespace sluice::collectives {
namespace {

using Bytes = std::vector<std::byte>;

template <class T>
T combine(Reduction reduction, T first, T second) {
  if constexpr (std::is_integral_v<T>) {
    using Wrapping = std::make_unsigned_t<T>;
    if (reduction == Reduction::Sum) return static_cast<Wrapping>(first) + second;
    return reduction == Reduction::Max ? std::max(first, second) : std::min(first, second);
  } else {
    if (reduction == Reduction::Sum) return first + second;
    return reduction == Reduction::Max ? std::fmax(first, second) : std::fmin(first, second);
  }
}

/// T is the inputs' own integer type, or double.
template <class T>
Bytes reduce_as(std::span<const Collective> by_rank) {
  const TensorView& like = by_rank[0].input;
  const auto read = [&](const Collective& call) {
    std::vector<T> values(like.size());
    if constexpr (std::is_integral_v<T>) {
      std::memcpy(values.data(), call.input.data, like.size_bytes());
    } else {
      decode(like.dtype, call.input.data, values);
    }
    return values;
  };
  std::vector<T> total = read(by_rank[0]);
  for (const Collective& call : by_rank.subspan(1)) {
    std::ranges::transform(total, read(call), total.begin(), [&](T first, T second) {
      return combine(call.reduction, first, second);
    });
  }
  Bytes result(like.size_bytes());
  if constexpr (std::is_integral_v<T>) {
    std::memcpy(result.data(), total.data(), result.size());
  } else {
    encode(like.dtype, total, result.data());
  }
  return result;
}

Bytes reduce(std::span<const Collective> by_rank) {
  switch (by_rank[0].input.dtype) {
    case DType::I32: return reduce_as<int32_t>(by_rank);
    case DType::I64: return reduce_as<int64_t>(by_rank);
    default: return reduce_as<double>(by_rank);
  }
}

/// Part 0 of every rank's input, then part 1 of every one, and so on.
Bytes interleave(std::span<const Collective> by_rank, int64_t parts) {
  const int64_t bytes = by_rank[0].input.size_bytes() / parts;
  Bytes result;
  for (int64_t part = 0; part < parts; ++part) {
    for (const Collective& call : by_rank) {
      const std::byte* first = static_cast<const std::byte*>(call.input.data) + part * bytes;
      result.insert(result.end(), first, first + bytes);
    }
  }
  return result;
}

/// Writes all ranks' outputs from their calls, which agree and are on the host. Floats are reduced
/// in fp64 and rounded once.
void run_reference(std::span<const Collective> by_rank) {
  const Pattern pattern = by_rank[0].pattern;
  const bool scatters = pattern == Pattern::ReduceScatter || pattern == Pattern::AllToAll;
  const Bytes all = by_rank[0].reduces() ? reduce(by_rank)
                                         : interleave(by_rank, scatters ? std::ssize(by_rank) : 1);
  for (size_t rank = 0; rank < by_rank.size(); ++rank) {
    const TensorView& output = by_rank[rank].output;
    const int64_t bytes = output.size_bytes();
    std::memcpy(output.data, all.data() + (scatters ? rank * bytes : 0), bytes);
  }
}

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
auto& open_groups() {
  using Groups = std::map<CommunicatorId, std::shared_ptr<Group>>;
  static auto* const groups = new std::pair<std::mutex, Groups>;
  return *groups;
}

class ThreadTransport final : public Transport {
 public:
  explicit ThreadTransport(const CommunicatorOptions& options) : rank_(options.rank) {
    auto& [mutex, groups] = open_groups();
    std::unique_lock lock(mutex);
    require(groups.contains(options.id),
            "id: expected an unused one that this process created for the host context");
    group_ = groups.at(options.id);
    lock.unlock();
    group_->join(rank_, options.ranks);
    lock.lock();
    groups.erase(options.id);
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

CommunicatorId create_host_id() {
  std::random_device random;
  CommunicatorId id{};
  for (uint8_t& byte : std::span(id).first(16)) byte = random();
  auto& [mutex, groups] = open_groups();
  const std::lock_guard lock(mutex);
  groups.emplace(id, std::make_shared<Group>());
  return id;
}

std::shared_ptr<Transport> connect_threads(const CommunicatorOptions& options) {
  return std::make_shared<ThreadTransport>(options);
}

}  // namespace sluice::collectives
