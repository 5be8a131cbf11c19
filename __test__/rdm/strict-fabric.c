// Loaded in place of libfabric, this adds a provider that is as strict as efa's or cxi's manual allows, and carries its
// traffic over udp;ofi_rxd on loopback. It aborts the process when one of its rules is broken.
//
// Both delay writes past later sends, reorder sends, keep their state in an fi_context2, and have no wait object.
// efa wants descriptors and virtual addresses. cxi binds registrations to endpoints, and gathers nothing.
// cxi also sets an environment variable for itself as it starts.
//
// efa also follows these rules of libfabric 2.6's source, as on a kernel older than Linux 5.13:
// - An error that belongs to no operation goes to the endpoint's event queue, and aborts the process if none is bound.
// - An endpoint locks a packet for each place in its queues at its first read. The queues are long unless they are shortened.
// - A fork aborts the process unless FI_EFA_FORK_SAFE is set, and that variable must not meet FI_EFA_USE_HUGE_PAGE.
//
//   STRICT_PROVIDER     efa or cxi
//   STRICT_DEVICES      how many it has; by default 1
//   STRICT_ENDPOINTS    how many each says that it has; by default 128
//   STRICT_CLOSE_MS     how long an endpoint takes to close
//   STRICT_CUT_OFF      no message leaves
//   STRICT_DEAD         the number, from 1, of an endpoint that does nothing any more; it may be changed at any time
//   STRICT_FAILING      the number of an efa endpoint that has an error of its own; it may be changed at any time
//   STRICT_LOCKED_KIB   how much memory an efa endpoint can lock; by default 8192
//   STRICT_EARLY        a write completes at once, even with FI_DELIVERY_COMPLETE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define REAL(name, version) ((__typeof__(&name))dlvsym(dlopen("libfabric.so.1", RTLD_NOW), #name, "FABRIC_" version))
#define RULE(holds, text)                         \
  do {                                            \
    if (!(holds)) {                               \
      fputs("strict fabric: " text "\n", stderr); \
      abort();                                    \
    }                                             \
  } while (0)

enum { WRITE_DELAY_US = 500, SEND_DELAY_US = 200, CONTEXT_MARK = 0xc5, LATE_MARK = 0xee, EFA_PACKET = 9000 };
enum { CARRIED_TRANSFERS = 32 };
// With this flag, libfabric's own event queues take an entry as an error.
static const uint64_t UTIL_FLAG_ERROR = 1ull << 60;
// A key's low bits are where its memory starts, so that an initiator can turn a virtual address into an offset.
static const uint64_t ADDRESS_BITS = (1ull << 48) - 1;

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static const char *provider(void) { return getenv("STRICT_PROVIDER") ?: "cxi"; }
static bool is_cxi(void) { return !strcmp(provider(), "cxi"); }

static uint64_t now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000ull + time.tv_nsec / 1000;
}

static struct fi_info *carrier;

static void find_carrier(void) {
  struct fi_info *hints = fi_allocinfo();
  hints->caps = FI_TAGGED | FI_RMA;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->fabric_attr->prov_name = strdup("udp;ofi_rxd");
  RULE(!REAL(fi_getinfo, "1.3")(FI_VERSION(1, 17), "127.0.0.1", "0", FI_SOURCE, hints, &carrier), "rxd is missing");
  fi_freeinfo(hints);
}

// ---- Operations ----

enum kind { SEND, RECEIVE, READ, WRITE };

struct operation {
  struct operation *next;
  enum kind kind;
  // The caller's, or null once it has had its completion.
  struct fi_context2 *context;
  struct iovec parts[4];
  size_t count;
  fi_addr_t peer;
  uint64_t tag, due_us;
  struct fi_rma_iov remote;
  void *copy;
  bool is_posted;
};

// Each object is the carrier's own, with tables that lead here.
struct endpoint {
  struct fi_ops fid_ops, *real_fid_ops;
  struct fi_ops_tagged tagged, *real_tagged;
  struct fi_ops_rma rma, *real_rma;
  struct fid_ep *real;
  struct vector *vector;
  struct fid_eq *events;
  size_t packets_to_lock;
  struct operation *operations;
  _Atomic int bound_registrations;
  unsigned seed;
  long number;
};

struct queue {
  struct fi_ops_cq ops, *real_ops;
  struct endpoint *endpoint;
};

struct vector {
  struct fi_ops_av ops, *real_ops;
  struct sockaddr_in peer;
};

