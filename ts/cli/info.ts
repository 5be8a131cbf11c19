// `weftnet info`
import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { printable } from '../common/printable'
import { fabricInfo } from '../index'
import { native } from '../runtime/native'

const namesIn = (directory: string): string[] => (existsSync(directory) ? readdirSync(directory) : [])

function whyNoVerbs(): string {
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

export function info(asJson: boolean): void {
  const fabric = fabricInfo()
  const limit = native.lockedMemoryLimit()
  const settings = Object.entries(process.env).filter(([name]) => name.startsWith('FI_'))
  const verbsUnavailable = fabric.providers.some(({ provider }) => provider === 'verbs') ? null : whyNoVerbs()
  const shmUnavailable = native.whyNoSharedMemory()
  if (asJson) {
    console.log(
      JSON.stringify({
        ...fabric,
        lockedMemoryLimit: limit,
        verbsUnavailable,
        shmUnavailable,
        environment: Object.fromEntries(settings),
      }),
    )
    return
  }
  console.log(`libfabric ${fabric.version} (${fabric.source}): ${fabric.library}`)
  for (const { provider, domain, host } of fabric.providers)
    console.log(`  ${provider.padEnd(8)} ${domain.padEnd(12)} ${host}`)
  const hasTcp = fabric.providers.some(({ provider }) => provider === 'tcp')
  if (!hasTcp) console.log('tcp is unavailable')
  if (settings.length > 0) {
    const all = settings.map(([name, value]) => `${name}=${value}`).join(' ')
    console.log(`the environment limits or changes what libfabric does: ${printable(all)}`)
  }
  const advice =
    !verbsUnavailable && limit !== null && limit < 64 << 20
      ? '. verbs locks about 2 MiB for each connection; raise it with `ulimit -l`'
      : ''
  console.log(`locked memory: ${limit === null ? 'unlimited' : `${limit / 1024} KiB`}${advice}`)
  console.log(
    shmUnavailable
      ? `shm is unavailable: ${shmUnavailable}`
      : 'shm is available: two ends on this host that name no provider move from tcp onto shared memory',
  )
  const fallback = hasTcp ? ', so weftnet uses tcp' : ''
  console.log(verbsUnavailable ? `verbs is unavailable${fallback}: ${verbsUnavailable}` : 'verbs is available')
}
