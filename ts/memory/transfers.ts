// One connection's reads and writes of its peer's memory.
import { AsyncResource } from 'node:async_hooks'
import { type Failure, TransferState } from '../binding'
import { OUTGOING } from '../common/buffers'
import {
  callback,
  dataOf,
  deadlineOf,
  integer,
  isPlainObject,
  optional,
  optionsOf,
  refuseUnknown,
  viewOf,
  wrongType,
} from '../common/checks'
import { nothing, timedOut, watchDeadline } from '../common/deadline'
import { errorOf, typeError, WeftError } from '../common/errors'
import { type Deferred, deferred, markObserved, RESOLVED } from '../common/promises'
import type { Address, Deadline, Message, Ranges, TransferOptions } from '../common/types'
import type { Driver } from '../runtime/driver'
import { KeepAlive } from '../runtime/keep-alive'
import { runStallWatch } from '../runtime/stall'
import { packRanges } from './ranges'
import { regionOf } from './region'

type Verb = 'read' | 'write'

/** What sends the notices of transfers. */
export interface NoticeSender {
  sendAfter(work: () => Promise<void>, message: Message, deadline: Deadline): Promise<void>
}

/** A call whose arguments have been checked. */
interface Request {
  verb: Verb
  token: Uint8Array
  view: Uint8Array
  /** Where all of the view goes in the peer's memory, or else the packed ranges of a batch. */
  place: number | Uint8Array
  deadline: Deadline
  onProgress: TransferOptions['onProgress']
}

interface Transfer {
  readonly outcome: Deferred<void>
  /** Set if it is staged, with the size that it had at the call. */
  readonly staged: { view: Uint8Array; size: number } | undefined
  readonly onProgress: TransferOptions['onProgress']
  done: number
  stopWatching: () => void
  cancelled: { reason: unknown; stopWatching: () => void } | undefined
}

/** The data is copied, as the caller may reuse it long before it is sent. */
function noticeOf(name: string, value: unknown): Message {
  if (!isPlainObject(value) || value.data === undefined)
    throw wrongType(name, '{ data, tag }, where tag is optional', value)
  refuseUnknown(value, ['data', 'tag'])
  return { data: OUTGOING.concat([dataOf(value.data)].flat()), tag: integer('notify.tag', value.tag ?? 0) }
}

/** @internal */
export class Transfers {
  readonly #driver: Driver
  readonly #id: number
  readonly #address: Address
  readonly #sender: NoticeSender
  readonly #destroy: (reason: unknown) => void
  readonly #keepAlive: KeepAlive
  readonly #running = new Map<number, Transfer>()
  #isAdvanceDue = false

  constructor(driver: Driver, id: number, address: Address, sender: NoticeSender, destroy: (reason: unknown) => void) {
    this.#driver = driver
    this.#id = id
    this.#address = address
    this.#sender = sender
    this.#destroy = destroy
    this.#keepAlive = new KeepAlive(driver)
  }

  one(verb: Verb, token: Uint8Array, memory: ArrayBufferView, given: TransferOptions | undefined): Promise<void> {
    if (verb === 'write' && memory === undefined)
      throw typeError("write(token, source) writes into the peer's exposed memory; for a message, use send(data)")
    const deadline = deadlineOf(given, 'remoteOffset', 'onProgress', 'notify')
    return this.#run(verb, token, memory, optional(optionsOf(given), 'remoteOffset', integer) ?? 0, deadline, given)
  }

  many(verb: Verb, token: Uint8Array, memory: ArrayBufferView, given: Ranges): Promise<void> {
    if (typeof given !== 'object' || given === null || Array.isArray(given))
      throw wrongType('ranges', '{ remoteOffsets, localOffsets, byteLengths }', given)
    const deadline = deadlineOf(given, 'remoteOffsets', 'localOffsets', 'byteLengths', 'onProgress', 'notify')
    return this.#run(verb, token, memory, packRanges(given), deadline, given)
  }

