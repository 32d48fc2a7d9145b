#include "collectives/nccl_api.hpp"

#include "runtime/library.hpp"

namespace sluice::nccl {

const Api& Api::get() {
  static const Api instance = [] {
    const Library library("libnccl.so.2", ErrorCode::MissingLibrary,
                          "NCCL was not found: install it or the nvidia-nccl-cu13 wheel, and set "
                          "SLUICE_CUDA_LIBRARY_DIR to its lib folder");
    Api api{};
    library.bind(api.status_text, "ncclGetErrorString");
    library.bind(api.last_error, "ncclGetLastError");
    library.bind(api.create_id, "ncclGetUniqueId");
    library.bind(api.connect, "ncclCommInitRank");
    library.bind(api.destroy, "ncclCommDestroy");
    library.bind(api.all_reduce, "ncclAllReduce");
    library.bind(api.all_gather, "ncclAllGather");
    library.bind(api.reduce_scatter, "ncclReduceScatter");
    library.bind(api.send, "ncclSend");
    library.bind(api.receive, "ncclRecv");
    library.bind(api.begin_group, "ncclGroupStart");
    library.bind(api.end_group, "ncclGroupEnd");
    return api;
  }();
  return instance;
}

}  // namespace sluice::nccl
