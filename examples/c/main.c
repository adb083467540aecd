/* Calls `add` from the bundle that quickstart.py saves, on the CPU and on an NVIDIA GPU if there is one.
 *
 *   cc main.c $(tilewright paths --cflags --libs) -ldl -o add && ./add add.twb */
#include <tilewright.h>

#include "../gpu.h"

enum { N = 45327 };
static float x[N], y[N], sum[N];

static void check(tw_status status) {
  if (status == TW_OK) return;
  fprintf(stderr, "%s\n", tw_last_error());
  exit(1);
}

static tw_status call(tw_function* add, DLDeviceType type, void* x_data, void* y_data, tw_results** results) {
  int64_t shape[] = {N};
  const DLTensor a = {
      .data = x_data, .device = {type, 0}, .ndim = 1, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  DLTensor b = a;
  b.data = y_data;
  const tw_value arguments[] = {tw_tensor(&a), tw_tensor(&b)};
  return tw_call(add, arguments, 2, /*stream=*/NULL, /*allocator=*/NULL, results);
}

static void verify(const char* device, const float* result) {
  for (int i = 0; i < N; ++i) {
    if (result[i] == x[i] + y[i]) continue;
    fprintf(stderr, "C on %s: element %d is %g, not %g\n", device, i, result[i], x[i] + y[i]);
    exit(1);
  }
  printf("C on %s: %d sums are right\n", device, N);
}

static void run_on_gpu(tw_function* add) {
  void *gpu_x = gpu_copy_of(x, sizeof x), *gpu_y = gpu_copy_of(y, sizeof y);
  tw_results* results;
  const tw_status status = call(add, kDLCUDA, gpu_x, gpu_y, &results);
  if (status == TW_ERROR_NO_PLAN) {
    printf("C skips the GPU: %s\n", tw_last_error());
  } else {
    check(status);
    gpu_read(sum, tw_results_value(results)->as.tensor->data, sizeof sum);
    verify("cuda", sum);
    tw_results_release(results);
  }
  gpu_free(gpu_x);
  gpu_free(gpu_y);
}

int main(int argc, char** argv) {
  if (argc != 2) return fprintf(stderr, "usage: %s BUNDLE\n", argv[0]), 2;
  for (int i = 0; i < N; ++i) x[i] = (float)i, y[i] = 0.25f * (float)(i % 97);

  tw_bundle* bundle;
  tw_function* add;
  check(tw_bundle_open(argv[1], &bundle));
  check(tw_bundle_find(bundle, "add", &add));

  tw_results* results;
  check(call(add, kDLCPU, x, y, &results));
  verify("cpu", tw_results_value(results)->as.tensor->data);
  tw_results_release(results);

  if (gpu_open()) run_on_gpu(add);
  tw_bundle_close(bundle);
  return 0;
}
