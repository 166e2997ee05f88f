// The kernels that survey, encode and decode tiles, in which one block of threads takes one tile, and
// one that uploads bytes.
//
// src/reference has the same on the CPU, and describes the digest and the code.
// After a change, run `make kernels`.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

// These four are as in src/abi.rs.
struct Job {
    u64 tile;
    u32 offset;
    u16 pages;
    u8 format, base;
};

struct Batch {
    u64 output, key;
    u32 tile_size, count;
    Job jobs[248];
};

struct Finding {
    u64 digest[4];
    u32 first_word;
    u16 pages;
    u8 format, base;
    u32 differences, unused;
};

struct Pull {
    u64 to, from, len;
};

constexpr u32 THREADS = 512, WARPS = THREADS / 32, PAGE = 4096;
constexpr u32 ALL_LANES = ~0u, ESCAPE = 7, FORMATS = 5;
constexpr u32 MAX_GROUPS = (2 << 20) / 1024;

// A group is 1024 values, so a lane has WIDTH words of it, and FIELD words of its code.
template <u32 ID_, u32 WIDTH_, u32 EXPONENT_>
struct Format {
    static constexpr u32 ID = ID_, WIDTH = WIDTH_, EXPONENT = EXPONENT_;
    static constexpr u32 MANTISSA = WIDTH - 1 - EXPONENT, FIELD = 4 + MANTISSA;
    static constexpr u32 RAW_BYTES = 128 * WIDTH, FIELD_BYTES = 128 * FIELD;

    static __device__ u32 exponent(u32 value) { return value >> MANTISSA & (1 << EXPONENT) - 1; }

    static __device__ u32 group_bytes(u32 escapes) {
        return min(FIELD_BYTES + (escapes + 3 & ~3), RAW_BYTES);
    }
};

template <typename Work>
__device__ __forceinline__ void with_format(u32 id, Work work) {
    switch (id) {
    case 0: return work(Format<0, 16, 8>{});
    case 1: return work(Format<1, 32, 8>{});
    case 2: return work(Format<2, 16, 5>{});
    case 3: return work(Format<3, 8, 4>{});
    case 4: return work(Format<4, 8, 5>{});
    }
}

// The index-th run of BITS bits. With a constant index, the words stay in registers.
template <u32 BITS>
__device__ __forceinline__ u32 get_bits(const u32* words, u32 index) {
    u32 word = index * BITS / 32, shift = index * BITS % 32;
    u32 next = shift + BITS > 32 ? words[word + 1] : 0;
    return __funnelshift_r(words[word], next, shift) & ~0u >> 32 - BITS;
}

template <u32 BITS>
__device__ __forceinline__ void put_bits(u32* words, u32 index, u32 bits) {
    u32 word = index * BITS / 32, shift = index * BITS % 32;
    words[word] |= bits << shift;
    if (shift + BITS > 32) words[word + 1] |= bits >> 32 - shift;
}

__device__ __forceinline__ void load_vector(u32* words, const uint4* from) {
    uint4 vector = *from;
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
}

