#include "fields.hpp"
#include "gil.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice::python {
namespace {

using Callback = nb::typed<nb::callable, nb::object()>;

uintptr_t handle_of(const Stream& stream) {
  return reinterpret_cast<uintptr_t>(stream.native_handle());
}

uintptr_t foreign_handle(nb::handle stream) {
  if (nb::hasattr(stream, "__cuda_stream__")) {
    return nb::cast<uintptr_t>(call(stream.attr("__cuda_stream__"))[1]);
  }
  if (nb::hasattr(stream, "cuda_stream")) return nb::cast<uintptr_t>(stream.attr("cuda_stream"));
  refuse("stream: expected an object with __cuda_stream__ or cuda_stream, got ", type_of(stream),
         "; Context.wrap_stream takes a bare handle");
}

/// The protocol does not say the device; PyTorch and CuPy each have an attribute for it.
int foreign_ordinal(nb::handle stream) {
  for (const char* attribute : {"device_index", "device_id"}) {
    int ordinal = -1;
    if (nb::try_cast(nb::getattr(stream, attribute, nb::none()), ordinal) && ordinal >= 0) {
      return ordinal;
    }
  }
  return 0;
}

Stream wrap(nb::handle stream, std::optional<int> ordinal) {
  if (nb::isinstance<Stream>(stream)) return nb::cast<Stream>(stream);
  auto* const handle = reinterpret_cast<void*>(foreign_handle(stream));
  const int device = ordinal ? *ordinal : foreign_ordinal(stream);
  const auto owner = python_owner(stream);
  const WithoutGil unlocked;
  return Context::cuda(device).wrap_stream(handle, owner);
}

template <auto kFill, class Value>
void fill_with(const Stream& self, const Tensor& destination, Value value) {
  const TensorView view = view_of(destination, "destination", &self);
  const WithoutGil unlocked(self.device());
  (self.*kFill)(view, value);
}

void def_memory_methods(nb::class_<Stream>& type) {
  type.def(
          "allocate",
          [](const Stream& self, DType dtype, const Shape& shape,
             const std::optional<MemoryPool>& pool) {
            return pool ? self.allocate(dtype, Dims(shape), *pool)
                        : self.allocate(dtype, Dims(shape));
          },
          "dtype"_a, "shape"_a, "pool"_a = nb::none(), Blocking(),
          "Uninitialised memory. It goes back when its views are gone and its work has ended.")
      .def(
          "copy",
          [](const Stream& self, const Tensor& destination, const Tensor& source) {
            const TensorView to = view_of(destination, "destination", &self);
            const TensorView from = view_of(source, "source", &self);
            const WithoutGil unlocked(self.device());
            self.copy(to, from);
          },
          "destination"_a, "source"_a,
          "Copies between tensors of one type and shape. Host memory must be pinned.")
      .def(
          "copy_blocking",
          [](const Stream& self, const Tensor& destination, const Tensor& source) {
            const std::array views{view_of(destination, "destination", &self),
                                   view_of(source, "source", &self)};
            const WithoutGil unlocked;
            self.copy_blocking(views[0], views[1]);
          },
          "destination"_a, "source"_a, "The same with any host memory; waits for the stream.")
      .def("fill", fill_with<&Stream::fill, double>, "destination"_a, "value"_a,
           "Floats are rounded to nearest; integers must fit.")
      .def("fill_bytes", fill_with<&Stream::fill_bytes, uint8_t>, "destination"_a, "byte"_a);
}

void def_capture_methods(nb::module_& module, nb::class_<Stream>& type) {
  def_enum<CaptureMode>(module, "CaptureMode", {"ThreadLocal", "Global", "Relaxed"});
  const Fields options(defaulted("mode", &CaptureOptions::mode));
  options.def(
      type, "capture",
      +[](const CaptureOptions& options, const Stream& self, const Callback& body) {
        Capture capture = self.begin_capture(options);
        call(body);
        const WithoutGil unlocked;
        return capture.finish();
      },
      "Records, without running it, what `body` enqueues on this stream.", "body"_a);
  options.def(
      type, "begin_capture",
      +[](const CaptureOptions& options, const Stream& self) {
        return self.begin_capture(options);
      },
      "The same in two steps. Use it in a `with` block, and call finish() inside.");
  type.def("is_capturing", &Stream::is_capturing)
      .def("share_workspace", &Stream::share_workspace, "owner"_a,
           "In a capture: plans captured from here on use the workspace of `owner`.");
}

}  // namespace

