// Prints a digest after each step. It has threads on their per-thread streams, a graph whose kernel
// needs more than the default stack, stream-ordered allocations, and a device reset.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define CHECK(call)                                                    \
    if (cudaError_t error = (call)) {                                  \
        fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error)); \
        _Exit(1);                                                      \
    }

constexpr int WORDS = 1 << 19, THREADS = 3, TABLE = 256;
constexpr size_t BYTES = WORDS * sizeof(uint64_t);

__global__ void stir(uint64_t *to, const uint64_t *from) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    volatile uint64_t table[TABLE];
    uint64_t word = from[index] + index;
    for (int i = 0; i < TABLE; i++) table[i] = word = word * 6364136223846793005 + 1;
    to[index] = table[(word >> 40) % TABLE];
}

struct Lane {
    uint64_t *words = nullptr, digest = 0;
    cudaGraphExec_t graph;

    void start() {
        cudaGraph_t captured;
        CHECK(cudaMalloc(&words, BYTES));
        CHECK(cudaMemset(words, 1, BYTES));
        CHECK(cudaStreamBeginCapture(0, cudaStreamCaptureModeThreadLocal));
        stir<<<WORDS / 256, 256>>>(words, words);
        CHECK(cudaStreamEndCapture(0, &captured));
        CHECK(cudaGraphInstantiate(&graph, captured));
    }

    void step() {
        if (!words) start();
        uint64_t *scratch;
        std::vector<uint64_t> host(WORDS);
        CHECK(cudaGraphLaunch(graph, 0));
        CHECK(cudaMallocAsync(&scratch, BYTES, 0));
        stir<<<WORDS / 256, 256>>>(scratch, words);
        CHECK(cudaMemcpyAsync(words, scratch, BYTES, cudaMemcpyDefault));
        CHECK(cudaFreeAsync(scratch, 0));
        CHECK(cudaMemcpy(host.data(), words, BYTES, cudaMemcpyDefault));
        for (uint64_t word : host) digest = digest * 31 + word;
    }
};

int main() {
    void *freed_by_the_reset;
    CHECK(cudaMalloc(&freed_by_the_reset, 1 << 30));
    CHECK(cudaDeviceReset());
    for (Lane lanes[THREADS];;) {
        std::vector<std::thread> threads;
        for (Lane &lane : lanes) threads.emplace_back(&Lane::step, &lane);
        for (std::thread &thread : threads) thread.join();
        for (Lane &lane : lanes) printf("%016lx", lane.digest);
        puts("");
        fflush(stdout);
    }
}
