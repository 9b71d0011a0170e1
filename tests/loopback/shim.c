// The guard for native code. Preloaded, it stands in front of libc's ways to reach a host.
// It reads the same two variables as audit_hook.py.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static char *allowed_hosts;  // As ",first,second,". Null when the guard is off.
static __typeof__(&sendto) real_sendto;  // Looked up once, because every message passes these.
static __typeof__(&sendmsg) real_sendmsg;

// Read at the start, because getenv is not safe beside another thread's setenv.
__attribute__((constructor)) static void read_allowed_hosts(void) {
  const char *hosts = getenv("LOOPBACK_GUARD_HOSTS");
  if (hosts && *hosts && asprintf(&allowed_hosts, ",%s,", hosts) < 0) abort();
}

static void record(const char *call, const char *host) {
  const char *path = getenv("LOOPBACK_GUARD_RECORD");
  int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
  if (file < 0) return;
  dprintf(file, "%s %s, by native code in %s %d\n", call, host, program_invocation_short_name,
          getpid());
  close(file);
}

static bool refuse_host(const char *call, const char *host) {
  char entry[NI_MAXHOST + 2];
  snprintf(entry, sizeof entry, ",%s,", host);
  if (!allowed_hosts || strstr(allowed_hosts, entry)) return false;
  record(call, host);
  errno = ECONNREFUSED;
  return true;
}

static bool refuse_address(const char *call, const struct sockaddr *address) {
  char host[INET6_ADDRSTRLEN];
  if (address && address->sa_family == AF_INET) {
    inet_ntop(AF_INET, &((const struct sockaddr_in *)address)->sin_addr, host, sizeof host);
  } else if (address && address->sa_family == AF_INET6) {
    const struct in6_addr *ip = &((const struct sockaddr_in6 *)address)->sin6_addr;
    if (IN6_IS_ADDR_V4MAPPED(ip)) {
      inet_ntop(AF_INET, &ip->s6_addr[12], host, sizeof host);
    } else {
      inet_ntop(AF_INET6, ip, host, sizeof host);
    }
  } else {
    return false;
  }
  return refuse_host(call, host);
}

// Looking up an address asks nobody.
static bool refuse_lookup(const char *call, const char *name) {
  if (!name || strchr(name, ':') || !name[strspn(name, "0123456789.")]) return false;
  return refuse_host(call, name);
}

int connect(int socket, const struct sockaddr *address, socklen_t size) {
  return refuse_address("connect", address) ? -1 : REAL(connect)(socket, address, size);
}

ssize_t sendto(int socket, const void *data, size_t length, int flags,
               const struct sockaddr *address, socklen_t size) {
  if (refuse_address("sendto", address)) return -1;
  if (!real_sendto) real_sendto = REAL(sendto);
  return real_sendto(socket, data, length, flags, address, size);
}

ssize_t sendmsg(int socket, const struct msghdr *message, int flags) {
  if (refuse_address("sendmsg", message->msg_namelen ? message->msg_name : NULL)) return -1;
  if (!real_sendmsg) real_sendmsg = REAL(sendmsg);
  return real_sendmsg(socket, message, flags);
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
  if (refuse_lookup("getaddrinfo", name)) return EAI_NONAME;
  return REAL(getaddrinfo)(name, service, hints, found);
}

struct hostent *gethostbyname(const char *name) {
  if (!refuse_lookup("gethostbyname", name)) return REAL(gethostbyname)(name);
  h_errno = HOST_NOT_FOUND;
  return NULL;
}

// For a program that, given IPv6, would look for a route to the internet with it.
int socket(int domain, int type, int protocol) {
  if (domain == AF_INET6 && getenv("LOOPBACK_GUARD_NO_IPV6")) {
    errno = EAFNOSUPPORT;
    return -1;
  }
  return REAL(socket)(domain, type, protocol);
}
