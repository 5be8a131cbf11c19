import { root } from './child.mjs'
import { withFailingCall } from './shared-memory.mjs'

const ENOSYS = 38

/** How to start a child that has a provider of ../rdm/strict-fabric.c, with that file's settings. */
export function onStrictFabric(provider, settings = {}) {
  const named = Object.entries({ PROVIDER: provider, ...settings }).map(([name, value]) => [`STRICT_${name}`, value])
  return { env: { WEFTNET_LIBFABRIC: `${root}target/strict-fabric.so`, ...Object.fromEntries(named) } }
}

/** The same for a listener that has no shared memory to offer, as if it were on another host. */
export const elsewhereOnStrictFabric = (t, ...fabric) => ({
  ...onStrictFabric(...fabric),
  ...withFailingCall(t, 'memfd_create', ENOSYS),
})
