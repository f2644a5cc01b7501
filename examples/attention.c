// Runs causal attention from C on a Hopper GPU, and checks it. It needs the CUDA runtime alone:
//
//   ckdsl compile examples/attention.ckd --arch sm_90 -D T=bf16 -D CAUSAL=true --emit header -o attention.h
//   cc examples/attention.c -I. -I$CUDA_HOME/include -L$CUDA_HOME/lib64 -lcudart -lm -o attention && ./attention

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "attention.h"

enum { B = 3, H = 32, HK = 4, S = 300, D = 128, QUERIES = B * S * H * D, KEYS = B * S * HK * D };

static void check(const char* error) {
  if (error) fprintf(stderr, "%s\n", error), exit(1);
}

static void check_cuda(cudaError_t status) { check(status == cudaSuccess ? NULL : cudaGetErrorString(status)); }

static double from_bf16(uint16_t bits) {
  const uint32_t word = (uint32_t)bits << 16;
  float value;
  memcpy(&value, &word, sizeof value);
  return value;
}

// Fills `host` with numbers of variance 1, and returns a copy on the GPU.
static void* random_tensor(uint16_t* host, size_t count) {
  void* device;
  for (size_t at = 0; at < count; ++at) {
    const float value = (float)(sqrt(12) * (rand() / (double)RAND_MAX - 0.5));
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    host[at] = (uint16_t)(word >> 16);
  }
  check_cuda(cudaMalloc(&device, count * sizeof *host));
  check_cuda(cudaMemcpy(device, host, count * sizeof *host, cudaMemcpyHostToDevice));
  return device;
}

// The arrays lie in memory as [B, S, heads, D].
static uint16_t q[B][S][H][D], k[B][S][HK][D], v[B][S][HK][D], o[B][S][H][D];

// The relative RMS error of every seventh row, against double precision.
static double error_of(double scale) {
  double squared_error = 0, squared_size = 0;
  for (int row = 0; row < B * H * S; row += 7) {
    const int b = row / (H * S), h = row / S % H, i = row % S, g = h / (H / HK);
    double mixed[D] = {0}, total = 0;
    for (int j = 0; j <= i; ++j) {
      double score = 0;
      for (int d = 0; d < D; ++d) score += from_bf16(q[b][i][h][d]) * from_bf16(k[b][j][g][d]);
      const double weight = exp(score * scale);
      total += weight;
      for (int d = 0; d < D; ++d) mixed[d] += weight * from_bf16(v[b][j][g][d]);
    }
    for (int d = 0; d < D; ++d) {
      squared_error += pow(from_bf16(o[b][i][h][d]) - mixed[d] / total, 2);
      squared_size += pow(mixed[d] / total, 2);
    }
  }
  return sqrt(squared_error / squared_size);
}

int main(void) {
  static attention_kernel kernel;
  check(attention_load(&kernel));

  const int64_t by_query[] = {S * H * D, D, H * D, 1}, by_key[] = {S * HK * D, D, HK * D, 1};
  const ckdsl_const_bf16_4d queries = {random_tensor(&q[0][0][0][0], QUERIES), {B, H, S, D}, by_query};
  const ckdsl_const_bf16_4d keys = {random_tensor(&k[0][0][0][0], KEYS), {B, HK, S, D}, by_key};
  const ckdsl_const_bf16_4d values = {random_tensor(&v[0][0][0][0], KEYS), {B, HK, S, D}, by_key};
  ckdsl_bf16_4d out = {random_tensor(&o[0][0][0][0], QUERIES), {B, H, S, D}, by_query};
  const float scale = 1 / sqrtf(D);

  // A launch is queued on a stream, or captured in a graph.
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  check_cuda(cudaStreamCreate(&stream));
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  check(attention_launch(&kernel, stream, queries, keys, values, scale, out));
  check_cuda(cudaStreamEndCapture(stream, &graph));
  check_cuda(cudaGraphInstantiate(&replay, graph, 0));

  for (int is_replayed = 0; is_replayed < 2; ++is_replayed) {
    check_cuda(cudaMemsetAsync(out.data, 0xFF, sizeof o, stream));
    if (is_replayed) check_cuda(cudaGraphLaunch(replay, stream));
    else check(attention_launch(&kernel, stream, queries, keys, values, scale, out));
    check_cuda(cudaMemcpy(o, out.data, sizeof o, cudaMemcpyDeviceToHost));
    const double error = error_of(scale);
    printf("%s: relative error %.4f\n", is_replayed ? "replayed" : "launched", error);
    check(error < 0.01 ? NULL : "the result is wrong");
  }

  out.shape[2] = S - 1;
  const char* refusal = attention_launch(&kernel, stream, queries, keys, values, scale, out);
  printf("with a short output: %s\n", refusal ? refusal : "accepted");

  check_cuda(cudaGraphExecDestroy(replay));
  attention_unload(&kernel);
  return !refusal;
}
