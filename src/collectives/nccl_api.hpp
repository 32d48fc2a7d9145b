#pragma once

// The part of NCCL's C interface that we use. Its own header comes only with the whole library,
// which building should not need; a test compares the two where that header is installed.

#include <cstddef>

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
  static const Api& get();

  const char* (*status_text)(int status);
  const char* (*last_error)(void* communicator);
  int (*create_id)(UniqueId*);
  int (*connect)(void** communicator, int ranks, UniqueId, int rank);
  int (*destroy)(void* communicator);
  int (*all_reduce)(const void* input, void* output, size_t count, int type, int reduction,
                    void* communicator, void* stream);
  int (*all_gather)(const void* input, void* output, size_t input_count, int type,
                    void* communicator, void* stream);
  int (*reduce_scatter)(const void* input, void* output, size_t output_count, int type,
                        int reduction, void* communicator, void* stream);
  int (*send)(const void* input, size_t count, int type, int peer, void* communicator,
              void* stream);
  int (*receive)(void* output, size_t count, int type, int peer, void* communicator, void* stream);
  int (*begin_group)();
  int (*end_group)();
};

}  // namespace sluice::nccl
