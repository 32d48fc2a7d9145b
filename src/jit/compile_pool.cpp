#include "jit/compile_pool.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "jit/compiler_state.hpp"

namespace sluice {
namespace {

/// NVRTC parses under one lock, for about a tenth of each compile. More would only take memory.
constexpr unsigned kMostThreads = 16;

using Shared = std::shared_ptr<const Compilation>;

void stop_compile_pool();

class CompilePool {
 public:
  /// Never destroyed. Its threads start when there is work, and end when there is none.
  static CompilePool& instance() {
    static auto* const pool = new CompilePool;
    return *pool;
  }

  /// Returns the compilation, or an earlier one with the same key.
  Shared add(detail::CompilerState& compiler, const std::optional<std::string>& key, size_t length,
             Shared compilation) {
    const std::lock_guard lock(mutex_);
    std::erase_if(by_key_, [](const auto& entry) { return entry.second.expired(); });
    if (key) {
      Shared::weak_type& known = by_key_[{&compiler, *key}];
      if (Shared earlier = known.lock()) return earlier;
      known = compilation;
    }
    ++compiler.misses;
    queue_.emplace(length, compilation);
    start_threads();
    return compilation;
  }

  /// Lets each thread finish the kernel that it is on. Returns with the pool locked.
  void pause() {
    mutex_.lock();
    ++pauses_;
    while (std::ranges::any_of(workers_, &Worker::is_busy)) worker_ended_.wait(mutex_);
    for (Worker& worker : workers_) worker.join();
  }

  /// For good. Whoever needs a kernel later compiles it on their own thread.
  void stop() {
    pause();
    mutex_.unlock();
  }

 private:
  struct Worker {
    void join() {
      if (thread.joinable()) thread.join();
    }
    std::thread thread;
    bool is_busy = false;
  };

  CompilePool() {
    // A child would inherit NVRTC's locks, and half-done kernels, with no thread to finish them.
    pthread_atfork([] { instance().pause(); }, [] { instance().resume(); },
                   [] {
                     instance().queue_.clear();
                     instance().by_key_.clear();
                     instance().resume();
                   });
  }

  void resume() {
    --pauses_;
    start_threads();
    mutex_.unlock();
  }

  void start_threads() try {
    size_t wanted = pauses_ > 0 ? 0 : queue_.size();
    for (Worker& worker : workers_) {
      if (worker.is_busy || wanted == 0) continue;
      worker.join();
      worker.thread = std::thread([this, &worker] { work(worker); });
      worker.is_busy = true;
      --wanted;
    }
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): get() needs no thread.
  }

  void work(Worker& worker) {
    std::unique_lock lock(mutex_);
    while (pauses_ == 0 && !queue_.empty()) {
      const Shared next = queue_.extract(queue_.begin()).mapped().lock();
      if (!next) continue;
      // Exit handlers run last in, first out, and NVRTC adds its own as it goes.
      std::atexit(stop_compile_pool);
      lock.unlock();
      next->wait();
      lock.lock();
    }
    worker.is_busy = false;
    worker_ended_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable_any worker_ended_;
  /// Longest text first: wide wgmma tiles take seven times as long as others, and would end last.
  std::multimap<size_t, Shared::weak_type, std::greater<>> queue_;
  std::map<std::pair<const detail::CompilerState*, std::string>, Shared::weak_type> by_key_;
  std::vector<Worker> workers_{std::clamp(std::thread::hardware_concurrency(), 1U, kMostThreads)};
  int pauses_ = 0;
};

void stop_compile_pool() { CompilePool::instance().stop(); }

/// NVRTC's static objects must outlive the threads. exit() destroys its own thread's thread_locals
/// before any of them, even those made since the pool's last exit handler.
bool guard_main_thread_exit() {
  struct Guard {
    ~Guard() { stop_compile_pool(); }
  };
  if (gettid() != getpid()) return false;
  thread_local const Guard guard;
  return true;
}

[[maybe_unused]] const bool kGuardedOnLoad = guard_main_thread_exit();

}  // namespace

Shared start_compile(const Compiler& compiler, Source source, const std::string& architecture) {
  detail::CompilerState& state = compiler.backend();
  const auto key = state.key(source, architecture);
  if (auto binary = state.find(key)) {
    std::promise<Binary> found;
    found.set_value(*std::move(binary));
    return std::make_shared<Compilation>(found.get_future());
  }
  nvrtc::version();  // Loads NVRTC, so that its absence is reported here.
  guard_main_thread_exit();
  const size_t length = source.text.size();
  auto build = [compiler, source = std::move(source), architecture, key] {
    return compiler.backend().build(source, architecture, key);
  };
  return CompilePool::instance().add(
      state, key, length,
      std::make_shared<Compilation>(std::async(std::launch::deferred, std::move(build))));
}

std::vector<Binary> compile_all(const Compiler& compiler, const std::vector<Source>& sources,
                                const std::string& architecture) {
  std::vector<Shared> compilations;
  compilations.reserve(sources.size());
  for (const Source& source : sources) {
    compilations.push_back(start_compile(compiler, source, architecture));
  }
  std::vector<Binary> binaries;
  binaries.reserve(sources.size());
  for (const Shared& compilation : compilations) binaries.push_back(compilation->get());
  return binaries;
}

}  // namespace sluice