struct registration {
  struct fid_mr mr;
  struct fid_mr *real;
  struct endpoint *endpoint;
  const char *start, *end;
};

static uint64_t port_of(struct sockaddr_in *address) { return (uint64_t)address->sin_port << 48; }

static void check_descriptors(const struct iovec *parts, void **descriptors, size_t count) {
  RULE(count <= (is_cxi() ? 1 : 4), "an operation has too many parts");
  for (size_t i = 0; i < count; i++) {
    struct registration *given = descriptors ? descriptors[i] : NULL;
    const char *start = parts[i].iov_base;
    if (is_cxi()) RULE(!given, "a descriptor was given");
    else RULE(given && given->start <= start && start + parts[i].iov_len <= given->end, "a buffer is not registered");
  }
}

static ssize_t post(struct endpoint *endpoint, struct operation *op) {
  struct fi_msg_tagged message = {op->parts, NULL, op->count, op->peer, op->tag, 0, op, 0};
  struct fi_msg_rma transfer = {op->parts, NULL, op->count, op->peer, &op->remote, 1, op, 0};
  switch (op->kind) {
  case SEND: return endpoint->real_tagged->sendmsg(endpoint->real, &message, FI_COMPLETION);
  case RECEIVE: return endpoint->real_tagged->recvmsg(endpoint->real, &message, FI_COMPLETION);
  case READ: return endpoint->real_rma->readmsg(endpoint->real, &transfer, FI_COMPLETION);
  default: return endpoint->real_rma->writemsg(endpoint->real, &transfer, FI_COMPLETION | FI_DELIVERY_COMPLETE);
  }
}

static bool is_dead(struct endpoint *endpoint) { return endpoint->number == setting("STRICT_DEAD", 0); }

// Only the oldest reads and writes are given to the carrier. Hundreds at once fill the completion queue of its udp endpoint.
// libfabric 1.17 then writes over the completion of a packet, and rxd waits for that completion for ever.
static void post_due(struct endpoint *endpoint) {
  if (is_dead(endpoint)) return;
  uint64_t now = now_us();
  int transfers = 0;
  for (struct operation *op = endpoint->operations; op; op = op->next) {
    if ((op->kind == READ || op->kind == WRITE) && ++transfers > CARRIED_TRANSFERS) continue;
    if (!op->is_posted && op->due_us <= now) op->is_posted = post(endpoint, op) == 0;
  }
}

static ssize_t start(struct endpoint *endpoint, struct operation given, const struct iovec *parts, void **descriptors) {
  check_descriptors(parts, descriptors, given.count);
  RULE(given.context, "an operation has no fi_context2");
  struct operation **last = &endpoint->operations;
  for (; *last; last = &(*last)->next) RULE((*last)->context != given.context, "an fi_context2 is in use");
  // A provider may be busy for reasons of its own.
  if (rand_r(&endpoint->seed) % 64 == 0) return -FI_EAGAIN;
  memset(given.context, CONTEXT_MARK, sizeof *given.context);
  memcpy(given.parts, parts, given.count * sizeof *parts);
  if (given.copy) {
    given.copy = memcpy(malloc(parts->iov_len), parts->iov_base, parts->iov_len);
    given.parts->iov_base = given.copy;
  }
  *last = memcpy(malloc(sizeof given), &given, sizeof given);
  post_due(endpoint);
  return 0;
}

static ssize_t start_message(struct fid_ep *ep, enum kind kind, const struct fi_msg_tagged *message) {
  struct endpoint *endpoint = container_of(ep->tagged, struct endpoint, tagged);
  RULE(message->tag >> 48 == 0, "a tag has more than 48 bits");
  struct operation op = {
      .kind = kind, .context = message->context, .count = message->iov_count, .peer = message->addr, .tag = message->tag};
  if (kind == SEND && rand_r(&endpoint->seed) % 4 == 0) op.due_us = now_us() + rand_r(&endpoint->seed) % SEND_DELAY_US;
  if (kind == SEND && getenv("STRICT_CUT_OFF")) op.due_us = UINT64_MAX;
  return start(endpoint, op, message->msg_iov, message->desc);
}

