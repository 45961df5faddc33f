// Just enough of CUDA C++ for a host compiler to build raytok's kernels.
//
// Blocks run one after another. The threads of a block are fibers, and each runs until it meets
// a barrier, so whatever a barrier should have ordered and did not goes wrong in one of the two
// thread orders.

#if defined(__APPLE__)  // or its <ucontext.h> refuses to compile
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#endif

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

// ---- Switching between fibers

#if defined(__x86_64__) && defined(__ELF__)
// Saves the callee-saved registers on one stack and takes them from another. Unlike swapcontext
// it makes no system call, and is over a hundred times faster.
extern "C" __attribute__((visibility("hidden"))) void raytok_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden raytok_switch
  .globl raytok_switch
raytok_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

struct Context {
  void* stack_pointer;
  void start(char* stack, size_t bytes, void (*entry)()) {
    void** top = (void**)(stack + bytes);
    top[-1] = nullptr;
    top[-2] = (void*)entry;
    stack_pointer = top - 8;
  }
  void switch_to(Context& other) { raytok_switch(&stack_pointer, other.stack_pointer); }
};
#else
#include <ucontext.h>

struct Context {
  ucontext_t state;
  void start(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&state);
    state.uc_stack.ss_sp = stack;
    state.uc_stack.ss_size = bytes;
    makecontext(&state, entry, 0);
  }
  void switch_to(Context& other) { swapcontext(&state, &other.state); }
};
#endif

namespace emulator {

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 65536 + 320;  // not a power of two, or all would share cache sets
constexpr size_t MAX_SHARED_BYTES = 48 * 1024;
constexpr int POISON = 0xCD;

enum Status { RUNNABLE, AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };

struct Fiber {
  Context context;
  Status status;
  bool started;
  unsigned shuffles;
  unsigned offered[2];  // alternating, so that a shuffle needs one barrier and not two
};

static Fiber fibers[MAX_THREADS];
static Context scheduler;
static void (*kernel)(void**);
static void** arguments;
static const char* failure;
static uint64_t block_serial;
static size_t shared_bytes;

static struct {
  uint64_t dfa_steps, pieces, piece_probes, pair_probes, merge_steps;
} work;
#define COUNT_WORK(counter) (++emulator::work.counter)

static void pause(Status status) {
  fibers[threadIdx.x].status = status;
  fibers[threadIdx.x].context.switch_to(scheduler);
}

// A fiber is made once, and then is the same thread of every block.
static void fiber_main() {
  for (;;) {
    kernel(arguments);
    pause(FINISHED);
  }
}

static void resume(int thread) {
  Fiber& fiber = fibers[thread];
  if (!fiber.started) {
    fiber.context.start((char*)aligned_alloc(64, STACK_BYTES), STACK_BYTES, fiber_main);
    fiber.started = true;
  }
  threadIdx.x = thread;
  scheduler.switch_to(fiber.context);
}

// Runs a warp until it finishes or reaches a block barrier. Its lanes must agree on which.
static Status run_warp(int warp, bool reverse) {
  Fiber* lanes = fibers + warp * 32;
  do {
    for (int i = 0; i < 32; ++i) resume(warp * 32 + (reverse ? 31 - i : i));
    for (int lane = 1; lane < 32; ++lane)
      if (lanes[lane].status != lanes[0].status) failure = "a warp diverged at a barrier";
  } while (!failure && lanes[0].status == AT_WARP_BARRIER);
  return lanes[0].status;
}

static void run_block(bool reverse) {
  const int warps = blockDim.x / 32;
  ++block_serial;
  shared_bytes = 0;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].shuffles = 0;
  for (int finished = 0; finished < warps && !failure;) {
    for (int i = 0; i < warps && !failure; ++i)
      finished += run_warp(reverse ? warps - 1 - i : i, reverse) == FINISHED;
    if (!failure && finished && finished < warps)
      failure = "some warps left while others wait at a barrier";
  }
}

