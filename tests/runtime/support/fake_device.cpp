#include "runtime/support/fake_device.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace sluice::test::fake {
namespace {

using cuda::Driver;

constexpr CUresult kOk = CUDA_SUCCESS;

template <class T, class Value>
CUresult give(T* result, const Value& value) {
  if (result != nullptr) *result = static_cast<T>(value);
  return kOk;
}

std::shared_ptr<Queue> new_queue(int priority) {
  auto queue = device().queues.emplace_back(std::make_shared<Queue>());
  queue->context = this_thread().context;
  queue->priority = std::clamp(priority, -5, 0);
  return queue;
}

std::shared_ptr<Queue> queue_of(CUstream stream) {
  if (stream != nullptr) return device().get<Queue>(stream);
  auto& legacy = device().legacy_queues[this_thread().context];
  return legacy ? legacy : legacy = new_queue(0);
}

CUresult enqueue(CUstream stream, Work work) {
  const auto queue = queue_of(stream);
  const auto capture = queue->capture.lock();
  if (!capture) {
    queue->waiting.push_back(std::move(work));
    return kOk;
  }
  if (!capture->valid) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  auto& nodes = device().get<Graph>(capture->graph)->nodes;
  nodes.push_back(std::move(work));
  capture->last_node = reinterpret_cast<CUgraphNode>(nodes.size());
  return kOk;
}

/// Allocations and frees take effect at once on an idle stream.
CUresult set_usable(CUstream stream, Block& block, bool usable) {
  const auto queue = queue_of(stream);
  if (!queue->capture.expired()) device().violations.emplace_back("a captured allocation or free");
  if (!queue->waiting.empty()) return enqueue(stream, [&block, usable] { block.usable = usable; });
  block.usable = usable;
  return kOk;
}

Block& new_block(size_t size, std::shared_ptr<Pool> pool) {
  void* memory = std::aligned_alloc(256, (size + 255) / 256 * 256);
  return device().blocks[reinterpret_cast<uintptr_t>(memory)] = {
             {memory, std::free},
             size,
             static_cast<int>(reinterpret_cast<uintptr_t>(this_thread().context)),
             std::move(pool)};
}

Block& give_back(uintptr_t address) {
  Block& block = device().blocks.at(address);
  if (std::exchange(block.given_back, true)) device().violations.emplace_back("a double free");
  return block;
}

CUresult invalidate(Capture& capture) {
  capture.valid = false;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult finish(Queue& queue) {
  if (const auto capture = queue.capture.lock()) return invalidate(*capture);
  queue.run_until(queue.end());
  for (const auto& [handle, object] : device().objects) {
    if (auto* pool = dynamic_cast<Pool*>(object.first.get())) {
      pool->reserved = std::max(pool->used, std::min(pool->reserved, pool->threshold));
    }
  }
  return kOk;
}

template <class Element>
CUresult set_rows(CUdeviceptr start, size_t pitch, Element value, size_t width, size_t height,
                  CUstream stream) {
  if (start % sizeof(Element) != 0 || pitch % sizeof(Element) != 0) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, [=] {
    for (size_t row = 0; row < height; ++row) {
      auto* first = reinterpret_cast<Element*>(start + row * pitch);
      device().touch(first, width * sizeof(Element));
      std::fill_n(first, width, value);
    }
  });
}

template <class Element>
CUresult set_run(CUdeviceptr start, Element value, size_t count, CUstream stream) {
  return set_rows(start, 0, value, count, 1, stream);
}

void copy_run(CUdeviceptr destination, CUdeviceptr source, size_t bytes) {
  device().touch(reinterpret_cast<void*>(destination), bytes);
  device().touch(reinterpret_cast<void*>(source), bytes);
  std::memcpy(reinterpret_cast<void*>(destination), reinterpret_cast<void*>(source), bytes);
}

Work kernel_work(CUfunction handle, int64_t threads, void** arguments) {
  const Function function = *reinterpret_cast<Function*>(handle);
  std::vector<std::vector<char>> values;
  for (const size_t size : function.kernel->parameter_sizes) {
    const char* first = static_cast<const char*>(arguments[values.size()]);
    values.emplace_back(first, first + size);
  }
  return [function, threads, values]() mutable {
    device().get<Object>(function.module);
    std::vector<void*> pointers(values.size());
    std::ranges::transform(values, pointers.begin(), [](auto& value) { return value.data(); });
    function.kernel->run(threads, pointers.data());
  };
}

CUstreamCaptureStatus status_of(const std::shared_ptr<Capture>& capture) {
  if (!capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return capture->valid ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_INVALIDATED;
}

constexpr auto kDestroy = [](auto handle) { return device().destroy(handle); };

void add_device_calls(Driver& table) {
  table.cuGetErrorName = [](CUresult, const char** name) { return give(name, "FAKE_ERROR"); };
  table.cuGetErrorString = [](CUresult, const char** text) { return give(text, "as planned"); };
  table.cuDriverGetVersion = [](int* version) { return give(version, 13010); };
  table.cuDeviceGetCount = [](int* count) { return give(count, device().ordinal + 2); };
  table.cuDeviceGet = [](CUdevice* result, int ordinal) { return give(result, ordinal); };
  table.cuDeviceGetName = [](char* name, int size, CUdevice) {
    std::strncpy(name, "Fake GPU", size);
    return kOk;
  };
  table.cuDeviceTotalMem = [](size_t* size, CUdevice) { return give(size, Device::kMemoryBytes); };
  table.cuDeviceGetAttribute = [](int* value, CUdevice_attribute which, CUdevice) {
    const std::map<CUdevice_attribute, int> attributes{
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device().compute_capability / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device().compute_capability % 10},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 << 10},
        {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20}};
    return give(value, attributes.contains(which) ? attributes.at(which) : 0);
  };
  table.cuDevicePrimaryCtxRetain = [](CUcontext* context, CUdevice ordinal) {
    ++device().retained_contexts;
    return give(context, reinterpret_cast<CUcontext>(static_cast<uintptr_t>(ordinal)));
  };
  table.cuDevicePrimaryCtxRelease = [](CUdevice) {
    --device().retained_contexts;
    return kOk;
  };
  table.cuCtxGetCurrent = [](CUcontext* context) { return give(context, this_thread().context); };
  table.cuCtxSetCurrent = [](CUcontext context) { return give(&this_thread().context, context); };
  table.cuCtxSynchronize = [] {
    for (const auto& queue : device().queues) {
      if (const CUresult status = finish(*queue); status != kOk) return status;
    }
    return kOk;
  };
  table.cuProfilerStart = [] { return give(&device().profiling, true); };
  table.cuProfilerStop = [] { return give(&device().profiling, false); };
}

