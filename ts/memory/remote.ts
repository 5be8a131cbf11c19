// One connection's remote memory: what it exposes, and its reads and writes of the peer's.
import { AsyncResource } from 'node:async_hooks'
import type { Progress, TransferReport } from '../binding'
import { callback, deadlineOf, integer, optional, optionsOf, viewOf, wrongType } from '../common/checks'
import { nothing, timedOut, watch } from '../common/deadline'
import { errorAt, errorOf, typeError } from '../common/errors'
import { markObserved, type Settlers, settlers } from '../common/promises'
import type { Address, Deadline, TransferOptions } from '../common/types'
import type { Driver } from '../runtime/driver'
import { Hold } from '../runtime/keep-alive'
import { native } from '../runtime/native'
import { STALL_MS, watchForStall, watchOrStall } from '../runtime/stall'
import { regionOf } from './region'

/**
 * A cancelled transfer that does not move for this long is stuck, and only destroying the connection frees its memory.
 * A congested link pauses for many round trips while it resends.
 */
const stuckMs = ({ roundTripMs }: Progress): number => Math.min(STALL_MS, 1000 + 40 * roundTripMs)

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

interface Transfer extends Settlers<void> {
  readonly view: Uint8Array
  readonly size: number
  readonly isStaged: boolean
  readonly onProgress: TransferOptions['onProgress']
  done: number
  stopWatching: () => void
  cancelled?: { reason: unknown; stopWatching: () => void }
}

/** @internal */
export class RemoteMemory {
  readonly #driver: Driver
  readonly #id: number
  readonly #address: Address
  readonly #destroy: (reason: unknown) => void
  readonly #hold: Hold
  readonly #transfers = new Map<number, Transfer>()
  /** Each exposure's way to say that the peer has lost it, and the tokens of those that are being revoked. */
  readonly #exposed = new Set<() => void>()
  readonly #revoking = new Map<Uint8Array, () => void>()
  #revoked = 0

  constructor(driver: Driver, id: number, address: Address, destroy: (reason: unknown) => void) {
    this.#driver = driver
    this.#id = id
    this.#address = address
    this.#destroy = destroy
    this.#hold = new Hold(driver)
  }

  expose(memory: ArrayBufferView, access: Access): Exposure {
    const view = viewOf('view', memory)
    if (!['read', 'write', 'readwrite'].includes(access))
      throw wrongType('access', "'read', 'write' or 'readwrite'", access)
    const region = regionOf(view)
    if (!region) throw typeError('view must be of a Region that has not been freed: see `allocate` and `register`')
    this.#driver.poke()
    const token = this.#driver.core.expose(this.#id, region.memory, view, access !== 'write', access !== 'read')
    const gone = settlers<void>()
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
      await gone.promise.finally(watchOrStall(this.#driver, this.#id, deadline, this.#address, 'revoke', expire))
      if (failure) throw failure.reason
    }
    const revokeQuietly = () => revoke().catch(nothing)
    this.#exposed.add(forget)
    region.exposures.add(revokeQuietly)
    return { token: Buffer.from(token), revoke, [Symbol.asyncDispose]: revokeQuietly }
  }

  #checkRevoked(token: Uint8Array, forget: () => void): void {
    if (this.#driver.core.revoke(this.#id, token)) {
      this.#revoked++
      forget()
    }
    this.#update()
  }

  /** Revocations mostly end in order, so the search stops once it has found as many as have ended. */
  #forgetRevoked(): void {
    const ended = this.#driver.core.revocationsEnded(this.#id)
    for (const [token, forget] of this.#revoking) {
      if (this.#revoked >= ended) break
      this.#checkRevoked(token, forget)
    }
  }

  transfer(
    isWrite: boolean,
    token: Uint8Array,
    memory: ArrayBufferView,
    given: TransferOptions | undefined,
  ): Promise<void> {
    if (isWrite && memory === undefined)
      throw typeError("write(token, source) writes into the peer's exposed memory; for a message, use send(data)")
    const view = viewOf(isWrite ? 'source' : 'target', memory)
    const deadline = deadlineOf(given, 'remoteOffset', 'onProgress')
    const remoteOffset = optional(optionsOf(given), 'remoteOffset', integer) ?? 0
    const onProgress = given?.onProgress
    callback('onProgress', onProgress)
    deadline.signal?.throwIfAborted()
    const doing = isWrite ? 'write' : 'read'
    if (deadline.timeoutMs === 0) throw timedOut(this.#address, doing, 0)
    const region = regionOf(view)
    const handle = this.#driver.core.startTransfer(
      this.#id,
      viewOf('token', token),
      isWrite,
      remoteOffset,
      view,
      region?.memory,
    )
    const stopWatching = watch(deadline, this.#address, doing, (reason) => this.#cancel(handle, reason))
    const transfer = {
      ...settlers<void>(),
      view,
      size: view.length,
      isStaged: !region,
      onProgress: onProgress && AsyncResource.bind(onProgress),
      done: 0,
      stopWatching,
    }
    this.#transfers.set(handle, transfer)
    if (!region) this.#copy(handle, transfer)
    this.#update()
    return transfer.promise
  }

  #copy(handle: number, { view, size }: Transfer): void {
    if (view.length === size) this.#driver.core.copyStaged(this.#id, handle, view)
    else this.#cancel(handle, typeError('the memory was detached or resized during its transfer'))
  }

  #cancel(handle: number, reason: unknown): void {
    const transfer = this.#transfers.get(handle)
    if (!transfer || transfer.cancelled) return
    const giveUp = () => this.#destroy(errorAt(this.#address, 'ETIMEDOUT', 'a cancelled transfer was stuck'))
    transfer.cancelled = { reason, stopWatching: watchForStall(this.#driver, this.#id, stuckMs, giveUp) }
    this.#driver.core.cancelTransfer(this.#id, handle)
    this.#driver.poke()
  }

  handleNotice(closedWith?: Error): void {
    const { core } = this.#driver
    for (let report = core.takeReport(this.#id); report; report = core.takeReport(this.#id))
      this.#handleReport(report, closedWith)
    this.#forgetRevoked()
    if (closedWith) for (const forget of this.#exposed) forget()
    this.#update()
  }

  #handleReport({ handle, done, isOver, failure }: TransferReport, closedWith: Error | undefined): void {
    const transfer = this.#transfers.get(handle)
    if (!transfer) return
    const hasMoved = done > transfer.done && !transfer.cancelled
    transfer.done = done
    if (transfer.isStaged && !isOver) this.#copy(handle, transfer)
    try {
      if (hasMoved) transfer.onProgress?.(done, transfer.size)
    } catch (error) {
      this.#cancel(handle, error)
    }
    if (!isOver) return
    this.#transfers.delete(handle)
    transfer.stopWatching()
    transfer.cancelled?.stopWatching()
    if (transfer.cancelled) transfer.reject(transfer.cancelled.reason)
    else if (failure) transfer.reject(markObserved(closedWith ?? errorOf(failure)))
    else transfer.resolve()
  }

  #update(): void {
    this.#hold.set(this.#transfers.size + this.#revoking.size > 0)
    this.#driver.poke()
  }
}
