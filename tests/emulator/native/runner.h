// The runner is a process that carries out one launch. Any fault ends it with a message.
#pragma once

#include <stddef.h>

#include "../include/device.h"

namespace emulator {

struct Span {
  char* data;
  size_t size;
};

struct Launch {
  const Entry* entry;
  void** pointers;
  unsigned cluster, team_blocks;
  Span counters;   // what the launcher zeroes
  Span shared[2];  // static and dynamic shared memory of the running block
};

[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

// Runs every thread of `gridDim` x `blockDim`, from the first to the last or `backwards`.
void run_grid(const Launch& launch, bool backwards);

}  // namespace emulator