template <typename T>
__device__ __forceinline__ T warp_sum(T value) {
    for (u32 distance = 16; distance; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// The sum over this lane and those before it.
__device__ __forceinline__ u32 running_sum(u32 value) {
    for (u32 distance = 1; distance < 32; distance *= 2) {
        u32 before = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % 32 >= distance) value += before;
    }
    return value;
}

__device__ __forceinline__ u32 pages_for(u32 bytes, u32 groups) {
    return (bytes + 4 * groups + PAGE - 1) / PAGE;
}

// The format and the base that code a sample of the tile best, as format << 8 | base.
__device__ __forceinline__ u32 choose(const uint4* tile, u32 tile_size) {
    __shared__ u32 counts[FORMATS][256], best;
    for (u32 bin = threadIdx.x; bin < FORMATS * 256; bin += THREADS) counts[bin / 256][bin % 256] = 0;
    if (threadIdx.x == 0) best = ~0u;
    u32 words[4], stride = tile_size / 16 / THREADS;
    load_vector(words, tile + threadIdx.x * stride + threadIdx.x * 157 % stride);
    __syncthreads();
#pragma unroll
    for (u32 id = 0; id < FORMATS; id++) {
        with_format(id, [&](auto format) {
            using F = decltype(format);
#pragma unroll
            for (u32 i = 0; i < 128 / F::WIDTH; i++)
                atomicAdd(&counts[F::ID][F::exponent(get_bits<F::WIDTH>(words, i))], 1);
        });
    }
    __syncthreads();
#pragma unroll
    for (u32 id = 0; id < FORMATS; id++) {
        with_format(id, [&](auto format) {
            using F = decltype(format);
            u32 base = threadIdx.x, values = THREADS * 128 / F::WIDTH, escapes = values;
            if (base + ESCAPE > 1 << F::EXPONENT) return;
            for (u32 i = 0; i < ESCAPE; i++) escapes -= counts[F::ID][base + i];
            atomicMin(&best, values * F::FIELD + 8 * escapes << 11 | F::ID << 8 | base);
        });
    }
    __syncthreads();
    return best & 0x7ff;
}

// Writes a Finding for each job to the output.
extern "C" __global__ void __launch_bounds__(THREADS, 2) survey(const __grid_constant__ Batch batch) {
    __shared__ u64 digest[4];
    __shared__ u32 all_bytes, all_differences;
    if (threadIdx.x < 4) digest[threadIdx.x] = 0;
    if (threadIdx.x == 0) all_bytes = all_differences = 0;
    auto tile = (const uint4*)batch.jobs[blockIdx.x].tile, key = (const uint4*)batch.key;
    u32 choice = choose(tile, batch.tile_size), base = choice & 255, first_word = tile->x;
    u32 bytes = 0, differences = 0, groups = 0;
    u64 sums[4] = {};
    with_format(choice >> 8, [&](auto format) {
        using F = decltype(format);
        groups = batch.tile_size / F::RAW_BYTES;
        for (u32 group = threadIdx.x / 32; group < groups; group += WARPS) {
            u32 escapes = 0;
#pragma unroll 4
            for (u32 row = 0; row < F::WIDTH / 4; row++) {
                u32 at = group * (F::RAW_BYTES / 16) + row * 32 + threadIdx.x % 32, words[4], keys[12];
                load_vector(words, tile + at);
#pragma unroll
                for (u32 i = 0; i < 3; i++) load_vector(keys + 4 * i, key + at + i);
#pragma unroll
                for (u32 i = 0; i < 8; i++) {
                    u32 pair = i % 2 * 2, shifted = pair + i / 2 * 2;
                    sums[i / 2] += u64(words[pair] + keys[shifted]) * (words[pair + 1] + keys[shifted + 1]);
                }
#pragma unroll
                for (u32 i = 0; i < 4; i++) differences |= words[i] ^ first_word;
#pragma unroll
                for (u32 i = 0; i < 128 / F::WIDTH; i++)
                    escapes += F::exponent(get_bits<F::WIDTH>(words, i)) - base >= ESCAPE;
            }
            bytes += F::group_bytes(warp_sum(escapes));
        }
    });
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        u64 sum = warp_sum(sums[i]);
        if (threadIdx.x % 32 == 0) atomicAdd(&digest[i], sum);
    }
    if (threadIdx.x % 32 == 0) atomicAdd(&all_bytes, bytes);
    atomicOr(&all_differences, differences);
    __syncthreads();
    if (threadIdx.x == 0) {
        ((Finding*)batch.output)[blockIdx.x] = {
            {digest[0], digest[1], digest[2], digest[3]},
            first_word, u16(pages_for(all_bytes, groups)), u8(choice >> 8), u8(base), all_differences, 0};
    }
}

// Writes each job's code at its offset in the output. If a code does not take the job's pages, as
// when the tile has changed since its survey, nothing is written past them and *key becomes 1.
extern "C" __global__ void __launch_bounds__(THREADS) encode(const __grid_constant__ Batch batch) {
    __shared__ u32 sizes[2][WARPS];
    const Job job = batch.jobs[blockIdx.x];
    u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32* code = (u32*)(batch.output + job.offset);
    with_format(job.format, [&](auto format) {
        using F = decltype(format);
        u32 groups = batch.tile_size / F::RAW_BYTES, room = job.pages * PAGE - 4 * groups, done = 0;
        for (u32 group = warp; group < groups; group += WARPS) {
            u32 words[F::WIDTH], escapes = 0;
#pragma unroll
            for (u32 row = 0; row < F::WIDTH / 4; row++)
                load_vector(words + 4 * row, (const uint4*)job.tile + group * (F::RAW_BYTES / 16) + row * 32 + lane);
#pragma unroll
            for (u32 i = 0; i < 32; i++)
                escapes += F::exponent(get_bits<F::WIDTH>(words, i)) - job.base >= ESCAPE;
            u32 escapes_so_far = running_sum(escapes);
            u32 size = F::group_bytes(__shfl_sync(ALL_LANES, escapes_so_far, 31));

            // Two rows in turn need only one barrier.
            u32* row = sizes[group / WARPS % 2];
            if (lane == 0) row[warp] = size;
            __syncthreads();
            u32 ends = done + running_sum(lane < WARPS ? row[lane] : 0);
            u32 end = __shfl_sync(ALL_LANES, ends, warp);
            done = __shfl_sync(ALL_LANES, ends, 31);
            if (end > room) continue;

            u32* out = code + (end - size) / 4;
            if (lane == 0) code[room / 4 + group] = end;
            if (size == F::RAW_BYTES) {
#pragma unroll
                for (u32 i = 0; i < F::WIDTH; i++) out[i * 32 + lane] = words[i];
                continue;
            }
            u32 fields[F::FIELD] = {};
            u8* escape = (u8*)out + F::FIELD_BYTES + escapes_so_far - escapes;
#pragma unroll
            for (u32 i = 0; i < 32; i++) {
                u32 value = get_bits<F::WIDTH>(words, i), step = min(F::exponent(value) - job.base, ESCAPE);
                if (step == ESCAPE) *escape++ = F::exponent(value);
                u32 sign = value >> F::WIDTH - 1, mantissa = value & (1 << F::MANTISSA) - 1;
                put_bits<F::FIELD>(fields, i, (sign << 3 | step) << F::MANTISSA | mantissa);
            }
            while (lane == 31 && escape < (u8*)out + size) *escape++ = 0;
#pragma unroll
            for (u32 i = 0; i < F::FIELD; i++) out[i * 32 + lane] = fields[i];
        }
        for (u32 at = done / 4 + threadIdx.x; at < room / 4; at += THREADS) code[at] = 0;
        if (threadIdx.x == 0 && pages_for(done, groups) != job.pages) *(u32*)batch.key = 1;
    });
}

