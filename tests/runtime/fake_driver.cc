// The real launcher together with a stand-in for the CUDA driver, callable from XLA's CPU
// back end. It is built with JAXFUSE_DRIVER_LIBRARY naming itself.
//
// Every "kernel" writes the sum of (i + 1) * operand_i[0] to the first float of each result.
// A cooperative one also notes how many bytes at the start of its scratch have just been zeroed.

#include <algorithm>
#include <chrono>
#include <thread>

#include "launcher.cc"

namespace {

constexpr int kInvalidValue = 1, kNotFound = 500, kTooLarge = 720, kCaptureUnsupported = 900;

struct FakeFunction {
  int64_t device, shared_bytes;
};

thread_local int capture_mode = 0, pushed_contexts = 0;
thread_local bool is_preparing = false;
thread_local const XLA_FFI_CallFrame* current_frame = nullptr;
thread_local struct { void* start; size_t bytes; } zeroed;
void* const kStream = reinterpret_cast<void*>(0x57);

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Mirrored by `State` in fake_driver.py.
struct {
  std::atomic<int64_t> device, arch, has_context, load_result, launch_result, lacks_function;
  std::atomic<int64_t> multiprocessors, shared_kib, is_cooperative, largest_cluster, cuda_version;
  std::atomic<int64_t> gpus, record_version, iterations, is_captured;
  std::atomic<int64_t> loads, unloads, loaded_ptx, large_clusters, occupancy_queries, zeroed_bytes;
  std::atomic<int64_t> late_loads, nodes, node_image, starts_early, held_contexts;
  std::atomic<int64_t> launch[7];
} fake_state;

static int Resident(int threads, int64_t shared) {
  return std::min<int64_t>(2048 / threads, (fake_state.shared_kib + 1) * 1024 / (shared + 1024));
}

int cuGetErrorName(int result, const char** name) {
  *name = result == kInvalidValue ? "CUDA_ERROR_INVALID_VALUE" : "CUDA_ERROR_FAKE";
  return 0;
}
int cuGetErrorString(int, const char** text) { return *text = "as asked", 0; }
int cuDriverGetVersion(int* version) { return *version = fake_state.cuda_version, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  return *context = device + 1, ++fake_state.held_contexts, 0;
}
int cuDevicePrimaryCtxRelease_v2(int) { return --fake_state.held_contexts, 0; }
int cuCtxPushCurrent_v2(intptr_t) { return ++pushed_contexts, 0; }
int cuCtxPopCurrent_v2(intptr_t*) { return --pushed_contexts, 0; }
int cuDeviceGetCount(int* count) { return *count = fake_state.gpus, 0; }
int cuCtxGetCurrent(intptr_t* context) {
  return *context = fake_state.has_context ? fake_state.device + 1 : 0, 0;
}
int cuStreamGetCtx(void*, intptr_t* context) { return *context = fake_state.device + 1, 0; }
int cuCtxSetCurrent(intptr_t context) { return fake_state.has_context = context != 0, 0; }
int cuCtxGetDevice(int* device) { return *device = fake_state.device, !fake_state.has_context; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case 16: return *value = fake_state.multiprocessors, 0;
    case 39: return *value = 2048, 0;
    case 75: return *value = fake_state.arch / 10, 0;
    case 76: return *value = fake_state.arch % 10, 0;
    case 95: return *value = fake_state.is_cooperative, 0;
    case 97: return *value = fake_state.shared_kib * 1024, 0;
    case 106: return *value = 32, 0;
    case 120: return *value = fake_state.largest_cluster > 0, 0;
    default: return kInvalidValue;
  }
}
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }

// Behaves as if XLA were always capturing a graph, and is slow enough for threads to meet.
int cuModuleLoadData(FakeFunction** module, const char* image) {
  if (capture_mode != 2 && !pushed_contexts) return kCaptureUnsupported;
  if (fake_state.load_result) return fake_state.load_result;
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  fake_state.loaded_ptx = std::strncmp(image, "\177ELF", 4) != 0;
  ++fake_state.loads;
  fake_state.late_loads += !is_preparing;
  return *module = new FakeFunction{fake_state.device, 48 * 1024}, 0;
}
int cuModuleUnload(FakeFunction* module) { return delete module, ++fake_state.unloads, 0; }
int cuModuleGetFunction(FakeFunction** function, FakeFunction* module, const char*) {
  return *function = module, fake_state.lacks_function ? kNotFound : 0;
}
int cuFuncSetAttribute(FakeFunction* function, int attribute, int value) {
  if (attribute == 14) return fake_state.large_clusters = value, 0;
  if (attribute != 8 || value > fake_state.shared_kib * 1024) return kInvalidValue;
  return function->shared_bytes = value, 0;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, FakeFunction* function, int threads,
                                                size_t shared) {
  ++fake_state.occupancy_queries;
  *blocks = int64_t(shared) > function->shared_bytes ? 0 : Resident(threads, shared);
  return 0;
}
int cuOccupancyMaxPotentialClusterSize(int* size, FakeFunction* function,
                                       const jaxfuse::LaunchConfig* config) {
  if (!pushed_contexts || config->shared_bytes > function->shared_bytes) return kInvalidValue;
  return *size = fake_state.largest_cluster, 0;
}
int cuMemsetD32Async(unsigned* start, unsigned value, size_t words, void* stream) {
  if (stream != kStream || capture_mode != 0) return kInvalidValue;
  std::fill_n(start, words, value);
  return zeroed = {start, value ? 0 : 4 * words}, 0;
}

