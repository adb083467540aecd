/* The boundary between the runtime and a device's driver. PROVISIONAL: it may change, along with
 * TW_DRIVER_VERSION. docs/backends.md tells how to write a driver.
 *
 * Each entry returns null on success, or a message that stays valid until the thread's next call. Entries are
 * called from many threads at once. */
#ifndef TILEWRIGHT_DRIVER_H_
#define TILEWRIGHT_DRIVER_H_

#include "tilewright.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TW_DRIVER_VERSION 3

typedef struct tw_device_info {
  char model[256];   /* tuning results are kept under this name */
  char targets[256]; /* those that the device can run, best first, with spaces between: "cuda:86 cuda:80" */
  int64_t driver_version;
  int64_t multiprocessors;
  int64_t cache_bytes; /* the tuner overwrites this much to time from a cold cache */
  int64_t max_shared_bytes;
  int64_t max_threads;
  int64_t max_grid[3];
  int64_t max_grid_threads; /* the limit on grid times threads in the first dimension; 0 for none */
} tw_device_info;

/* Where a call runs. The runtime sets `device` and `stream`; `enter` sets the rest. */
typedef struct tw_scope {
  int32_t device;
  int32_t switched; /* for `leave` */
  void* stream;
  void* context; /* if set on entry, `enter` must use this one: it comes from an earlier scope */
  /* Names the place where loaded kernels are valid. The runtime loads each kernel once for each id, and uses
   * the handle under that id alone. With modules, give the context's id and never reuse one. */
  uint64_t id;
} tw_scope;

typedef struct tw_kernel_info {
  const void* image; /* stays valid until the process ends */
  size_t image_bytes;
  const char* symbol;
  uint32_t threads; /* in a block */
  uint32_t shared_bytes;
  uint32_t cluster; /* blocks in a program */
  uint32_t cooperative;
  uint32_t dependent;
  uint32_t parameter_count;
  const uint32_t* parameter_bytes; /* for drivers that take one packed struct */
} tw_kernel_info;

typedef struct tw_launch_info {
  const tw_kernel_info* kernel;
  void* handle;
  uint32_t grid[3]; /* in programs; none is 0 */
  uint32_t brief;   /* on a CPU: too little work to share among threads */
  void** parameters;
} tw_launch_info;

/* A tiled tensor map. Dimensions go from innermost to outermost. */
typedef struct tw_tensor_map_info {
  void* address;
  uint32_t rank, element_type, element_bytes, swizzle, fill_nan;
  uint32_t box[5];
  uint64_t shape[5];
  uint64_t byte_strides[4]; /* without the innermost */
} tw_tensor_map_info;

typedef struct tw_driver {
  uint32_t version;    /* TW_DRIVER_VERSION */
  int32_t device_type; /* the DLDeviceType of the tensors that it serves */
  const char* name;    /* as in its targets */
  /* Is called before any other entry, and again after a failure. */
  const char* (*open)(int32_t* device_count);
  const char* (*describe)(int32_t device, tw_device_info* info);
  /* The entries after these two are called between them. `leave` restores the thread's state. */
  const char* (*enter)(tw_scope* scope);
  void (*leave)(const tw_scope* scope);
  /* `*shared` starts as null, and is kept for the kernel across ids. Loads of one kernel never overlap. */
  const char* (*load)(const tw_scope* scope, const tw_kernel_info* kernel, void** shared, void** handle);
  const char* (*launch)(const tw_scope* scope, const tw_launch_info* launch);
  /* These four work in stream order. `copy` takes device or host memory on either side. */
  const char* (*allocate)(const tw_scope* scope, size_t bytes, void** data);
  const char* (*release)(const tw_scope* scope, void* data);
  const char* (*copy)(const tw_scope* scope, void* to, const void* from, size_t bytes);
  const char* (*clear)(const tw_scope* scope, void* data, size_t bytes);
  const char* (*synchronize)(const tw_scope* scope);
  /* The rest may be null. Without `time`, the tuner uses the host's clock between synchronisations. */
  const char* (*time)(const tw_scope* scope, void (*work)(void*), void* context, double* seconds);
  const char* (*is_capturing)(const tw_scope* scope, int32_t* capturing);
  const char* (*encode_tensor_map)(const tw_tensor_map_info* info, void* map /* 128 bytes */);
  /* Since version 2. Waits for every stream of the context. Without it, only the null stream is waited for.
   */
  const char* (*synchronize_all)(const tw_scope* scope);
  /* Since version 3; give both or neither. Memory for a bundle's weights, which is in no stream's order,
   * serves every context of the device and outlives them. Without these, it comes from `allocate`. */
  const char* (*allocate_lasting)(const tw_scope* scope, size_t bytes, void** data);
  const char* (*release_lasting)(const tw_scope* scope, void* data, size_t bytes);
} tw_driver;

/* Loads a shared library that exports `const tw_driver* tw_driver_table(void)`. The driver takes the place of
 * a built-in one for its device type, unless that one has been used. */
TW_API tw_status tw_driver_load(const char* path);

#ifdef __cplusplus
}
#endif
#endif /* TILEWRIGHT_DRIVER_H_ */