void add_stream_calls(Driver& table) {
  table.cuStreamCreateWithPriority = [](CUstream* stream, unsigned, int priority) {
    return give(stream, device().create<CUstream>(new_queue(priority), "stream"));
  };
  table.cuStreamDestroy = kDestroy;
  table.cuStreamGetCtx = [](CUstream stream, CUcontext* context) {
    return give(context, queue_of(stream)->context);
  };
  table.cuStreamGetPriority = [](CUstream stream, int* priority) {
    return give(priority, queue_of(stream)->priority);
  };
  table.cuStreamQuery = [](CUstream stream) {
    return queue_of(stream)->waiting.empty() ? kOk : CUDA_ERROR_NOT_READY;
  };
  table.cuStreamSynchronize = [](CUstream stream) { return finish(*queue_of(stream)); };
  table.cuStreamWaitEvent = [](CUstream stream, CUevent event, unsigned flags) {
    const Mark mark = *device().get<Mark>(event);
    const auto queue = queue_of(stream);
    if (!mark.capture.expired()) return give(&queue->capture, mark.capture);
    if (!queue->capture.expired() && flags != CU_EVENT_WAIT_EXTERNAL) {
      return invalidate(*queue->capture.lock());
    }
    return enqueue(stream, [mark] { mark.wait(); });
  };
  table.cuEventCreate = [](CUevent* event, unsigned) {
    return give(event, device().create<CUevent>(std::make_shared<Mark>(), "event"));
  };
  table.cuEventDestroy = kDestroy;
  table.cuEventRecord = [](CUevent event, CUstream stream) {
    Mark& mark = *device().get<Mark>(event);
    mark.queue = queue_of(stream);
    mark.position = mark.queue->end();
    return give(&mark.capture, mark.queue->capture);
  };
  table.cuEventRecordWithFlags = [](CUevent event, CUstream stream, unsigned /*external*/) {
    const auto capture = queue_of(stream)->capture.lock();
    device().get<Graph>(capture->graph)->marks.push_back(device().get<Mark>(event));
    return kOk;
  };
  table.cuEventQuery = [](CUevent event) {
    const auto mark = device().get<Mark>(event);
    if (const auto capture = mark->capture.lock()) return invalidate(*capture);
    return mark->is_done() ? kOk : CUDA_ERROR_NOT_READY;
  };
  table.cuEventSynchronize = [](CUevent event) {
    device().get<Mark>(event)->wait();
    return kOk;
  };
  table.cuEventElapsedTime = [](float* milliseconds, CUevent start, CUevent end) {
    return give(milliseconds,
                device().get<Mark>(end)->position - device().get<Mark>(start)->position);
  };
}

