/* Tilewright's C API: open a bundle, find a function, call it.
 *
 * Every function may be called from any thread. One that can fail returns a status, and tw_last_error() then
 * gives the cause. Nothing here exits the process or lets an exception escape. */
#ifndef TILEWRIGHT_H_
#define TILEWRIGHT_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define TW_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* The format of a bundle without weights. This runtime also reads format 2, which has them. */
#define TW_FORMAT_VERSION 1
/* The most dimensions that a tensor may have. */
#define TW_MAX_RANK 16

typedef enum tw_status {
  TW_OK = 0,
  TW_ERROR_ARGUMENT = 1, /* a malformed argument, or one on the wrong device */
  TW_ERROR_REFUSED = 2,  /* the function's host code refuses these arguments */
  TW_ERROR_NO_PLAN = 3,  /* no plan was prepared for these arguments */
  TW_ERROR_LIMIT = 4,    /* an overflow, or a limit of the device or the runtime */
  TW_ERROR_BUNDLE = 5,   /* the bundle is unreadable or damaged, or needs another runtime */
  TW_ERROR_DEVICE = 6,   /* the driver is missing or has failed */
  TW_ERROR_MEMORY = 7,   /* an allocation has failed */
  TW_ERROR_PYTHON = 8,   /* tracing, compiling or tuning raised an exception */
  TW_ERROR_INTERNAL = 9  /* a bug in Tilewright */
} tw_status;

/* The message of this thread's last failure. Valid until the thread's next call into this library. */
TW_API const char* tw_last_error(void);

/* ---- Values: the arguments and results of a call ---- */

typedef enum tw_kind {
  TW_DEFAULT = 0, /* the parameter's default value */
  TW_NONE = 1,
  TW_BOOL = 2,   /* as.integer */
  TW_INT = 3,    /* as.integer */
  TW_UINT = 4,   /* as.integer, holding the bits of a uint64_t of 2**63 or more */
  TW_FLOAT = 5,  /* as.real */
  TW_STRING = 6, /* as.string, in UTF-8 */
  TW_DTYPE = 7,  /* as.dtype */
  TW_TENSOR = 8, /* as.tensor; strides count elements, and null strides mean row-major */
  TW_TUPLE = 9,  /* `count` values at as.items */
  TW_LIST = 10,  /* likewise */
  TW_DICT = 11   /* likewise, a string and its value in turn */
} tw_kind;

/* A flag for tensors: refuse the call if a kernel may write to this one. */
#define TW_READ_ONLY 1

/* A value borrows what it points to. */
typedef struct tw_value {
  uint16_t kind;
  uint16_t flags;
  uint32_t count;
  union {
    int64_t integer;
    double real;
    const char* string;
    DLDataType dtype;
    const DLTensor* tensor;
    const struct tw_value* items;
  } as;
} tw_value;

static inline tw_value tw_of_kind(tw_kind kind) {
  tw_value value = {(uint16_t)kind, 0, 0, {0}};
  return value;
}

#define TW_CONSTRUCTOR(name, kind, type, member) \
  static inline tw_value name(type content) {    \
    tw_value value = tw_of_kind(kind);           \
    value.as.member = content;                   \
    return value;                                \
  }
TW_CONSTRUCTOR(tw_bool, TW_BOOL, int, integer)
TW_CONSTRUCTOR(tw_int, TW_INT, int64_t, integer)
TW_CONSTRUCTOR(tw_float, TW_FLOAT, double, real)
TW_CONSTRUCTOR(tw_string, TW_STRING, const char*, string)
TW_CONSTRUCTOR(tw_dtype, TW_DTYPE, DLDataType, dtype)
#undef TW_CONSTRUCTOR

/* A null pointer gives None. */
static inline tw_value tw_tensor(const DLTensor* tensor) {
  tw_value value = tw_of_kind(tensor ? TW_TENSOR : TW_NONE);
  value.as.tensor = tensor;
  return value;
}

/* `kind` is TW_TUPLE, TW_LIST or TW_DICT. */
static inline tw_value tw_items(tw_kind kind, const tw_value* items, uint32_t count) {
  tw_value value = tw_of_kind(kind);
  value.count = count;
  value.as.items = items;
  return value;
}

/* ---- Bundles and functions ---- */

typedef struct tw_bundle tw_bundle;
typedef struct tw_function tw_function;

/* A bundle is code: trust it as you would a shared library. Opening one touches no device. */
TW_API tw_status tw_bundle_open(const char* path, tw_bundle** bundle);
/* The same from memory, which may be freed afterwards. */
TW_API tw_status tw_bundle_read(const void* data, size_t size, tw_bundle** bundle);
/* Ends the life of the bundle's functions; no call of them may be in progress. Results, work queued on a
 * device and captured graphs stay valid. */
TW_API void tw_bundle_close(tw_bundle* bundle);
TW_API tw_status tw_bundle_find(tw_bundle* bundle, const char* name, tw_function** function);

/* The function with its choices fixed, such as "block=512, warps=4". It lives as long as `function`. */
TW_API tw_status tw_function_configured(tw_function* function, const char* configuration,
                                        tw_function** configured);

/* ---- Calls ---- */

typedef struct tw_allocator {
  void* context;
  /* Provides memory, aligned to 16 bytes and usable on `stream`, for the dense tensor `wanted`. `is_result`
   * is 0 for the workspace. Returns 0 on success. `*handle` is for the allocator's own use. */
  int (*allocate)(void* context, const DLTensor* wanted, int is_result, void* stream, void** data,
                  void** handle);
  /* Work queued on `stream` may still use the memory: reuse it only in stream order. */
  void (*release)(void* context, void* data, void* handle, void* stream);
} tw_allocator;

typedef struct tw_results tw_results;

/* Queues the function's kernels on `stream`; on the CPU, runs them. Missing arguments take their defaults.
 *
 * A stream decides the context, and must be on the tensors' device. The null stream means the current context
 * if that is on this device, else the primary one. The thread's current context is left as it was.
 *
 * `allocator` may be null, for the device's stream-ordered allocator. `results` may be null to discard them.
 * Every check, load and allocation comes before the first launch, so a refused call has written nothing. */
TW_API tw_status tw_call(tw_function* function, const tw_value* arguments, size_t count, void* stream,
                         const tw_allocator* allocator, tw_results** results);

/* What the function returned. A tensor that is an argument, or a view of one, borrows that memory. */
TW_API const tw_value* tw_results_value(const tw_results* results);
/* Frees the results in the order of the call's stream. That stream, its context and the allocator's context
 * must still exist. */
TW_API void tw_results_release(tw_results* results);

#ifdef __cplusplus
}
#endif
#endif /* TILEWRIGHT_H_ */
