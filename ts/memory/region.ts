import { constants } from 'node:buffer'
import { types } from 'node:util'
import type { RegionMemory } from '../binding'
import { integer, wrongType } from '../common/checks'
import { typeError } from '../common/errors'
import { native } from '../runtime/native'

/** Memory that connections use without copying. */
export interface Region extends Disposable {
  readonly data: Buffer
  /** Revokes its exposures and gives it up. The memory outlives every operation and view that still uses it. */
  free(): void
}

/** @internal */
export interface RegionState {
  readonly memory: RegionMemory
  /** What to call when it is freed. */
  readonly exposures: Set<() => void>
  /** A SharedArrayBuffer can be registered more than once. */
  users: number
}

const regions = new WeakMap<ArrayBufferLike, RegionState>()

/**
 * The region that a view is of, unless it has been freed.
 * @internal
 */
export function regionOf(view: Uint8Array): RegionState | undefined {
  return regions.get(view.buffer)
}

function track(buffer: ArrayBufferLike, open: () => RegionMemory): Region {
  const state = regions.get(buffer) ?? { memory: open(), exposures: new Set(), users: 0 }
  regions.set(buffer, state)
  state.users++
  let isFreed = false
  const free = () => {
    if (isFreed) return
    isFreed = true
    state.users--
    if (state.users > 0) return
    regions.delete(buffer)
    for (const revoke of state.exposures) revoke()
    state.memory.free()
  }
  return { data: Buffer.from(buffer), free, [Symbol.dispose]: free }
}

/** @internal */
export function allocateRegion(byteLength: number): Region {
  const memory = native.RegionMemory.allocate(integer('byteLength', byteLength, constants.MAX_LENGTH))
  // Node keeps external memory out of transfer lists by itself. Marking it too would abort Node 26 at exit.
  return track(memory.arrayBuffer(), () => memory)
}

/** @internal */
export function registerRegion(memory: SharedArrayBuffer): Region {
  if (!types.isSharedArrayBuffer(memory)) {
    throw wrongType('memory', 'a SharedArrayBuffer, as any other kind can be unmapped while in use', memory)
  }
  if ((memory as { growable?: boolean }).growable) throw typeError('memory must not be growable')
  return track(memory, () => native.RegionMemory.register(new Uint8Array(memory)))
}
