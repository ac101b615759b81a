// The kernels that are loaded: one module for each content hash and device, however often a
// function is traced. Modules are never unloaded, because a CUDA graph may still refer to them.
#pragma once

#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "call.h"
#include "driver.h"

namespace jaxfuse {

inline std::atomic<int64_t> loaded_modules{0};

constexpr unsigned kPortableClusterSize = 8;

// What the driver loads. As a copy it is aligned, and ends with the zero byte that PTX needs.
struct Image {
  std::string bytes;
  bool is_ptx;
};

class Kernel {
 public:
  bool IsLoaded() const { return shared_bytes_.load(std::memory_order_acquire) >= 0; }

  // The function, ready for this call on the current device.
  Function Loaded(const Driver& driver, const Call& call) {
    if (call.shared_bytes > shared_bytes_.load(std::memory_order_acquire)) SetUp(driver, call);
    return function_;
  }

  // Only the cubin was checked, and for any other GPU the driver may make machine code anew.
  bool MayStartEarly(const Driver& driver, const Call& call) {
    Loaded(driver, call);
    return call.waits_first && device_arch_ == call.arch;
  }

  // XLA knows a module by the address of its image, so all calls of a kernel must give the same.
  const Image& LastingImage(const Driver& driver, const Call& call) {
    const std::lock_guard lock(mutex_);
    if (!image_) image_ = ImageFor(CurrentArch(driver), call);
    return *image_;
  }

  // Why the current device cannot hold all blocks of this call at once, or nothing if it can.
  // The driver is asked once for each shape of launch.
  std::string_view Misfit(const Driver& driver, const Call& call) {
    const std::lock_guard lock(misfits_mutex_);
    const Shape shape{call.grid, call.block, call.shared_bytes};
    if (auto found = misfits_.find(shape); found != misfits_.end()) return found->second;
    try {
      CheckResidency(driver, call);
      return misfits_[shape];
    } catch (const DoesNotFit& error) {
      return misfits_[shape] = error.what();
    }
  }

 private:
  using Shape = std::tuple<Extent, Extent, unsigned>;

  void CheckResidency(const Driver& driver, const Call& call) {
    if (!driver.Query(kDeviceCooperativeLaunch)) {
      throw DoesNotFit("this GPU or its driver has no cooperative launch");
    }
    const Function function = Loaded(driver, call);
    const OutsideCapture outside_capture(driver);
    int each = 0;
    driver.Check(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                     &each, function, static_cast<int>(Volume(call.block)), call.shared_bytes),
                 "query its occupancy");
    const int multiprocessors = driver.Query(kDeviceMultiprocessors);
    if (Volume(call.grid) > uint64_t{1} * each * multiprocessors) {
      throw DoesNotFit("this GPU has " + std::to_string(multiprocessors) +
                       " multiprocessors, which hold " + std::to_string(each) + " each");
    }
  }

  // The lock is this kernel's alone: loading may wait for the device, and must hold up no other.
  void SetUp(const Driver& driver, const Call& call) {
    const std::lock_guard lock(mutex_);
    if (call.shared_bytes <= shared_bytes_.load(std::memory_order_relaxed)) return;
    const OutsideCapture outside_capture(driver);
    if (!function_) {
      device_arch_ = CurrentArch(driver);
      function_ = Load(driver, call);
    }
    if (call.cluster > kPortableClusterSize) {
      driver.Check(driver.cuFuncSetAttribute(function_, kFunctionNonPortableClusterSize, 1),
                   "allow a cluster of more than 8 blocks");
    }
    // Static and dynamic shared memory together decide whether this is needed, so always ask.
    if (call.shared_bytes > 0) {
      const Result reserved = driver.cuFuncSetAttribute(function_, kFunctionMaxDynamicSharedBytes,
                                                        static_cast<int>(call.shared_bytes));
      const std::string action =
          "reserve " + std::to_string(call.shared_bytes) + " bytes of shared memory";
      if (reserved == kInvalidValue) throw DoesNotFit("this GPU cannot " + action + " for a block");
      driver.Check(reserved, action.c_str());
    }
    shared_bytes_.store(call.shared_bytes, std::memory_order_release);
  }

  static Function Load(const Driver& driver, const Call& call) {
    const Module module = LoadModule(driver, call);
    Function function = nullptr;
    const std::string name(call.name);
    const Result found = driver.cuModuleGetFunction(&function, module, name.c_str());
    if (found) driver.cuModuleUnload(module);
    driver.Check(found, "find it in its module");
    ++loaded_modules;
    return function;
  }

  static Module LoadModule(const Driver& driver, const Call& call) {
    const unsigned arch = CurrentArch(driver);
    const std::string mismatch = "it was built for sm_" + std::to_string(call.arch) +
                                 ", and this GPU is sm_" + std::to_string(arch);
    if (arch < call.arch) throw DoesNotFit(mismatch);
    Module module = nullptr;
    const Result loaded = driver.cuModuleLoadData(&module, ImageFor(arch, call).bytes.c_str());
    if (loaded && arch != call.arch) {
      throw DriverError(mismatch + ", where loading it failed: " + driver.Describe(loaded));
    }
    driver.Check(loaded, "load it");
    return module;
  }

  // A cubin runs on later GPUs of its own generation; beyond that the driver compiles the PTX.
  static Image ImageFor(unsigned arch, const Call& call) {
    const bool is_ptx = arch / 10 != call.arch / 10;
    return {std::string(is_ptx ? call.ptx : call.cubin), is_ptx};
  }

  static unsigned CurrentArch(const Driver& driver) {
    return 10 * driver.Query(kDeviceCapabilityMajor) + driver.Query(kDeviceCapabilityMinor);
  }

  std::mutex mutex_;
  Function function_ = nullptr;
  unsigned device_arch_ = 0;
  std::optional<Image> image_;
  // The dynamic shared memory that launches may use. It only grows, and is -1 until loaded.
  std::atomic<int64_t> shared_bytes_{-1};
  std::mutex misfits_mutex_;
  std::map<Shape, std::string> misfits_;
};

class KernelTable {
 public:
  // Never destroyed: XLA's threads may still launch while the process exits.
  static KernelTable& Get() {
    static auto* table = new KernelTable;
    return *table;
  }

  Kernel& Find(Context context, std::string_view hash) {
    const Key key = KeyOf(context, hash);
    {
      const std::shared_lock lock(mutex_);
      if (auto found = kernels_.find(key); found != kernels_.end()) return found->second;
    }
    const std::unique_lock lock(mutex_);
    return kernels_[key];
  }

  bool IsOnOtherDevices(Context context, std::string_view hash) {
    const Key own = KeyOf(context, hash);
    const std::shared_lock lock(mutex_);
    for (auto at = kernels_.lower_bound(KeyOf(nullptr, hash));
         at != kernels_.end() && at->first.first == own.first; ++at) {
      if (at->first != own) return true;
    }
    return false;
  }

 private:
  using Key = std::pair<std::array<uint64_t, kHashLength / sizeof(uint64_t)>, uintptr_t>;

  static Key KeyOf(Context context, std::string_view hash) {
    Key key{{}, reinterpret_cast<uintptr_t>(context)};
    std::memcpy(key.first.data(), hash.data(), kHashLength);
    return key;
  }

  std::shared_mutex mutex_;
  std::map<Key, Kernel> kernels_;
};

}  // namespace jaxfuse
