// Finds the compiled addon: the one built in this checkout, or else the platform package's.
import { existsSync } from 'node:fs'
import { join } from 'node:path'
import type * as Binding from './binding'
import { errorOf } from './errors'

const PLATFORMS = ['linux-x64', 'linux-arm64']

function load(): typeof Binding {
  const platform = `${process.platform}-${process.arch}`
  if (!PLATFORMS.includes(platform)) {
    throw new Error(`weftnet runs on ${PLATFORMS.join(' and ')} with glibc, and this is ${platform}`)
  }
  const built = join(__dirname, '..', `weftnet.${platform}-gnu.node`)
  try {
    return require(existsSync(built) ? built : `weftnet-${platform}-gnu`)
  } catch (cause) {
    const fix = `install weftnet-${platform}-gnu, or run \`npm run build\` in a checkout; it needs glibc, not musl`
    throw new Error(`weftnet cannot load its addon: ${fix}`, { cause })
  }
}

export const native = load()
native.install(errorOf)