void bind_streams(nb::module_& module) {
  Fields(required("used_bytes", &PoolStatistics::used_bytes),
         required("reserved_bytes", &PoolStatistics::reserved_bytes),
         required("peak_used_bytes", &PoolStatistics::peak_used_bytes),
         required("peak_reserved_bytes", &PoolStatistics::peak_reserved_bytes))
      .def_class(module, "PoolStatistics", "Bytes in buffers, and bytes taken from the device.");

  nb::class_<MemoryPool>(module, "MemoryPool", "Memory handed out and taken back in stream order.")
      .def("set_release_threshold", &MemoryPool::set_release_threshold, "bytes"_a,
           "At each synchronisation the pool shrinks to this size, as far as its buffers allow.")
      .def("trim", &MemoryPool::trim, "keep_bytes"_a = 0, Blocking(), "Shrinks it now.")
      .def("statistics", &MemoryPool::statistics);

  nb::class_<PinnedBuffer>(module, "PinnedBuffer", "Page-locked host memory.")
      .def("view", &PinnedBuffer::view, nb::rv_policy::copy,
           "For copies and kernels. Do not touch the memory through this view.")
      .def(
          "wait_for",
          [](const PinnedBuffer& self) {
            std::ignore = self.wait_for_bytes();
            return self.view();
          },
          Blocking(), "Waits for the work that uses this buffer, then gives its memory.");

  nb::class_<Event>(module, "Event", "A point in a stream's work, made by Stream.record.")
      .def("is_done", &Event::is_done)
      .def("synchronize", &Event::synchronize, Blocking())
      .def("seconds_since", &Event::seconds_since, "start"_a,
           "The time from `start` to this event. Both need timing, and must be done.");

  nb::class_<Stream> type(module, "Stream", "An ordered queue of work on one context.");
  type.def_static("wrap", wrap, "stream"_a, nb::kw_only(), "ordinal"_a = nb::none(),
                  "Another library's stream, such as PyTorch's or CuPy's, which it keeps alive.")
      .def("context", &Stream::context)
      .def("device", &Stream::device)
      .def("priority", &Stream::priority)
      .def("native_handle", handle_of, "The driver's CUstream, for torch.cuda.ExternalStream.")
      .def("__cuda_stream__",
           [](const Stream& self) {
             if (self.device().is_host()) refuse("stream: expected one on CUDA, got the host's");
             return std::pair(0, handle_of(self));
           })
      .def(
          "submit",
          [](const Stream& self, const std::vector<Tensor>& operands, const Callback& enqueue) {
            self.submit(views_of(operands, "operands", &self), [&] { call(enqueue); });
          },
          "operands"_a, "enqueue"_a,
          "Calls `enqueue`, which gives this stream another library's work, and keeps `operands` "
          "alive for that work.")
      .def("wait", &Stream::wait, "event"_a, "Later work waits for the event. The host does not.")
      .def("wait_for_users", &Stream::wait_for_users, "view"_a, Blocking(),
           "Later work waits for all that other streams have been given to do with it.")
      .def("synchronize", &Stream::synchronize, Blocking())
      .def("__repr__", [](const Stream& self) {
        return join("<Stream ", self.native_handle(), " on ", self.device(), ">");
      });
  Fields(defaulted("timing", &EventOptions::timing))
      .def(
          type, "record",
          +[](const EventOptions& options, const Stream& self) { return self.record(options); });
  def_memory_methods(type);
  def_capture_methods(module, type);
  def_equality(type, handle_of);
}

}  // namespace sluice::python