  #run(
    verb: Verb,
    token: Uint8Array,
    memory: ArrayBufferView,
    place: Request['place'],
    deadline: Deadline,
    given: Omit<TransferOptions, 'remoteOffset'> | undefined,
  ): Promise<void> {
    const view = viewOf(verb === 'write' ? 'source' : 'target', memory)
    const onProgress = given?.onProgress
    callback('onProgress', onProgress)
    const notice = optional(optionsOf(given), 'notify', noticeOf)
    const request = { verb, token: viewOf('token', token), view, place, deadline, onProgress }
    deadline.signal?.throwIfAborted()
    if (deadline.timeoutMs === 0) throw timedOut(this.#address, verb, 0)
    return notice ? this.#startWithNotice(request, notice) : this.#start(request)
  }

  async #startWithNotice(request: Request, notice: Message): Promise<void> {
    let hasMoved = false
    const move = async () => {
      await this.#start(request)
      hasMoved = true
    }
    try {
      await this.#sender.sendAfter(move, notice, request.deadline)
    } catch (cause) {
      if (!hasMoved || !(cause instanceof WeftError) || cause === request.deadline.signal?.reason) throw cause
      const why = `every byte has moved, but the notice was not sent: ${cause.message}`
      throw new WeftError(why, { code: cause.code, address: this.#address, cause: markObserved(cause) })
    }
  }

  /** A transfer that finds others under way waits for this tick's later calls, so that they share their pages. */
  #start({ verb, token, view, place, deadline, onProgress }: Request): Promise<void> {
    const region = regionOf(view)
    const isDeferred = this.#running.size > 0
    const offset = typeof place === 'number' ? place : 0
    const ranges = typeof place === 'number' ? undefined : place
    const handle = this.#driver.update((core) =>
      core.remote.startTransfer(this.#id, token, verb === 'write', isDeferred, offset, view, region?.memory, ranges),
    )
    const transfer: Transfer = {
      outcome: deferred<void>(),
      staged: region ? undefined : { view, size: view.length },
      onProgress: onProgress && AsyncResource.bind(onProgress),
      done: 0,
      stopWatching: nothing,
      cancelled: undefined,
    }
    transfer.stopWatching = watchDeadline(deadline, this.#address, verb, (reason) => this.#cancel(handle, reason))
    this.#running.set(handle, transfer)
    this.#keepAlive.set(true)
    if (isDeferred) {
      this.#advanceSoon()
    } else if (verb === 'write' && !region) {
      this.#copy(handle, transfer)
      this.#advance()
    }
    return transfer.outcome.promise
  }

  #advanceSoon(): void {
    if (!this.#isAdvanceDue) void RESOLVED.then(this.#advance)
    this.#isAdvanceDue = true
  }

  readonly #advance = (): void => {
    this.#isAdvanceDue = false
    this.#driver.update((core) => core.remote.advanceTransfers(this.#id))
  }

  #copy(handle: number, { staged }: Transfer): void {
    if (!staged) return
    if (staged.view.length === staged.size)
      this.#driver.update((core) => core.remote.copyStaged(this.#id, handle, staged.view))
    else this.#cancel(handle, typeError('the memory was detached or resized during its transfer'))
  }

  #cancel(handle: number, reason: unknown): void {
    const transfer = this.#running.get(handle)
    if (!transfer || transfer.cancelled) return
    const stopWatching = runStallWatch(
      this.#driver.core.connections.watchForStall(this.#id),
      this.#address,
      this.#destroy,
    )
    transfer.cancelled = { reason, stopWatching }
    this.#driver.update((core) => core.remote.cancelTransfer(this.#id, handle))
  }

  handleNotice(closedWith?: Error): void {
    if (this.#running.size === 0) return
    const { numbers, failures } = this.#driver.core.remote.takeReports(this.#id)
    let [hasCopied, failed] = [false, 0]
    for (let at = 0; at < numbers.length; at += 4) {
      const [handle, state] = [numbers[at], numbers[at + 1]]
      const failure = state === TransferState.Failed ? failures[failed++] : undefined
      const transfer = this.#running.get(handle)
      if (!transfer) continue
      if (state === TransferState.Running && transfer.staged) {
        this.#copy(handle, transfer)
        hasCopied = true
      }
      this.#showProgress(handle, transfer, numbers[at + 2], numbers[at + 3])
      if (state !== TransferState.Running) this.#settle(handle, transfer, failure, closedWith)
    }
    if (hasCopied) this.#advance()
    this.#keepAlive.set(this.#running.size > 0)
  }

  #showProgress(handle: number, transfer: Transfer, done: number, total: number): void {
    const hasMoved = done > transfer.done && !transfer.cancelled
    transfer.done = done
    try {
      if (hasMoved) transfer.onProgress?.(done, total)
    } catch (error) {
      this.#cancel(handle, error)
    }
  }

  #settle(handle: number, transfer: Transfer, failure: Failure | undefined, closedWith: Error | undefined): void {
    this.#running.delete(handle)
    transfer.stopWatching()
    transfer.cancelled?.stopWatching()
    if (transfer.cancelled) transfer.outcome.reject(transfer.cancelled.reason)
    else if (failure) transfer.outcome.reject(markObserved(closedWith ?? errorOf(failure)))
    else transfer.outcome.resolve()
  }
}
