// `weftnet info`, with no address
import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { printable } from '../common/printable'
import { fabricInfo } from '../index'
import { native } from '../runtime/native'

const namesIn = (directory: string): string[] => (existsSync(directory) ? readdirSync(directory) : [])

function whyNoVerbs(): string {
  const absence = native.whyAbsent('verbs')
  if (absence) return `${absence}.`
  if (!existsSync('/sys/class')) return '/sys is not mounted, and devices are found through it.'
  const devices = namesIn('/sys/class/infiniband')
  if (devices.length === 0) {
    return 'the kernel has no RDMA device. Load the driver for your adapter (`rdma link` lists devices), or try Soft-RoCE: `rdma link add rxe0 type rxe netdev eth0`.'
  }
  if (!namesIn('/dev/infiniband').includes('rdma_cm')) {
    return '/dev/infiniband/rdma_cm is missing. Run `modprobe rdma_ucm`, and in a container, pass in /dev/infiniband.'
  }
  // iWARP's node type is RNIC.
  if (devices.every((device) => readFileSync(`/sys/class/infiniband/${device}/node_type`, 'utf8').includes('RNIC')))
    return `weftnet does not support iWARP devices: ${devices.join(', ')}.`
  return `libfabric cannot use ${devices.join(', ')}. Install ibverbs-providers (or your vendor's), give the device's interface an IP address, and check that you may open /dev/infiniband/*. FI_LOG_LEVEL=info shows more.`
}

/** What this host has, and why it lacks the rest. */
export function describeHost() {
  const fabric = fabricInfo()
  const has = (wanted: string) => fabric.providers.some(({ provider }) => provider === wanted)
  return {
    ...fabric,
    connectionless: native.connectionlessProviders(),
    lockedMemoryLimit: native.lockedMemoryLimit(),
    tcpUnavailable: has('tcp') ? null : `${native.whyAbsent('tcp') ?? 'it finds no network interface to use'}.`,
    verbsUnavailable: has('verbs') ? null : whyNoVerbs(),
    shmUnavailable: native.whyNoSharedMemory(),
    environment: Object.fromEntries(Object.entries(process.env).filter(([name]) => /^(FI|SLINGSHOT)_/.test(name))),
  }
}

export type Host = ReturnType<typeof describeHost>

export function* hostLines(host: Host): Generator<string> {
  const { providers, lockedMemoryLimit: limit, tcpUnavailable, verbsUnavailable, shmUnavailable } = host
  yield `libfabric ${host.version} (${host.source}): ${host.library}`
  for (const { provider, domain, host } of providers) yield `  ${provider.padEnd(8)} ${domain.padEnd(12)} ${host}`
  if (tcpUnavailable) yield `tcp is unavailable: ${tcpUnavailable}`
  const settings = Object.entries(host.environment).map(([name, value]) => `${name}=${value}`)
  if (settings.length > 0) yield `the environment limits or changes what libfabric does: ${settings.join(' ')}`
  const advice =
    !verbsUnavailable && limit !== null && limit < 64 << 20
      ? '. verbs locks about 2 MiB for each connection; raise it with `ulimit -l`'
      : ''
  yield `locked memory: ${limit === null ? 'unlimited' : `${limit / 1024} KiB`}${advice}`
  yield shmUnavailable
    ? `shm is unavailable: ${shmUnavailable}`
    : 'shm is available: two ends on this host that name no provider move from tcp onto shared memory'
  const hasFaster = host.connectionless.some(({ isAutomatic, devices }) => isAutomatic && devices.length > 0)
  const fallback = !tcpUnavailable && !hasFaster ? ', so weftnet uses tcp between hosts' : ''
  yield verbsUnavailable ? `verbs is unavailable${fallback}: ${verbsUnavailable}` : 'verbs is available'
  for (const { provider, isAutomatic, devices, whyUnusable } of host.connectionless) {
    const use = isAutomatic ? 'ends that name no provider move onto it' : 'it is used when it is named'
    yield whyUnusable
      ? `${provider} is unavailable: ${whyUnusable}.`
      : `${provider} is available on ${devices.join(', ')}: ${use}`
  }
}

export function hostInfo(asJson: boolean): void {
  const host = describeHost()
  console.log(asJson ? JSON.stringify(host) : Array.from(hostLines(host), printable).join('\n'))
}
