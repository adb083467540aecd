/* The C callers of launch.py: one vector add, through the driver alone or through tw_call. */
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <tilewright.h>
#include <time.h>

enum { kMostThreads = 64, kBlock = 1024 };

typedef struct {
  tw_function* function; /* null for the bare launch of `kernel` */
  CUfunction kernel;
  CUstream stream;
  void *x, *y, *out;
  const int64_t* sizes; /* one for each call */
  int64_t calls;
} Job;

typedef struct {
  const Job* job;
  CUcontext context;
  pthread_barrier_t* ready;
  double start, end;
  int failed;
} Worker;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static int launch_bare(const Job* job, int64_t size) {
  void *x = job->x, *y = job->y, *out = job->out, *scratch = NULL;
  int32_t count = (int32_t)size;
  void* parameters[] = {&x, &y, &out, &count, &scratch, &scratch};
  return cuLaunchKernel(job->kernel, (count + kBlock - 1) / kBlock, 1, 1, 128, 1, 1, 0, job->stream,
                        parameters, NULL);
}

static int launch_ours(const Job* job, int64_t size) {
  DLTensor x = {job->x, {kDLCUDA, 0}, 1, {kDLFloat, 32, 1}, &size, NULL, 0}, y = x, out = x;
  y.data = job->y;
  out.data = job->out;
  const tw_value arguments[] = {tw_tensor(&x), tw_tensor(&y), tw_tensor(&out)};
  return tw_call(job->function, arguments, 3, job->stream, NULL, NULL);
}

static int launch(const Job* job, int64_t size) {
  return job->function ? launch_ours(job, size) : launch_bare(job, size);
}

static void* work(void* given) {
  Worker* worker = given;
  const Job* job = worker->job;
  /* The driver sets a new thread up during its first launch. */
  int failed = cuCtxSetCurrent(worker->context) || launch(job, job->sizes[0]);
  pthread_barrier_wait(worker->ready);
  worker->start = now();
  for (int64_t call = 0; call < job->calls && !failed; ++call) failed = launch(job, job->sizes[call]);
  worker->end = now();
  if (failed) fprintf(stderr, "a launch failed with status %d. %s\n", failed, tw_last_error());
  worker->failed = failed;
  return NULL;
}

/* Runs each job on a thread, the first on this one. Returns the seconds from the first start to the last end,
 * or -1. */
double run(const Job* jobs, int count) {
  Worker workers[kMostThreads];
  pthread_t threads[kMostThreads];
  pthread_barrier_t ready;
  CUcontext context;
  if (count < 1 || count > kMostThreads || cuCtxGetCurrent(&context)) return -1;
  pthread_barrier_init(&ready, NULL, count);
  for (int index = 0; index < count; ++index)
    workers[index] = (Worker){&jobs[index], context, &ready, 0, 0, 0};
  for (int index = 1; index < count; ++index)
    if (pthread_create(&threads[index], NULL, work, &workers[index])) return -1;
  work(&workers[0]);
  Worker all = workers[0];
  for (int index = 1; index < count; ++index) {
    pthread_join(threads[index], NULL);
    if (workers[index].start < all.start) all.start = workers[index].start;
    if (workers[index].end > all.end) all.end = workers[index].end;
    all.failed |= workers[index].failed;
  }
  pthread_barrier_destroy(&ready);
  return all.failed ? -1 : all.end - all.start;
}
