// One connection's remote memory: what it exposes, and its reads and writes of the peer's.
import { AsyncResource } from 'node:async_hooks'
import type { TransferReport } from '../binding'
import { copyOf } from '../common/buffers'
import { callback, deadlineOf, integer, optional, optionsOf, viewOf, wrongType } from '../common/checks'
import { nothing, timedOut, watchDeadline } from '../common/deadline'
import { errorOf, typeError } from '../common/errors'
import { type Deferred, deferred, markObserved } from '../common/promises'
import type { Address, Deadline, TransferOptions } from '../common/types'
import type { Driver } from '../runtime/driver'
import { KeepAlive } from '../runtime/keep-alive'
import { native } from '../runtime/native'
import { runStallWatch, watchDeadlineOrStall } from '../runtime/stall'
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

interface Transfer extends Deferred<void> {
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
  readonly #keepAlive: KeepAlive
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
    this.#keepAlive = new KeepAlive(driver)
  }

  expose(memory: ArrayBufferView, access: Access): Exposure {
    const view = viewOf('view', memory)
    if (!['read', 'write', 'readwrite'].includes(access))
      throw wrongType('access', "'read', 'write' or 'readwrite'", access)
    const region = regionOf(view)
    if (!region) throw typeError('view must be of a Region that has not been freed: see `allocate` and `register`')
    const [reads, writes] = [access !== 'write', access !== 'read']
    const token = this.#driver.update((core) => core.expose(this.#id, region.memory, view, reads, writes))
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
    const isOver = this.#driver.update((core) => core.revoke(this.#id, token))
    if (isOver) {
      this.#revoked++
      forget()
    }
    this.#updateKeepAlive()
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
    const verb = isWrite ? 'write' : 'read'
    if (deadline.timeoutMs === 0) throw timedOut(this.#address, verb, 0)
    const region = regionOf(view)
    const handle = this.#driver.update((core) =>
      core.startTransfer(this.#id, viewOf('token', token), isWrite, remoteOffset, view, region?.memory),
    )
    const stopWatching = watchDeadline(deadline, this.#address, verb, (reason) => this.#cancel(handle, reason))
    const transfer = {
      ...deferred<void>(),
      view,
      size: view.length,
      isStaged: !region,
      onProgress: onProgress && AsyncResource.bind(onProgress),
      done: 0,
      stopWatching,
    }
    this.#transfers.set(handle, transfer)
    if (!region) this.#copy(handle, transfer)
    this.#updateKeepAlive()
    return transfer.promise
  }

  #copy(handle: number, { view, size }: Transfer): void {
    if (view.length === size) this.#driver.update((core) => core.copyStaged(this.#id, handle, view))
    else this.#cancel(handle, typeError('the memory was detached or resized during its transfer'))
  }

  #cancel(handle: number, reason: unknown): void {
    const transfer = this.#transfers.get(handle)
    if (!transfer || transfer.cancelled) return
    const stopWatching = runStallWatch(this.#driver.core.watchForStall(this.#id), this.#address, this.#destroy)
    transfer.cancelled = { reason, stopWatching }
    this.#driver.update((core) => core.cancelTransfer(this.#id, handle))
  }

  handleNotice(closedWith?: Error): void {
    const { core } = this.#driver
    for (let report = core.takeReport(this.#id); report; report = core.takeReport(this.#id))
      this.#handleReport(report, closedWith)
    this.#forgetRevoked()
    if (closedWith) for (const forget of this.#exposed) forget()
    this.#updateKeepAlive()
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

  #updateKeepAlive(): void {
    this.#keepAlive.set(this.#transfers.size + this.#revoking.size > 0)
  }
}
