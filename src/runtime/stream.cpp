#include "sluice/runtime/stream.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "runtime/backend.hpp"
#include "runtime/operands.hpp"
#include "sluice/formats/numbers.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice {
namespace {

/// From here on a double may be the rounding of another integer.
constexpr double kExactLimit = 0x1p53 - 1;

uint64_t integer_bits(DType dtype, double value, double least, double most) {
  least = std::max(least, -kExactLimit);
  most = std::min(most, kExactLimit);
  require(value >= least && value <= most && value == std::trunc(value),
          "value: expected an integer from ", static_cast<int64_t>(least), " to ",
          static_cast<int64_t>(most), " for ", dtype, ", got ", value);
  return static_cast<int64_t>(value);
}

uint64_t element_bits(DType dtype, double value) {
  const double range = std::ldexp(1, bit_width(dtype));
  switch (dtype) {
    case DType::Bool: return integer_bits(dtype, value, 0, 1);
    case DType::U8:
    case DType::U16:
    case DType::U32:
    case DType::U64: return integer_bits(dtype, value, 0, range - 1);
    case DType::I8:
    case DType::I16:
    case DType::I32:
    case DType::I64: return integer_bits(dtype, value, -range / 2, range / 2 - 1);
    default: break;
  }
  uint64_t bits = 0;
  encode(dtype, {&value, 1}, &bits);
  return bits;
}

/// Eight bytes of elements that all hold `value`. Refuses what an integer type cannot hold.
uint64_t fill_pattern(DType dtype, double value) {
  int width = bit_width(dtype);
  uint64_t pattern = element_bits(dtype, value) << (64 - width);
  for (; width < 64; width *= 2) pattern |= pattern >> width;
  return pattern;
}

/// A contiguous view is one run of bytes, unless `as_matrix` asks for its rows.
detail::Rows rows_of(const char* operand, const TensorView& view, bool as_matrix) {
  require(view.data != nullptr, operand, ": expected memory, got a null pointer");
  require(view.dtype != DType::E2M1 || view.size() % 2 == 0, operand,
          ": expected whole bytes, got ", view);
  auto* data = static_cast<std::byte*>(view.data);
  if (!as_matrix) return {data, 1, view.size_bytes(), view.size_bytes()};
  require(view.rank() == 2, operand, ": expected a contiguous view or a matrix, got ", view,
          " with strides ", view.strides);
  require_rows(operand, view, view.device, 1);
  require(view.dtype != DType::E2M1 || (view.shape[1] % 2 == 0 && view.strides[0] % 2 == 0),
          operand, ": expected rows of whole bytes, got ", view, " with strides ", view.strides);
  return {data, view.shape[0], byte_size(view.dtype, view.shape[1]),
          byte_size(view.dtype, view.strides[0])};
}

void enqueue_copy(const Stream& stream, const TensorView& destination, const TensorView& source) {
  require(destination.dtype == source.dtype && destination.shape == source.shape,
          "destination: expected ", source, " like the source, got ", destination);
  require_writable("destination", destination);
  if (!destination.device.is_host()) {
    require_device("destination", destination.device, stream.device());
  }
  if (!source.device.is_host()) require_device("source", source.device, stream.device());
  if (source.size() == 0) return;
  const bool as_matrix = !destination.is_contiguous() || !source.is_contiguous();
  // First, so that an error names the view that has the gaps.
  if (!source.is_contiguous()) rows_of("source", source, true);
  const detail::Rows to = rows_of("destination", destination, as_matrix);
  const detail::Rows from = rows_of("source", source, as_matrix);
  require_disjoint("destination", destination, "source", source);
  stream.backend().copy(destination, to, source, from);
}

void enqueue_fill(const Stream& stream, const TensorView& destination, uint64_t pattern) {
  require_device("destination", destination.device, stream.device());
  require_writable("destination", destination);
  if (destination.size() == 0) return;
  stream.backend().fill(destination,
                        rows_of("destination", destination, !destination.is_contiguous()), pattern);
}

TensorView allocate_from(const Stream& stream, DType dtype, const Dims& shape,
                         const std::shared_ptr<detail::PoolBackend>& pool) {
  const int64_t bytes = byte_size(dtype, element_count(shape));
  auto [data, owner] = bytes > 0 ? stream.backend().allocate(bytes, pool) : detail::Memory{};
  return TensorView::contiguous(data, dtype, shape, stream.device(), std::move(owner));
}

void require_pinned(const char* operand, const Stream& stream, const TensorView& view) {
  require(!view.device.is_host() || stream.backend().context().is_pinned(view), operand,
          ": expected device or pinned memory, got pageable; use copy_blocking");
}

void require_observable(const detail::EventBackend& event) {
  if (event.captured) {
    fail(ErrorCode::InvalidCapture,
         "event: it was recorded in a capture, so only streams can wait for it");
  }
}

}  // namespace

