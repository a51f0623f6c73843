// The hash partition and hash join of local-merge. Every kernel takes one row a thread.
//
// The binary embeds merge.ptx, so that building it needs no CUDA toolkit. After changing this file:
//
//     nvcc --ptx --gpu-architecture=compute_70 merge.cu -o merge.ptx
//
// Use CUDA 12.0, since a driver refuses PTX from a toolkit newer than itself.

typedef unsigned int u32;
typedef unsigned long long u64;

struct Row {
    u64 key, payload;
};

// A left row in a hash chain. `next` and the chains' heads count from 1, so that 0 ends a chain.
struct Entry {
    u64 key, payload, next;
};

struct JoinedRow {
    u64 key, left, right;
};

// One counter for each bucket. Worker w has bucket 2w for left rows and 2w + 1 for right rows.
extern __shared__ u32 tally[];

static __device__ u32 row_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

static __device__ u64 scramble(u64 x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
    return x ^ (x >> 31);
}

// The hash's high half chooses the worker, and its low half the chain.
static __device__ u32 bucket_of(u64 key, bool right, u32 buckets) {
    return 2 * __umulhi(scramble(key) >> 32, buckets / 2) + right;
}

static __device__ u32 chain_of(u64 key, u32 chains) { return __umulhi(scramble(key), chains); }

// Advances each bucket's cursor by the number of this block's rows in it, and returns the place
// that this reserves for the calling thread's row. All threads of a block must call it.
static __device__ u32 reserve(const Row *tables, u32 rows, u32 buckets, u32 *cursors) {
    for (u32 b = threadIdx.x; b < buckets; b += blockDim.x) tally[b] = 0;
    __syncthreads();

    u32 i = row_index(), bucket = 0, place = 0;
    if (i < rows) {
        bucket = bucket_of(tables[i].key, i >= rows / 2, buckets);
        place = atomicAdd(&tally[bucket], 1);
    }
    __syncthreads();

    for (u32 b = threadIdx.x; b < buckets; b += blockDim.x) {
        if (tally[b] != 0) tally[b] = atomicAdd(&cursors[b], tally[b]);
    }
    __syncthreads();
    return tally[bucket] + place;
}

// `tables` is the left table, then the right. `counts` starts at zero.
extern "C" __global__ void count(const Row *tables, u32 rows, u32 buckets, u32 *counts) {
    reserve(tables, rows, buckets, counts);
}

// `cursors` starts at each bucket's offset in `output`.
extern "C" __global__ void scatter(const Row *tables, u32 rows, u32 buckets, u32 *cursors,
                                   u64 stamp, Row *output) {
    u32 place = reserve(tables, rows, buckets, cursors), i = row_index();
    if (i < rows) output[place] = Row{tables[i].key, tables[i].payload + stamp};
}

// Adds `left` to the hash table, as the entries from `first` on.
extern "C" __global__ void build(const Row *left, u32 rows, u32 *heads, u32 chains, Entry *entries,
                                 u32 first) {
    u32 i = row_index();
    if (i >= rows) return;
    Row row = left[i];
    u32 next = atomicExch(&heads[chain_of(row.key, chains)], first + i + 1);
    entries[first + i] = Entry{row.key, row.payload, next};
}

// Counts every match in `matches`, and stores those that fit in `joined`.
extern "C" __global__ void probe(const Row *right, u32 rows, const u32 *heads, u32 chains,
                                 const Entry *entries, JoinedRow *joined, u64 capacity,
                                 u64 *matches) {
    u32 i = row_index();
    if (i >= rows) return;
    Row row = right[i];
    for (u64 link = heads[chain_of(row.key, chains)]; link != 0; link = entries[link - 1].next) {
        if (entries[link - 1].key != row.key) continue;
        u64 place = atomicAdd(matches, 1ull);
        if (place < capacity) {
            joined[place] = JoinedRow{row.key, entries[link - 1].payload, row.payload};
        }
    }
}
