// Namespaces of a test's own. They sit inside a user namespace, so that they need no root.
import { execFileSync, spawn, spawnSync } from 'node:child_process'
import { readFileSync } from 'node:fs'

/** These come first, as node_modules has an `nft` of its own. */
const env = { ...process.env, PATH: `/usr/sbin:/sbin:${process.env.PATH}` }
const works = (flags) => spawnSync('unshare', [...flags, '--net', '--mount', 'true']).status === 0
/** Root can do without one, where they are off. */
const AS_ROOT = [['--user', '--map-root-user'], []].find(works)

/** Gives a `test` for those that make namespaces. Where that is forbidden, it skips each and names it. */
export function needingNamespaces(test) {
  return (title, body) => {
    if (AS_ROOT) return test(title, body)
    console.error(`weftnet: user namespaces are off, so this test could not run: ${title}`)
    test.skip(title, body)
  }
}

/** How to start a child alone with a loopback and mounts of its own, once these shell commands have run there. */
export function isolated(setUp = 'true') {
  const script = `PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; ${setUp}; exec "$@"`
  return { prefix: ['unshare', ...AS_ROOT, '--net', '--mount', 'sh', '-ec', script, 'sh'] }
}

/** How to start a child as one container of a pod: with processes, mounts and a /dev/shm of its own. */
export function inContainer() {
  const own = ['--pid', '--mount-proc', '--ipc', '--uts', '--kill-child']
  return { prefix: ['unshare', ...AS_ROOT, ...own, 'sh', '-ec', 'mount -t tmpfs none /dev/shm; exec "$@"', 'sh'] }
}

/** Starts a process that holds a new network namespace until the test ends, and returns its id. */
function hold(t, prefix) {
  const [program, ...words] = [...prefix, '--net', 'cat']
  const holder = spawn(program, words, { stdio: ['pipe', 'ignore', 'inherit'] })
  t.teardown(() => holder.kill())
  for (const limit = Date.now() + 10_000; readFileSync(`/proc/${holder.pid}/comm`, 'utf8') !== 'cat\n'; ) {
    if (Date.now() > limit) throw new Error('cannot make a network namespace')
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1)
  }
  return holder.pid
}

const enter = (pid) => [
  'nsenter',
  `--target=${pid}`,
  '--net',
  ...(AS_ROOT.length ? ['--user', '--preserve-credentials'] : []),
]

/** Two hosts, with a veth pair for each entry of `rates`: megabits per second, or 0 for no limit. */
export function twoHosts(t, rates) {
  const first = hold(t, ['unshare', ...AS_ROOT])
  const hosts = [first, hold(t, [...enter(first), 'unshare'])]
  const run = (host, command) => execFileSync('nsenter', [...enter(host).slice(1), 'sh', '-ec', command], { env })
  for (const host of hosts) run(host, 'ip link set lo up')
  for (const [link, rate] of rates.entries()) {
    run(first, `ip link add rail${link} type veth peer name rail${link} netns ${hosts[1]}`)
    for (const [side, host] of hosts.entries()) {
      run(host, `ip address add 198.18.${link}.${side + 1}/24 dev rail${link}; ip link set rail${link} up`)
      if (rate) run(host, `tc qdisc add dev rail${link} root tbf rate ${rate}mbit burst 128k latency 50ms`)
    }
  }
  const drop = (link) =>
    `add table inet cut; add chain inet cut in { type filter hook input priority 0; }; add rule inet cut in iifname rail${link} drop`
  return {
    /** How to start a child in each. */
    inside: hosts.map((host) => ({ prefix: enter(host) })),
    /** Where the first can listen. */
    addresses: rates.map((_, link) => `tcp://198.18.${link}.1:0`),
    heal() {
      for (const host of hosts) run(host, 'nft flush ruleset')
    },
    partition(link) {
      for (const host of hosts) run(host, `nft '${drop(link)}'`)
    },
  }
}