int cuLaunchKernel(FakeFunction* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                   unsigned by, unsigned bz, unsigned shared, void* stream, void** parameters,
                   void** extra) {
  if (fake_state.launch_result) return fake_state.launch_result;
  if (function->device != fake_state.device || shared > function->shared_bytes ||
      stream != kStream || capture_mode != 0 || extra) {
    return kInvalidValue;
  }
  const unsigned launch[] = {gx, gy, gz, bx, by, bz, shared};
  for (int i = 0; i < 7; ++i) fake_state.launch[i] = launch[i];
  float** table = static_cast<float**>(parameters[0]);
  float sum = 0;
  for (int64_t i = 0; i < current_frame->args.size + current_frame->rets.size; ++i) {
    if (*static_cast<float**>(parameters[i]) != table[i]) return kInvalidValue;
    if (i < current_frame->args.size) {
      sum += (i + 1) * table[i][0];
    } else {
      table[i][0] = sum;
    }
  }
  return 0;
}

int cuStreamIsCapturing(void*, int* status) { return *status = fake_state.is_captured, 0; }
int cuLaunchKernelEx(const jaxfuse::LaunchConfig* config, FakeFunction* function, void** parameters,
                     void** extra) {
  const auto& [grid, block, shared, stream, attributes, count] = *config;
  fake_state.starts_early = count == 1 && attributes->id == 6 && attributes->value == 1;
  return cuLaunchKernel(function, grid[0], grid[1], grid[2], block[0], block[1], block[2], shared,
                        stream, parameters, extra);
}

int cuLaunchCooperativeKernel(FakeFunction* function, unsigned gx, unsigned gy, unsigned gz,
                              unsigned bx, unsigned by, unsigned bz, unsigned shared, void* stream,
                              void** parameters) {
  if (gx * gy * gz > fake_state.multiprocessors * Resident(bx * by * bz, shared)) return kTooLarge;
  const bool is_scratch = zeroed.start == jaxfuse::LastResult(*current_frame).data;
  fake_state.zeroed_bytes = is_scratch ? zeroed.bytes : 0;
  zeroed = {};
  return cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, nullptr);
}

}  // extern "C"

#ifdef HAS_RECORD_STAGE
#include "fake_graph.h"
#endif

// The handlers that the launcher registers when XLA asks its registrar for metadata.
static XLA_FFI_Handler_Bundle Registered(XLA_FFI_Api api) {
  thread_local XLA_FFI_Handler_Bundle bundle;
  api.XLA_FFI_Handler_Register = [](XLA_FFI_Handler_Register_Args* args) -> XLA_FFI_Error* {
    const size_t start = offsetof(XLA_FFI_Handler_Register_Args, bundle);
    std::memcpy(&(bundle = {}), &args->bundle, args->struct_size - start - sizeof(args->traits));
    return nullptr;
  };
  XLA_FFI_Metadata metadata{};
  XLA_FFI_Metadata_Extension query{{0, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
  XLA_FFI_CallFrame frame{0, &query.extension_base, &api};
  (fake_state.record_version ? jaxfuse_register_with_record : jaxfuse_register)(&frame);
  return bundle;
}

// The CPU back end has only an execute stage, and no stream. This runs the stages of a GPU's.
extern "C" XLA_FFI_Error* fake_launch(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return jaxfuse_launch(frame);
  const XLA_FFI_Handler_Bundle stages = Registered(*frame->api);
  is_preparing = true;
  XLA_FFI_Error* unprepared = stages.prepare ? stages.prepare(frame) : nullptr;
  is_preparing = false;
  if (unprepared) return unprepared;
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    return args->stream = kStream, nullptr;
  };
  XLA_FFI_CallFrame with_stream = *frame;
  with_stream.api = &api;
  current_frame = frame;
#ifdef HAS_RECORD_STAGE
  if (stages.record) return fake_graph::Run(stages, with_stream, api);
#endif
  return stages.execute(&with_stream);
}
#pragma GCC visibility pop
