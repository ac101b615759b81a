// Version 0.1 of the FFI's record extension, as jaxlib 0.11.2 has it in record_c_api.h. It is
// declared here because the launcher is built with the headers of a jaxlib that has none.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla/ffi/api/c_api.h"

namespace jaxfuse::record {

constexpr int64_t kExtensionType = 128;
constexpr int32_t kMajor = 0, kMinor = 1;
constexpr int kFfiMinor = 4;  // of the FFI that came with it

struct Context;
struct Command;

enum class Action : int { kCreate, kUpdate };
enum class Format : int { kPtx, kCubin };
enum class Passing : int { kPointer, kValue };

struct Dimensions {
  int32_t grid[3], block[3], cluster[3];
};

struct Argument {
  const void* address;
  int64_t bytes;  // of a value, and zero for a pointer
  Passing passing;
};

struct Arguments {
  const Argument* data;
  int64_t size;
};

struct Api {
  XLA_FFI_Error* (*create_launch)(Context*, const char* name, const void* image, int64_t bytes,
                                  Format, Dimensions, uint32_t shared_bytes, int32_t starts_early,
                                  const Arguments*, const Command* const* dependencies,
                                  uint32_t dependency_count, const Command** created);
  XLA_FFI_Error* (*update_launch)(Context*, const Command*, const Arguments*);
  void (*copies[2])();
  XLA_FFI_Error* (*request_stream_capture)(Context*);
};

struct Frame {
  Context* context;
  const Api* api;
  Action action;
  const Command** commands;  // that this call has made, which XLA hands back for an update
  int64_t* command_count;
};

struct Extension {
  size_t struct_size;
  int64_t type;
  int32_t major_version, minor_version;
  const Extension* next;
  const Frame* frame;
};

// The entry that follows those of jaxlib 0.10.2 in XLA_FFI_Api.
struct Query {
  size_t struct_size;
  void* extension_start;
  XLA_FFI_ExecutionContext* context;
  int64_t type;
  const Extension* found;
};
using FindExtension = XLA_FFI_Error*(Query*);
constexpr size_t kFindExtensionOffset = XLA_FFI_STRUCT_SIZE(XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);

}  // namespace jaxfuse::record