static ssize_t start_transfer(struct fid_ep *ep, enum kind kind, const struct fi_msg_rma *message, uint64_t flags) {
  struct endpoint *endpoint = container_of(ep->rma, struct endpoint, rma);
  struct operation op = {.kind = kind, .context = message->context, .count = message->iov_count, .peer = message->addr};
  op.remote = *message->rma_iov;
  if (is_cxi()) op.remote.key ^= port_of(&endpoint->vector->peer);
  else op.remote.addr -= op.remote.key & ADDRESS_BITS;
  if (kind == WRITE) op.due_us = now_us() + WRITE_DELAY_US;
  // `start` replaces this mark with the copy that lets the write complete before it has left.
  if (kind == WRITE && (!(flags & FI_DELIVERY_COMPLETE) || getenv("STRICT_EARLY"))) op.copy = &op;
  return start(endpoint, op, message->msg_iov, message->desc);
}

static ssize_t send_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags) {
  return start_message(ep, SEND, message);
}
static ssize_t receive_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags) {
  return start_message(ep, RECEIVE, message);
}
static ssize_t read_memory(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
  return start_transfer(ep, READ, message, flags);
}
static ssize_t write_memory(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
  return start_transfer(ep, WRITE, message, flags);
}

// Returns the caller's context, unless it has had it back.
static void *take_context(struct operation *op) {
  struct fi_context2 marked, *context = op->context;
  memset(&marked, CONTEXT_MARK, sizeof marked);
  RULE(!context || !memcmp(context, &marked, sizeof marked), "an fi_context2 was changed while it was in use");
  op->context = NULL;
  return context;
}

static void *finish(struct endpoint *endpoint, struct operation *op) {
  struct operation **place = &endpoint->operations;
  while (*place != op) place = &(*place)->next;
  *place = op->next;
  void *context = take_context(op);
  free(op->copy);
  free(op);
  return context;
}

// ---- Queues ----

static void report_error(struct endpoint *endpoint, int error) {
  RULE(endpoint->events, "an error belongs to no operation, and no event queue is bound");
  struct fi_eq_err_entry entry = {.err = error};
  fi_eq_write(endpoint->events, FI_NOTIFY, &entry, sizeof entry, UTIL_FLAG_ERROR);
}

static void find_efa_errors(struct endpoint *endpoint) {
  // efa gives this number with a minus sign.
  if (endpoint->packets_to_lock * EFA_PACKET > setting("STRICT_LOCKED_KIB", 8192) << 10) report_error(endpoint, -FI_ENOMEM);
  endpoint->packets_to_lock = 0;
  if (endpoint->number == setting("STRICT_FAILING", 0)) report_error(endpoint, FI_EHOSTUNREACH);
}

static ssize_t read_queue(struct fid_cq *cq, void *room, size_t most) {
  struct queue *queue = container_of(cq->ops, struct queue, ops);
  struct fi_cq_data_entry *entries = room;
  if (!is_cxi()) find_efa_errors(queue->endpoint);
  if (is_dead(queue->endpoint)) return -FI_EAGAIN;
  for (struct operation *op = queue->endpoint->operations; op; op = op->next)
    if (op->copy && op->context) {
      *entries = (struct fi_cq_data_entry){.op_context = take_context(op), .flags = FI_WRITE};
      return 1;
    }
  post_due(queue->endpoint);
  ssize_t count = queue->real_ops->read(cq, entries, most), kept = 0;
  for (ssize_t i = 0; i < count; i++) {
    entries[kept] = entries[i];
    entries[kept].op_context = finish(queue->endpoint, entries[i].op_context);
    kept += entries[kept].op_context != NULL;
  }
  return count < 0 ? count : kept ?: -FI_EAGAIN;
}

static struct fi_ops_domain domain_ops, real_domain_ops;

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context) {
  int status = attr->wait_obj == FI_WAIT_NONE ? real_domain_ops.cq_open(domain, attr, out, context) : -FI_ENOSYS;
  if (status) return status;
  struct queue *queue = malloc(sizeof *queue);
  *queue = (struct queue){*(*out)->ops, (*out)->ops};
  queue->ops.read = read_queue;
  (*out)->ops = &queue->ops;
  return 0;
}

// ---- Endpoints ----

static int insert_peer(struct fid_av *av, const void *address, size_t count, fi_addr_t *out, uint64_t flags, void *context) {
  struct vector *vector = container_of(av->ops, struct vector, ops);
  memcpy(&vector->peer, address, sizeof vector->peer);
  return vector->real_ops->insert(av, address, count, out, flags, context);
}

