// Copies many pieces of device memory in one launch: the gather before a send, and the scatter
// after a receive.
//
// The library embeds copy.ptx, so that building it needs no CUDA toolkit. After changing this file:
//
//     nvcc --ptx --gpu-architecture=compute_70 copy.cu -o copy.ptx
//
// Use CUDA 12.0, since a driver refuses PTX from a toolkit newer than itself.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

struct Piece {
    u64 from, to, len;
};

constexpr u32 THREADS = 256;
constexpr u32 TILE = 32 * 1024;
constexpr u32 VECTOR = sizeof(uint4);

static __device__ void copy_tile(const u8 *from, u8 *to, u32 len);
static __device__ uint4 load_unaligned(const u8 *from);

// Launch with THREADS threads in a block and a grid of (pieces, y). The y blocks of a piece take
// turns at its tiles. No destination may overlap another, or a source.
extern "C" __global__ void __launch_bounds__(THREADS) copy_pieces(const Piece *table) {
    // The table is in host memory, so each read of it crosses the bus.
    __shared__ u64 fields[3];
    if (threadIdx.x < 3) {
        fields[threadIdx.x] = reinterpret_cast<const u64 *>(table + blockIdx.x)[threadIdx.x];
    }
    __syncthreads();
    const Piece piece = {fields[0], fields[1], fields[2]};

    for (u64 at = u64(blockIdx.y) * TILE; at < piece.len; at += u64(gridDim.y) * TILE) {
        const u64 left = piece.len - at;
        copy_tile(reinterpret_cast<const u8 *>(piece.from + at),
                  reinterpret_cast<u8 *>(piece.to + at), left < TILE ? left : TILE);
    }
}

// Stores aligned vectors in the middle of the tile, and single bytes at its two edges.
static __device__ void copy_tile(const u8 *from, u8 *to, u32 len) {
    const bool in_step = (u64(from) - u64(to)) % VECTOR == 0;
    // An unaligned load reaches past its vector on both sides, and must still stay in the tile.
    const u32 margin = in_step ? 0 : VECTOR;
    const u32 head = min(len, u32(-u64(to) % VECTOR) + margin);
    const u32 vectors = len - head < margin ? 0 : (len - head - margin) / VECTOR;
    const u32 tail = head + vectors * VECTOR;

    uint4 *out = reinterpret_cast<uint4 *>(to + head);
    if (in_step) {
        const uint4 *in = reinterpret_cast<const uint4 *>(from + head);
        for (u32 i = threadIdx.x; i < vectors; i += THREADS) {
            out[i] = in[i];
        }
    } else {
        for (u32 i = threadIdx.x; i < vectors; i += THREADS) {
            out[i] = load_unaligned(from + head + i * VECTOR);
        }
    }

    // Each edge is shorter than two vectors, so one byte a thread covers it.
    if (threadIdx.x < head) {
        to[threadIdx.x] = from[threadIdx.x];
    }
    if (tail + threadIdx.x < len) {
        to[tail + threadIdx.x] = from[tail + threadIdx.x];
    }
}

// Assembles a vector from the five aligned words that contain it.
static __device__ uint4 load_unaligned(const u8 *from) {
    const u32 skew = u64(from) % sizeof(u32);
    const u32 *words = reinterpret_cast<const u32 *>(from - skew);
    const u32 a = words[0], b = words[1], c = words[2], d = words[3], e = words[4];
    const u32 bits = skew * 8;
    return make_uint4(__funnelshift_r(a, b, bits), __funnelshift_r(b, c, bits),
                      __funnelshift_r(c, d, bits), __funnelshift_r(d, e, bits));
}
