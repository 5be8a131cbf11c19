// What the two libfabric peers share: polling one endpoint, with no framing, flow control or error handling above the
// provider's own.
#include <netinet/in.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include "bare.h"

#define MUST(call)                                                    \
  do {                                                                \
    long rc_ = (call);                                                \
    if (rc_ < 0) {                                                    \
      fprintf(stderr, "%s: %s\n", #call, fi_strerror((int)-rc_));     \
      exit(1);                                                        \
    }                                                                 \
  } while (0)

static void *desc;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_cq *cq;
static struct fid_ep *ep;
static fi_addr_t peer;
static size_t sent, send_done, received, consumed;

static struct fi_info *open_fabric(enum fi_ep_type type, const char *host, const char *port, uint64_t flags) {
  struct fi_info *hints = fi_allocinfo(), *info;
  hints->ep_attr->type = type;
  hints->caps = FI_MSG;
  hints->mode = FI_RX_CQ_DATA;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
  hints->fabric_attr->prov_name = strdup(provider);
  MUST(fi_getinfo(FI_VERSION(1, 17), host, port, flags, hints, &info));
  MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
  return info;
}

// Needs the domain. `other` is the endpoint's event queue or address vector.
static void open_endpoint(struct fi_info *info, struct fid *other) {
  struct fid_mr *mr;
  struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_NONE};
  MUST(fi_cq_open(domain, &attr, &cq, NULL));
  MUST(fi_endpoint(domain, info, &ep, NULL));
  MUST(fi_ep_bind(ep, other, 0));
  MUST(fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV));
  MUST(fi_enable(ep));
  MUST(fi_mr_reg(domain, memory, 2 * depth * size, FI_SEND | FI_RECV, 0, 1, 0, &mr, NULL));
  desc = fi_mr_desc(mr);
  for (size_t n = 0; n < depth; n++) MUST(fi_recv(ep, recv_slot(n), size, desc, FI_ADDR_UNSPEC, NULL));
}

static void progress(void) {
  struct fi_cq_msg_entry done[MAX_DEPTH];
  ssize_t count = fi_cq_read(cq, done, MAX_DEPTH);
  if (count == -FI_EAGAIN) return;
  MUST(count);
  for (ssize_t i = 0; i < count; i++) done[i].flags & FI_RECV ? received++ : send_done++;
}

static void send_one(char mark) {
  while (sent - send_done >= depth) progress();
  *send_slot(sent) = mark;
  ssize_t rc;
  while ((rc = fi_send(ep, send_slot(sent), mark == LAST ? 1 : size, desc, peer, NULL)) == -FI_EAGAIN) progress();
  MUST(rc);
  sent++;
}

static char receive_one(void) {
  while (consumed == received) progress();
  char mark = *recv_slot(consumed);
  MUST(fi_recv(ep, recv_slot(consumed++), size, desc, FI_ADDR_UNSPEC, NULL));
  return mark;
}

static void finish_sends(void) {
  while (send_done < sent) progress();
}
