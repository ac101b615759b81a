// CUDA threads as cooperative fibers. A thread runs until it ends or must wait, a warp until all
// its threads do, and so does a block: the most lopsided legal order, which exposes races best.
// A thread that ends hands its fiber on, so a kernel that never waits is a plain loop on one stack.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <initializer_list>

#include "runner.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 1 << 20;
constexpr unsigned kMaxCluster = 16, kMaxThreads = 1024;
constexpr int kUndefined = 0xff;  // as a float of any width, a NaN

struct Fiber {
  void* registers[5];
  Fiber* next_idle;
};

enum State { kReady, kInWarpSync, kAtBlockBarrier, kAtClusterBarrier, kAtGridBarrier, kEnded };

struct Thread {
  State state;
  Fiber* fiber;
  const void* barrier;  // the call site that it waits at
  unsigned mask, source, offered, received;
};

struct Block {
  Thread* threads;
  uint3 index;
  char* parked[2];  // its shared memory, while another block of its gang runs
  bool ended;
};

const Launch* launch;
bool backwards;
unsigned block_size;
// A gang is the blocks that run together: a cluster, or a team of the grid.
unsigned gang_size;
Block* blocks;
unsigned* team_arrivals;
Block* block;
Thread* thread;
Fiber scheduler;
Fiber* idle;

unsigned nth(unsigned i, unsigned count) { return backwards ? count - 1 - i : i; }

uint3 unflatten(unsigned long i, uint3 extent) {
  return {unsigned(i % extent.x), unsigned(i / extent.x % extent.y),
          unsigned(i / extent.x / extent.y)};
}

// swapcontext would make a system call at each switch.
__attribute__((noipa)) void jump(Fiber* to) { __builtin_longjmp(to->registers, 1); }

__attribute__((noipa)) void transfer(Fiber* from, Fiber* to) {
  if (!__builtin_setjmp(from->registers)) jump(to);
}

void wait(State state) {
  thread->state = state;
  transfer(thread->fiber, &scheduler);
}

void fiber_main() {
  Fiber self;
  for (;;) {
    thread->fiber = &self;
    launch->entry->run(launch->pointers);
    self.next_idle = idle;
    idle = &self;
    wait(kEnded);
  }
}

__attribute__((noipa)) void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = kStackBytes;
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (context.uc_stack.ss_sp == MAP_FAILED) fail("no memory for a thread's stack");
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&context);
}

void focus(unsigned index) {
  thread = &block->threads[index];
  threadIdx = unflatten(index, blockDim);
}

void resume(unsigned index) {
  focus(index);
  if (thread->fiber) {
    transfer(&scheduler, thread->fiber);
  } else if (Fiber* fiber = idle) {
    idle = fiber->next_idle;
    transfer(&scheduler, fiber);
  } else {
    start_fiber();
  }
}

// Completes the shuffle or __syncwarp of `mask`, if all its lanes have arrived.
bool complete_exchange(Thread* warp, unsigned lanes, unsigned mask) {
  auto takes_part = [&](unsigned i) { return i < lanes && (mask >> i & 1); };
  for (unsigned i = 0; i < lanes; ++i) {
    if (takes_part(i) && (warp[i].state != kInWarpSync || warp[i].mask != mask)) return false;
  }
  for (unsigned i = 0; i < lanes; ++i) {
    if (!takes_part(i)) continue;
    warp[i].received = takes_part(warp[i].source) ? warp[warp[i].source].offered : ~0u;
    warp[i].state = kReady;
  }
  return true;
}

void run_warp(unsigned first) {
  Thread* warp = &block->threads[first];
  unsigned lanes = block_size - first < warpSize ? block_size - first : warpSize;
  for (bool progress = true; progress;) {
    for (unsigned i = 0; i < lanes; ++i) {
      if (warp[nth(i, lanes)].state == kReady) resume(first + nth(i, lanes));
    }
    progress = false;
    for (unsigned i = 0; i < lanes; ++i) {
      if (warp[i].state == kInWarpSync) progress |= complete_exchange(warp, lanes, warp[i].mask);
    }
  }
  for (unsigned i = 0; i < lanes; ++i) {
    if (warp[i].state != kInWarpSync) continue;
    focus(first + i);
    fail("not all lanes of mask %#x reach this shuffle or __syncwarp", warp[i].mask);
  }
}

void release(Block& waiting) {
  for (unsigned i = 0; i < block_size; ++i) waiting.threads[i].state = kReady;
}

bool at_same_place(const Thread& a, const Thread& b) {
  bool has_site = a.state == kAtBlockBarrier || a.state == kAtGridBarrier;
  return a.state == b.state && (!has_site || a.barrier == b.barrier);
}

// Runs the block until it ends or waits for its gang.
void run_block() {
  unsigned warps = (block_size + warpSize - 1) / warpSize;
  const Thread& leader = block->threads[0];
  for (;; release(*block)) {
    for (unsigned i = 0; i < warps; ++i) run_warp(nth(i, warps) * warpSize);
    for (unsigned i = 1; i < block_size; ++i) {
      if (at_same_place(block->threads[i], leader)) continue;
      focus(i);
      fail("not all threads reach the same barrier: this one and thread 0 part ways");
    }
    if (leader.state != kAtBlockBarrier) break;
  }
  block->ended = leader.state == kEnded;
}

