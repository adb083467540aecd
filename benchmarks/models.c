/* The C side of models.py. As a library it times calls. As a program it times a new process's first result.
 */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <tilewright.h>
#include <time.h>

#define MUST(status) \
  ((status) ? fprintf(stderr, "%s failed: %s\n", #status, tw_last_error()), exit(1) : (void)0)

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Returns the seconds for each of some calls, with one wait for the GPU after them. Then it copies `bytes` of
 * the first tensor in the last call's dict of results to the host. */
double time_calls(tw_function* function, const DLTensor** inputs, int count, int calls, void* to,
                  size_t bytes) {
  tw_value arguments[count];
  for (int at = 0; at < count; ++at) arguments[at] = tw_tensor(inputs[at]);
  tw_results* results = NULL;
  const double start = now();
  for (int call = 0; call < calls; ++call) {
    tw_results_release(results);
    MUST(tw_call(function, arguments, (size_t)count, NULL, NULL, &results));
  }
  MUST(cuStreamSynchronize(NULL));
  const double seconds = (now() - start) / calls;
  if (bytes)
    MUST(cuMemcpyDtoH(to, (CUdeviceptr)tw_results_value(results)->as.items[1].as.tensor->data, bytes));
  tw_results_release(results);
  return seconds;
}

/* Takes a bundle of a text model. Prints the seconds from the driver being up to the result for 128 tokens of
 * 1, and the bits of that result's first elements. */
int main(int count, char** words) {
  enum { TOKENS = 128, SHOWN = 64 };
  CUcontext context;
  MUST(count != 2 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
  const double start = now();
  tw_bundle* bundle;
  tw_function* forward;
  MUST(tw_bundle_open(words[1], &bundle) || tw_bundle_find(bundle, "forward", &forward));
  int64_t ones[TOKENS], shape[] = {1, TOKENS};
  for (int at = 0; at < TOKENS; ++at) ones[at] = 1;
  DLTensor tensors[2];
  for (int at = 0; at < 2; ++at) {
    CUdeviceptr data;
    MUST(cuMemAlloc(&data, sizeof ones) || cuMemcpyHtoD(data, ones, sizeof ones));
    tensors[at] = (DLTensor){(void*)data, {kDLCUDA, 0}, 2, {kDLInt, 64, 1}, shape, NULL, 0};
  }
  int16_t result[SHOWN];
  time_calls(forward, (const DLTensor*[]){tensors, tensors + 1}, 2, 1, result, sizeof result);
  printf("%f", now() - start);
  for (int at = 0; at < SHOWN; ++at) printf(" %d", result[at]);
  return 0;
}
