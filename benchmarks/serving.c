/* The bare launches of serving.py: the kernels of a captured graph, each through cuLaunchKernelEx. */
#include <cuda.h>
#include <stdlib.h>

typedef struct {
  CUDA_KERNEL_NODE_PARAMS node;
  CUlaunchAttribute attributes[2];
} Launch;

static Launch* launches;
static size_t count;

/* Reads a graph that is a chain of kernels, in the order of its capture. Returns how many it has, or -1. */
int read_graph(CUgraph graph) {
  if (cuGraphGetNodes(graph, NULL, &count)) return -1;
  CUgraphNode nodes[count];
  if (cuGraphGetNodes(graph, nodes, &count) || !(launches = realloc(launches, count * sizeof *launches)))
    return -1;
  for (size_t index = 0; index < count; ++index) {
    CUlaunchAttribute* attributes = launches[index].attributes;
    /* Every kernel of the encoder is a dependent launch, which a graph keeps in its edges. */
    attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[0].value.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    if (cuGraphKernelNodeGetParams(nodes[index], &launches[index].node) ||
        cuGraphKernelNodeGetAttribute(nodes[index], attributes[1].id, &attributes[1].value))
      return -1;
  }
  return (int)count;
}

/* Returns the driver's status. */
int replay(CUstream stream) {
  for (Launch* launch = launches; launch < launches + count; ++launch) {
    const CUDA_KERNEL_NODE_PARAMS* node = &launch->node;
    const unsigned attributes = launch->attributes[1].value.clusterDim.x > 1 ? 2 : 1;
    const CUlaunchConfig config = {node->gridDimX,     node->gridDimY,  node->gridDimZ,       node->blockDimX,
                                   node->blockDimY,    node->blockDimZ, node->sharedMemBytes, stream,
                                   launch->attributes, attributes};
    const CUresult status =
        cuLaunchKernelEx(&config, node->kern ? (CUfunction)node->kern : node->func, node->kernelParams, NULL);
    if (status) return (int)status;
  }
  return 0;
}
