// Runs a kernel's groups one after another. Each thread is a fibre, which runs until it has to wait for others.
#undef _FORTIFY_SOURCE  // it forbids a jump to another stack
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, LANES = 32, STACK_BYTES = 1 << 17, SHARED_WORDS = 8 };
enum { SUCCESS = 0, MISALIGNED = 716, LAUNCH_FAILED = 719 };
enum State { READY, AT_BARRIER, AT_EXCHANGE, DONE };
typedef void Kernel(void** arguments);

struct Thread { jmp_buf place; State state; bool exists; unsigned exchanges; };
static Thread threads[MOST_THREADS];
static jmp_buf scheduler;
static Kernel* kernel;
static void** arguments;
static int status;
// Two tables for each warp, so that a lane may go on to the next exchange while others still read this one.
static unsigned tables[MOST_THREADS / LANES][2][LANES][SHARED_WORDS];

extern "C" { struct { unsigned x; } threadIdx, blockIdx; }

static void pause(State state) {
  Thread& own = threads[threadIdx.x];
  own.state = state;
  if (!_setjmp(own.place)) _longjmp(scheduler, 1);
}

static void live() {
  for (;;) {
    kernel(arguments);
    pause(DONE);
  }
}

__attribute__((noinline)) static void resume(unsigned number) {
  threadIdx.x = number;
  if (_setjmp(scheduler)) return;
  if (threads[number].exists) _longjmp(threads[number].place, 1);
  threads[number].exists = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, live, 0);
  setcontext(&context);
}

static bool all_are(State state, unsigned first, unsigned end) {
  for (unsigned number = first; number < end; number++) if (threads[number].state != state) return false;
  return true;
}

static void wake(unsigned first, unsigned end) {
  for (unsigned number = first; number < end; number++) threads[number].state = READY;
}

// A warp runs as far as it can before the next starts, in either order, so that a missing barrier shows.
static bool run_group(unsigned count, bool backwards) {
  unsigned warps = (count + LANES - 1) / LANES;
  for (unsigned number = 0; number < count; number++) threads[number].exchanges = 0;
  do {
    for (unsigned turn = 0; turn < warps; turn++) {
      unsigned first = (backwards ? warps - 1 - turn : turn) * LANES;
      unsigned end = first + LANES < count ? first + LANES : count;
      do {
        wake(first, end);
        for (unsigned lane = 0; lane < end - first; lane++) resume(backwards ? end - 1 - lane : first + lane);
      } while (all_are(AT_EXCHANGE, first, end));
    }
  } while (all_are(AT_BARRIER, 0, count));
  if (all_are(DONE, 0, count)) return true;
  for (Thread& thread : threads) thread.exists = false;
  return false;
}

extern "C" void __syncthreads() { pause(AT_BARRIER); }

extern "C" void report_misaligned() { status = MISALIGNED; }

// Returns the words that each lane of the warp gave.
extern "C" void* exchange(const unsigned* words, int count) {
  auto& table = tables[threadIdx.x / LANES][threads[threadIdx.x].exchanges++ % 2];
  memcpy(table[threadIdx.x % LANES], words, count * sizeof(unsigned));
  pause(AT_EXCHANGE);
  return table;
}

extern "C" int launch(Kernel* function, void (*spoil_shared)(), void** given, unsigned groups, unsigned count) {
  kernel = function;
  arguments = given;
  status = SUCCESS;
  for (unsigned group = 0; group < groups; group++) {
    blockIdx.x = groups - 1 - group;
    spoil_shared();
    if (!run_group(count, group % 2)) return LAUNCH_FAILED;
  }
  return status;
}
