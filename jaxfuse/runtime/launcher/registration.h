// Registers the launcher's stages with XLA.
//
// JAX passes no record stage on to its CUDA plugin, and when jaxfuse is imported nobody knows yet
// how many GPUs there are. So Python registers only a registrar, which no program calls. When the
// plugin starts, it asks that for its metadata, and thereby shows it the FFI to register with.
#pragma once

#include <cstddef>
#include <string_view>

#include "driver.h"
#include "record_api.h"
#include "xla/ffi/api/c_api.h"

namespace jaxfuse {

struct Stages {
  XLA_FFI_Handler *instantiate, *prepare, *initialize, *execute;
};

// XLA_FFI_Handler_Register_Args, whose size tells XLA whether there is a record stage.
template <typename Bundle>
struct Registration {
  size_t struct_size;
  void* extension_start;
  XLA_FFI_ByteSpan name, platform;
  Bundle bundle;
  XLA_FFI_Handler_Traits traits;
};

template <typename Bundle>
XLA_FFI_Error* Register(const XLA_FFI_Api& api, const Bundle& bundle) {
  using Args = Registration<Bundle>;
  constexpr std::string_view name = "jaxfuse_launch", platform = "CUDA";
  Args args{XLA_FFI_STRUCT_SIZE(Args, traits), nullptr, {name.data(), name.size()},
            {platform.data(), platform.size()}, bundle, 0};
  return api.XLA_FFI_Handler_Register(reinterpret_cast<XLA_FFI_Handler_Register_Args*>(&args));
}

// `recorder` is null where the record stage is not the one in record_api.h.
inline XLA_FFI_Error* RegisterStages(const XLA_FFI_Api& api, Stages stages,
                                     XLA_FFI_Handler* recorder) {
  // XLA prepares each call on each run, even of a graph, and with one GPU nothing can deadlock.
  // JAX has started the driver by now, unless its checks of CUDA are turned off.
  if (CountOfGpus() == 1) stages.prepare = nullptr;
  if (!recorder || api.api_version.minor_version != record::kFfiMinor) return Register(api, stages);
  struct Recording {
    Stages stages;
    XLA_FFI_Handler* record;
  };
  return Register(api, Recording{stages, recorder});
}

}  // namespace jaxfuse