void add_memory_calls(Driver& table) {
  table.cuMemGetInfo = [](size_t* free, size_t* total) {
    *total = Device::kMemoryBytes;
    return give(free, *total - device().used_bytes);
  };
  table.cuMemPoolCreate = [](CUmemoryPool* pool, const CUmemPoolProps*) {
    return give(pool, device().create<CUmemoryPool>(std::make_shared<Pool>(), "pool"));
  };
  table.cuMemPoolDestroy = kDestroy;
  table.cuMemPoolSetAttribute = [](CUmemoryPool pool, CUmemPool_attribute, void* value) {
    return give(&device().get<Pool>(pool)->threshold, *static_cast<cuuint64_t*>(value));
  };
  table.cuMemPoolGetAttribute = [](CUmemoryPool handle, CUmemPool_attribute which, void* value) {
    const auto pool = device().get<Pool>(handle);
    auto* result = static_cast<cuuint64_t*>(value);
    if (which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT) return give(result, pool->used);
    return give(result,
                which == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT ? pool->reserved : pool->peak);
  };
  table.cuMemPoolTrimTo = [](CUmemoryPool handle, size_t keep) {
    const auto pool = device().get<Pool>(handle);
    return give(&pool->reserved, std::max(pool->used, std::min<cuuint64_t>(pool->reserved, keep)));
  };
  table.cuMemAllocFromPoolAsync = [](CUdeviceptr* address, size_t size, CUmemoryPool handle,
                                     CUstream stream) {
    if (size > Device::kMemoryBytes - device().used_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    const auto pool = device().get<Pool>(handle);
    device().used_bytes += size;
    pool->used += size;
    pool->reserved = std::max(pool->reserved, pool->used);
    pool->peak = std::max(pool->peak, pool->used);
    Block& block = new_block(size, pool);
    *address = reinterpret_cast<CUdeviceptr>(block.memory.get());
    return set_usable(stream, block, true);
  };
  table.cuMemFreeAsync = [](CUdeviceptr address, CUstream stream) {
    Block& block = give_back(address);
    device().used_bytes -= block.size;
    block.pool->used -= block.size;
    return set_usable(stream, block, false);
  };
  table.cuMemHostAlloc = [](void** data, size_t size, unsigned) {
    Block& block = new_block(size, nullptr);
    block.usable = true;
    return give(data, block.memory.get());
  };
  table.cuMemFreeHost = [](void* data) {
    return give(&give_back(reinterpret_cast<uintptr_t>(data)).usable, false);
  };
  table.cuPointerGetAttributes = [](unsigned count, CUpointer_attribute* which, void** results,
                                    CUdeviceptr address) {
    const auto* found = device().block_at(address);
    for (unsigned i = 0; found != nullptr && i < count; ++i) {
      const auto& [start, block] = *found;
      if (which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        give(static_cast<int*>(results[i]), block.pool ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
      } else if (which[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
        give(static_cast<int*>(results[i]), block.ordinal);
      } else {
        give(static_cast<size_t*>(results[i]),
             which[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE ? block.size : start);
      }
    }
    return kOk;
  };
  table.cuMemcpyAsync = [](CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return enqueue(stream, [=] { copy_run(to, from, bytes); });
  };
  table.cuMemcpy2DAsync = [](const CUDA_MEMCPY2D* request, CUstream stream) {
    return enqueue(stream, [copy = *request] {
      for (size_t row = 0; row < copy.Height; ++row) {
        copy_run(copy.dstDevice + row * copy.dstPitch, copy.srcDevice + row * copy.srcPitch,
                 copy.WidthInBytes);
      }
    });
  };
  table.cuMemsetD8Async = set_run;
  table.cuMemsetD16Async = set_run;
  table.cuMemsetD32Async = set_run;
  table.cuMemsetD2D8Async = set_rows;
  table.cuMemsetD2D16Async = set_rows;
  table.cuMemsetD2D32Async = set_rows;
}

void add_kernel_calls(Driver& table) {
  static constexpr auto kLoad = [](CUmodule* module, auto...) {
    return give(module, device().create<CUmodule>(std::make_shared<Object>(), "module"));
  };
  table.cuModuleLoadData = kLoad;
  table.cuModuleLoadDataEx = kLoad;
  table.cuModuleUnload = kDestroy;
  table.cuModuleGetFunction = [](CUfunction* result, CUmodule module, const char* name) {
    static const Kernel builtin{{}, [](auto...) {}};
    const bool has_twin = device().kernels.contains(name);
    if (!has_twin && !std::string_view(name).starts_with("sluice_")) return CUDA_ERROR_NOT_FOUND;
    Function& function = device().functions[{module, name}];
    function = {has_twin ? &device().kernels.at(name) : &builtin, module};
    return give(result, reinterpret_cast<CUfunction>(&function));
  };
  table.cuFuncGetAttribute = [](int* value, CUfunction_attribute which, CUfunction) {
    if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return give(value, 1024);
    return give(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
  };
  table.cuFuncSetAttribute = [](auto...) { return kOk; };
  table.cuTensorMapEncodeTiled = [](auto...) { return kOk; };
  table.cuFuncGetParamInfo = [](CUfunction function, size_t index, size_t*, size_t* size) {
    const auto& sizes = reinterpret_cast<Function*>(function)->kernel->parameter_sizes;
    return index < sizes.size() ? give(size, sizes[index]) : CUDA_ERROR_INVALID_VALUE;
  };
  table.cuLaunchKernelEx = [](const CUlaunchConfig* config, CUfunction function, void** arguments,
                              void**) {
    return enqueue(config->hStream,
                   kernel_work(function, config->gridDimX * config->blockDimX, arguments));
  };
}

void add_graph_calls(Driver& table) {
  table.cuThreadExchangeStreamCaptureMode = [](CUstreamCaptureMode* mode) {
    std::swap(*mode, this_thread().mode);
    return kOk;
  };
  table.cuStreamBeginCapture = [](CUstream stream, CUstreamCaptureMode mode) {
    static cuuint64_t next_id = cuuint64_t{1} << 40;  // Apart from a real driver's.
    auto* const graph = device().create<CUgraph>(std::make_shared<Graph>(), "graph");
    return give(&queue_of(stream)->capture,
                device().captures.emplace_back(std::make_shared<Capture>(
                    Capture{next_id++, stream, mode, std::this_thread::get_id(), graph})));
  };
  table.cuStreamEndCapture = [](CUstream stream, CUgraph* graph) {
    const auto capture = queue_of(stream)->capture.lock();
    std::erase(device().captures, capture);
    if (capture->valid) return give(graph, capture->graph);
    device().destroy(capture->graph);
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  };
  table.cuStreamIsCapturing = [](CUstream stream, CUstreamCaptureStatus* status) {
    return give(status, status_of(queue_of(stream)->capture.lock()));
  };
  table.cuStreamGetCaptureInfo = [](CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                    CUgraph* graph, const CUgraphNode** nodes,
                                    const CUgraphEdgeData**, size_t* count) {
    const auto capture = queue_of(stream)->capture.lock();
    if (capture) {
      give(id, capture->id);
      give(graph, capture->graph);
      give(nodes, &capture->last_node);
      give(count, 1);
    }
    return give(status, status_of(capture));
  };
  table.cuGraphGetNodes = [](CUgraph graph, CUgraphNode*, size_t* count) {
    return give(count, device().get<Graph>(graph)->nodes.size());
  };
  table.cuGraphInstantiateWithFlags = [](CUgraphExec* instance, CUgraph graph, auto) {
    const auto copy = std::make_shared<Graph>(*device().get<Graph>(graph));
    return give(instance, device().create<CUgraphExec>(copy, "graph instance"));
  };
  table.cuGraphDestroy = kDestroy;
  table.cuGraphExecDestroy = kDestroy;
  table.cuGraphExecKernelNodeSetParams = [](CUgraphExec instance, CUgraphNode node,
                                            const CUDA_KERNEL_NODE_PARAMS* launch) {
    return give(
        &device().get<Graph>(instance)->nodes.at(reinterpret_cast<uintptr_t>(node) - 1),
        kernel_work(launch->func, launch->gridDimX * launch->blockDimX, launch->kernelParams));
  };
  table.cuGraphLaunch = [](CUgraphExec instance, CUstream stream) {
    const auto graph = device().get<Graph>(instance);
    enqueue(stream, [now = *graph] {
      now.wait_for_last_launch();
      for (const Work& node : now.nodes) node();
    });
    const auto queue = queue_of(stream);
    graph->wait_for_last_launch = [queue, end = queue->end()] { queue->run_until(end); };
    for (const auto& mark : graph->marks) {
      mark->queue = queue;
      mark->position = queue->end();
    }
    return kOk;
  };
  table.cuUserObjectCreate = [](CUuserObject* result, void* data, CUhostFn release, auto...) {
    const auto object = std::make_shared<UserObject>();
    object->on_release = [=] {
      this_thread().in_callback = true;
      release(data);
      this_thread().in_callback = false;
    };
    return give(result, device().create<CUuserObject>(object, "user object"));
  };
  table.cuUserObjectRelease = [](CUuserObject object, unsigned) { return kDestroy(object); };
  table.cuGraphRetainUserObject = [](CUgraph graph, CUuserObject object, auto...) {
    device().get<Graph>(graph)->attachments.push_back(device().get<UserObject>(object));
    return kDestroy(object);
  };
}

}  // namespace

Thread& this_thread() {
  thread_local Thread thread;
  return thread;
}

const Driver& calls() {
  static const Driver table = [] {
    Driver all;
    for (const auto add : {add_device_calls, add_stream_calls, add_memory_calls, add_kernel_calls,
                           add_graph_calls}) {
      add(all);
    }
    return all;
  }();
  return table;
}

}  // namespace sluice::test::fake
