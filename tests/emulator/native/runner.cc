// Usage: runner LIBRARY < request > results
//
// The request is a `Header`, one `Parameter` for each pointer, then the bytes of each operand.
// The output is the bytes of each result.
#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "runner.h"

namespace emulator {
namespace {

constexpr int kPoison = 0x7b;  // huge in every dtype; a NaN could be the right answer
constexpr size_t kAlignment = 16, kFenceBytes = 1 << 20, kStaticSharedLimit = 48 << 10;
constexpr rlim_t kCpuSeconds = 120;

struct Header {
  uint3 grid, block;
  uint32_t shared_bytes, cluster, team_blocks, has_scratch, barrier_bytes, operands, results;
};

struct Parameter {
  int64_t bytes;
  int64_t partner;  // the parameter that it shares a buffer with, or -1
};

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

template <class T>
T* array_of(size_t count) {
  return static_cast<T*>(calloc(count + 1, sizeof(T)));
}

void read_input(void* data, size_t size) {
  if (fread(data, 1, size, stdin) != size) fail("the request is cut short");
}

#ifdef EMULATOR_SANITIZE
constexpr bool kSanitize = true;
#else
constexpr bool kSanitize = false;
#endif

// ASan watches every byte around a heap buffer. Without it, the buffer ends at a fence of
// inaccessible pages, and `check_margins` looks at the accessible bytes to either side.
char* allocate(size_t size) {
  void* data;
  if (kSanitize) {
    if (posix_memalign(&data, kAlignment, size)) fail("no memory for %zu bytes", size);
    return static_cast<char*>(memset(data, kPoison, size));
  }
  size_t open = round_up(size, getpagesize());
  data = mmap(nullptr, open + 2 * kFenceBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail("no memory for %zu bytes", size);
  char* start = static_cast<char*>(data) + kFenceBytes;
  mprotect(start, open, PROT_READ | PROT_WRITE);
  memset(start, kPoison, open);
  return start + open - round_up(size, kAlignment);
}

void check_margins(const char* data, size_t size, unsigned parameter) {
  if (kSanitize) return;
  const char* end = data + round_up(size, kAlignment);
  for (const char* at = end - round_up(size, getpagesize()); at < end; ++at) {
    if (at == data) at += size;
    if (at < end && *at != kPoison) fail("a write out of bounds of parameter %u", parameter);
  }
}

// The library's TLS segment: see `__shared__`.
Span static_shared(void* library) {
  struct Search {
    size_t module, offset, size;
  } search = {};
  dlinfo(library, RTLD_DI_TLS_MODID, &search.module);
  static char nothing;
  if (!search.module) return {&nothing, 0};
  auto visit = [](dl_phdr_info* info, size_t, void* state) {
    auto* search = static_cast<Search*>(state);
    for (int i = 0; i < info->dlpi_phnum && info->dlpi_tls_modid == search->module; ++i) {
      if (info->dlpi_phdr[i].p_type == PT_TLS) search->size = info->dlpi_phdr[i].p_memsz;
    }
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  // A `Search` starts as the ABI's tls_index does.
  auto address = reinterpret_cast<char* (*)(Search*)>(dlsym(RTLD_DEFAULT, "__tls_get_addr"));
  return {address(&search), search.size};
}

void report_signals() {
  static char stack[1 << 16];
  stack_t alternate = {stack, 0, sizeof stack};
  struct sigaction action = {};
  action.sa_flags = SA_ONSTACK;
  action.sa_handler = [](int signal) {
    if (signal == SIGXCPU) fail("the kernel does not end");
    fail(signal == SIGFPE ? "an integer division traps" : "an access out of bounds");
  };
  sigaction(SIGXCPU, &action, nullptr);
  rlimit limit = {kCpuSeconds, kCpuSeconds + 1};
  setrlimit(RLIMIT_CPU, &limit);
  if (kSanitize) return;
  sigaltstack(&alternate, nullptr);
  sigaction(SIGSEGV, &action, nullptr);
  sigaction(SIGFPE, &action, nullptr);
}

// Runs the kernel on fresh buffers, and returns them.
void** run(Launch launch, const Header& header, const Parameter* parameters, char** inputs,
           bool backwards) {
  unsigned count = header.operands + header.results;
  char** buffers = array_of<char*>(count);
  for (unsigned i = 0; i < count; ++i) {
    auto [bytes, partner] = parameters[i];
    buffers[i] = i >= header.operands && partner >= 0 ? buffers[partner] : allocate(bytes);
    if (i < header.operands) memcpy(buffers[i], inputs[i], bytes);
  }
  if (header.barrier_bytes > parameters[count - 1].bytes) fail("the counters outgrow the scratch");
  launch.counters = {buffers[count - 1], header.barrier_bytes};
  memset(launch.counters.data, 0, launch.counters.size);
  launch.pointers = reinterpret_cast<void**>(buffers);
  run_grid(launch, backwards);
  for (unsigned i = 0; i < count; ++i) {
    auto [bytes, partner] = parameters[i];
    check_margins(buffers[i], bytes, i);
    if (i < header.operands && partner < 0 && memcmp(buffers[i], inputs[i], bytes)) {
      fail("a write to operand %u, which no result aliases", i);
    }
  }
  return launch.pointers;
}

void serve(const char* path) {
  Header header;
  read_input(&header, sizeof header);
  gridDim = header.grid;
  blockDim = header.block;
  unsigned count = header.operands + header.results;
  Parameter* parameters = array_of<Parameter>(count);
  read_input(parameters, count * sizeof(Parameter));
  char** inputs = array_of<char*>(header.operands);
  bool in_place = false;
  for (unsigned i = 0; i < header.operands; ++i) {
    read_input(inputs[i] = array_of<char>(parameters[i].bytes), parameters[i].bytes);
    in_place |= parameters[i].partner >= 0;
  }

  dynamic_shared = allocate(header.shared_bytes);  // the library's initializers may read it
  void* library = dlopen(path, RTLD_NOW);
  if (!library) fail("%s", dlerror());
  auto* entry = static_cast<const Entry*>(dlsym(library, "emulator_entry"));
  if (entry->pointers != count) fail("it takes %lu pointers and got %u", entry->pointers, count);
  Span fixed = static_shared(library);
  if (fixed.size > kStaticSharedLimit) fail("%zu bytes of static shared memory", fixed.size);
  Span sized = {dynamic_shared, header.shared_bytes};
  Launch launch = {entry, nullptr, header.cluster, header.team_blocks, {}, {fixed, sized}};

  void** buffers = run(launch, header, parameters, inputs, false);
  bool may_race = in_place || fixed.size || sized.size || header.team_blocks > 1;
  void** again = may_race ? run(launch, header, parameters, inputs, true) : buffers;
  for (unsigned i = header.operands; i < count; ++i) {
    bool is_scratch = header.has_scratch && i == count - 1;
    if (!is_scratch && memcmp(buffers[i], again[i], parameters[i].bytes)) {
      fail("a race: result %u depends on the order of the threads", i - header.operands);
    }
    fwrite(buffers[i], 1, parameters[i].bytes, stdout);
  }
}

}  // namespace
}  // namespace emulator

#ifdef EMULATOR_SANITIZE
// ASan's fake stacks and its leak check do not know about fibers.
extern "C" const char* __asan_default_options() {
  return "detect_leaks=0:detect_stack_use_after_return=0";
}
#else
// Kernels are always built with -fsanitize=alignment; this stands in for UBSan's library.
struct SourceLocation {
  const char* file;
  unsigned line;
};

extern "C" void __ubsan_handle_type_mismatch_v1(SourceLocation* where, void* address) {
  emulator::fail("%s:%u: misaligned address %p", where->file, where->line, address);
}
#endif

int main(int, char** arguments) {
  emulator::report_signals();
  emulator::serve(arguments[1]);
}
