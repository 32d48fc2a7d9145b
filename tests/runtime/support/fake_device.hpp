#pragma once

// A model of a CUDA device on the host. Work runs as late as the API allows and memory is freed as
// early, so that a missing wait always shows, as a violation.

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "runtime/cuda/driver.hpp"

namespace sluice::test::fake {

using Work = std::function<void()>;

struct Object {
  virtual ~Object() = default;
};

struct UserObject : Object {
  Work on_release;
  ~UserObject() override { on_release(); }
};

struct Mark;

struct Graph : Object {
  std::vector<std::shared_ptr<Mark>> marks;  ///< Events that each launch records.
  std::vector<Work> nodes;
  std::vector<std::shared_ptr<UserObject>> attachments;
  Work wait_for_last_launch = [] {};
};

struct Capture {
  cuuint64_t id;
  CUstream origin;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  CUgraph graph;
  bool valid = true;
  CUgraphNode last_node = nullptr;
};

struct Queue : Object {
  void run_until(uint64_t position) {
    while (done < position) {
      const Work work = std::move(waiting.front());
      waiting.pop_front();
      work();
      ++done;
    }
  }
  [[nodiscard]] uint64_t end() const { return done + waiting.size(); }

  CUcontext context = nullptr;
  int priority = 0;
  std::deque<Work> waiting;
  uint64_t done = 0;
  std::weak_ptr<Capture> capture;
};

struct Mark : Object {
  [[nodiscard]] bool is_done() const { return !queue || queue->done >= position; }
  void wait() const {
    if (queue) queue->run_until(position);
  }

  std::shared_ptr<Queue> queue;
  uint64_t position = 0;
  std::weak_ptr<Capture> capture;
};

struct Pool : Object {
  cuuint64_t used = 0;
  cuuint64_t reserved = 0;
  cuuint64_t peak = 0;
  cuuint64_t threshold = 0;
};

struct Block {
  std::shared_ptr<void> memory;  // Kept after a free, so that no address comes twice.
  size_t size = 0;
  int ordinal = 0;
  std::shared_ptr<Pool> pool;  // Null for pinned memory.
  bool usable = false;
  bool given_back = false;
};

/// The host's twin of a test kernel.
struct Kernel {
  std::vector<size_t> parameter_sizes;
  std::function<void(int64_t threads, void** arguments)> run;
};

struct Function {
  const Kernel* kernel;
  CUmodule module;
};

struct Device {
  static constexpr size_t kMemoryBytes = 256 << 20;

  template <class Raw, class Kind>
  Raw create(const std::shared_ptr<Kind>& object, const char* kind) {
    objects[++last_handle] = {object, kind};
    return reinterpret_cast<Raw>(last_handle);
  }

  /// A dead handle is a violation, and gives an object that belongs to nothing.
  template <class Kind>
  std::shared_ptr<Kind> get(const void* handle) {
    const auto found = objects.find(reinterpret_cast<uintptr_t>(handle));
    if (found != objects.end()) return std::static_pointer_cast<Kind>(found->second.first);
    violations.emplace_back("a dead handle was used");
    return std::make_shared<Kind>();
  }

  CUresult destroy(const void* handle) {
    const auto last_reference = get<Object>(handle);
    objects.erase(reinterpret_cast<uintptr_t>(handle));
    return CUDA_SUCCESS;
  }

  /// The block that holds an address, by its start.
  std::pair<const uintptr_t, Block>* block_at(uintptr_t address) {
    auto found = blocks.upper_bound(address);
    if (found == blocks.begin()) return nullptr;
    --found;
    return address < found->first + found->second.size ? &*found : nullptr;
  }

  /// Work calls this for the memory that it reads or writes.
  void touch(const void* data, size_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(data);
    const auto* found = block_at(address);
    if (found == nullptr) return;
    if (!found->second.usable) violations.emplace_back("memory was used outside its lifetime");
    if (address + bytes > found->first + found->second.size) violations.emplace_back("an overrun");
  }

  int ordinal = 0;
  int compute_capability = 90;
  uintptr_t last_handle = 1 << 10;
  std::map<uintptr_t, std::pair<std::shared_ptr<Object>, const char*>> objects;
  std::map<uintptr_t, Block> blocks;
  std::map<CUcontext, std::shared_ptr<Queue>> legacy_queues;
  std::vector<std::shared_ptr<Queue>> queues;
  std::vector<std::shared_ptr<Capture>> captures;
  std::map<std::pair<CUmodule, std::string>, Function> functions;
  std::map<std::string, Kernel> kernels;
  std::vector<std::string> violations;
  size_t used_bytes = 0;
  int retained_contexts = 0;
  bool profiling = false;
};

/// The one that FakeDriver has set up.
Device& device();

struct Thread {
  CUcontext context = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool in_callback = false;
  bool in_driver = false;
};
Thread& this_thread();

/// The driver's functions on device(). Those that no test needs are null.
const cuda::Driver& calls();

}  // namespace sluice::test::fake
