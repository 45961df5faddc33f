// What every kernel shares: the job, bitmaps over its text, and sums across a block.
//
// Bit p of a bitmap is about byte p of the text. The steps talk to each other through four:
//   ends     a piece cannot span this position; set at 0 and at the size of the text
//   covered  this byte is an added token or was dropped, so it is in no piece
//   emitted  a token starts here, and slots[p] holds its id
//   trouble  the document that holds this byte must be finished on the CPU
// Unless a kernel says otherwise, thread t owns the CHUNK_BYTES bytes of word t.
//
// Sizes are read from the job and never passed as arguments, so one captured graph serves every
// job that fits it. The capital names that are not defined here come from layout.py.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define INLINE __device__ __forceinline__

#ifndef COUNT_WORK
#define COUNT_WORK(counter)  // only the emulator counts
#endif

constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr u32 ID_MASK = (1u << ID_BITS) - 1;
constexpr int WARPS = THREADS / 32;
constexpr int QUEUES = 4;

INLINE int round_up_16(int bytes) { return (bytes + 15) & ~15; }

struct alignas(16) Job {
  int size, documents, split_special, deliver_ids, malformed;
  int before, after;  // how many ids of `frame` go before each document, and how many after
  int frame[MAX_FRAME_IDS];

  INLINE u8* text() const { return (u8*)(this + 1); }
  INLINE int* offsets_for(int bytes) const {
    return (int*)(text() + round_up_16(bytes) + TEXT_PADDING_BYTES);
  }
  INLINE const int* offsets() const { return offsets_for(size); }

  // Whether this block has nothing to do. The position just after the text is work too.
  INLINE bool idle() const { return malformed || (int)blockIdx.x * BLOCK_BYTES > size; }
};

enum Reason { STEP_BUDGET, LONG_PIECE, NO_TOKEN, NOT_NORMALIZED, REASONS };

struct Tally {
  u32 queued[QUEUES];
  u32 troubles[REASONS];
};

INLINE int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
INLINE int lane_index() { return threadIdx.x & 31; }
INLINE int thread_count() { return gridDim.x * blockDim.x; }

// ---- Bitmaps

INLINE bool bit(const u32* bits, int p) { return bits[p >> 5] >> (p & 31) & 1; }
INLINE void set_bit(u32* bits, int p) { atomicOr(&bits[p >> 5], 1u << (p & 31)); }
INLINE int lowest_bit(u32 word) { return __ffs(word) - 1; }
INLINE int highest_bit(u32 word) { return 31 - __clz(word); }

// A word with its lowest `count` bits set; `count` may be negative or above 32.
INLINE u32 low_bits(int count) { return count >= 32 ? ~0u : (1u << max(count, 0)) - 1; }

INLINE void set_bits(u32* bits, int start, int stop) {
  for (int base = start & ~31; base < stop; base += 32)
    atomicOr(&bits[base >> 5], low_bits(stop - base) & ~low_bits(start - base));
}

// The distance from p to the next set bit, or some number above `limit`.
INLINE int distance_to_next(const u32* bits, int p, int limit) {
  int base = (p + 1) & ~31;
  u32 word = bits[base >> 5] & ~low_bits(p + 1 - base);
  while (!word) {
    base += 32;
    if (base - p > limit) return base - p;
    word = bits[base >> 5];
  }
  return base + lowest_bit(word) - p;
}

// The last set bit before p. There must be one.
INLINE int previous_bit(const u32* bits, int p) {
  int index = p >> 5;
  u32 word = bits[index] & low_bits(p & 31);
  while (!word) word = bits[--index];
  return index * 32 + highest_bit(word);
}

// Sets bits at ascending positions, with one atomic operation a word.
struct BitWriter {
  u32* bits;
  int index = 0;
  u32 pending = 0;

  INLINE explicit BitWriter(u32* target) : bits(target) {}
  INLINE ~BitWriter() { flush(); }
  INLINE void set(int p) {
    if (p >> 5 != index) flush();
    index = p >> 5;
    pending |= 1u << (p & 31);
  }
  INLINE void flush() {
    if (pending) atomicOr(&bits[index], pending);
    pending = 0;
  }
};

INLINE void give_up(u32* trouble, Tally* tally, int p, Reason reason) {
  set_bit(trouble, p);
  atomicOr(&tally->troubles[reason], 1u);
}

// ---- Whole blocks: every thread must call these

struct Sum {
  int before;  // over the threads below this one
  int total;
};

INLINE Sum block_sum(int value) {
  __shared__ int warp_totals[WARPS];
  const int lane = lane_index(), warp = threadIdx.x >> 5;
  int running = value;
  for (int step = 1; step < 32; step *= 2) {
    const int lower = __shfl_up_sync(ALL_LANES, running, step);
    if (lane >= step) running += lower;
  }
  __syncthreads();  // an earlier call may still be reading
  if (lane == 31) warp_totals[warp] = running;
  __syncthreads();
  Sum sum = {running - value, 0};
  for (int other = 0; other < WARPS; ++other) {
    if (other < warp) sum.before += warp_totals[other];
    sum.total += warp_totals[other];
  }
  return sum;
}

// A job has so few blocks that each adds up the others' counts, which saves a scan kernel.
INLINE int sum_of_first(const int* counts, int blocks) {
  int share = 0;
  for (int block = threadIdx.x; block < blocks; block += THREADS) share += counts[block];
  return block_sum(share).total;
}

template <class T>
INLINE void copy_to_shared(T* shared, const T* global, int count) {
  for (int i = threadIdx.x; i < count; i += THREADS) shared[i] = global[i];
}

// ---- Ranks

// The first index in [low, high) whose value is above `value`, or `high`.
INLINE int first_above(const int* ascending, int low, int high, int value) {
  while (low < high) {
    const int middle = (low + high) >> 1;
    if (ascending[middle] > value) high = middle;
    else low = middle + 1;
  }
  return low;
}

// For the positions of one block: how many bits of a bitmap lie before each, and which documents
// start there. `counts` holds the number of bits in each block.
struct BlockRanks {
  u32 words[THREADS];
  int bases[THREADS];
  int documents[2];  // first, and one past the last; the end of the text counts as a start

  INLINE void fill(const Job* job, const u32* bits, const int* counts) {
    const u32 word = words[threadIdx.x] = bits[thread_index()];
    const int earlier_blocks = sum_of_first(counts, blockIdx.x);
    bases[threadIdx.x] = earlier_blocks + block_sum(__popc(word)).before;
    if (threadIdx.x < 2) {
      const int edge = (blockIdx.x + threadIdx.x) * BLOCK_BYTES;
      documents[threadIdx.x] = first_above(job->offsets(), 0, job->documents + 1, edge - 1);
    }
    __syncthreads();
  }
  INLINE bool is_set(int p) const { return bit(words, p % BLOCK_BYTES); }
  INLINE int before(int p) const {
    const int word = p % BLOCK_BYTES / 32;
    return bases[word] + __popc(words[word] & low_bits(p & 31));
  }
};
