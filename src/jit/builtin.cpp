#include "jit/builtin.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <thread>

#include "core/fail.hpp"
#include "runtime/cuda/stream.hpp"

namespace sluice {
namespace {

struct LoadedModule {
  LoadedModule(cuda::ContextState& context, const BuiltinKernel& kernel, const Binary& binary)
      : module(context.raw()) {
    const cuda::Housekeeping scope(context.raw());
    SLUICE_CU(cuModuleLoadData, module.out(), binary.image.data());
    SLUICE_CU(cuModuleGetFunction, &function, module.get(), kernel.name.c_str());
    if (kernel.wants_l1) return;
    int fixed = 0;
    SLUICE_CU(cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
    SLUICE_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              context.properties().shared_bytes_per_block - fixed);
    // Kernels can share a multiprocessor only if they agree on how much of it is shared memory.
    SLUICE_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
              CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
  }

  cuda::Unique<CUmodule, &cuda::Driver::cuModuleUnload> module;
  CUfunction function = nullptr;
};

/// Only those that are included, so that a change in one kernel leaves the others in the cache.
void add_headers(std::string_view text, std::map<std::string, std::string>& headers) {
  constexpr std::string_view kInclude = "#include \"";
  for (size_t at = text.find(kInclude); at != text.npos; at = text.find(kInclude, at)) {
    at += kInclude.size();
    const std::string name(text.substr(at, text.find('"', at) - at));
    const std::string& header = embedded_headers().at(name);
    if (headers.try_emplace(name, header).second) add_headers(header, headers);
  }
}

}  // namespace

Source BuiltinKernel::source() const {
  Source source{
      .name = name + ".cu", .text = text, .options = {"--device-as-default-execution-space"}};
  add_headers(text, source.headers);
  return source;
}

std::vector<Binary> compile_all(const Compiler& compiler, const std::vector<Source>& sources,
                                const std::string& architecture) {
  std::vector<Binary> binaries(sources.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < sources.size(); index = next++) {
      binaries[index] = compiler.compile(sources[index], architecture);
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 <
         std::min<size_t>(sources.size(), std::thread::hardware_concurrency())) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (auto& helper : helpers) helper.get();
  return binaries;
}

void require_supported(const DeviceProperties& device) {
  if (device.compute_capability < 80) {
    fail(ErrorCode::Unsupported, "device: expected sm_80 or newer, got ", device.name, " (",
         device.architecture(), ")");
  }
  require(device.multiprocessors >= 1 && device.multiprocessors <= 4096,
          "device: expected 1 to 4096 multiprocessors, got ", device.multiprocessors);
}

void precompile_builtins(std::initializer_list<std::vector<BuiltinKernel>> lists,
                         const DeviceProperties& device) {
  require_supported(device);
  std::vector<Source> sources;
  for (const auto& kernels : lists) {
    for (const BuiltinKernel& kernel : kernels) sources.push_back(kernel.source());
  }
  compile_all(Compiler::shared(), sources, device.architecture());
}

std::vector<CUfunction> load_builtins(cuda::ContextState& context,
                                      const std::vector<BuiltinKernel>& kernels) {
  static auto* const mutex = new std::mutex;
  static auto* const loaded = new std::map<std::pair<CUcontext, std::string>, LoadedModule>;
  std::unique_lock lock(*mutex);

  std::vector<Source> missing;
  std::vector<const BuiltinKernel*> wanted;
  for (const BuiltinKernel& kernel : kernels) {
    const auto same = [&](const Source& source) { return source.text == kernel.text; };
    if (loaded->contains({context.raw(), kernel.text}) ||
        std::any_of(missing.begin(), missing.end(), same))
      continue;
    missing.push_back(kernel.source());
    wanted.push_back(&kernel);
  }
  lock.unlock();  // Another thread's plan should not wait for this one's compiler.
  const auto binaries =
      compile_all(Compiler::shared(), missing, context.properties().architecture());
  lock.lock();
  for (size_t index = 0; index < missing.size(); ++index) {
    loaded->try_emplace({context.raw(), missing[index].text}, context, *wanted[index],
                        binaries[index]);
  }

  std::vector<CUfunction> functions;
  functions.reserve(kernels.size());
  for (const BuiltinKernel& kernel : kernels) {
    functions.push_back(loaded->at({context.raw(), kernel.text}).function);
  }
  return functions;
}

KernelSet::KernelSet(cuda::ContextState& context, const std::vector<BuiltinKernel>& kernels) {
  for (CUfunction function : load_builtins(context, kernels)) {
    const cuda::CurrentContext scope(context.raw());
    LoadedKernel& kernel = kernels_.emplace_back(LoadedKernel{function});
    SLUICE_CU(cuFuncGetAttribute, &kernel.registers, CU_FUNC_ATTRIBUTE_NUM_REGS, function);
  }
}

CUfunction load_builtin(const Stream& stream, const BuiltinKernel& kernel) {
  if (stream.device().is_host()) return nullptr;
  cuda::ContextState& context = cuda::StreamState::of(stream).state();
  require_supported(context.properties());
  return load_builtins(context, {kernel}).front();
}

}  // namespace sluice
