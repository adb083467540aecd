/* What programs built against the first release have compiled in. Lines are added here, and never changed. */
#include <tilewright.h>

#define PIN(condition) _Static_assert(condition, #condition);
#define FIELD(type, field, offset, field_type) \
  PIN(offsetof(type, field) == offset && _Generic(((type*)0)->field, field_type: 1, default: 0))
#define FUNCTION(result, name, ...) PIN(_Generic(&name, result (*)(__VA_ARGS__): 1, default: 0))

PIN(TW_FORMAT_VERSION == 1 && TW_MAX_RANK == 16 && TW_READ_ONLY == 1)

PIN(sizeof(tw_status) == 4 && TW_OK == 0 && TW_ERROR_ARGUMENT == 1 && TW_ERROR_REFUSED == 2)
PIN(TW_ERROR_NO_PLAN == 3 && TW_ERROR_LIMIT == 4 && TW_ERROR_BUNDLE == 5 && TW_ERROR_DEVICE == 6)
PIN(TW_ERROR_MEMORY == 7 && TW_ERROR_PYTHON == 8 && TW_ERROR_INTERNAL == 9)

PIN(TW_DEFAULT == 0 && TW_NONE == 1 && TW_BOOL == 2 && TW_INT == 3 && TW_UINT == 4 && TW_FLOAT == 5)
PIN(TW_STRING == 6 && TW_DTYPE == 7 && TW_TENSOR == 8 && TW_TUPLE == 9 && TW_LIST == 10 && TW_DICT == 11)

PIN(sizeof(tw_value) == 16 && _Alignof(tw_value) == 8)
FIELD(tw_value, kind, 0, uint16_t)
FIELD(tw_value, flags, 2, uint16_t)
FIELD(tw_value, count, 4, uint32_t)
FIELD(tw_value, as.integer, 8, int64_t)
FIELD(tw_value, as.real, 8, double)
FIELD(tw_value, as.string, 8, const char*)
FIELD(tw_value, as.dtype, 8, DLDataType)
FIELD(tw_value, as.tensor, 8, const DLTensor*)
FIELD(tw_value, as.items, 8, const tw_value*)

PIN(sizeof(tw_allocator) == 24)
FIELD(tw_allocator, context, 0, void*)
FIELD(tw_allocator, allocate, 8, int (*)(void*, const DLTensor*, int, void*, void**, void**))
FIELD(tw_allocator, release, 16, void (*)(void*, void*, void*, void*))

/* dlpack.h comes from whichever version the build finds. */
PIN(sizeof(DLTensor) == 48 && sizeof(DLDevice) == 8 && sizeof(DLDataType) == 4)
PIN(kDLCPU == 1 && kDLCUDA == 2 && kDLROCM == 10)
FIELD(DLTensor, data, 0, void*)
FIELD(DLTensor, device, 8, DLDevice)
FIELD(DLTensor, ndim, 16, int32_t)
FIELD(DLTensor, dtype, 20, DLDataType)
FIELD(DLTensor, shape, 24, int64_t*)
FIELD(DLTensor, strides, 32, int64_t*)
FIELD(DLTensor, byte_offset, 40, uint64_t)

FUNCTION(const char*, tw_last_error, void)
FUNCTION(tw_status, tw_bundle_open, const char*, tw_bundle**)
FUNCTION(tw_status, tw_bundle_read, const void*, size_t, tw_bundle**)
FUNCTION(void, tw_bundle_close, tw_bundle*)
FUNCTION(tw_status, tw_bundle_find, tw_bundle*, const char*, tw_function**)
FUNCTION(tw_status, tw_function_configured, tw_function*, const char*, tw_function**)
FUNCTION(tw_status, tw_call, tw_function*, const tw_value*, size_t, void*, const tw_allocator*, tw_results**)
FUNCTION(const tw_value*, tw_results_value, const tw_results*)
FUNCTION(void, tw_results_release, tw_results*)

FUNCTION(tw_value, tw_of_kind, tw_kind)
FUNCTION(tw_value, tw_bool, int)
FUNCTION(tw_value, tw_int, int64_t)
FUNCTION(tw_value, tw_float, double)
FUNCTION(tw_value, tw_string, const char*)
FUNCTION(tw_value, tw_dtype, DLDataType)
FUNCTION(tw_value, tw_tensor, const DLTensor*)
FUNCTION(tw_value, tw_items, tw_kind, const tw_value*, uint32_t)
