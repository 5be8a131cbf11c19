// The measurements of the C peers, which each define the five functions that are declared here.
//
//   PROGRAM serve|call rtt|stream SIZE SECONDS PROVIDER HOST PORT
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { MAX_DEPTH = 64, WINDOW_BYTES = 2 << 20, BURST_BYTES = 64 << 10, MAX_SAMPLES = 4 << 20, LAST = 1 };

static const char *provider, *address;
// Each end goes round `depth` buffers of `size` bytes to send from, and as many to receive into.
static size_t size, depth;
static char *memory;

// Calls `announce` with the port to dial.
static void accept_one(void);
static void dial(const char *port);
// A mark is a message's first byte.
static void send_one(char mark);
static char receive_one(void);
static void finish_sends(void);

static char *send_slot(size_t n) { return memory + (n % depth) * size; }
static char *recv_slot(size_t n) { return memory + (depth + n % depth) * size; }

static void announce(unsigned port) {
  printf("%u\n", port);
  fflush(stdout);
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

static double cpu_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }

// Ends the JSON line.
static void print_usage(double start) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  printf("\"cpuSeconds\":%f,\"residentKiB\":%ld}\n", cpu_seconds() - start, usage.ru_maxrss);
  fflush(stdout);
}

static void serve(int echo) {
  accept_one();
  double start = cpu_seconds();
  while (receive_one() != LAST)
    if (echo) send_one(0);
  printf("{");
  print_usage(start);
  send_one(LAST);
  finish_sends();
  getchar();  // the peer must read the reply before the connection drops
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure_rtt(double seconds) {
  double *samples = malloc(MAX_SAMPLES * sizeof *samples), end = now() + seconds, start;
  size_t count = 0;
  while (count < MAX_SAMPLES && (start = now()) < end) {
    send_one(0);
    receive_one();
    samples[count++] = (now() - start) * 1e6;
  }
  send_one(LAST);
  receive_one();
  qsort(samples, count, sizeof *samples, ascending);
  printf("{\"messages\":%zu,\"p50Us\":%.2f,\"p99Us\":%.2f,\"p999Us\":%.2f,", count, samples[count / 2],
         samples[count * 99 / 100], samples[count * 999 / 1000]);
}

static void measure_stream(double seconds) {
  double start = now();
  size_t count = 0, burst = (BURST_BYTES + size - 1) / size;
  for (; now() < start + seconds; count += burst)
    for (size_t i = 0; i < burst; i++) send_one(0);
  send_one(LAST);
  receive_one();
  printf("{\"messages\":%zu,\"messagesPerSecond\":%f,", count, count / (now() - start));
}

int main(int argc, char **argv) {
  if (argc != 8 || (size = strtoul(argv[3], NULL, 10)) == 0) return 2;
  int rtt = !strcmp(argv[2], "rtt");
  double seconds = atof(argv[4]);
  provider = argv[5];
  address = argv[6];
  depth = WINDOW_BYTES / size;
  depth = depth > MAX_DEPTH ? MAX_DEPTH : depth < 2 ? 2 : depth;
  // On Zen 3, memcpy is several times slower from malloc's memory, which is 16 bytes into a page, than from a whole page.
  if (posix_memalign((void **)&memory, 4096, 2 * depth * size) != 0) return 1;
  // Bytes that are not zero, so that every page is really there.
  memset(memory, 2, 2 * depth * size);
  alarm((unsigned)seconds + 30);
  if (!strcmp(argv[1], "serve")) {
    serve(rtt);
    _exit(0);
  }
  dial(argv[7]);
  double start = cpu_seconds();
  rtt ? measure_rtt(seconds) : measure_stream(seconds);
  print_usage(start);
  _exit(0);
}
