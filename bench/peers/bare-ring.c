// The ceiling on one host: a ring of bytes each way in a memfd, polling, with no framing and no checks. Every byte is
// copied in from private memory, and out to private memory.
//
// The serving end's process id stands in for a port.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "bare.h"

#define MUST(call) ((call) < 0 ? (perror(#call), exit(1)) : (void)0)

// A large message leaves in pieces, so that the two copies overlap.
enum { RING_BYTES = 1 << 20, PIECE_BYTES = 64 << 10, DESCRIPTOR = 100 };

struct ring {
  _Alignas(128) atomic_size_t written;
  _Alignas(128) atomic_size_t taken;
  _Alignas(4096) char bytes[RING_BYTES];
};

static struct ring *out, *in;
static size_t sent, written, room_until = RING_BYTES;
static size_t received, taken, taken_told, data_until;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void map_rings(int file, int side) {
  struct ring *rings = mmap(NULL, 2 * sizeof *rings, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
  MUST(rings == MAP_FAILED ? -1 : 0);
  out = &rings[side];
  in = &rings[!side];
}

static void accept_one(void) {
  MUST(dup2(memfd_create("bare-ring", 0), DESCRIPTOR));
  MUST(ftruncate(DESCRIPTOR, 2 * sizeof(struct ring)));
  map_rings(DESCRIPTOR, 1);
  announce(getpid());
}

static void dial(const char *port) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%s/fd/%d", port, DESCRIPTOR);
  int file = open(path, O_RDWR);
  MUST(file);
  map_rings(file, 0);
}

static size_t await_change(atomic_size_t *count, size_t from) {
  size_t seen = from;
  while (seen == from) seen = atomic_load_explicit(count, memory_order_acquire);
  return seen;
}

static void send_one(char mark) {
  char *from = send_slot(sent++);
  *from = mark;
  for (size_t left = size, n; left > 0; left -= n, from += n) {
    if (written == room_until) room_until = await_change(&out->taken, written - RING_BYTES) + RING_BYTES;
    n = least(least(left, PIECE_BYTES), least(room_until - written, RING_BYTES - written % RING_BYTES));
    memcpy(out->bytes + written % RING_BYTES, from, n);
    written += n;
    atomic_store_explicit(&out->written, written, memory_order_release);
  }
}

static char receive_one(void) {
  char *start = recv_slot(received++), *to = start;
  for (size_t left = size, n; left > 0; left -= n, to += n) {
    if (taken == data_until) data_until = await_change(&in->written, taken);
    n = least(least(left, PIECE_BYTES), least(data_until - taken, RING_BYTES - taken % RING_BYTES));
    memcpy(to, in->bytes + taken % RING_BYTES, n);
    taken += n;
    if (taken - taken_told >= RING_BYTES / 4) {
      taken_told = taken;
      atomic_store_explicit(&in->taken, taken, memory_order_release);
    }
  }
  return *start;
}

// A send is finished when it returns.
static void finish_sends(void) {}
