// The ceiling: bare libfabric FI_EP_MSG, polling, with no framing, flow control or error handling above the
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
static struct fid_eq *eq;
static struct fid_cq *cq;
static struct fid_ep *ep;
static size_t sent, send_done, received, consumed;

static struct fi_info *open_fabric(const char *port, uint64_t flags) {
  struct fi_info *hints = fi_allocinfo(), *info;
  hints->ep_attr->type = FI_EP_MSG;
  hints->caps = FI_MSG;
  hints->mode = FI_RX_CQ_DATA;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
  hints->fabric_attr->prov_name = strdup(provider);
  MUST(fi_getinfo(FI_VERSION(1, 17), address, port, flags, hints, &info));
  MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
  MUST(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &eq, NULL));
  return info;
}

static struct fi_info *await_event(void) {
  static union { struct fi_eq_cm_entry entry; char room[512]; } event;
  uint32_t kind;
  MUST(fi_eq_sread(eq, &kind, &event, sizeof event, 10000, 0));
  return event.entry.info;
}

static void open_endpoint(struct fi_info *info) {
  struct fid_domain *domain;
  struct fid_mr *mr;
  struct fi_cq_attr attr = {.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_NONE};
  MUST(fi_domain(fabric, info, &domain, NULL));
  MUST(fi_cq_open(domain, &attr, &cq, NULL));
  MUST(fi_endpoint(domain, info, &ep, NULL));
  MUST(fi_ep_bind(ep, &eq->fid, 0));
  MUST(fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV));
  MUST(fi_enable(ep));
  MUST(fi_mr_reg(domain, memory, 2 * depth * size, FI_SEND | FI_RECV, 0, 1, 0, &mr, NULL));
  desc = fi_mr_desc(mr);
  for (size_t n = 0; n < depth; n++) MUST(fi_recv(ep, recv_slot(n), size, desc, 0, NULL));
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
  while ((rc = fi_send(ep, send_slot(sent), mark == LAST ? 1 : size, desc, 0, NULL)) == -FI_EAGAIN) progress();
  MUST(rc);
  sent++;
}

static char receive_one(void) {
  while (consumed == received) progress();
  char mark = *recv_slot(consumed);
  MUST(fi_recv(ep, recv_slot(consumed++), size, desc, 0, NULL));
  return mark;
}

static void accept_one(void) {
  struct fid_pep *listener;
  struct sockaddr_in6 bound;
  size_t length = sizeof bound;
  struct fi_info *info = open_fabric("0", FI_SOURCE);
  MUST(fi_passive_ep(fabric, info, &listener, NULL));
  MUST(fi_pep_bind(listener, &eq->fid, 0));
  MUST(fi_listen(listener));
  MUST(fi_getname(&listener->fid, &bound, &length));
  announce(ntohs(bound.sin6_port));
  open_endpoint(await_event());
  MUST(fi_accept(ep, NULL, 0));
  await_event();
}

static void dial(const char *port) {
  struct fi_info *info = open_fabric(port, 0);
  open_endpoint(info);
  MUST(fi_connect(ep, info->dest_addr, NULL, 0));
  await_event();
}

static void finish_sends(void) {
  while (send_done < sent) progress();
}
