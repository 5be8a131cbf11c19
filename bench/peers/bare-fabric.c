// The ceiling on tcp and verbs: bare libfabric FI_EP_MSG.
#include "bare-endpoint.h"

static struct fid_eq *eq;

static struct fi_info *open_events(const char *port, uint64_t flags) {
  struct fi_info *info = open_fabric(FI_EP_MSG, address, port, flags);
  MUST(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &eq, NULL));
  return info;
}

static struct fi_info *await_event(void) {
  static union { struct fi_eq_cm_entry entry; char room[512]; } event;
  uint32_t kind;
  MUST(fi_eq_sread(eq, &kind, &event, sizeof event, 10000, 0));
  return event.entry.info;
}

static void open_connected(struct fi_info *info) {
  MUST(fi_domain(fabric, info, &domain, NULL));
  open_endpoint(info, &eq->fid);
}

static void accept_one(void) {
  struct fid_pep *listener;
  struct sockaddr_in6 bound;
  size_t length = sizeof bound;
  struct fi_info *info = open_events("0", FI_SOURCE);
  MUST(fi_passive_ep(fabric, info, &listener, NULL));
  MUST(fi_pep_bind(listener, &eq->fid, 0));
  MUST(fi_listen(listener));
  MUST(fi_getname(&listener->fid, &bound, &length));
  announce(ntohs(bound.sin6_port));
  open_connected(await_event());
  MUST(fi_accept(ep, NULL, 0));
  await_event();
}

static void dial(const char *port) {
  struct fi_info *info = open_events(port, 0);
  open_connected(info);
  MUST(fi_connect(ep, info->dest_addr, NULL, 0));
  await_event();
}
