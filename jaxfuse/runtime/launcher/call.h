// Reads and checks the attributes of a call. docs/install.md describes the format, and
// jaxfuse/runtime/ffi.py writes it. Saved programs hold it, so every version must stay readable.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "xla/ffi/api/c_api.h"

namespace jaxfuse {

constexpr int64_t kPlainFormat = 1, kCooperativeFormat = 2;
constexpr size_t kHashLength = 64;
constexpr int64_t kMaxBuffers = 4095;  // a kernel's parameters take at most 32,764 bytes

struct InvalidCall : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Extent = std::array<unsigned, 3>;

inline uint64_t Volume(const Extent& extent) { return uint64_t{extent[0]} * extent[1] * extent[2]; }

class Attributes {
 public:
  explicit Attributes(const XLA_FFI_Attrs& attributes) : attributes_(attributes) {}

  bool Has(std::string_view name) const { return IndexOf(name) < attributes_.size; }

  std::string_view Bytes(std::string_view name) const {
    auto* span = Find<XLA_FFI_ByteSpan>(name, XLA_FFI_AttrType_STRING);
    if (span->len == 0) Reject(name, "is empty");
    return {span->ptr, span->len};
  }

  unsigned Integer(std::string_view name, int64_t least, int64_t most = INT32_MAX) const {
    auto* scalar = Find<XLA_FFI_Scalar>(name, XLA_FFI_AttrType_SCALAR);
    if (scalar->dtype != XLA_FFI_DataType_S64) Reject(name, "must be an int64");
    return InRange(name, *static_cast<const int64_t*>(scalar->value), least, most);
  }

  Extent Triple(std::string_view name) const {
    auto* array = Find<XLA_FFI_Array>(name, XLA_FFI_AttrType_ARRAY);
    if (array->dtype != XLA_FFI_DataType_S64 || array->size != 3) {
      Reject(name, "must hold three int64 values");
    }
    Extent extent;
    for (size_t i = 0; i < extent.size(); ++i) {
      extent[i] = InRange(name, static_cast<const int64_t*>(array->data)[i], 1, INT32_MAX);
    }
    return extent;
  }

 private:
  int64_t IndexOf(std::string_view name) const {
    int64_t i = 0;
    for (; i < attributes_.size; ++i) {
      if (name == std::string_view(attributes_.names[i]->ptr, attributes_.names[i]->len)) break;
    }
    return i;
  }

  template <typename T>
  const T* Find(std::string_view name, XLA_FFI_AttrType type) const {
    const int64_t i = IndexOf(name);
    if (i == attributes_.size) Reject(name, "is missing");
    if (attributes_.types[i] != type) Reject(name, "has the wrong type");
    return static_cast<const T*>(attributes_.attrs[i]);
  }

  static unsigned InRange(std::string_view name, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most) {
      Reject(name, "must be from " + std::to_string(least) + " to " + std::to_string(most) +
                       ", not " + std::to_string(value));
    }
    return static_cast<unsigned>(value);
  }

  [[noreturn]] static void Reject(std::string_view name, const std::string& problem) {
    throw InvalidCall("attribute '" + std::string(name) + "' " + problem);
  }

  const XLA_FFI_Attrs& attributes_;
};

// Views into the call frame: reading a call copies and allocates nothing.
struct Call {
  std::string_view name, hash, cubin, ptx;
  Extent grid, block;
  unsigned arch, shared_bytes, cluster, buffers;
  bool waits_first;            // its cubin waits for the kernels before it by itself
  unsigned barrier_bytes = 0;  // at the start of the last result; if any, the launch is cooperative
  bool is_probe = false;       // only asks whether that launch would fit on the GPU
};

inline const XLA_FFI_Buffer& LastResult(const XLA_FFI_CallFrame& frame) {
  if (frame.rets.size == 0) throw InvalidCall("the call has no result");
  return *static_cast<const XLA_FFI_Buffer*>(frame.rets.rets[frame.rets.size - 1]);
}

// The launcher itself writes to the last result, so it must know that there is room.
inline void CheckCooperative(const XLA_FFI_CallFrame& frame, const Call& call) {
  if (call.barrier_bytes % 4) throw InvalidCall("attribute 'barrier_bytes' is no multiple of 4");
  if (call.cluster > 1) throw InvalidCall("a cooperative launch cannot have clusters");
  const XLA_FFI_Buffer& last = LastResult(frame);
  if (call.is_probe) {
    if (call.buffers != 1 || last.dtype != XLA_FFI_DataType_S32 || last.rank != 0) {
      throw InvalidCall("a probe must have no operand, and one int32 as its result");
    }
  } else if (last.dtype != XLA_FFI_DataType_U8 || last.rank != 1 ||
             last.dims[0] < call.barrier_bytes) {
    throw InvalidCall("its last result must be a vector of at least " +
                      std::to_string(call.barrier_bytes) + " uint8 values, for its barriers");
  }
}

// For an error message, so it must not fail itself.
inline std::string_view NameOf(const XLA_FFI_CallFrame& frame) {
  try {
    return Attributes(frame.attrs).Bytes("name");
  } catch (const InvalidCall&) {
    return "without a name";
  }
}

inline unsigned ReadVersion(const Attributes& attributes) {
  const unsigned version = attributes.Integer("version", 0);
  if (version != kPlainFormat && version != kCooperativeFormat) {
    throw InvalidCall("the program uses call format " + std::to_string(version) +
                      ", and this jaxfuse reads formats 1 to " +
                      std::to_string(kCooperativeFormat) +
                      ": upgrade jaxfuse, or build the program again");
  }
  return version;
}

inline std::string_view ReadHash(const Attributes& attributes) {
  const std::string_view hash = attributes.Bytes("hash");
  if (hash.size() != kHashLength) throw InvalidCall("attribute 'hash' is no SHA-256 digest");
  return hash;
}

inline Call ReadCall(const XLA_FFI_CallFrame& frame) {
  const Attributes attributes(frame.attrs);
  const unsigned version = ReadVersion(attributes);
  Call call;
  call.name = attributes.Bytes("name");
  call.hash = ReadHash(attributes);
  call.cubin = attributes.Bytes("cubin");
  call.ptx = attributes.Bytes("ptx");
  call.grid = attributes.Triple("grid");
  call.block = attributes.Triple("block");
  call.arch = attributes.Integer("arch", 10);
  call.shared_bytes = attributes.Integer("shared_bytes", 0);
  call.cluster = attributes.Integer("cluster", 1, 16);
  call.buffers = attributes.Integer("buffers", 1, kMaxBuffers);
  call.waits_first = attributes.Has("early") && attributes.Integer("early", 0, 1);
  if (call.grid[0] % call.cluster) throw InvalidCall("the grid is no whole number of clusters");
  if (int64_t given = frame.args.size + frame.rets.size; given != call.buffers) {
    throw InvalidCall("it takes " + std::to_string(call.buffers) + " buffers, but the call has " +
                      std::to_string(given));
  }
  if (version == kCooperativeFormat) {
    call.barrier_bytes = attributes.Integer("barrier_bytes", 4);
    call.is_probe = attributes.Integer("probe", 0, 1);
    CheckCooperative(frame, call);
  }
  return call;
}

}  // namespace jaxfuse
