#include "runtime/cuda/module.hpp"

#include <array>
#include <cstring>

#include "core/fail.hpp"
#include "formats/mapped_file.hpp"
#include "runtime/cuda/stream.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice {
namespace {

constexpr std::string_view kElfMagic = "\177ELF";
constexpr std::string_view kFatbinMagic = "\x50\xED\x55\xBA";

void require_range(std::string_view image, uint64_t offset, uint64_t size) {
  if (offset > image.size() || size > image.size() - offset) {
    fail(ErrorCode::InvalidFile, "binary: expected ", size, " bytes at offset ", offset,
         ", got an image that ends at ", image.size());
  }
}

template <class T>
uint64_t field(std::string_view image, uint64_t offset) {
  require_range(image, offset, sizeof(T));
  T value;
  std::memcpy(&value, image.data() + offset, sizeof(T));
  return value;
}

/// A table of ELF's, given where the header keeps its offset and its entry size and count.
void require_table(std::string_view image, uint64_t offset_at, uint64_t shape_at) {
  require_range(image, field<uint64_t>(image, offset_at),
                field<uint16_t>(image, shape_at) * field<uint16_t>(image, shape_at + 2));
}

cuda::ContextState& cuda_context(const Context& context) {
  if (context.device().is_host()) {
    fail(ErrorCode::Unsupported,
         "module: expected a CUDA context, got the host, which runs plans but no kernels");
  }
  return static_cast<cuda::ContextState&>(context.backend());
}

void check_found(CUresult status, const char* call, const char* kind, const std::string& name) {
  if (status == CUDA_ERROR_NOT_FOUND) {
    fail(ErrorCode::MissingKernel, "the module has no ", kind, " '", name,
         "': declare it extern \"C\", or list it in the source's instantiations");
  }
  cuda::check(status, call);
}

/// Lifts the limits that a kernel has to opt out of, and reads those that remain.
FunctionProperties prepare(CUfunction function, const DeviceProperties& device) {
  const auto attribute = [&](CUfunction_attribute which) {
    int value = 0;
    SLUICE_CU(cuFuncGetAttribute, &value, which, function);
    return value;
  };
  const int fixed = attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  const int dynamic = device.shared_bytes_per_block - fixed;
  SLUICE_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic);
  if (device.compute_capability >= 90) {
    SLUICE_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  }
  return {.parameter_sizes = cuda::parameter_sizes(function),
          .max_threads = attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
          .registers = attribute(CU_FUNC_ATTRIBUTE_NUM_REGS),
          .local_bytes = attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES),
          .static_shared_bytes = fixed,
          .max_dynamic_shared_bytes = dynamic};
}

}  // namespace

void cuda::require_whole_image(std::string_view image) {
  if (image.starts_with(kElfMagic)) {
    // The tables of segments and sections come last in a cubin.
    require_table(image, 32, 54);
    require_table(image, 40, 58);
  } else if (image.starts_with(kFatbinMagic)) {
    require_range(image, field<uint16_t>(image, 6), field<uint64_t>(image, 8));
  } else if (image.find(".version") == std::string_view::npos) {
    fail(ErrorCode::InvalidFile, "binary: expected a cubin, a fatbin or PTX, got ", image.size(),
         " bytes of something else");
  }
}

Binary Binary::read(const std::filesystem::path& path) {
  return {.image = std::string(MappedFile(path).bytes())};
}

std::vector<size_t> cuda::parameter_sizes(CUfunction function) {
  // The driver has no count: it refuses the first index past the end.
  for (std::vector<size_t> sizes;;) {
    size_t offset = 0;
    size_t size = 0;
    const CUresult status =
        cuda::driver().cuFuncGetParamInfo(function, sizes.size(), &offset, &size);
    if (status == CUDA_ERROR_INVALID_VALUE) return sizes;
    cuda::check(status, "cuFuncGetParamInfo");
    sizes.push_back(size);
  }
}

detail::ModuleState::ModuleState(cuda::ContextState& context, const Binary& binary)
    : context_(context), symbols_(binary.symbols), code_(std::make_shared<Code>(context.raw())) {
  cuda::require_whole_image(binary.image);
  const cuda::Housekeeping scope(context.raw());
  std::array<char, 4096> log{};
  std::array options{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void*, 2> values{log.data(), reinterpret_cast<void*>(log.size() - 1)};
  const CUresult status = cuda::driver().cuModuleLoadDataEx(
      code_->out(), binary.image.c_str(), options.size(), options.data(), values.data());
  switch (status) {
    case CUDA_ERROR_INVALID_PTX:
      fail(ErrorCode::CompileFailed, "binary: the driver could not compile the PTX\n", log.data());
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_INVALID_SOURCE:
      fail(ErrorCode::InvalidFile, "binary: expected a cubin, a fatbin or PTX, got an image that ",
           "the driver refuses\n", log.data());
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
      fail(ErrorCode::Unsupported, "binary: expected code for ",
           context.properties().architecture(), ", got code for another architecture");
    default: cuda::check(status, "cuModuleLoadDataEx");
  }
}

detail::ModuleState::~ModuleState() {
  cuda::ReleaseQueue& releases = context_.releases();
  auto unload = [&releases, code = std::move(code_)](void* /*unused*/) mutable {
    releases.add_blocking(std::move(code));
  };
  const cuda::ReleaseQueue::Payload payload(nullptr, std::move(unload));
  for (const auto& stream : users_.streams()) releases.add_after(stream, payload);
}

const char* detail::ModuleState::symbol(const std::string& name) const {
  const auto found = symbols_.find(name);
  return (found != symbols_.end() ? found->second : name).c_str();
}

bool detail::ModuleState::orders_release_after(StreamBackend& stream) {
  if (!users_.contains(stream)) users_.insert(stream);
  return true;
}

Module::Module(const Context& context, const Binary& binary)
    : Handle(std::make_shared<detail::ModuleState>(cuda_context(context), binary)) {}

Function Module::function(const std::string& name) const {
  cuda::ContextState& context = backend().context();
  const cuda::Housekeeping scope(context.raw());
  CUfunction raw = nullptr;
  check_found(cuda::driver().cuModuleGetFunction(&raw, backend().raw(), backend().symbol(name)),
              "cuModuleGetFunction", "kernel", name);
  return Function(std::make_shared<detail::FunctionState>(detail::FunctionState{
      context, shared_backend(), raw, name, prepare(raw, context.properties())}));
}

TensorView Module::variable(const std::string& name) const {
  const cuda::Housekeeping scope(backend().context().raw());
  CUdeviceptr address = 0;
  size_t bytes = 0;
  check_found(
      cuda::driver().cuModuleGetGlobal(&address, &bytes, backend().raw(), backend().symbol(name)),
      "cuModuleGetGlobal", "variable", name);
  return TensorView::contiguous(reinterpret_cast<void*>(address), DType::U8,
                                {static_cast<int64_t>(bytes)}, backend().context().device(),
                                shared_backend());
}

}  // namespace sluice