// Turns each job's code into its tile. The code is where `encode` puts it, or without an output at the
// start of the tile. No group's code is longer than the group, so going from the last group to the
// first overwrites only code that has been read. Whatever the code holds, nothing is written outside
// the tile, and no more than a tile's length is read.
extern "C" __global__ void __launch_bounds__(THREADS) decode(const __grid_constant__ Batch batch) {
    __shared__ u32 bounds[MAX_GROUPS + 1];
    if (blockIdx.x >= batch.count) return;
    const Job job = batch.jobs[blockIdx.x];
    u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32* tile = (u32*)job.tile;
    const u32* code = batch.output ? (const u32*)(batch.output + job.offset) : tile;
    with_format(job.format, [&](auto format) {
        using F = decltype(format);
        u32 groups = batch.tile_size / F::RAW_BYTES, room = job.pages * PAGE - 4 * groups;
        for (u32 group = threadIdx.x; group < groups; group += THREADS)
            bounds[group + 1] = min(code[room / 4 + group], (group + 1) * F::RAW_BYTES);
        if (threadIdx.x == 0) bounds[0] = 0;
        __syncthreads();
        for (int group = groups - WARPS + warp; group >= 0; group -= WARPS) {
            const u32* in = code + bounds[group] / 4;
            u32 words[F::WIDTH] = {};
            if (bounds[group + 1] - bounds[group] == F::RAW_BYTES) {
#pragma unroll
                for (u32 i = 0; i < F::WIDTH; i++) words[i] = in[i * 32 + lane];
            } else {
                u32 fields[F::FIELD], escapes = 0;
#pragma unroll
                for (u32 i = 0; i < F::FIELD; i++) fields[i] = in[i * 32 + lane];
#pragma unroll
                for (u32 i = 0; i < 32; i++)
                    escapes += (get_bits<F::FIELD>(fields, i) >> F::MANTISSA & 7) == ESCAPE;
                u32 at = min(F::FIELD_BYTES + running_sum(escapes), F::RAW_BYTES) - escapes;
#pragma unroll
                for (u32 i = 0; i < 32; i++) {
                    u32 field = get_bits<F::FIELD>(fields, i), step = field >> F::MANTISSA & 7;
                    u32 exponent = step == ESCAPE ? ((const u8*)in)[at++] : job.base + step;
                    u32 sign = field >> F::FIELD - 1, mantissa = field & (1 << F::MANTISSA) - 1;
                    put_bits<F::WIDTH>(words, i, (sign << F::EXPONENT | exponent) << F::MANTISSA | mantissa);
                }
            }
            __syncthreads();
#pragma unroll
            for (u32 row = 0; row < F::WIDTH / 4; row++) {
                ((uint4*)tile)[group * (F::RAW_BYTES / 16) + row * 32 + lane] = {
                    words[4 * row], words[4 * row + 1], words[4 * row + 2], words[4 * row + 3]};
            }
        }
    });
}

// Copies from pinned host memory to the device. Each thread has four loads on the link at a time.
extern "C" __global__ void __launch_bounds__(THREADS) pull(const __grid_constant__ Pull pull) {
    auto from = (const uint4*)pull.from;
    auto to = (uint4*)pull.to;
    u64 count = pull.len / 16, stride = gridDim.x * THREADS;
    for (u64 first = blockIdx.x * THREADS + threadIdx.x; first < count; first += 4 * stride) {
        uint4 vectors[4];
#pragma unroll
        for (u32 i = 0; i < 4; i++)
            if (first + i * stride < count) vectors[i] = from[first + i * stride];
#pragma unroll
        for (u32 i = 0; i < 4; i++)
            if (first + i * stride < count) to[first + i * stride] = vectors[i];
    }
}
