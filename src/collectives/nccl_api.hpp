#pragma once

// The part of NCCL's C interface that we use. Its own header comes only with the whole library,
// which building should not need; a test compares the two where that header is installed.

#include <cstddef>

#include "runtime/library.hpp"

namespace sluice::nccl {

struct UniqueId {
  char bytes[128];
};

constexpr int kSuccess = 0;
constexpr int kInvalidArgument = 4;
constexpr int kInvalidUsage = 5;

constexpr int kSum = 0;
constexpr int kMax = 2;
constexpr int kMin = 3;

constexpr int kU8 = 1;
constexpr int kI32 = 2;
constexpr int kI64 = 4;
constexpr int kF16 = 6;
constexpr int kF32 = 7;
constexpr int kBF16 = 9;

/// Loaded on first use. Throws MissingLibrary.
struct Api {
  static const Api& get() {
    static const auto* const instance = new Api;
    return *instance;
  }

  const Library library{"libnccl.so.2", ErrorCode::MissingLibrary,
                        "NCCL was not found: install it or the nvidia-nccl-cu13 wheel, and set "
                        "SLUICE_CUDA_LIBRARY_DIR to its lib folder"};
  const char* (*status_text)(int status) = library["ncclGetErrorString"];
  const char* (*last_error)(void* communicator) = library["ncclGetLastError"];
  int (*create_id)(UniqueId*) = library["ncclGetUniqueId"];
  int (*connect)(void** communicator, int ranks, UniqueId, int rank) = library["ncclCommInitRank"];
  int (*destroy)(void* communicator) = library["ncclCommDestroy"];
  int (*all_reduce)(const void* input, void* output, size_t count, int type, int reduction,
                    void* communicator, void* stream) = library["ncclAllReduce"];
  int (*all_gather)(const void* input, void* output, size_t input_count, int type,
                    void* communicator, void* stream) = library["ncclAllGather"];
  int (*reduce_scatter)(const void* input, void* output, size_t output_count, int type,
                        int reduction, void* communicator,
                        void* stream) = library["ncclReduceScatter"];
  int (*send)(const void* input, size_t count, int type, int peer, void* communicator,
              void* stream) = library["ncclSend"];
  int (*receive)(void* output, size_t count, int type, int peer, void* communicator,
                 void* stream) = library["ncclRecv"];
  int (*begin_group)() = library["ncclGroupStart"];
  int (*end_group)() = library["ncclGroupEnd"];
};

}  // namespace sluice::nccl
