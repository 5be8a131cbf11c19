// Two network namespaces of the test's own, joined by veth pairs. They need root, iproute2 and nftables.
import { execFileSync } from 'node:child_process'

let made = 0

/** One link for each entry of `rates`: megabits per second, or 0 for no limit. */
export function twoHosts(t, rates) {
  const names = ['a', 'b'].map((side) => `weftnet-${process.pid}-${made}${side}`)
  made++
  const run = (command) => execFileSync('sh', ['-ec', command], { env: { PATH: '/usr/sbin:/usr/bin:/sbin:/bin' } })
  for (const name of names) {
    run(`ip netns add ${name}; ip -n ${name} link set lo up`)
    t.teardown(() => run(`ip netns delete ${name}`))
  }
  for (const [link, rate] of rates.entries()) {
    run(`ip link add rail${link} netns ${names[0]} type veth peer name rail${link} netns ${names[1]}`)
    for (const [side, name] of names.entries()) {
      run(
        `ip -n ${name} address add 198.18.${link}.${side + 1}/24 dev rail${link}; ip -n ${name} link set rail${link} up`,
      )
      if (rate) run(`tc -n ${name} qdisc add dev rail${link} root tbf rate ${rate}mbit burst 128k latency 50ms`)
    }
  }
  const nft = (name, rules) => run(`ip netns exec ${name} nft '${rules}'`)
  const drop = (link) =>
    `add table inet cut; add chain inet cut in { type filter hook input priority 0; }; add rule inet cut in iifname rail${link} drop`
  return {
    /** How to start a child in each. */
    inside: names.map((name) => ({ prefix: ['ip', 'netns', 'exec', name] })),
    /** Where the first can listen. */
    addresses: rates.map((_, link) => `tcp://198.18.${link}.1:0`),
    heal() {
      for (const name of names) nft(name, 'flush ruleset')
    },
    partition(link) {
      for (const name of names) nft(name, drop(link))
    },
  }
}
