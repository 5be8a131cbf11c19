// The memory that one connection has opened to its peer.
import { copyOf } from '../common/buffers'
import { deadlineOf, viewOf, wrongType } from '../common/checks'
import { nothing } from '../common/deadline'
import { typeError } from '../common/errors'
import { deferred } from '../common/promises'
import type { Address, Deadline } from '../common/types'
import type { Driver } from '../runtime/driver'
import { KeepAlive } from '../runtime/keep-alive'
import { native } from '../runtime/native'
import { watchDeadlineOrStall } from '../runtime/stall'
import { regionOf } from './region'

/** What a peer may do to exposed memory. */
export type Access = 'read' | 'write' | 'readwrite'

/** Memory that the peer may use. */
export interface Exposure extends AsyncDisposable {
  /** Send this to the peer. The library honours it on this connection only. */
  readonly token: Uint8Array
  /**
   * Waits out transfers under way, or destroys the connection at the deadline (by default, 10,000 ms in which nothing
   * moves). Either way, the peer can then touch the memory no more.
   */
  revoke(options?: Deadline): Promise<void>
}

/** How much memory a token names, and what may be done to it. Throws ERR_REMOTE_ACCESS if it is not a token. */
export function describeToken(token: Uint8Array): { byteLength: number; access: Access } {
  const { byteLength, reads, writes } = native.describeToken(viewOf('token', token))
  return { byteLength, access: reads && writes ? 'readwrite' : reads ? 'read' : 'write' }
}

/** @internal */
export class Exposures {
  readonly #driver: Driver
  readonly #id: number
  readonly #address: Address
  readonly #destroy: (reason: unknown) => void
  readonly #keepAlive: KeepAlive
  /** Each exposure's way to say that the peer has lost it, and the tokens of those that are being revoked. */
  readonly #exposed = new Set<() => void>()
  readonly #revoking = new Map<Uint8Array, () => void>()
  #revoked = 0

  constructor(driver: Driver, id: number, address: Address, destroy: (reason: unknown) => void) {
    this.#driver = driver
    this.#id = id
    this.#address = address
    this.#destroy = destroy
    this.#keepAlive = new KeepAlive(driver)
  }

  expose(memory: ArrayBufferView, access: Access): Exposure {
    const view = viewOf('view', memory)
    if (!['read', 'write', 'readwrite'].includes(access))
      throw wrongType('access', "'read', 'write' or 'readwrite'", access)
    const region = regionOf(view)
    if (!region) throw typeError('view must be of a Region that has not been freed: see `allocate` and `register`')
    const [reads, writes] = [access !== 'write', access !== 'read']
    const token = this.#driver.update((core) => core.remote.expose(this.#id, region.memory, view, reads, writes))
    const gone = deferred<void>()
    const forget = () => {
      this.#exposed.delete(forget)
      this.#revoking.delete(token)
      region.exposures.delete(revokeQuietly)
      gone.resolve()
    }
    const revoke = async (options?: Deadline) => {
      const deadline = deadlineOf(options)
      if (!this.#exposed.has(forget)) return
      this.#revoking.set(token, forget)
      this.#checkRevoked(token, forget)
      let failure: { reason: unknown } | undefined
      const expire = (reason: unknown) => {
        failure = { reason }
        this.#destroy(reason)
      }
      await gone.promise.finally(
        watchDeadlineOrStall(this.#driver, this.#id, deadline, this.#address, 'revoke', expire),
      )
      if (failure) throw failure.reason
    }
    const revokeQuietly = () => revoke().catch(nothing)
    this.#exposed.add(forget)
    region.exposures.add(revokeQuietly)
    return { token: copyOf(token), revoke, [Symbol.asyncDispose]: revokeQuietly }
  }

  #checkRevoked(token: Uint8Array, forget: () => void): void {
    const isOver = this.#driver.update((core) => core.remote.revoke(this.#id, token))
    if (isOver) {
      this.#revoked++
      forget()
    }
    this.#updateKeepAlive()
  }

  /** Revocations mostly end in order, so the search stops once it has found as many as have ended. */
  #forgetRevoked(): void {
    if (this.#revoking.size === 0) return
    const ended = this.#driver.core.remote.revocationsEnded(this.#id)
    for (const [token, forget] of this.#revoking) {
      if (this.#revoked >= ended) break
      this.#checkRevoked(token, forget)
    }
  }

  handleNotice(isClosed: boolean): void {
    this.#forgetRevoked()
    if (isClosed) for (const forget of this.#exposed) forget()
    this.#updateKeepAlive()
  }

  #updateKeepAlive(): void {
    this.#keepAlive.set(this.#revoking.size > 0)
  }
}
