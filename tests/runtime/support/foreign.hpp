#pragma once

// What another library does with the driver, behind Sluice's back.

#include <functional>

#include "runtime/cuda/stream.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice::test {

inline CUcontext raw_context(const Context& context) {
  return static_cast<cuda::ContextState&>(context.backend()).raw();
}

class ForeignStream {
 public:
  explicit ForeignStream(const Context& context) : stream_(raw_context(context)) {
    const cuda::CurrentContext scope(raw_context(context));
    SLUICE_CU(cuStreamCreateWithPriority, stream_.out(), CU_STREAM_NON_BLOCKING, 0);
  }
  [[nodiscard]] CUstream handle() const { return stream_.get(); }

 private:
  cuda::Unique<CUstream, &cuda::Driver::cuStreamDestroy> stream_;
};

/// As PyTorch does it: in the global mode, keeping only the instance.
class ForeignGraph {
 public:
  ForeignGraph(const Stream& stream, const std::function<void()>& body)
      : context_(raw_context(stream.context())), instance_(context_) {
    const cuda::CurrentContext scope(context_);
    auto* const handle = static_cast<CUstream>(stream.native_handle());
    cuda::Unique<CUgraph, &cuda::Driver::cuGraphDestroy> graph(context_);
    SLUICE_CU(cuStreamBeginCapture, handle, CU_STREAM_CAPTURE_MODE_GLOBAL);
    try {
      body();
    } catch (...) {
      cuda::driver().cuStreamEndCapture(handle, graph.out());
      throw;
    }
    SLUICE_CU(cuStreamEndCapture, handle, graph.out());
    SLUICE_CU(cuGraphInstantiateWithFlags, instance_.out(), graph.get(), 0);
  }

  void launch(const Stream& stream) const {
    const cuda::CurrentContext scope(context_);
    SLUICE_CU(cuGraphLaunch, instance_.get(), static_cast<CUstream>(stream.native_handle()));
  }

 private:
  CUcontext context_;
  cuda::Unique<CUgraphExec, &cuda::Driver::cuGraphExecDestroy> instance_;
};

/// The same memory under an owner that Sluice knows nothing about, which reports its release.
inline TensorView as_foreign(TensorView view, std::function<void()> on_release) {
  view.owner = make_owner(std::shared_ptr<void>(
      nullptr, [memory = view.owner, report = std::move(on_release)](void*) { report(); }));
  return view;
}

}  // namespace sluice::test
