#include <bit>

#include "collectives/nccl_api.hpp"
#include "collectives/transport.hpp"
#include "core/fail.hpp"
#include "runtime/cuda/submission.hpp"

namespace sluice::collectives {
namespace {

using nccl::Api;

void check(int status, const char* action) {
  if (status == nccl::kSuccess) return;
  const bool misuse = status == nccl::kInvalidArgument || status == nccl::kInvalidUsage;
  const std::string_view cause = Api::get().last_error(nullptr);
  fail(misuse ? ErrorCode::InvalidArgument : ErrorCode::Driver, "NCCL could not ", action, ": ",
       Api::get().status_text(status), cause.empty() ? "" : ": ", cause);
}

int reduced_type(DType dtype) {
  switch (dtype) {
    case DType::BF16: return nccl::kBF16;
    case DType::F16: return nccl::kF16;
    case DType::F32: return nccl::kF32;
    case DType::I32: return nccl::kI32;
    default: return nccl::kI64;
  }
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(cuda::ContextState& context, const CommunicatorOptions& options)
      : context_(context), ranks_(options.ranks) {
    const cuda::Housekeeping scope(context.raw());
    void* handle = nullptr;
    check(api_.connect(&handle, ranks_, std::bit_cast<nccl::UniqueId>(options.id), options.rank),
          "connect");
    communicator_.reset(handle, [raw = context.raw()](void* communicator) {
      const cuda::Housekeeping destroying(raw);
      Api::get().destroy(communicator);
    });
  }

  // Work and graphs have let go, but destroying it may wait for the device.
  ~NcclTransport() override { context_.releases().add_blocking(std::move(communicator_)); }

  void enqueue(const Stream& stream, const Collective& collective) override {
    cuda::Submission submission(cuda::StreamState::of(stream));
    submission.use(shared_from_this());
    submission.use(collective.input.owner);
    submission.use(collective.output.owner);
    check(start(stream.native_handle(), collective), "enqueue");
  }

 private:
  int start(void* stream, const Collective& collective) const {
    const auto& [pattern, output, input, reduction] = collective;
    if (pattern == Pattern::AllToAll) return exchange(stream, output, input);
    if (pattern == Pattern::AllGather) {
      return api_.all_gather(input.data, output.data, input.size_bytes(), nccl::kU8,
                             communicator_.get(), stream);
    }
    constexpr std::array kReductions = {nccl::kSum, nccl::kMax, nccl::kMin};
    const auto reduce = pattern == Pattern::AllReduce ? api_.all_reduce : api_.reduce_scatter;
    return reduce(input.data, output.data, output.size(), reduced_type(input.dtype),
                  kReductions[static_cast<int>(reduction)], communicator_.get(), stream);
  }

  /// By sends and receives, as NCCL has a call of its own only from 2.28.
  int exchange(void* stream, const TensorView& output, const TensorView& input) const {
    const int64_t bytes = input.size_bytes() / ranks_;
    int status = api_.begin_group();
    if (status != nccl::kSuccess) return status;
    for (int peer = 0; peer < ranks_ && status == nccl::kSuccess; ++peer) {
      status = api_.send(static_cast<const std::byte*>(input.data) + peer * bytes, bytes, nccl::kU8,
                         peer, communicator_.get(), stream);
      if (status != nccl::kSuccess) break;
      status = api_.receive(static_cast<std::byte*>(output.data) + peer * bytes, bytes, nccl::kU8,
                            peer, communicator_.get(), stream);
    }
    const int ended = api_.end_group();
    return status != nccl::kSuccess ? status : ended;
  }

  const Api& api_ = Api::get();
  cuda::ContextState& context_;
  int ranks_;
  std::shared_ptr<void> communicator_;
};

cuda::ContextState& state_of(const Context& context) {
  return static_cast<cuda::ContextState&>(context.backend());
}

}  // namespace

CommunicatorId create_nccl_id(const Context& context) {
  const cuda::Housekeeping scope(state_of(context).raw());
  nccl::UniqueId id{};
  check(Api::get().create_id(&id), "create an id");
  return std::bit_cast<CommunicatorId>(id);
}

std::shared_ptr<Transport> connect_nccl(const Context& context,
                                        const CommunicatorOptions& options) {
  return std::make_shared<NcclTransport>(state_of(context), options);
}

}  // namespace sluice::collectives
