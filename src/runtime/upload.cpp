#include "runtime/upload.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "core/sizes.hpp"
#include "runtime/backend.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice {
namespace {

constexpr int64_t kSlotBytes = 16 << 20;
constexpr size_t kSlots = 4;
constexpr int64_t kTaskBytes = 256 << 10;
constexpr unsigned kMaxThreads = 8;

/// A ring of pinned buffers.
struct Staging {
  std::vector<PinnedBuffer> slots;
  size_t next = 0;
};

/// Lends a ring to one upload. No lock is held meanwhile, since its calls may drop users' owners.
class BorrowedStaging : public Staging {
 public:
  explicit BorrowedStaging(Device device) : ordinal_(device.ordinal) {
    const std::lock_guard lock(shelf().mutex);
    if (auto idle = shelf().rings.extract(ordinal_)) Staging::operator=(std::move(idle.mapped()));
  }
  ~BorrowedStaging() {
    const std::lock_guard lock(shelf().mutex);
    shelf().rings.emplace(ordinal_, Staging{std::move(slots), next});
  }

 private:
  struct Shelf {
    std::mutex mutex;
    std::multimap<int, Staging> rings;
  };
  static Shelf& shelf() {
    static auto* const instance = new Shelf;
    return *instance;
  }

  int ordinal_;
};

/// Copies `count` bytes, from offset `first` of the matrix as it would be with no gaps.
void gather(const TensorView& bytes, int64_t first, int64_t count, std::byte* destination) {
  const int64_t width = bytes.shape[1];
  const int threads =
      static_cast<int>(std::clamp(std::thread::hardware_concurrency(), 1U, kMaxThreads));
#pragma omp parallel for num_threads(threads) if (count > kTaskBytes)
  for (int64_t task = 0; task < ceil_div(count, kTaskBytes); ++task) {
    const int64_t end = std::min(count, (task + 1) * kTaskBytes);
    for (int64_t done = task * kTaskBytes; done < end;) {
      const int64_t row = (first + done) / width;
      const int64_t column = (first + done) % width;
      const int64_t run =
          bytes.strides[0] == width ? end - done : std::min(end - done, width - column);
      std::memcpy(destination + done,
                  static_cast<const std::byte*>(bytes.data) + row * bytes.strides[0] + column, run);
      done += run;
    }
  }
}

}  // namespace

TensorView upload_rows(const Stream& stream, const TensorView& bytes) {
  const int64_t total = bytes.size();
  const TensorView copy = stream.allocate(DType::U8, {total});
  if (stream.device().is_host()) {
    gather(bytes, 0, total, static_cast<std::byte*>(copy.data));
    return copy.reshape(bytes.shape);
  }
  BorrowedStaging staging(stream.device());
  for (int64_t first = 0; first < total; first += kSlotBytes) {
    if (staging.next == staging.slots.size()) {
      staging.slots.push_back(stream.context().allocate_pinned(DType::U8, {kSlotBytes}));
    }
    const PinnedBuffer& slot = staging.slots[staging.next];
    staging.next = (staging.next + 1) % kSlots;
    const int64_t count = std::min(kSlotBytes, total - first);
    // Not wait_for_bytes, which would raise the faults of whichever stream had the slot before.
    static_cast<detail::PinnedOwner&>(*slot.view().owner).wait_until_idle();
    gather(bytes, first, count, static_cast<std::byte*>(slot.view().data));
    stream.copy(copy.slice(0, first, first + count), slot.view().slice(0, 0, count));
  }
  return copy.reshape(bytes.shape);
}

}  // namespace sluice