Context Stream::context() const { return Context(backend().context()); }

Device Stream::device() const { return backend().context().device(); }

void* Stream::native_handle() const { return backend().handle(); }

int Stream::priority() const { return backend().priority(); }

TensorView Stream::allocate(DType dtype, const Dims& shape) const {
  return allocate_from(*this, dtype, shape, backend().context().default_pool());
}

TensorView Stream::allocate(DType dtype, const Dims& shape, const MemoryPool& pool) const {
  require_device("pool", pool.backend().device, device());
  return allocate_from(*this, dtype, shape, pool.shared_backend());
}

void Stream::copy(const TensorView& destination, const TensorView& source) const {
  require_pinned("destination", *this, destination);
  require_pinned("source", *this, source);
  enqueue_copy(*this, destination, source);
}

void Stream::copy_blocking(const TensorView& destination, const TensorView& source) const {
  require_not_capturing("copy_blocking", *this);
  enqueue_copy(*this, destination, source);
  synchronize();
}

void Stream::fill(const TensorView& destination, double value) const {
  require(reinterpret_cast<uintptr_t>(destination.data) % byte_size(destination.dtype, 1) == 0,
          "destination: expected an address aligned for ", destination.dtype, ", got ",
          destination.data);
  enqueue_fill(*this, destination, fill_pattern(destination.dtype, value));
}

void Stream::fill_bytes(const TensorView& destination, uint8_t byte) const {
  enqueue_fill(*this, destination, fill_pattern(DType::U8, byte));
}

void Stream::submit(std::span<const TensorView> operands,
                    const std::function<void()>& enqueue) const {
  for (const TensorView& operand : operands) {
    if (!operand.device.is_host()) require_device("operands", operand.device, device());
  }
  backend().submit(operands, enqueue);
}

Event Stream::record(const EventOptions& options) const {
  auto event = backend().record(options);
  event->captured = is_capturing();
  event->faults = &backend().context().faults();
  event->stream = native_handle();
  return Event(std::move(event));
}

void Stream::wait(const Event& event) const {
  // A CUDA stream can wait for an event of any CUDA device.
  if (device().is_host() || event.backend().device.is_host()) {
    require_device("event", event.backend().device, device());
  }
  backend().wait(event.backend());
}

void Stream::wait_for_users(const TensorView& view) const {
  require_device("view", view.device, device());
  backend().wait_for_users(view.owner);
}

void Stream::synchronize() const {
  require_not_capturing("synchronize", *this);
  backend().synchronize();
  backend().context().faults().raise(native_handle());
}

std::shared_ptr<Owner> Stream::lend(std::shared_ptr<Owner> owner, Reuse reuse) const {
  return backend().lend(std::move(owner), reuse);
}

Graph Stream::capture(const std::function<void()>& body, const CaptureOptions& options) const {
  Capture capture = begin_capture(options);
  body();
  return capture.finish();
}

Capture Stream::begin_capture(const CaptureOptions& options) const {
  require_not_capturing("a second capture", *this);
  auto capture = backend().begin_capture(options.mode);
  if (options.mode != CaptureMode::Relaxed) capture->thread = std::this_thread::get_id();
  return Capture(std::move(capture));
}

bool Stream::is_capturing() const { return backend().is_capturing(); }

void Stream::share_workspace(const Stream& owner) const {
  require_device("owner", owner.device(), device());
  if (!is_capturing()) {
    fail(ErrorCode::InvalidCapture, "share_workspace: expected a stream that is capturing");
  }
  backend().share_workspace(owner.backend());
}

bool Stream::operator==(const Stream& other) const {
  return native_handle() == other.native_handle() && device() == other.device();
}

bool Event::is_done() const {
  require_observable(backend());
  return backend().is_done();
}

void Event::synchronize() const {
  require_observable(backend());
  backend().synchronize();
  backend().faults->raise(backend().stream);
}

double Event::seconds_since(const Event& start) const {
  require_device("start", start.backend().device, backend().device);
  require(backend().timing && start.backend().timing,
          "event: expected two events recorded with timing, got one without");
  require(is_done() && start.is_done(), "event: expected both to be done; call synchronize first");
  return backend().seconds_since(start.backend());
}

}  // namespace sluice