static int open_vector(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **out, void *context) {
  int status = real_domain_ops.av_open(domain, attr, out, context);
  if (status) return status;
  struct vector *vector = malloc(sizeof *vector);
  *vector = (struct vector){*(*out)->ops, (*out)->ops};
  vector->ops.insert = insert_peer;
  (*out)->ops = &vector->ops;
  return 0;
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags) {
  struct endpoint *endpoint = container_of(fid->ops, struct endpoint, fid_ops);
  if (other->fclass == FI_CLASS_AV) endpoint->vector = container_of(((struct fid_av *)other)->ops, struct vector, ops);
  if (other->fclass == FI_CLASS_EQ) endpoint->events = (struct fid_eq *)other;
  if (other->fclass == FI_CLASS_CQ) container_of(((struct fid_cq *)other)->ops, struct queue, ops)->endpoint = endpoint;
  return endpoint->real_fid_ops->bind(fid, other, flags);
}

// It uses every unfinished operation's memory at the last moment at which it may.
static int close_endpoint(struct fid *fid) {
  struct endpoint *endpoint = container_of(fid->ops, struct endpoint, fid_ops);
  RULE(endpoint->bound_registrations == 0, "an endpoint was closed before its registrations");
  usleep(1000 * setting("STRICT_CLOSE_MS", 5));
  for (struct operation *op; (op = endpoint->operations); finish(endpoint, op)) {
    volatile char *first = op->parts->iov_base;
    if (op->kind == RECEIVE || op->kind == READ) *first = (char)LATE_MARK;
    else (void)*first;
  }
  int status = endpoint->real_fid_ops->close(fid);
  free(endpoint);
  return status;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context) {
  int status = real_domain_ops.endpoint(domain, carrier, out, context);
  if (status) return status;
  struct fid_ep *real = *out;
  struct endpoint *endpoint = malloc(sizeof *endpoint);
  *endpoint = (struct endpoint){*real->fid.ops, real->fid.ops, {0}, real->tagged, {0}, real->rma, real};
  static _Atomic long count;
  endpoint->number = ++count;
  endpoint->packets_to_lock = info->tx_attr->size + info->rx_attr->size;
  endpoint->fid_ops.bind = bind_endpoint;
  endpoint->fid_ops.close = close_endpoint;
  endpoint->tagged.sendmsg = send_message;
  endpoint->tagged.recvmsg = receive_message;
  endpoint->rma.readmsg = read_memory;
  endpoint->rma.writemsg = write_memory;
  real->fid.ops = &endpoint->fid_ops;
  real->tagged = &endpoint->tagged;
  real->rma = &endpoint->rma;
  return 0;
}

// ---- Registrations ----

static int bind_registration(struct fid *fid, struct fid *ep, uint64_t flags) {
  struct registration *registration = (struct registration *)fid;
  RULE(is_cxi() && !registration->endpoint && flags == 0, "a registration was bound wrongly");
  registration->endpoint = container_of(ep->ops, struct endpoint, fid_ops);
  registration->endpoint->bound_registrations++;
  return 0;
}

// Only now has it a key, and that opens it through this endpoint alone.
static int enable_registration(struct fid *fid, int command, void *argument) {
  struct registration *registration = (struct registration *)fid;
  RULE(command == FI_ENABLE && registration->endpoint, "a registration was enabled before it was bound");
  struct sockaddr_in own;
  fi_getname(&registration->endpoint->real->fid, &own, &(size_t){sizeof own});
  registration->mr.key = fi_mr_key(registration->real) ^ port_of(&own);
  return 0;
}

static int close_registration(struct fid *fid) {
  struct registration *registration = (struct registration *)fid;
  if (registration->endpoint) registration->endpoint->bound_registrations--;
  int status = fi_close(&registration->real->fid);
  free(registration);
  return status;
}

static struct fi_ops_mr registration_ops, real_registration_ops;

static int register_memory(struct fid *domain, const void *start, size_t length, uint64_t access, uint64_t offset,
                           uint64_t asked_key, uint64_t flags, struct fid_mr **out, void *context) {
  static struct fi_ops ops = {sizeof ops, close_registration, bind_registration, enable_registration};
  static _Atomic uint64_t count;
  struct fid_mr *real;
  int status = real_registration_ops.reg(domain, start, length, access, 0, ++count << 48 | (uintptr_t)start, 0, &real, NULL);
  if (status) return status;
  struct registration *made = malloc(sizeof *made);
  struct fid_mr mr = {{FI_CLASS_MR, context, &ops}, made, is_cxi() ? FI_KEY_NOTAVAIL : fi_mr_key(real)};
  *made = (struct registration){mr, real, NULL, start, (const char *)start + length};
  *out = &made->mr;
  return 0;
}

// ---- Domains, fabrics, and libfabric's own functions ----

