// The few entry points of the CUDA driver that the launcher uses. They are declared here and
// looked up at first use, so that neither building nor importing jaxfuse needs CUDA.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#ifndef JAXFUSE_DRIVER_LIBRARY
#define JAXFUSE_DRIVER_LIBRARY "libcuda.so.1"
#endif

namespace jaxfuse {

using Result = int;  // CUresult; zero is success
using Device = int;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Stream = struct OpaqueStream*;

// Values of the driver's enumerations, which are part of its stable ABI.
constexpr Result kInvalidValue = 1;
constexpr Result kCooperativeLaunchTooLarge = 720;
constexpr int kDeviceMultiprocessors = 16;
constexpr int kDeviceCapabilityMajor = 75;
constexpr int kDeviceCapabilityMinor = 76;
constexpr int kDeviceCooperativeLaunch = 95;
constexpr int kFunctionMaxDynamicSharedBytes = 8;
constexpr int kFunctionNonPortableClusterSize = 14;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kLaunchProgrammaticSerialization = 6;

struct LaunchAttribute {  // CUlaunchAttribute, for those that are a flag
  int id;
  alignas(8) int value;
  char rest_of_union[60];
};

struct LaunchConfig {  // CUlaunchConfig
  unsigned grid[3], block[3], shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct DriverError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The kernel is sound, but needs more than this GPU has.
struct DoesNotFit : DriverError {
  using DriverError::DriverError;
};

class Driver {
  void* library_ = Open();  // first, because the members below are looked up in it

  static void* Open() {
    void* library = dlopen(JAXFUSE_DRIVER_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library) throw DriverError(std::string("cannot open the NVIDIA driver: ") + dlerror());
    return library;
  }

 public:
  template <typename Signature>
  Signature* Find(const char* symbol) const {
    void* address = dlsym(library_, symbol);
    if (!address) throw DriverError(std::string("the NVIDIA driver lacks ") + symbol);
    return reinterpret_cast<Signature*>(address);
  }

#define JAXFUSE_ENTRY(name, ...) Result (*name)(__VA_ARGS__) = Find<Result(__VA_ARGS__)>(#name)
  JAXFUSE_ENTRY(cuGetErrorName, Result, const char**);
  JAXFUSE_ENTRY(cuGetErrorString, Result, const char**);
  JAXFUSE_ENTRY(cuCtxGetCurrent, Context*);
  JAXFUSE_ENTRY(cuCtxSetCurrent, Context);
  JAXFUSE_ENTRY(cuCtxGetDevice, Device*);
  JAXFUSE_ENTRY(cuStreamGetCtx, Stream, Context*);
  JAXFUSE_ENTRY(cuDeviceGetAttribute, int*, int, Device);
  JAXFUSE_ENTRY(cuThreadExchangeStreamCaptureMode, int*);
  JAXFUSE_ENTRY(cuModuleLoadData, Module*, const void*);
  JAXFUSE_ENTRY(cuModuleUnload, Module);
  JAXFUSE_ENTRY(cuModuleGetFunction, Function*, Module, const char*);
  JAXFUSE_ENTRY(cuFuncSetAttribute, Function, int, int);
  JAXFUSE_ENTRY(cuLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned,
                unsigned, unsigned, Stream, void**, void**);
  JAXFUSE_ENTRY(cuLaunchCooperativeKernel, Function, unsigned, unsigned, unsigned, unsigned,
                unsigned, unsigned, unsigned, Stream, void**);
  JAXFUSE_ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor, int*, Function, int, size_t);
  JAXFUSE_ENTRY(cuMemsetD32Async, uintptr_t, unsigned, size_t, Stream);
#undef JAXFUSE_ENTRY

  static const Driver& Get() {
    static const Driver driver;
    return driver;
  }

  std::string Describe(Result result) const {
    const char* name = nullptr;
    const char* meaning = nullptr;
    if (cuGetErrorName(result, &name) || cuGetErrorString(result, &meaning)) {
      return "CUDA error " + std::to_string(result);
    }
    return std::string(name) + " (" + meaning + ")";
  }

  void Check(Result result, const char* action) const {
    if (result) throw DriverError(std::string("cannot ") + action + ": " + Describe(result));
  }

  Context CurrentContext() const {
    Context context = nullptr;
    Check(cuCtxGetCurrent(&context), "get the CUDA context");
    return context;
  }

  // The context of a stream of XLA's, which XLA has usually made current already.
  Context Enter(Stream stream) const {
    Context context = CurrentContext();
    if (!context) {
      Check(cuStreamGetCtx(stream, &context), "get the stream's CUDA context");
      Check(cuCtxSetCurrent(context), "enter the stream's CUDA context");
    }
    return context;
  }

  // An attribute of the current device.
  int Query(int attribute) const {
    Device device = 0;
    int value = 0;
    Check(cuCtxGetDevice(&device), "query the GPU");
    Check(cuDeviceGetAttribute(&value, attribute, device), "query the GPU");
    return value;
  }
};

// The visible GPUs, or zero if nobody has started the driver. This neither loads nor starts it.
inline int CountOfGpus() {
  void* library = dlopen(JAXFUSE_DRIVER_LIBRARY, RTLD_NOW | RTLD_NOLOAD);
  auto* ask = reinterpret_cast<Result (*)(int*)>(library ? dlsym(library, "cuDeviceGetCount") : 0);
  int count = 0;
  return ask && !ask(&count) ? count : 0;
}

// While a CUDA graph is being captured, the driver refuses calls that may allocate, such as
// loading a module, unless the thread declares that they are no part of the graph.
class OutsideCapture {
 public:
  explicit OutsideCapture(const Driver& driver) : driver_(driver) {
    driver_.Check(driver_.cuThreadExchangeStreamCaptureMode(&mode_), "relax graph capture");
  }
  ~OutsideCapture() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  const Driver& driver_;
  int mode_ = kCaptureModeRelaxed;
};

}  // namespace jaxfuse