// What `__shared__ T name;` is rewritten to call. The lambda's type tells declarations apart.
template <class T, class Declaration>
T& shared(Declaration) {
  static T* storage = (T*)malloc(sizeof(T));
  static uint64_t last_block;
  if (last_block != block_serial) {
    last_block = block_serial;
    memset((void*)storage, POISON, sizeof(T));
    if ((shared_bytes += sizeof(T)) > MAX_SHARED_BYTES) failure = "over 48 KiB of shared memory";
  }
  return *storage;
}

static unsigned shuffle(unsigned mask, unsigned value, int source_lane) {
  if (mask != 0xFFFFFFFF) failure = "only whole-warp shuffles are emulated";
  const unsigned thread = threadIdx.x, turn = fibers[thread].shuffles++ & 1;
  fibers[thread].offered[turn] = value;
  pause(AT_WARP_BARRIER);
  return source_lane < 0 ? value : fibers[(thread & ~31) + source_lane].offered[turn];
}

// ---- Calling a kernel from Python

// As NumPy names it: "u4". A pointer is "*" and its target, or "*V" and a struct's alignment.
template <class T>
std::string type_name() {
  if constexpr (std::is_pointer_v<T>) return "*" + type_name<std::remove_pointer_t<T>>();
  else if constexpr (std::is_class_v<T>) return "V" + std::to_string(alignof(T));
  else return (std::is_signed_v<T> ? "i" : "u") + std::to_string(sizeof(T));
}

template <class... Parameters>
const char* signature(void (*)(Parameters...)) {
  static const std::string text = ((type_name<Parameters>() + " ") + ...);
  return text.c_str();
}

template <class... Parameters, size_t... I>
void call(void (*function)(Parameters...), void** values, std::index_sequence<I...>) {
  function((Parameters)(uintptr_t)values[I]...);
}

template <class... Parameters>
void call(void (*function)(Parameters...), void** values) {
  call(function, values, std::index_sequence_for<Parameters...>());
}

}  // namespace emulator

#define EXPORT_KERNEL(name)                                                          \
  extern "C" const char* name##_signature() { return emulator::signature(name); }    \
  extern "C" void name##_call(void** values) { emulator::call(name, values); }

// Returns what went wrong, or null.
extern "C" const char* emulator_launch(void (*kernel)(void**), void** arguments, int blocks,
                                       int threads, int reverse) {
  emulator::kernel = kernel;
  emulator::arguments = arguments;
  emulator::failure = nullptr;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (int i = 0; i < blocks && !emulator::failure; ++i) {
    blockIdx.x = reverse ? blocks - 1 - i : i;
    emulator::run_block(reverse);
  }
  if (emulator::failure)  // these fibers are stuck inside the kernel
    for (emulator::Fiber& fiber : emulator::fibers) fiber.started = false;
  return emulator::failure;
}

extern "C" void* emulator_work() { return &emulator::work; }

// ---- Intrinsics

inline void __syncthreads() { emulator::pause(emulator::AT_BLOCK_BARRIER); }
inline void __syncwarp() { emulator::pause(emulator::AT_WARP_BARRIER); }

template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta) {
  return emulator::shuffle(mask, value, (int)(threadIdx.x & 31) - delta);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes) {
  return emulator::shuffle(mask, value, (threadIdx.x & 31) ^ lanes);
}

inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int __ffs(unsigned word) { return __builtin_ffs(word); }
inline int __clz(unsigned word) { return word ? __builtin_clz(word) : 32; }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((uint64_t)high << 32 | low) >> (shift & 31);
}

inline unsigned atomicOr(unsigned* at, unsigned bits) { return std::exchange(*at, *at | bits); }
inline unsigned atomicAdd(unsigned* at, unsigned more) { return std::exchange(*at, *at + more); }

template <class T>
T min(T a, T b) { return a < b ? a : b; }

template <class T>
T max(T a, T b) { return a < b ? b : a; }
