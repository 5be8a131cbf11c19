// Runs a program in which one system call does nothing: as in a sandbox, or in a peer that cheats.
//
//   failing-call CALL ERRNO PROGRAM...
//
// `calls` below has the names. With an ERRNO of 0, the call seems to succeed.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

// A call fails if this argument of it, under the mask, has this value. So one with no mask always fails.
static const struct call {
  const char *name;
  unsigned number, argument, mask, value;
} calls[] = {
    {"memfd_create", SYS_memfd_create},
    {"ftruncate", SYS_ftruncate},
    {"add_seals", SYS_fcntl, 1, ~0u, F_ADD_SEALS},
    {"get_seals", SYS_fcntl, 1, ~0u, F_GET_SEALS},
    {"fstatfs", SYS_fstatfs},
    {"map_shared", SYS_mmap, 3, ~0u, MAP_SHARED},
    {"receive_descriptor", SYS_recvmsg, 2, MSG_CMSG_CLOEXEC, MSG_CMSG_CLOEXEC},
    {"unix_socket", SYS_socket, 0, ~0u, AF_UNIX},
    {NULL},
};

int main(int argc, char **argv) {
  if (argc < 4) return 2;
  const struct call *call = calls;
  while (call->name && strcmp(call->name, argv[1])) call++;
  if (!call->name) return 2;
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call->number, 0, 4),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * call->argument),
      BPF_STMT(BPF_ALU | BPF_AND | BPF_K, call->mask),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call->value, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | atoi(argv[2])),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
    execvp(argv[3], argv + 3);
  perror("failing-call");
  return 1;
}
