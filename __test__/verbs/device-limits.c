// Preloaded in front of libibverbs, this gives Soft-RoCE the limits of other adapters, and records registrations.
//   DEVICE_MAX_SGE        the most parts that a request may gather
//   DEVICE_NO_SRQ         there is no shared receive queue
//   DEVICE_IWARP          it says that it is an iWARP device
//   DEVICE_REGISTRATIONS  a file that gets "+ address length remotely-writable" and "- address length" lines
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#undef ibv_reg_mr

// libfabric is opened privately, so RTLD_NEXT does not find the library that it links.
#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), #name))

static int max_sge;
static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

// Soft-RoCE takes more parts than a queue was made for, where an adapter does not.
static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
  if (request->num_sge <= max_sge) return real_post_send(qp, request, refused);
  *refused = request;
  return ENOMEM;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
  int status = REAL(ibv_query_device)(context, limits);
  if (getenv("DEVICE_MAX_SGE")) {
    limits->max_sge = limits->max_sge_rd = limits->max_srq_sge = max_sge = atoi(getenv("DEVICE_MAX_SGE"));
    if (context->ops.post_send != post_send) real_post_send = context->ops.post_send;
    context->ops.post_send = post_send;
  }
  if (getenv("DEVICE_NO_SRQ")) limits->max_srq = limits->max_srq_wr = limits->max_srq_sge = 0;
  if (getenv("DEVICE_IWARP")) context->device->transport_type = IBV_TRANSPORT_IWARP;
  return status;
}

static void record(char change, struct ibv_mr *region, unsigned access) {
  FILE *file = region && getenv("DEVICE_REGISTRATIONS") ? fopen(getenv("DEVICE_REGISTRATIONS"), "ae") : NULL;
  if (!file) return;
  fprintf(file, "%c %zu %zu %d\n", change, (size_t)region->addr, region->length, !!(access & IBV_ACCESS_REMOTE_WRITE));
  fclose(file);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t length, uint64_t iova, unsigned access) {
  struct ibv_mr *region = REAL(ibv_reg_mr_iova2)(domain, start, length, iova, access);
  record('+', region, access);
  return region;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t length, int access) {
  return ibv_reg_mr_iova2(domain, start, length, (size_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *region) {
  record('-', region, 0);
  return REAL(ibv_dereg_mr)(region);
}
