// The ceiling on a connectionless provider: bare libfabric FI_EP_RDM. The ends exchange their addresses over a socket.
#include <netdb.h>

#include "bare-endpoint.h"

static int open_socket(const char *port, struct addrinfo **found) {
  if (getaddrinfo(address, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, found) != 0) exit(1);
  return socket((*found)->ai_family, SOCK_STREAM, 0);
}

static void meet(int link) {
  struct sockaddr_in6 local;
  char host[NI_MAXHOST], name[256];
  size_t length = sizeof name;
  MUST(getsockname(link, (void *)&local, &(socklen_t){sizeof local}));
  MUST(getnameinfo((void *)&local, sizeof local, host, sizeof host, NULL, 0, NI_NUMERICHOST));
  // A utility provider is layered over one that has IP addresses.
  int has_ip = strchr(provider, ';') != NULL;
  struct fi_info *info = open_fabric(FI_EP_RDM, has_ip ? host : NULL, has_ip ? "0" : NULL, has_ip ? FI_SOURCE : 0);
  struct fid_av *addresses;
  MUST(fi_domain(fabric, info, &domain, NULL));
  MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &addresses, NULL));
  open_endpoint(info, &addresses->fid);
  MUST(fi_getname(&ep->fid, name, &length));
  MUST(send(link, name, length, 0));
  MUST(recv(link, name, length, MSG_WAITALL));
  MUST(fi_av_insert(addresses, name, 1, &peer, 0, NULL));
}

static void accept_one(void) {
  struct addrinfo *found;
  int listener = open_socket("0", &found);
  MUST(bind(listener, found->ai_addr, found->ai_addrlen));
  MUST(listen(listener, 1));
  MUST(getsockname(listener, found->ai_addr, &found->ai_addrlen));
  announce(ntohs(((struct sockaddr_in *)found->ai_addr)->sin_port));
  meet(accept(listener, NULL, NULL));
  // rxm connects at the first message, which is not to be measured.
  receive_one();
}

static void dial(const char *port) {
  struct addrinfo *found;
  int link = open_socket(port, &found);
  MUST(connect(link, found->ai_addr, found->ai_addrlen));
  meet(link);
  send_one(LAST);
  finish_sends();
}