void allocate_gang() {
  blocks = static_cast<Block*>(calloc(gang_size, sizeof(Block)));
  for (unsigned rank = 0; rank < gang_size; ++rank) {
    blocks[rank].threads = static_cast<Thread*>(calloc(block_size, sizeof(Thread)));
    for (int k : {0, 1}) {
      size_t padded = (launch->shared[k].size / 16 + 1) * 16;
      blocks[rank].parked[k] = static_cast<char*>(aligned_alloc(16, padded));
    }
  }
}

void run_gang(unsigned long first) {
  unsigned size = gang_size;
  for (unsigned rank = 0; rank < size; ++rank) {
    Block& fresh = blocks[rank];
    memset(fresh.threads, 0, block_size * sizeof(Thread));
    fresh.index = unflatten(first + rank, gridDim);
    fresh.ended = false;
    for (int k : {0, 1}) memset(fresh.parked[k], kUndefined, launch->shared[k].size);
  }
  for (;;) {
    for (unsigned i = 0; i < size; ++i) {
      block = &blocks[nth(i, size)];
      blockIdx = block->index;
      const Span* live = launch->shared;
      for (int k : {0, 1}) memcpy(live[k].data, block->parked[k], live[k].size);
      run_block();
      for (int k : {0, 1}) {
        if (block->ended) memset(block->parked[k], kUndefined, live[k].size);
        else memcpy(block->parked[k], live[k].data, live[k].size);
      }
    }
    const Thread& leader = blocks[0].threads[0];
    for (unsigned rank = 1; rank < size; ++rank) {
      if (at_same_place(blocks[rank].threads[0], leader)) continue;
      block = &blocks[rank];
      blockIdx = block->index;
      focus(0);
      fail("not all blocks reach the same barrier: this one and the first of its team part ways");
    }
    if (leader.state == kEnded) return;
    if (leader.state == kAtGridBarrier) *team_arrivals += size;
    for (unsigned rank = 0; rank < size; ++rank) release(blocks[rank]);
  }
}

}  // namespace

char* dynamic_shared;

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  if (thread) {
    fprintf(stderr, " (block %u,%u,%u, thread %u,%u,%u)", blockIdx.x, blockIdx.y, blockIdx.z,
            threadIdx.x, threadIdx.y, threadIdx.z);
  }
  _exit(1);
}

void run_grid(const Launch& to_run, bool run_backwards) {
  launch = &to_run;
  backwards = run_backwards;
  block_size = blockDim.x * blockDim.y * blockDim.z;
  unsigned cluster = launch->cluster, team = launch->team_blocks;
  unsigned long count = 1ul * gridDim.x * gridDim.y * gridDim.z;
  if (!block_size || block_size > kMaxThreads) fail("a block of %u threads", block_size);
  if (!count || gridDim.y > 65535 || gridDim.z > 65535) fail("a grid that no device launches");
  if (cluster > kMaxCluster) fail("a cluster of %u blocks", cluster);
  if (cluster > 1 && (team > 1 || launch->counters.size)) fail("clusters in a cooperative launch");
  unsigned size = gang_size = cluster * team;
  if (gridDim.x % size) fail("teams of %u blocks do not tile the grid", size);
  allocate_gang();
  for (unsigned long i = 0; i < count; i += size) run_gang(backwards ? count - size - i : i);
  thread = nullptr;
}

bool runs_backwards() { return backwards; }

void block_barrier() {
  thread->barrier = __builtin_return_address(0);
  wait(kAtBlockBarrier);
}

void cluster_barrier() {
  if (launch->team_blocks > 1) fail("cluster_sync in a team of the grid");
  wait(kAtClusterBarrier);
}

void grid_barrier(unsigned team_blocks, unsigned* arrivals, unsigned expected) {
  if (team_blocks != launch->team_blocks) {
    fail("a barrier of %u blocks in a team of %u", team_blocks, launch->team_blocks);
  }
  size_t offset = reinterpret_cast<char*>(arrivals) - launch->counters.data;
  if (offset >= launch->counters.size) fail("the counter of this barrier is not zeroed at launch");
  if (*arrivals != expected - team_blocks) fail("the counter of this barrier was overwritten");
  team_arrivals = arrivals;
  thread->barrier = __builtin_return_address(0);
  wait(kAtGridBarrier);
  if (*arrivals != expected) fail("the counter of this barrier was overwritten");
}

unsigned cluster_rank() { return (block - blocks) % launch->cluster; }

void* cluster_peer(const void* shared_address, unsigned rank) {
  if (rank >= launch->cluster) fail("rank %u is outside the cluster", rank);
  if (blocks[rank].ended) fail("the shared memory of rank %u is used after that block ended", rank);
  for (int k : {0, 1}) {
    Span live = launch->shared[k];
    size_t offset = static_cast<const char*>(shared_address) - live.data;
    if (offset >= live.size) continue;
    return (rank == cluster_rank() ? live.data : blocks[rank].parked[k]) + offset;
  }
  fail("cluster_peer of an address outside shared memory");
}

unsigned lane() { return (thread - block->threads) % warpSize; }

unsigned exchange(unsigned mask, unsigned word, unsigned source) {
  if (!(mask >> lane() & 1)) fail("the mask %#x leaves out the calling lane", mask);
  thread->mask = mask;
  thread->offered = word;
  thread->source = source;
  wait(kInWarpSync);
  return thread->received;
}

}  // namespace emulator
