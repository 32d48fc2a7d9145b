#include "jit/builtin.hpp"

#include <mutex>

#include "core/fail.hpp"
#include "jit/compiler_state.hpp"

namespace sluice {

struct LoadedModule : LoadedKernel {
  LoadedModule(cuda::ContextState& context, const BuiltinKernel& kernel, const Binary& binary)
      : module(context.raw()) {
    const cuda::Housekeeping scope(context.raw());
    SLUICE_CU(cuModuleLoadData, module.out(), binary.image.data());
    SLUICE_CU(cuModuleGetFunction, &function, module.get(), kernel.name.c_str());
    SLUICE_CU(cuFuncGetAttribute, &registers, CU_FUNC_ATTRIBUTE_NUM_REGS, function);
    if (kernel.wants_l1) return;
    int fixed = 0;
    SLUICE_CU(cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
    SLUICE_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              context.properties().shared_bytes_per_block - fixed);
    // Kernels can share an SM only if they agree on its shared-memory carveout.
    SLUICE_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
              CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
    if (context.properties().compute_capability < 90) return;
    SLUICE_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  }

  cuda::Unique<CUmodule, &cuda::Driver::cuModuleUnload> module;
};

namespace {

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

struct KernelSlot {
  KernelSlot(cuda::ContextState& context, BuiltinKernel kernel)
      : context(context), kernel(std::move(kernel)) {}

  const LoadedKernel& load(const Compilation& compilation) {
    const Binary& binary = compilation.get();
    // Its own lock, since a load that waits for one GPU must not hold up the ranks on the others.
    const std::lock_guard lock(mutex);
    if (loaded == nullptr) loaded = &module.emplace(context, kernel, binary);
    return *loaded;
  }

  cuda::ContextState& context;
  BuiltinKernel kernel;
  std::weak_ptr<const Compilation> pending;  ///< Guarded by the lock of all slots.
  std::mutex mutex;
  std::optional<LoadedModule> module;
  std::atomic<const LoadedKernel*> loaded = nullptr;
};

namespace {

std::atomic<void (*)(Source&)> edit_source = nullptr;

auto& kernel_slots() {
  using Slots = std::map<std::tuple<CUcontext, bool, std::string>, KernelSlot>;
  static auto* const slots = new std::pair<std::mutex, Slots>;
  return *slots;
}

}  // namespace

Source BuiltinKernel::source() const {
  // --minimal leaves out built-ins that no kernel uses, and NVRTC parses those under a lock.
  Source source{.name = name + ".cu",
                .text = text,
                .options = {"--device-as-default-execution-space", "--minimal"}};
  add_headers(text, source.headers);
  if (const auto edit = edit_source.load()) edit(source);
  return source;
}

void substitute_builtins(void (*edit)(Source& source)) { edit_source = edit; }

BuiltinKernel entry_kernel(std::string_view name, std::string_view header,
                           std::string_view arguments_type, std::string_view threads,
                           std::string_view body) {
  return {concat("sluice_", name),
          concat("#include \"", header, "\"\nusing namespace sluice::device;\n",
                 "extern \"C\" __global__ ",
                 threads.empty() ? "" : concat("__launch_bounds__(", threads, ")"),
                 "\nvoid sluice_", name, "(const __grid_constant__ ", arguments_type,
                 " arguments) {\n  ", body, ";\n}\n")};
}

void require_supported(const DeviceProperties& device) {
  if (device.compute_capability < 80) {
    fail(ErrorCode::Unsupported, "device: expected sm_80 or newer, got ", device.name, " (",
         device.architecture(), ")");
  }
  require(device.multiprocessors >= 1 && device.multiprocessors <= 4096,
          "device: expected 1 to 4096 multiprocessors, got ", device.multiprocessors);
}

void precompile_builtins(const std::vector<BuiltinKernel>& kernels,
                         const DeviceProperties& device) {
  require_supported(device);
  std::vector<Source> sources;
  sources.reserve(kernels.size());
  for (const BuiltinKernel& kernel : kernels) sources.push_back(kernel.source());
  compile_all(Compiler::shared(), sources, device.architecture());
}

KernelSet::KernelSet(cuda::ContextState& context, const std::vector<BuiltinKernel>& kernels) {
  const Compiler compiler = Compiler::shared();
  auto& [mutex, slots] = kernel_slots();
  entries_.resize(kernels.size());
  for (size_t index = kernels.size(); index-- > 0;) {
    const BuiltinKernel& kernel = kernels[index];
    std::unique_lock lock(mutex);
    KernelSlot& slot =
        slots.try_emplace({context.raw(), edit_source != nullptr, kernel.text}, context, kernel)
            .first->second;
    Entry& entry = entries_[index] = {&slot.loaded, &slot, slot.pending.lock()};
    if (slot.loaded != nullptr || entry.compilation) continue;
    lock.unlock();
    entry.compilation =
        start_compile(compiler, kernel.source(), context.properties().architecture());
    lock.lock();
    slot.pending = entry.compilation;
  }
  for (auto& [loaded, slot, compilation] : entries_) {
    if (compilation && !compiler.backend().background) compilation->wait();
  }
  load_compiled();
}

void KernelSet::load_compiled() const {
  for (const auto& [loaded, slot, compilation] : entries_) {
    if (*loaded == nullptr &&
        compilation->wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
      slot->load(*compilation);
    }
  }
}

const LoadedKernel& KernelSet::load(size_t index) const {
  return entries_[index].slot->load(*entries_[index].compilation);
}

void wait_for_kernels() {
  auto& [mutex, slots] = kernel_slots();
  std::unique_lock lock(mutex);
  for (auto& [key, slot] : slots) {  // An insertion leaves a map's iterators valid.
    const auto compilation = slot.pending.lock();
    lock.unlock();
    if (compilation) slot.load(*compilation);
    lock.lock();
  }
}

}  // namespace sluice
