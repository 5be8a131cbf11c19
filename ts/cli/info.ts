// `weftnet info`
import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { fabricInfo } from '../index'

const namesIn = (directory: string): string[] => (existsSync(directory) ? readdirSync(directory) : [])

/** In bytes, or null if there is none. */
function lockedMemoryLimit(): number | null {
  const [, soft] = /^Max locked memory\s+(\d+)/m.exec(readFileSync('/proc/self/limits', 'utf8')) ?? []
  return soft === undefined ? null : Number(soft)
}

function whyNoVerbs(): string {
  const devices = namesIn('/sys/class/infiniband')
  if (devices.length === 0) {
    return 'the kernel has no RDMA device. Load the driver for your adapter (`rdma link` lists devices), or try Soft-RoCE: `rdma link add rxe0 type rxe netdev eth0`.'
  }
  if (!namesIn('/dev/infiniband').includes('rdma_cm')) {
    return '/dev/infiniband/rdma_cm is missing. Run `modprobe rdma_ucm`, and in a container, pass in /dev/infiniband.'
  }
  return `libfabric cannot use ${devices.join(', ')}. Install ibverbs-providers (or your vendor's), give the device's interface an IP address, and check that you may open /dev/infiniband/*. FI_LOG_LEVEL=info shows more.`
}

export function info(asJson: boolean): void {
  const fabric = fabricInfo()
  const limit = lockedMemoryLimit()
  const verbsUnavailable = fabric.providers.some(({ provider }) => provider === 'verbs') ? null : whyNoVerbs()
  if (asJson) {
    console.log(JSON.stringify({ ...fabric, lockedMemoryLimit: limit, verbsUnavailable }))
    return
  }
  console.log(`libfabric ${fabric.version} (${fabric.source}): ${fabric.library}`)
  for (const { provider, domain, host } of fabric.providers)
    console.log(`  ${provider.padEnd(8)} ${domain.padEnd(12)} ${host}`)
  const advice =
    !verbsUnavailable && limit !== null && limit < 64 << 20
      ? '. verbs locks about 2 MiB for each connection; raise it with `ulimit -l`'
      : ''
  console.log(`locked memory: ${limit === null ? 'unlimited' : `${limit / 1024} KiB`}${advice}`)
  console.log(
    verbsUnavailable ? `verbs is unavailable, so weftnet uses tcp: ${verbsUnavailable}` : 'verbs is available',
  )
}