static struct fi_ops_fabric fabric_ops, real_fabric_ops;
static pthread_mutex_t tables = PTHREAD_MUTEX_INITIALIZER;

static void refuse_fork(void) { RULE(false, "the process forked without FI_EFA_FORK_SAFE"); }

static void guard_forks(void) {
  if (!setting("FI_EFA_FORK_SAFE", 0)) pthread_atfork(refuse_fork, NULL, NULL);
  else RULE(!setting("FI_EFA_USE_HUGE_PAGE", 0), "huge pages were asked for beside FI_EFA_FORK_SAFE");
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
  int status = real_fabric_ops.domain(fabric, carrier, out, context);
  if (status) return status;
  pthread_mutex_lock(&tables);
  if (!domain_ops.size) {
    domain_ops = real_domain_ops = *(*out)->ops;
    domain_ops.av_open = open_vector;
    domain_ops.cq_open = open_queue;
    domain_ops.endpoint = open_endpoint;
    real_registration_ops = *(*out)->mr;
    registration_ops.reg = register_memory;
    if (!is_cxi()) guard_forks();
  }
  pthread_mutex_unlock(&tables);
  (*out)->ops = &domain_ops;
  (*out)->mr = &registration_ops;
  return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
  bool is_ours = !strcmp(attr->prov_name, provider());
  int status = REAL(fi_fabric, "1.1")(is_ours ? carrier->fabric_attr : attr, out, context);
  if (status || !is_ours) return status;
  pthread_mutex_lock(&tables);
  if (!fabric_ops.size) {
    fabric_ops = real_fabric_ops = *(*out)->ops;
    fabric_ops.domain = open_domain;
  }
  pthread_mutex_unlock(&tables);
  (*out)->ops = &fabric_ops;
  return 0;
}

static int mr_mode(void) { return FI_MR_ALLOCATED | FI_MR_PROV_KEY | (is_cxi() ? FI_MR_ENDPOINT : FI_MR_LOCAL | FI_MR_VIRT_ADDR); }

static bool suits(const struct fi_info *hints) {
  const char *name = hints->fabric_attr->prov_name;
  return (!name || !strcmp(name, provider())) && hints->ep_attr->type == FI_EP_RDM && hints->mode & FI_CONTEXT2 &&
         (hints->domain_attr->mr_mode & mr_mode()) == mr_mode() && !hints->tx_attr->msg_order;
}

static struct fi_info *offer(long device, struct fi_info *next) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_carrier);
  struct fi_info *info = fi_dupinfo(carrier);
  free(info->fabric_attr->prov_name);
  free(info->domain_attr->name);
  info->fabric_attr->prov_name = strdup(provider());
  RULE(asprintf(&info->domain_attr->name, "%s%ld", provider(), device) > 0, "there is no memory");
  info->addr_format = is_cxi() ? FI_ADDR_CXI : FI_ADDR_EFA;
  info->mode = FI_CONTEXT2;
  info->tx_attr->msg_order = info->rx_attr->msg_order = 0;
  info->tx_attr->iov_limit = is_cxi() ? 1 : 4;
  if (!is_cxi()) info->tx_attr->size = 4096, info->rx_attr->size = 8192;
  info->domain_attr->mr_mode = mr_mode();
  info->domain_attr->ep_cnt = setting("STRICT_ENDPOINTS", 128);
  info->next = next;
  return info;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **out) {
  int status = REAL(fi_getinfo, "1.3")(version, node, service, flags, hints, out);
  bool is_listing = flags & FI_PROV_ATTR_ONLY;
  if (is_listing && is_cxi()) {
    setenv("FI_HMEM_CUDA_USE_DMABUF", "1", 0);
    RULE(getenv("FI_HMEM_CUDA_USE_DMABUF"), "a variable that cxi has set is gone");
  }
  if (node || !(is_listing || (hints && suits(hints)))) return status;
  if (status) *out = NULL;
  for (long device = is_listing ? 1 : setting("STRICT_DEVICES", 1); device-- > 0;) *out = offer(device, *out);
  return *out ? 0 : -FI_ENODATA;
}

uint32_t fi_version(void) { return REAL(fi_version, "1.0")(); }
const char *fi_strerror(int number) { return REAL(fi_strerror, "1.0")(number); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo, "1.3")(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo, "1.3")(info); }

int fi_open(uint32_t version, const char *name, void *attr, size_t length, uint64_t flags, struct fid **out, void *context) {
  return REAL(fi_open, "1.5")(version, name, attr, length, flags, out, context);
}
